/* The gradients of the ids' weights: each id's row dotted with its bag's gradient. */
#include "kernels/cuda/lists.cuh"

namespace sp
{
namespace
{

struct Dots {
    sp_lookup lookup;
    bool is_whole; /* its rows move 4 columns at a time */
};

template <bool Whole>
SP_DEVICE void dot_rows(const sp_lookup &lookup, const Team &team, uint32_t first)
{
    const sp_list &list = lookup.list;
    uint32_t rows[in_flight], bags[in_flight];
    float sums[in_flight] = {};
#pragma unroll
    for (int k = 0; k < in_flight; k++) {
        const uint32_t index = SP_MIN(first + k, list.count - 1);
        rows[k] = row_of(lookup, __ldg(&list.ids[index]));
        if (k == 0 || !list.offsets || index >= __ldg(&list.offsets[bags[k - 1] + 1]))
            bags[k] = list.offsets ? piece_of(list.offsets, list.bags, index) : index;
        else
            bags[k] = bags[k - 1];
    }
    team.for_columns(lookup.cell.width, [&](Columns columns) {
        const auto take = [&](auto table) {
            Stored stored[in_flight] = {};
#pragma unroll
            for (int k = 0; k < in_flight; k++) {
                if (rows[k] != SP_NONE)
                    stored[k] = table.template load<true>(rows[k]);
            }
#pragma unroll
            for (int k = 0; k < in_flight; k++)
                sums[k] += dot(table.decode(stored[k]), values_of(lookup.matrix, bags[k], columns));
        };
        if (sp_is_quantized(lookup.cell.dtype))
            with_quantized_piece<Whole>(lookup.cell, columns, take);
        else
            with_format(lookup.cell.dtype, [&](auto format) {
                take(Piece < decltype(format), Whole ? 4 : 1 > (lookup.cell, columns));
            });
    });
#pragma unroll
    for (int k = 0; k < in_flight; k++) {
        const float sum = rows[k] == SP_NONE ? 0 : team.sum(sums[k]);
        if (team.lane == 0 && first + k < list.count)
            lookup.id_values[first + k] = sum;
    }
}

/* A team per in_flight ids, whichever bags they are in. */
__global__ void weight_gradients_kernel(Grid grid, const Dots *jobs)
{
    const Share share = grid.share();
    const Dots job = jobs[share.job];
    const Team team(team_size(job.lookup.cell.width));
    const uint64_t first = share.thread() / team.size * in_flight;
    if (first >= job.lookup.list.count)
        return;
    if (job.is_whole)
        dot_rows<true>(job.lookup, team, first);
    else
        dot_rows<false>(job.lookup, team, first);
}

void weight_gradients(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    run_jobs(queue, weight_gradients_kernel, {count}, [&](Dots &job) -> uint64_t {
        const sp_lookup &lookup = *lookups++;
        if (!lookup.id_values)
            return 0;
        job = {lookup, has_units_of(lookup.cell, 4)};
        return blocks_for(sp_divide_up(lookup.list.count, in_flight) *
                          team_size(lookup.cell.width));
    });
}

} // namespace
} // namespace sp

void sp_use_cuda_weight_gradients(sp_device_ops *ops)
{
    ops->weight_gradients = sp::weight_gradients;
}
