/* Reading lists of ids, and the rows of their bags. */
#ifndef SP_KERNELS_CUDA_LISTS_CUH
#define SP_KERNELS_CUDA_LISTS_CUH

#include "kernels/cuda/columns.cuh"

namespace sp
{

SP_DEVICE uint32_t bag_start(const uint32_t *offsets, uint32_t bag)
{
    return offsets ? __ldg(&offsets[bag]) : bag;
}

SP_DEVICE uint32_t position_of(const sp_list &list, uint32_t index)
{
    return list.positions ? __ldg(&list.positions[index]) : index;
}

/* The cell's row that an id names, or SP_NONE if it takes no part. */
SP_DEVICE uint32_t row_of(const sp_lookup &lookup, uint32_t id)
{
    const uint32_t row = id - lookup.first_row;
    return (row < lookup.cell.rows) & (row != lookup.padding) ? row : SP_NONE;
}

SP_DEVICE float scale_of(const float *scales, uint32_t bag)
{
    return scales ? __ldg(&scales[bag]) : 1;
}

SP_DEVICE float *values_of(const sp_bag_matrix &matrix, uint32_t bag)
{
    return matrix.values + bag * matrix.stride;
}

SP_DEVICE uint32_t *winners_of(const sp_bag_matrix &matrix, uint32_t bag)
{
    return matrix.winners + bag * matrix.winner_stride;
}

} // namespace sp
#endif
