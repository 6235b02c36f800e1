#include "kernels/cpu/descend.h"

#include "kernels/cpu/rules.h"

typedef struct {
    sp_cell cell;
    sp_rule rule;
    sp_sorted_visit visit;
    const uint32_t *rows, *starts;
    size_t runs;
} descent;

SP_INLINE float rowwise_rate(size_t vectors, const descent *d, size_t row, const sp_vector *sums)
{
    sp_vector squares = {0};
    SP_EACH_VECTOR (v, vectors)
        squares = sp_multiply_add(sums[v] * d->rule.scale, sums[v] * d->rule.scale, squares);
    return sp_rowwise_rate(&d->rule, &d->cell.state[0][row], sp_sum_lanes(squares));
}

/* Plain rows are whole vectors, and straddle no extra cache line. */
SP_INLINE void descend_panel(size_t vectors, shardplan_dtype dtype, bool plain, const descent *from)
{
    const descent d = *from; /* a copy, as the stores could alias it */
    const size_t width = plain ? vectors * SP_LANES : d.cell.width;
    const size_t element = sp_dtype_bytes(dtype), row_bytes = width * element;
    const size_t ahead = sp_rows_ahead(row_bytes);
    const bool is_sgd = d.rule.type == SHARDPLAN_SGD;
    const sp_vector sgd_step = sp_broadcast(-d.rule.rate * d.rule.scale);
    for (size_t run = 0; run < d.runs; run++) {
        const size_t later = d.rows[SP_MIN(run + ahead, d.runs - 1)];
        const char *later_row = sp_row_in(d.cell.weights, later, row_bytes);
        sp_prefetch_panel(later_row, vectors, element);
        if (!plain)
            sp_prefetch_line(later_row + row_bytes - 1);
        sp_prefetch_line(
            sp_bytes_after(d.visit.ids + d.starts[run], SP_BLOCK_IDS * sizeof(sp_sorted_id)));
        sp_vector sums[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors)
            sums[v] = (sp_vector){0};
        sp_add_terms(vectors, &d.visit, d.starts[run], d.starts[run + 1], 0, width, sums);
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

SP_INLINE void descend_stored(shardplan_dtype dtype, const descent *d)
{
    if (d->cell.width % SP_LANES == 0 && sp_has_aligned_rows(&d->cell)) {
        SP_FOR_PANEL(d->cell.width, descend_panel, dtype, true, d)
    } else {
        SP_FOR_PANEL(d->cell.width, descend_panel, dtype, false, d)
    }
}

size_t SP_ISA(sp_descend_runs)(const sp_visit *job, const sp_sorted_visit *visit,
                               const uint32_t *rows, const uint32_t *starts, size_t runs)
{
    const shardplan_optimizer_type type = job->rule.type;
    if (job->action != SP_VISIT_UPDATE || job->row_sums || visit->winners || runs == 0 ||
        (type != SHARDPLAN_SGD && type != SHARDPLAN_ROWWISE_ADAGRAD) ||
        sp_panel_columns(job->cell.width) < job->cell.width)
        return 0;
    runs -= starts[runs] - starts[runs - 1] >= SP_BLOCK_IDS;
    const descent d = {job->cell, job->rule, *visit, rows, starts, runs};
    SP_FOR_DTYPE(job->cell.dtype, descend_stored, &d)
    return runs;
}
