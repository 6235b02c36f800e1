/* Sums the gradient of each run of sorted ids that name one row. */
#ifndef SP_KERNELS_CPU_GRADIENTS_H
#define SP_KERNELS_CPU_GRADIENTS_H

#include "kernels/cpu/isa.h"
#include "kernels/cpu/sort.h"

/* Run k is ids starts[k] to starts[k + 1], and its sum goes to row k of out[runs][width]. Only the
 * last run may reach past its block. */
void SP_ISA(sp_sum_runs)(const sp_sorted_ids *sorted, size_t width, const uint32_t *starts,
                         size_t runs, float *out);

/* Sets a block's entry in block_sums, if one row fills it. sp_sum_runs() needs those. */
void SP_ISA(sp_sum_block)(const sp_sorted_ids *sorted, size_t width, uint32_t block);

/* Adds a panel of the plain gradients of ids `start` to `end` to sums[vectors]. */
SP_INLINE void sp_add_terms(size_t vectors, const sp_sorted_ids *sorted, size_t start, size_t end,
                            size_t column, size_t columns, sp_vector *sums)
{
    const size_t ahead = SP_MIN(6144 / (vectors * sizeof(sp_vector)), (size_t)48);
    for (size_t i = start; i < end; i++) {
        const sp_sorted_id later = sorted->ids[SP_MIN(i + ahead, (size_t)sorted->count - 1)];
        sp_prefetch_panel((const float *)sorted->terms[(uint32_t)later].gradient + column, vectors,
                          SHARDPLAN_FP32);
        const sp_term *term = &sorted->terms[(uint32_t)sorted->ids[i]];
        const float *gradient = (const float *)term->gradient + column;
        const sp_vector scale = sp_broadcast(term->scale);
        SP_EACH_VECTOR (v, vectors)
            sums[v] = sp_multiply_add(
                sp_load(gradient + v * SP_LANES, sp_panel_lanes(v, vectors, columns)), scale,
                sums[v]);
    }
}

static inline bool sp_one_row_fills(const sp_sorted_ids *sorted, uint32_t block)
{
    const size_t first = (size_t)block * SP_BLOCK_IDS, last = first + SP_BLOCK_IDS - 1;
    return last < sorted->count && sp_row_of(sorted->ids[first]) == sp_row_of(sorted->ids[last]);
}

#endif
