#include "kernels/cpu/rules.h"

#include "kernels/cpu/marks.h"

#include "base/random.h"

SP_INLINE sp_vector g_at(const sp_cell *cell, const sp_rule *rule, size_t row, size_t column,
                         const float *gradient, unsigned lanes)
{
    const sp_vector g = sp_load(gradient + column, lanes) * rule->scale;
    if (rule->decay == 0)
        return g;
    return sp_multiply_add(sp_load_stored(sp_row(cell, row), cell->dtype, column, lanes),
                           sp_broadcast(rule->decay), g);
}

SP_INLINE float sum_of_squares(const sp_cell *cell, const sp_rule *rule, size_t row,
                               const float *gradient)
{
    sp_vector sum = {0};
    for (size_t c = 0; c < cell->width; c += SP_LANES) {
        const sp_vector g = g_at(cell, rule, row, c, gradient, sp_lanes_at(c, cell->width));
        sum = sp_multiply_add(g, g, sum);
    }
    return sp_sum_lanes(sum);
}

float SP_ISA(sp_sum_of_squares)(const sp_cell *cell, const sp_rule *rule, uint32_t row,
                                const float *gradient)
{
    return rule ? sum_of_squares(cell, rule, row, gradient)
                : sum_of_squares(cell, &(sp_rule){.scale = 1}, row, gradient);
}

static sp_vector round_at_random(sp_vector w, bool is_fp16, uint64_t row_key, uint32_t column)
{
    float values[SP_LANES];
    sp_store(values, w, SP_LANES);
#pragma omp simd
    for (uint32_t lane = 0; lane < SP_LANES; lane++)
        values[lane] =
            sp_round_at_random(values[lane], is_fp16, sp_rounding_bits(row_key, column + lane));
    return sp_load(values, SP_LANES);
}

SP_INLINE void prefetch_row(const sp_cell *cell, shardplan_optimizer_type type, size_t row)
{
    sp_prefetch(sp_row(cell, row), cell->row_bytes);
    const sp_state_shape shape = sp_state_shape_of(type);
    for (int s = 0; s < shape.element_states; s++)
        sp_prefetch(cell->state[s] + row * cell->width, cell->width * sizeof(float));
    if (shape.has_row_state)
        sp_prefetch_line(cell->state[shape.element_states] + row);
}

void SP_ISA(sp_prefetch_row)(const sp_cell *cell, const sp_rule *rule, uint32_t row)
{
    prefetch_row(cell, rule->type, row);
}

/* Updates the state at element `at`, and gives what the rate multiplies. */
SP_INLINE sp_vector direction(shardplan_optimizer_type type, const sp_cell *cell,
                              const sp_rule *rule, size_t at, sp_vector g, unsigned lanes)
{
    switch (type) {
    case SHARDPLAN_NO_OPTIMIZER:
    case SHARDPLAN_SGD:
    case SHARDPLAN_ROWWISE_ADAGRAD:
        break;
    case SHARDPLAN_ADAGRAD: {
        const sp_vector sum = sp_multiply_add(g, g, sp_load(cell->state[0] + at, lanes));
        sp_store(cell->state[0] + at, sum, lanes);
        return g / (sp_square_root(sum) + rule->eps);
    }
    case SHARDPLAN_ROWWISE_ADAM: {
        sp_vector m = sp_load(cell->state[0] + at, lanes);
        m += (g - m) * rule->decay1;
        sp_store(cell->state[0] + at, m, lanes);
        return m;
    }
    case SHARDPLAN_ADAM: {
        sp_vector m = sp_load(cell->state[0] + at, lanes), v = sp_load(cell->state[1] + at, lanes);
        m += (g - m) * rule->decay1;
        v += (g * g - v) * rule->decay2;
        sp_store(cell->state[0] + at, m, lanes);
        sp_store(cell->state[1] + at, v, lanes);
        return m / (sp_square_root(v) + rule->eps);
    }
    }
    return g;
}

SP_INLINE void update_vector(shardplan_optimizer_type type, const sp_cell *cell,
                             const sp_rule *rule, size_t row, size_t column, const float *gradient,
                             float rate, unsigned lanes)
{
    const sp_vector g = g_at(cell, rule, row, column, gradient, lanes);
    sp_vector w = sp_load_stored(sp_row(cell, row), cell->dtype, column, lanes);
    const sp_vector step = direction(type, cell, rule, row * cell->width + column, g, lanes);
    if (rule->shrink != 0)
        w = sp_multiply_add(w, sp_broadcast(-rule->shrink), w);
    w = sp_multiply_add(step, sp_broadcast(-rate), w);
    if (cell->dtype != SHARDPLAN_FP32 && rule->rounding_key)
        w = round_at_random(w, cell->dtype == SHARDPLAN_FP16, sp_row_rounding_key(rule, row),
                            (uint32_t)((size_t)rule->first_column + column));
    sp_store_stored(sp_row(cell, row), cell->dtype, column, w, lanes);
}

SP_INLINE void apply(shardplan_dtype dtype, shardplan_optimizer_type type, const sp_cell *to,
                     const sp_rule *by, const sp_row_batch *rows)
{
    /* Copies, as the stores could alias them. */
    sp_cell cell = *to;
    const sp_rule rule = *by;
    const sp_row_batch batch = *rows;
    cell.dtype = dtype;
    const size_t ahead = sp_rows_ahead(cell.row_bytes), whole = cell.width / SP_LANES * SP_LANES;
    for (size_t k = 0; k < batch.count; k++) {
        const size_t row = batch.rows[k];
        const float *gradient = batch.gradients + k * batch.stride;
        if (k + ahead < batch.known)
            prefetch_row(&cell, type, batch.rows[k + ahead]);
        float rate = rule.rate;
        if (sp_state_shape_of(type).has_row_state) {
            const float squares =
                batch.squares ? batch.squares[k] : sum_of_squares(&cell, &rule, row, gradient);
            rate = sp_rowwise_rate(
                type, &rule, &cell.state[sp_state_shape_of(type).element_states][row], squares);
        }
        for (size_t c = 0; c < whole; c += SP_LANES)
            update_vector(type, &cell, &rule, row, c, gradient, rate, SP_LANES);
        if (whole < cell.width)
            update_vector(type, &cell, &rule, row, whole, gradient, rate, cell.width % SP_LANES);
    }
}

SP_INLINE void apply_to_stored(shardplan_dtype dtype, const sp_cell *cell, const sp_rule *rule,
                               const sp_row_batch *batch)
{
    switch (rule->type) {
    case SHARDPLAN_NO_OPTIMIZER:
        break;
    case SHARDPLAN_SGD:
        apply(dtype, SHARDPLAN_SGD, cell, rule, batch);
        break;
    case SHARDPLAN_ADAGRAD:
        apply(dtype, SHARDPLAN_ADAGRAD, cell, rule, batch);
        break;
    case SHARDPLAN_ROWWISE_ADAGRAD:
        apply(dtype, SHARDPLAN_ROWWISE_ADAGRAD, cell, rule, batch);
        break;
    case SHARDPLAN_ADAM:
        apply(dtype, SHARDPLAN_ADAM, cell, rule, batch);
        break;
    case SHARDPLAN_ROWWISE_ADAM:
        apply(dtype, SHARDPLAN_ROWWISE_ADAM, cell, rule, batch);
    }
}

void SP_ISA(sp_apply_rule)(const sp_cell *cell, const sp_rule *rule, const sp_row_batch *batch){
    SP_FOR_FLOAT_TYPE(cell->dtype, apply_to_stored, cell, rule, batch)}

SP_INLINE float measure_row(const sp_cell *cell, uint32_t row, float norm_type)
{
    sp_vector total = {0};
    for (size_t c = 0; c < cell->width; c += SP_LANES) {
        const unsigned lanes = sp_lanes_at(c, cell->width);
        const sp_vector w = sp_load_stored(sp_row(cell, row), cell->dtype, c, lanes);
        sp_vector size = (sp_vector)((sp_bit_vector)w & 0x7fffffffU);
        if (isinf(norm_type)) {
            total = sp_select((size > total) | sp_is_nan(size), size, total);
            continue;
        }
        for (unsigned lane = 0; norm_type != 1 && norm_type != 2 && lane < lanes; lane++)
            size[lane] = powf(size[lane], norm_type);
        total += norm_type == 2 ? size * size : size;
    }
    if (!isinf(norm_type))
        return sp_sum_lanes(total);
    float largest = 0;
    for (unsigned lane = 0; lane < SP_LANES; lane++)
        largest = sp_greater(largest, total[lane]);
    return largest;
}

float SP_ISA(sp_measure_row)(const sp_cell *cell, uint32_t row, float norm_type)
{
    /* The usual norm gets code of its own, without the others' branches. */
    return norm_type == 2 ? measure_row(cell, row, 2) : measure_row(cell, row, norm_type);
}

void SP_ISA(sp_limit_row)(const sp_cell *cell, uint32_t row, float measure, float norm_type,
                          float max_norm)
{
    float norm = norm_type == 2 ? sqrtf(measure) : measure;
    if (norm_type != 1 && norm_type != 2 && !isinf(norm_type))
        norm = powf(measure, 1 / norm_type);
    const float factor = max_norm / (norm + 1e-7F);
    if (norm > max_norm && cell->changed)
        sp_mark(cell->changed, row, true);
    for (size_t c = 0; norm > max_norm && c < cell->width; c += SP_LANES) {
        const unsigned lanes = sp_lanes_at(c, cell->width);
        sp_store_stored(sp_row(cell, row), cell->dtype, c,
                        sp_load_stored(sp_row(cell, row), cell->dtype, c, lanes) * factor, lanes);
    }
}
