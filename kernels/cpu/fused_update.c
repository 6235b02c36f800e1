#include "kernels/cpu/fused_update.h"

#include "kernels/cpu/rules.h"

typedef struct {
    sp_cell cell;
    sp_rule rule;
    sp_sorted_ids sorted;
    const uint32_t *rows, *starts;
    size_t runs;
    float *square_sums;
} fused_update;

SP_INLINE float rowwise_rate(size_t vectors, const fused_update *d, size_t row,
                             const sp_vector *sums)
{
    sp_vector squares = {0};
    SP_EACH_VECTOR (v, vectors)
        squares = sp_multiply_add(sums[v] * d->rule.scale, sums[v] * d->rule.scale, squares);
    return sp_rowwise_rate(SHARDPLAN_ROWWISE_ADAGRAD, &d->rule, &d->cell.state[0][row],
                           sp_sum_lanes(squares));
}

/* Plain rows are whole vectors and nothing else, and straddle no extra cache line. */
SP_INLINE void update_panel(size_t vectors, shardplan_dtype dtype, bool plain,
                            const fused_update *from)
{
    const fused_update d = *from; /* a copy, as the stores could alias it */
    const size_t width = plain ? vectors * SP_LANES : d.cell.width;
    const size_t row_bytes = plain ? sp_values_bytes(dtype, width) : d.cell.row_bytes;
    const size_t ahead = sp_rows_ahead(row_bytes);
    const bool is_sgd = !sp_state_shape_of(d.rule.type).has_row_state;
    const sp_vector sgd_step = sp_broadcast(-d.rule.rate * d.rule.scale);
    for (size_t run = 0; run < d.runs; run++) {
        const size_t later = d.rows[SP_MIN(run + ahead, d.runs - 1)];
        const char *later_row = sp_row_in(d.cell.weights, later, row_bytes);
        sp_prefetch_panel(later_row, vectors, dtype);
        if (!plain)
            sp_prefetch_line(later_row + row_bytes - 1);
        sp_prefetch_line(
            sp_bytes_after(d.sorted.ids + d.starts[run], SP_BLOCK_IDS * sizeof(sp_sorted_id)));
        if (d.cell.changed) /* it is marked after the block */
            sp_prefetch_line(&d.cell.changed[d.rows[run] / 32]);
        sp_vector sums[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors)
            sums[v] = (sp_vector){0};
        sp_add_terms(vectors, &d.sorted, d.starts[run], d.starts[run + 1], 0, width, sums);
        sp_vector step = sgd_step;
        if (!is_sgd) {
            sp_prefetch_line(&d.cell.state[0][later]);
            step = sp_broadcast(-rowwise_rate(vectors, &d, d.rows[run], sums) * d.rule.scale);
        }
        char *row = sp_row_in(d.cell.weights, d.rows[run], row_bytes);
        SP_EACH_VECTOR (v, vectors) {
            const unsigned lanes = sp_panel_lanes(v, vectors, width);
            const sp_vector w = sp_load_stored(row, dtype, v * SP_LANES, lanes);
            sp_store_stored(row, dtype, v * SP_LANES, sp_multiply_add(sums[v], step, w), lanes);
        }
    }
}

SP_INLINE void measure_panel(size_t vectors, const fused_update *from)
{
    const fused_update d = *from;
    for (size_t run = 0; run < d.runs; run++) {
        sp_vector sums[SP_PANEL_VECTORS], squares = {0};
        SP_EACH_VECTOR (v, vectors)
            sums[v] = (sp_vector){0};
        sp_add_terms(vectors, &d.sorted, d.starts[run], d.starts[run + 1], 0, d.cell.width, sums);
        SP_EACH_VECTOR (v, vectors)
            squares = sp_multiply_add(sums[v], sums[v], squares);
        d.square_sums[d.starts[run] / SP_MEASURED_IDS] += sp_sum_lanes(squares);
    }
}

SP_INLINE void update_stored(shardplan_dtype dtype, const fused_update *d)
{
    if (d->cell.width % SP_LANES == 0 && sp_has_aligned_rows(&d->cell) &&
        d->cell.row_bytes == sp_values_bytes(dtype, d->cell.width)) {
        SP_FOR_PANEL(d->cell.width, update_panel, dtype, true, d)
    } else {
        SP_FOR_PANEL(d->cell.width, update_panel, dtype, false, d)
    }
}

size_t SP_ISA(sp_fused_update)(const sp_row_update *job, const sp_sorted_ids *sorted,
                               const uint32_t *rows, const uint32_t *starts, size_t runs)
{
    const bool updates = job->action == SP_APPLY_RULE && !job->row_sums && job->rule.decay == 0 &&
                         job->rule.shrink == 0 && !job->rule.rounding_key &&
                         sp_state_shape_of(job->rule.type).element_states == 0;
    if (!(updates || job->action == SP_MEASURE) || !sorted->is_plain || runs == 0 ||
        sp_panel_columns(job->cell.width) < job->cell.width)
        return 0;
    runs -= starts[runs] - starts[runs - 1] >= SP_BLOCK_IDS;
    const fused_update d = {job->cell, job->rule, *sorted, rows, starts, runs, job->square_sums};
    if (updates) {
        SP_FOR_FLOAT_TYPE(job->cell.dtype, update_stored, &d)
    } else {
        SP_FOR_PANEL(job->cell.width, measure_panel, &d)
    }
    return runs;
}
