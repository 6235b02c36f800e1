#include "kernels/cpu/gradients.h"

typedef struct {
    const sp_sorted_ids *sorted;
    const uint32_t *starts;
    size_t runs, width;
    float *out;
    bool resumes; /* add to what `out` holds */
} run_sums;

SP_INLINE void sum_panel(size_t vectors, const run_sums *from, size_t column, size_t columns)
{
    const run_sums r = *from; /* copies, as the stores could alias them */
    const sp_sorted_ids sorted = *r.sorted;
    for (size_t run = 0; run < r.runs; run++) {
        float *out = r.out + run * r.width + column;
        sp_vector sums[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors)
            sums[v] = r.resumes ? sp_load(out + v * SP_LANES, sp_panel_lanes(v, vectors, columns))
                                : (sp_vector){0};
        sp_add_terms(vectors, &sorted, r.starts[run], r.starts[run + 1], column, columns, sums);
        SP_EACH_VECTOR (v, vectors)
            sp_store(out + v * SP_LANES, sums[v], sp_panel_lanes(v, vectors, columns));
    }
}

/* NULL unless the term is of a max. */
SP_INLINE const uint32_t *winners_of(const sp_sorted_ids *sorted, uint32_t term)
{
    const sp_lookup *lookup = &sorted->lookups[sorted->terms[term].lookup];
    if (!lookup->is_max)
        return NULL;
    return lookup->matrix.winners + sorted->max_terms[term].bag * lookup->matrix.winner_stride;
}

/* For max, an id's gradient counts in the columns that it won. */
SP_INLINE void add_term(shardplan_dtype dtype, const run_sums *r, uint32_t index, uint32_t later,
                        float *out)
{
    const sp_term term = r->sorted->terms[index];
    const uint32_t *winners = winners_of(r->sorted, index);
    const uint32_t *later_winners = winners ? winners_of(r->sorted, later) : NULL;
    const uint32_t position = winners ? r->sorted->max_terms[index].position : 0;
    const size_t width = r->width;
    sp_prefetch(r->sorted->terms[later].gradient, sp_values_bytes(dtype, width));
    if (later_winners)
        sp_prefetch(later_winners, width * sizeof *winners);
    for (size_t c = 0; c < width; c += SP_LANES) {
        const unsigned lanes = sp_lanes_at(c, width);
        sp_vector g = sp_load_stored(term.gradient, dtype, c, lanes);
        if (winners)
            g = sp_select((sp_bit_vector)sp_load(winners + c, lanes) == position, g,
                          (sp_vector){0});
        sp_store(out + c, sp_multiply_add(g, sp_broadcast(term.scale), sp_load(out + c, lanes)),
                 lanes);
    }
}

static void sum_any_terms(const run_sums *r)
{
    const sp_sorted_ids *sorted = r->sorted;
    const size_t ahead = sp_rows_ahead(2 * r->width * sizeof(float));
    if (!r->resumes)
        memset(r->out, 0, r->runs * r->width * sizeof(float));
    for (size_t run = 0; run < r->runs; run++) {
        for (size_t i = r->starts[run]; i < r->starts[run + 1]; i++) {
            const uint32_t term = (uint32_t)sorted->ids[i];
            const uint32_t later =
                (uint32_t)sorted->ids[SP_MIN(i + ahead, (size_t)sorted->count - 1)];
            SP_FOR_FLOAT_TYPE(sorted->lookups[sorted->terms[term].lookup].matrix.dtype, add_term, r,
                              term, later, r->out + run * r->width)
        }
    }
}

static void sum_terms(const run_sums *r)
{
    if (!r->sorted->is_plain) {
        sum_any_terms(r);
        return;
    }
    for (size_t column = 0, columns; column < r->width; column += columns) {
        columns = sp_panel_columns(r->width - column);
        SP_FOR_PANEL(columns, sum_panel, r, column, columns)
    }
}

static void sum_long_run(const sp_sorted_ids *sorted, size_t width, uint32_t start, uint32_t end,
                         float *out)
{
    memset(out, 0, width * sizeof *out);
    while (start < end) {
        const uint32_t block = start / SP_BLOCK_IDS;
        const uint32_t bounds[] = {start, SP_MIN((block + 1) * SP_BLOCK_IDS, end)};
        if (bounds[1] - bounds[0] == SP_BLOCK_IDS) {
            const float *sum = sorted->block_sums + block * width;
#pragma omp simd
            for (size_t c = 0; c < width; c++)
                out[c] += sum[c];
        } else {
            sum_terms(&(run_sums){sorted, bounds, 1, width, out, true});
        }
        start = bounds[1];
    }
}

void SP_ISA(sp_sum_runs)(const sp_sorted_ids *sorted, size_t width, const uint32_t *starts,
                         size_t runs, float *out)
{
    if (starts[runs] - starts[runs - 1] >= SP_BLOCK_IDS) {
        runs--;
        sum_long_run(sorted, width, starts[runs], starts[runs + 1], out + runs * width);
    }
    sum_terms(&(run_sums){sorted, starts, runs, width, out, false});
}

void SP_ISA(sp_sum_block)(const sp_sorted_ids *sorted, size_t width, uint32_t block)
{
    const uint32_t bounds[] = {block * SP_BLOCK_IDS, (block + 1) * SP_BLOCK_IDS};
    if (sp_one_row_fills(sorted, block))
        sum_terms(&(run_sums){sorted, bounds, 1, width, sorted->block_sums + block * width, false});
}
