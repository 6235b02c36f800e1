/* Changing the rows that a step names, and the optimizers' rules. */
#include "base/random.h"
#include "kernels/reference/kernels.h"

#include <math.h>

/* One id that takes part. */
typedef struct {
    uint32_t row, lookup, bag, index;
} mention;

/* A row's gradient: given whole, or summed from the row's mentions whenever a column is needed. */
typedef struct {
    const float *dense;
    const sp_lookup *lookups;
    const mention *mentions;
    size_t count;
} row_gradient;

static float mention_gradient(const sp_lookup *lookup, const mention *id, uint32_t column)
{
    if (lookup->is_max && *sp_reference_winner(&lookup->matrix, id->bag, column) !=
                              sp_reference_position(&lookup->list, id->index))
        return 0;
    const float weight = lookup->list.weights ? lookup->list.weights[id->index] : 1;
    const float scale = lookup->scales ? lookup->scales[id->bag] : 1;
    return sp_reference_value(&lookup->matrix, id->bag, column) * weight * scale * lookup->factor;
}

static float gradient_at(const row_gradient *gradient, uint32_t column)
{
    float sum = gradient->dense ? gradient->dense[column] : 0;
    for (size_t i = 0; i < gradient->count; i++) {
        const mention *id = &gradient->mentions[i];
        sum += mention_gradient(&gradient->lookups[id->lookup], id, column);
    }
    return sum;
}

static const sp_rule unscaled = {.scale = 1};

static float g_at(const sp_cell *cell, const sp_rule *rule, uint32_t row,
                  const row_gradient *gradient, uint32_t column)
{
    const float g = rule->scale * gradient_at(gradient, column);
    return rule->decay != 0 ? g + rule->decay * sp_reference_weight(cell, row, column) : g;
}

static float sum_of_squares(const sp_cell *cell, const sp_rule *rule, uint32_t row,
                            const row_gradient *gradient)
{
    float sum = 0;
    for (uint32_t column = 0; column < cell->width; column++) {
        const float g = g_at(cell, rule, row, gradient, column);
        sum += g * g;
    }
    return sum;
}

/* Advances an element's state, and gives what the rate multiplies. */
static float direction(const sp_cell *cell, const sp_rule *rule, uint32_t row, uint32_t column,
                       float g)
{
    const size_t at = (size_t)row * cell->width + column;
    switch (rule->type) {
    case SHARDPLAN_ADAGRAD:
        cell->state[0][at] += g * g;
        return g / (sqrtf(cell->state[0][at]) + rule->eps);
    case SHARDPLAN_ROWWISE_ADAGRAD:
        return g / (sqrtf(cell->state[0][row]) + rule->eps);
    case SHARDPLAN_ADAM:
        cell->state[0][at] += rule->decay1 * (g - cell->state[0][at]);
        cell->state[1][at] += rule->decay2 * (g * g - cell->state[1][at]);
        return cell->state[0][at] / (sqrtf(cell->state[1][at]) + rule->eps);
    case SHARDPLAN_ROWWISE_ADAM:
        cell->state[0][at] += rule->decay1 * (g - cell->state[0][at]);
        return cell->state[0][at] / (sqrtf(cell->state[1][row]) + rule->eps);
    case SHARDPLAN_NO_OPTIMIZER:
    case SHARDPLAN_SGD:
        break;
    }
    return g;
}

/* `squares` is the sum of g^2 over the whole row. */
static void update_row(const sp_cell *cell, const sp_rule *rule, uint32_t row,
                       const row_gradient *gradient, float squares)
{
    if (rule->type == SHARDPLAN_ROWWISE_ADAGRAD)
        cell->state[0][row] += squares / (float)rule->row_width;
    if (rule->type == SHARDPLAN_ROWWISE_ADAM)
        cell->state[1][row] +=
            rule->decay2 * (squares / (float)rule->row_width - cell->state[1][row]);
    const uint64_t key = sp_row_rounding_key(rule, row);
    for (uint32_t column = 0; column < cell->width; column++) {
        const float g = g_at(cell, rule, row, gradient, column);
        float w = sp_reference_weight(cell, row, column);
        w -= rule->shrink != 0 ? rule->shrink * w : 0;
        w -= rule->rate * direction(cell, rule, row, column, g);
        if (rule->rounding_key)
            w = sp_round_at_random(w, cell->dtype == SHARDPLAN_FP16,
                                   sp_rounding_bits(key, (uint32_t)rule->first_column + column));
        sp_reference_set_weight(cell, row, column, w);
    }
}

static void accumulate_row(const sp_row_update *job, uint32_t row, const row_gradient *gradient)
{
    float *out = job->dense + (size_t)row * (job->cell.width + job->has_marks);
    for (uint32_t column = 0; column < job->cell.width; column++)
        out[column] = gradient_at(gradient, column);
    if (job->has_marks)
        out[job->cell.width] = 1;
}

/* The row's norm, before the root is taken. */
static float sum_of_powers(const sp_row_update *job, uint32_t row)
{
    float sum = 0;
    for (uint32_t column = 0; column < job->cell.width; column++) {
        const float size = fabsf(sp_reference_weight(&job->cell, row, column));
        sum = isinf(job->norm_type) ? sp_greater(sum, size) : sum + powf(size, job->norm_type);
    }
    return sum;
}

static void renorm_row(const sp_row_update *job, uint32_t row, float powers)
{
    const float norm = isinf(job->norm_type) ? powers : powf(powers, 1 / job->norm_type);
    const float scale = job->max_norm / (norm + 1e-7F);
    for (uint32_t column = 0; norm > job->max_norm && column < job->cell.width; column++)
        sp_reference_set_weight(&job->cell, row, column,
                                sp_reference_weight(&job->cell, row, column) * scale);
}

static float row_sum(const sp_row_update *job, uint32_t row, const row_gradient *gradient)
{
    if (job->action == SP_RENORM)
        return sum_of_powers(job, row);
    return sum_of_squares(&job->cell, job->action == SP_MEASURE ? &unscaled : &job->rule, row,
                          gradient);
}

static void finish_row(const sp_row_update *job, uint32_t row, const row_gradient *gradient,
                       float sum)
{
    if (job->action == SP_APPLY_RULE)
        update_row(&job->cell, &job->rule, row, gradient, sum);
    else if (job->action == SP_ACCUMULATE)
        accumulate_row(job, row, gradient);
    else if (job->action == SP_MEASURE)
        job->square_sums[0] += sum;
    else
        renorm_row(job, row, sum);
}

static size_t list_mentions(const sp_row_update *job, const sp_lookup *lookups, mention *mentions)
{
    size_t count = 0;
    for (uint32_t l = job->first_lookup; l < job->first_lookup + job->lookups; l++) {
        const sp_list *list = &lookups[l].list;
        for (uint32_t bag = 0; bag < list->bags; bag++) {
            const uint32_t end = sp_reference_start(list->offsets, bag + 1);
            for (uint32_t i = sp_reference_start(list->offsets, bag); i < end; i++) {
                const uint32_t row = sp_reference_row(&lookups[l], i);
                if (row != SP_NONE)
                    mentions[count++] = (mention){row, l, bag, i};
            }
        }
    }
    return count;
}

static bool precedes(const mention *a, const mention *b)
{
    if (a->row != b->row)
        return a->row < b->row;
    return a->lookup != b->lookup ? a->lookup < b->lookup : a->index < b->index;
}

/* Shell sort, since qsort() may allocate. */
static void sort_mentions(mention *mentions, size_t count)
{
    for (size_t gap = count; gap > 1;) {
        gap = gap / 3 + 1;
        for (size_t i = gap; i < count; i++) {
            const mention moved = mentions[i];
            size_t to = i;
            for (; to >= gap && precedes(&moved, &mentions[to - gap]); to -= gap)
                mentions[to] = mentions[to - gap];
            mentions[to] = moved;
        }
    }
}

static void update_cell(const sp_row_update *job, const sp_lookup *lookups, mention *mentions,
                        bool second_pass)
{
    const size_t count = list_mentions(job, lookups, mentions);
    sort_mentions(mentions, count);
    for (size_t start = 0, place = 0; start < count; place++) {
        const uint32_t row = mentions[start].row;
        row_gradient gradient = {.lookups = lookups, .mentions = &mentions[start]};
        for (; start < count && mentions[start].row == row; start++)
            gradient.count++;
        if (!job->row_sums)
            finish_row(job, row, &gradient, row_sum(job, row, &gradient));
        else if (second_pass)
            finish_row(job, row, &gradient, job->row_sums[place]);
        else
            job->row_sums[place] = row_sum(job, row, &gradient);
    }
}

static size_t update_workspace(const sp_device *device, const sp_row_update *jobs, size_t count,
                               const sp_lookup *lookups)
{
    (void)device;
    size_t most = 0;
    for (const sp_row_update *job = jobs; count > 0; job++, count--) {
        size_t ids = 0;
        for (uint32_t l = 0; l < job->lookups; l++)
            ids += lookups[job->first_lookup + l].list.count;
        most = SP_MAX(most, ids);
    }
    return most * sizeof(mention);
}

static void update_rows(sp_queue *queue, const sp_row_update *jobs, size_t count,
                        const sp_lookup *lookups, size_t lookup_count, bool second_pass)
{
    (void)lookup_count;
    for (const sp_row_update *job = jobs; count > 0; job++, count--) {
        if (!second_pass || job->row_sums)
            update_cell(job, lookups, queue->workspace, second_pass);
    }
}

static void update_dense(sp_queue *queue, const sp_dense_update *jobs, size_t count)
{
    (void)queue;
    for (const sp_dense_update *job = jobs; count > 0; job++, count--) {
        const sp_cell *cell = &job->cell;
        const size_t stride = (size_t)cell->width + job->has_marks;
        for (uint32_t row = 0; row < cell->rows && cell->width > 0; row++) {
            const row_gradient gradient = {.dense = job->gradient + row * stride};
            if (job->square_sums)
                job->square_sums[row] = sum_of_squares(cell, &unscaled, row, &gradient);
            else if (!job->has_marks || gradient.dense[cell->width] != 0)
                update_row(cell, &job->rule, row, &gradient,
                           sum_of_squares(cell, &job->rule, row, &gradient));
        }
    }
}

void sp_use_reference_update(sp_device_ops *ops)
{
    ops->update_workspace = update_workspace;
    ops->update_rows = update_rows;
    ops->update_dense = update_dense;
}
