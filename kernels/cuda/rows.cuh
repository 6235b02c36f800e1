/* A thread's piece of a stored row: the one load and store of each dtype. */
#ifndef SP_KERNELS_CUDA_ROWS_CUH
#define SP_KERNELS_CUDA_ROWS_CUH

#include "kernels/cuda/columns.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace sp
{

struct Fp32 {
    using Bits = uint32_t;

    static SP_DEVICE float decode(uint32_t bits)
    {
        return __uint_as_float(bits);
    }

    static SP_DEVICE Bits encode(float value)
    {
        return __float_as_uint(value);
    }
};

struct Fp16 {
    using Bits = uint16_t;

    static SP_DEVICE float decode(uint32_t bits)
    {
        return __half2float(__ushort_as_half(static_cast<Bits>(bits)));
    }

    static SP_DEVICE Bits encode(float value)
    {
        return __half_as_ushort(__float2half_rn(value));
    }
};

struct Bf16 {
    using Bits = uint16_t;

    static SP_DEVICE float decode(uint32_t bits)
    {
        return __uint_as_float(bits << 16);
    }

    static SP_DEVICE Bits encode(float value)
    {
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    }
};

/* Gives use(format), for a float type. The pragma lets the host pass a function of its own. */
#pragma nv_exec_check_disable
template <class Function> SP_HOST_AND_DEVICE auto with_format(shardplan_dtype dtype, Function use)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        return use(Fp32{});
    case SHARDPLAN_FP16:
        return use(Fp16{});
    case SHARDPLAN_BF16:
        return use(Bf16{});
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        break;
    }
    __builtin_unreachable();
}

inline uint32_t value_bytes(shardplan_dtype dtype)
{
    return with_format(
        dtype, [](auto format) -> uint32_t { return sizeof(typename decltype(format)::Bits); });
}

/* Whether each row can be moved in aligned units of so many columns. */
inline bool has_units_of(const sp_cell &cell, uint32_t columns)
{
    const uint32_t bytes = columns * (sp_is_quantized(cell.dtype) ? 1 : value_bytes(cell.dtype));
    return cell.width % columns == 0 && cell.row_bytes % bytes == 0 &&
           is_aligned(cell.weights, bytes);
}

template <size_t Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

/* Columns as they were loaded. Decoding them is a step of its own, as it waits for the load. */
using Stored = Words;

/* 4 columns, which move Unit at a time. Each load has registers of its own, so none waits. */
template <class Format, uint32_t Unit> struct Piece {
    using Bits = typename Format::Bits;
    using Moved = Word<Unit * sizeof(Bits)>;
    static constexpr uint32_t words_per_unit = (sizeof(Moved) + 3) / 4;
    static constexpr uint32_t per_word = Unit / words_per_unit;

    char *first; /* of row 0 */
    uint32_t row_bytes, left;

    SP_DEVICE Piece(const sp_cell &cell, Columns columns)
        : first(static_cast<char *>(cell.weights) + columns.first * sizeof(Bits)),
          row_bytes(cell.row_bytes), left(columns.left)
    {
    }

    SP_DEVICE Moved *at(uint32_t row) const
    {
        return reinterpret_cast<Moved *>(first + uint64_t{row} * row_bytes);
    }

    template <bool ReadOnly> SP_DEVICE Stored load(uint32_t row) const
    {
        const Moved *from = at(row);
        Stored stored = {};
#pragma unroll
        for (uint32_t i = 0; i < 4 / Unit; i++) {
            if (i > 0 && i * Unit >= left)
                continue;
            const Moved moved = fetch<ReadOnly>(from + i);
            if constexpr (sizeof moved < 4)
                stored.at[i] = moved;
            else
                memcpy(&stored.at[i * words_per_unit], &moved, sizeof moved);
        }
        return stored;
    }

    static SP_DEVICE Floats decode(const Stored &stored)
    {
        Floats values;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            values.at[i] = Format::decode(stored.at[i / per_word] >> (i % per_word * 16));
        return values;
    }

    SP_DEVICE void store(uint32_t row, const Floats &values) const
    {
        Stored stored = {};
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            stored.at[i / per_word] |= uint32_t{Format::encode(values.at[i])}
                                       << (i % per_word * 16);
#pragma unroll
        for (uint32_t i = 0; i < 4 / Unit; i++) {
            Moved moved;
            memcpy(&moved, &stored.at[i * words_per_unit], sizeof moved);
            if (i == 0 || i * Unit < left)
                __stwb(at(row) + i, moved);
        }
    }
};

/* 4 columns of a quantized row, with its scale and bias. Whole promises has_units_of(cell, 4). */
template <bool IsInt4, bool Whole> struct QuantizedPiece {
    static constexpr shardplan_dtype dtype = IsInt4 ? SHARDPLAN_INT4 : SHARDPLAN_INT8;

    const char *first; /* of row 0 */
    uint32_t row_bytes, to_scaling;

    SP_DEVICE QuantizedPiece(const sp_cell &cell, Columns columns)
        : first(static_cast<char *>(cell.weights) + sp_wholes_bytes(dtype, columns.first)),
          row_bytes(cell.row_bytes),
          to_scaling(row_bytes - sp_scaling_bytes(dtype) - sp_wholes_bytes(dtype, columns.first))
    {
    }

    template <class T> static SP_DEVICE uint32_t read(const char *from)
    {
        if (Whole)
            return __ldg(reinterpret_cast<const T *>(from));
        uint32_t bits = 0;
#pragma unroll
        for (uint32_t i = 0; i < sizeof(T); i++)
            bits |= uint32_t{__ldg(reinterpret_cast<const uint8_t *>(from) + i)} << 8 * i;
        return bits;
    }

    /* Columns that the row lacks are read from its scale. */
    template <bool> SP_DEVICE Stored load(uint32_t row) const
    {
        const char *from = first + uint64_t{row} * row_bytes;
        if (IsInt4)
            return {{read<uint16_t>(from), read<uint32_t>(from + to_scaling)}};
        return {{read<uint32_t>(from), read<uint32_t>(from + to_scaling),
                 read<uint32_t>(from + to_scaling + 4)}};
    }

    static SP_DEVICE Floats decode(const Stored &stored)
    {
        constexpr uint32_t bits = IsInt4 ? 4 : 8;
        const float scale = IsInt4 ? Fp16::decode(stored.at[1]) : Fp32::decode(stored.at[1]);
        const float bias = IsInt4 ? Fp16::decode(stored.at[1] >> 16) : Fp32::decode(stored.at[2]);
        Floats values;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            values.at[i] = fmaf(static_cast<float>(stored.at[0] >> i * bits & ((1U << bits) - 1)),
                                scale, bias);
        return values;
    }
};

template <bool Whole, class Function>
SP_DEVICE void with_quantized_piece(const sp_cell &cell, Columns columns, Function use)
{
    if (cell.dtype == SHARDPLAN_INT4)
        use(QuantizedPiece<true, Whole>(cell, columns));
    else
        use(QuantizedPiece<false, Whole>(cell, columns));
}

/* 4 columns of a cell of any float type. Whole promises has_units_of(cell, 4). */
template <bool Whole> struct Quad {
    template <class Format> using Of = Piece<Format, Whole ? 4 : 1>;

    /* Calls use(load), where load(row) gives those columns. The dtype is settled once, outside the
     * caller's loop, as loads that met behind a branch each could wait for one another. */
    template <class Function>
    static SP_DEVICE void with_loader(const sp_cell &cell, Columns columns, Function use)
    {
        with_format(cell.dtype, [&](auto format) {
            const Of<decltype(format)> table(cell, columns);
            use([&](uint32_t row) { return table.template load<false>(row); });
        });
    }

    static SP_DEVICE Stored load(const sp_cell &cell, uint32_t row, Columns columns)
    {
        Stored stored;
        with_loader(cell, columns, [&](auto load_row) { stored = load_row(row); });
        return stored;
    }

    static SP_DEVICE Floats decode(const sp_cell &cell, const Stored &stored)
    {
        return with_format(cell.dtype,
                           [&](auto format) { return Of<decltype(format)>::decode(stored); });
    }

    static SP_DEVICE void store(const sp_cell &cell, uint32_t row, Columns columns,
                                const Floats &values)
    {
        with_format(cell.dtype,
                    [&](auto format) { Of<decltype(format)>(cell, columns).store(row, values); });
        if (columns.first == 0)
            mark(cell.changed, row);
    }
};

} // namespace sp
#endif
