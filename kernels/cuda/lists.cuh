/* Reading lists of ids, and the rows of their bags. */
#ifndef SP_KERNELS_CUDA_LISTS_CUH
#define SP_KERNELS_CUDA_LISTS_CUH

#include "kernels/cuda/rows.cuh"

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
    return ((row < lookup.cell.rows) & (row != lookup.padding)) ? row : SP_NONE;
}

SP_DEVICE float scale_of(const float *scales, uint32_t bag)
{
    return scales ? __ldg(&scales[bag]) : 1;
}

/* 4 columns of a bag's values, as they lie. Whole promises that they are all there, and aligned. */
template <bool Whole = false>
SP_DEVICE Stored load_values(const void *row, shardplan_dtype dtype, Columns columns)
{
    if (dtype == SHARDPLAN_FP32)
        return load<Whole>(static_cast<const uint32_t *>(row), columns);
    const uint16_t *from = static_cast<const uint16_t *>(row) + columns.first;
    Stored stored = {};
    if (Whole || (columns.left >= 4 && is_aligned(from, 8))) {
        const uint2 four = __ldg(reinterpret_cast<const uint2 *>(from));
        memcpy(&stored, &four, sizeof four);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            stored.at[i / 2] |= i < columns.left ? uint32_t{__ldg(from + i)} << i % 2 * 16 : 0;
    }
    return stored;
}

SP_DEVICE Floats decode_values(shardplan_dtype dtype, const Stored &stored)
{
    return with_format(dtype,
                       [&](auto format) { return Piece<decltype(format), 4>::decode(stored); });
}

SP_DEVICE Floats values_of(const sp_bag_matrix &matrix, uint32_t bag, Columns columns)
{
    return decode_values(matrix.dtype,
                         load_values(sp_bag_values(&matrix, bag), matrix.dtype, columns));
}

SP_DEVICE void store_values(const sp_bag_matrix &matrix, uint32_t bag, Columns columns,
                            const Floats &values)
{
    void *row = sp_bag_values(&matrix, bag);
    if (matrix.dtype == SHARDPLAN_FP32)
        return store(static_cast<float *>(row), columns, values);
    uint16_t *to = static_cast<uint16_t *>(row) + columns.first;
    uint32_t halves[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        halves[i] = matrix.dtype == SHARDPLAN_FP16 ? Fp16::encode(values.at[i])
                                                   : Bf16::encode(values.at[i]);
    if (columns.left >= 4 && is_aligned(to, 8))
        return __stwb(reinterpret_cast<uint2 *>(to),
                      uint2{halves[0] | halves[1] << 16, halves[2] | halves[3] << 16});
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        if (i < columns.left)
            __stwb(to + i, static_cast<uint16_t>(halves[i]));
    }
}

SP_DEVICE uint32_t *winners_of(const sp_bag_matrix &matrix, uint32_t bag)
{
    return matrix.winners + bag * matrix.winner_stride;
}

} // namespace sp
#endif
