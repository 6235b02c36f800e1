/* max_norm: scales each named row whose norm is too large. */
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/sorted.cuh"

#include <math.h>

namespace sp
{
namespace
{

template <bool Whole>
SP_DEVICE Floats weights_of(const sp_cell &cell, uint32_t row, Columns columns)
{
    return Quad<Whole>::decode(cell, Quad<Whole>::load(cell, row, columns));
}

/* The norm of this cell's part of a row, before the root is taken. */
template <bool Whole>
SP_DEVICE float sum_of_powers(const sp_row_update &job, const Team &team, uint32_t row)
{
    const float p = job.norm_type;
    const auto join = [=](float a, float b) { return p == INFINITY ? sp_greater(a, b) : a + b; };
    float sum = 0;
    team.for_columns(job.cell.width, [&](Columns columns) {
        const Floats weights = weights_of<Whole>(job.cell, row, columns);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float size = fabsf(weights.at[i]);
            sum = join(sum, p == 2 ? size * size : p == 1 || p == INFINITY ? size : powf(size, p));
        }
    });
    return team.reduce(sum, join);
}

template <bool Whole>
SP_DEVICE void limit_norm(const sp_row_update &job, const Team &team, uint32_t row, float powers)
{
    const float p = job.norm_type;
    const float norm = p == 2                    ? sqrtf(powers)
                       : p == 1 || p == INFINITY ? powers
                                                 : powf(powers, 1 / p);
    if (!(norm > job.max_norm))
        return;
    const float scale = job.max_norm / (norm + 1e-7F);
    team.for_columns(job.cell.width, [&](Columns columns) {
        Quad<Whole>::store(job.cell, row, columns,
                           times(weights_of<Whole>(job.cell, row, columns), scale));
    });
}

/* A team takes the rows whose last id belongs to one of its threads. */
template <bool Whole>
SP_DEVICE void renorm_tile(const SortedIds &ids, uint32_t tile, bool second_pass)
{
    const sp_row_update &job = ids.update.job;
    const Team team(team_size(job.cell.width));
    const uint32_t first = tile + threadIdx.x - team.lane;
#pragma unroll 1
    for (uint32_t index = first; index < first + team.size; index++) {
        const uint32_t row = ids.row(index);
        if (row == ids.row(index + 1))
            continue;
        const float powers =
            second_pass ? *ids.row_sum(index, row) : sum_of_powers<Whole>(job, team, row);
        if (second_pass || !job.row_sums)
            limit_norm<Whole>(job, team, row, powers);
        else if (team.lane == 0)
            *ids.row_sum(index, row) = powers;
    }
}

SP_SHARED_INLINE bool is_due(const Update &update, bool second_pass)
{
    return update.job.action == SP_RENORM && (!second_pass || update.job.row_sums);
}

__global__ void renorm_kernel(Grid grid, Updates all, bool second_pass)
{
    const Share share = grid.share();
    const Update update = all.updates[share.job];
    if (!is_due(update, second_pass))
        return;
    if (update.is_whole)
        renorm_tile<true>({all, update}, share.block * block_threads, second_pass);
    else
        renorm_tile<false>({all, update}, share.block * block_threads, second_pass);
}

} // namespace

void launch_renorms(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Update> &updates, const Updates &all, bool second_pass)
{
    for (size_t j = 0; j < updates.count; j++) {
        if (is_due(updates.host[j], second_pass))
            return tiles.launch(queue, upload, renorm_kernel, all, second_pass);
    }
}

} // namespace sp
