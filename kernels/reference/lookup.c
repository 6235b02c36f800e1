/* Pooling and combining bags, and their reverses, one element at a time. */
#include "kernels/reference/kernels.h"

typedef struct {
    float value;
    uint32_t winner;
} element;

static const element nothing = {0, SP_NONE};

static element read_element(const sp_bag_matrix *matrix, uint32_t bag, uint32_t column)
{
    return (element){sp_reference_value(matrix, bag, column),
                     matrix->winners ? *sp_reference_winner(matrix, bag, column) : 0};
}

static void write_element(const sp_bag_matrix *matrix, uint32_t bag, uint32_t column,
                          element result, bool with_winner)
{
    sp_reference_store(sp_bag_values(matrix, bag), matrix->dtype, column, result.value);
    if (with_winner && matrix->winners)
        *sp_reference_winner(matrix, bag, column) = result.winner;
}

static element scaled(element result, const float *scales, uint32_t bag)
{
    return (element){scales ? result.value * scales[bag] : result.value, result.winner};
}

static element pool_element(const sp_lookup *lookup, uint32_t bag, uint32_t column)
{
    const sp_list *list = &lookup->list;
    const uint32_t end = sp_reference_start(list->offsets, bag + 1);
    element result = nothing;
    for (uint32_t i = sp_reference_start(list->offsets, bag); i < end; i++) {
        const uint32_t row = sp_reference_row(lookup, i);
        if (row == SP_NONE)
            continue;
        const float value = sp_reference_weight(&lookup->cell, row, column);
        if (!lookup->is_max)
            result.value += list->weights ? list->weights[i] * value : value;
        else if (result.winner == SP_NONE || sp_exceeds(value, result.value))
            result = (element){value, sp_reference_position(list, i)};
    }
    return scaled(result, lookup->scales, bag);
}

static void pool(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    (void)queue;
    for (const sp_lookup *lookup = lookups; count > 0; lookup++, count--) {
        for (uint32_t bag = 0; bag < lookup->list.bags; bag++) {
            for (uint32_t column = 0; column < lookup->cell.width; column++)
                write_element(&lookup->matrix, bag, column, pool_element(lookup, bag, column),
                              lookup->is_max);
        }
    }
}

static uint32_t pick_count(const sp_merge *job, uint32_t bag)
{
    if (!job->picks)
        return job->parts;
    return sp_reference_start(job->offsets, bag + 1) - sp_reference_start(job->offsets, bag);
}

static sp_pick pick_at(const sp_merge *job, uint32_t bag, uint32_t index)
{
    if (!job->picks)
        return (sp_pick){index, bag};
    return job->picks[sp_reference_start(job->offsets, bag) + index];
}

static bool beats(element part, element best)
{
    return part.winner != SP_NONE &&
           (best.winner == SP_NONE || sp_exceeds(part.value, best.value) ||
            (!sp_exceeds(best.value, part.value) && part.winner < best.winner));
}

static element combine_element(const sp_merge *job, const sp_bag_matrix *parts, uint32_t bag,
                               uint32_t column)
{
    element result = nothing;
    for (uint32_t i = 0; i < pick_count(job, bag); i++) {
        const sp_pick pick = pick_at(job, bag, i);
        if (pick.slot == SP_NONE)
            continue;
        const element part = read_element(&parts[job->first_part + pick.band], pick.slot, column);
        if (!job->is_max)
            result.value += part.value;
        else if (beats(part, result))
            result = part;
    }
    return scaled(result, job->scales, bag);
}

static void combine(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                    size_t part_count)
{
    (void)queue;
    (void)part_count;
    for (const sp_merge *job = jobs; count > 0; job++, count--) {
        for (uint32_t bag = 0; bag < job->bags; bag++) {
            for (uint32_t column = 0; column < job->width; column++)
                write_element(&job->whole, bag, column, combine_element(job, parts, bag, column),
                              job->is_max);
        }
    }
}

static void spread_element(const sp_merge *job, const sp_bag_matrix *parts, uint32_t bag,
                           uint32_t column)
{
    const element whole = scaled(read_element(&job->whole, bag, column), job->scales, bag);
    for (uint32_t i = 0; i < pick_count(job, bag); i++) {
        const sp_pick pick = pick_at(job, bag, i);
        if (pick.slot != SP_NONE)
            write_element(&parts[job->first_part + pick.band], pick.slot, column, whole,
                          job->whole.winners != NULL);
    }
}

static void spread(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                   size_t part_count)
{
    (void)queue;
    (void)part_count;
    for (const sp_merge *job = jobs; count > 0; job++, count--) {
        for (uint32_t bag = 0; bag < job->bags; bag++) {
            for (uint32_t column = 0; column < job->width; column++)
                spread_element(job, parts, bag, column);
        }
    }
}

static float weight_gradient(const sp_lookup *lookup, uint32_t bag, uint32_t index)
{
    const uint32_t row = sp_reference_row(lookup, index);
    float sum = 0;
    for (uint32_t column = 0; row != SP_NONE && column < lookup->cell.width; column++)
        sum += sp_reference_weight(&lookup->cell, row, column) *
               sp_reference_value(&lookup->matrix, bag, column);
    return sum;
}

static void weight_gradients(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    (void)queue;
    for (const sp_lookup *lookup = lookups; count > 0; lookup++, count--) {
        for (uint32_t bag = 0; lookup->id_values && bag < lookup->list.bags; bag++) {
            const uint32_t end = sp_reference_start(lookup->list.offsets, bag + 1);
            for (uint32_t i = sp_reference_start(lookup->list.offsets, bag); i < end; i++)
                lookup->id_values[i] = weight_gradient(lookup, bag, i);
        }
    }
}

void sp_use_reference_lookup(sp_device_ops *ops)
{
    ops->pool = pool;
    ops->combine = combine;
    ops->spread = spread;
    ops->weight_gradients = weight_gradients;
}
