/* A thread's few columns of a row of floats, and the teams of threads that share a row. */
#ifndef SP_KERNELS_CUDA_COLUMNS_CUH
#define SP_KERNELS_CUDA_COLUMNS_CUH

#include "kernels/cuda/launch.cuh"

namespace sp
{

/* The loads that a thread starts before it uses the first, where no constant is tuned for it. */
constexpr int in_flight = 4;

/* Loops over one are unrolled, which keeps it in registers. */
template <class T> struct alignas(16) Four {
    T at[4];
};
using Floats = Four<float>;
using Words = Four<uint32_t>;

SP_SHARED_INLINE bool is_aligned(const void *address, size_t bytes)
{
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/* `changed` is NULL, or has a bit for each row. Nothing waits for the result. */
SP_DEVICE void mark(uint32_t *changed, uint32_t row)
{
    if (changed)
        atomicOr(&changed[row / 32], 1U << row % 32);
}

/* The columns from `first` on, of which the row has `left`: perhaps more than a thread takes. */
struct Columns {
    uint32_t first, left;
};

SP_DEVICE Columns columns_from(uint32_t first, uint32_t width)
{
    return {first, first < width ? width - first : 0};
}

/* ReadOnly promises that the kernel does not write there. What it does write is read once, so that
 * skips the first-level cache. */
template <bool ReadOnly, class T> SP_DEVICE T fetch(const T *from)
{
    return ReadOnly ? __ldg(from) : __ldcg(from);
}

/* Both move 16 bytes at a time where they can, and Whole promises that they can. T has 4 bytes. */
template <bool Whole = false, bool ReadOnly = true, class T>
SP_DEVICE Four<T> load(const T *row, Columns columns)
{
    const T *from = row + columns.first;
    Four<T> pack = {};
    if (Whole || (columns.left >= 4 && is_aligned(from, 16))) {
        const uint4 four = fetch<ReadOnly>(reinterpret_cast<const uint4 *>(from));
        memcpy(&pack, &four, sizeof pack);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            if (i < columns.left)
                pack.at[i] = fetch<ReadOnly>(from + i);
        }
    }
    return pack;
}

template <bool Whole = false, class T>
SP_DEVICE void store(T *row, Columns columns, const Four<T> &pack)
{
    T *to = row + columns.first;
    if (Whole || (columns.left >= 4 && is_aligned(to, 16))) {
        uint4 four;
        memcpy(&four, &pack, sizeof four);
        __stwb(reinterpret_cast<uint4 *>(to), four);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            if (i < columns.left)
                __stwb(to + i, pack.at[i]);
        }
    }
}

template <class T> SP_DEVICE Four<T> repeat(T value)
{
    Four<T> pack;
#pragma unroll
    for (int i = 0; i < 4; i++)
        pack.at[i] = value;
    return pack;
}

SP_DEVICE Floats times(Floats values, float factor)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        values.at[i] *= factor;
    return values;
}

SP_DEVICE void add(Floats &sum, const Floats &values, float factor = 1)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum.at[i] = fmaf(values.at[i], factor, sum.at[i]);
}

SP_DEVICE float dot(const Floats &a, const Floats &b)
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum = fmaf(a.at[i], b.at[i], sum);
    return sum;
}

SP_SHARED_INLINE uint32_t quads_of(uint32_t width)
{
    return (width + 3) / 4;
}

/* A power of two, with a thread for every 4 columns unless that passes `most`. */
SP_SHARED_INLINE uint32_t team_size(uint32_t width, uint32_t most = warp_threads)
{
    uint32_t size = 1;
    while (size < quads_of(width) && size < most)
        size *= 2;
    return size;
}

/* An aligned part of a block. All its threads must reach each of these calls. */
struct Team {
    uint32_t size, lane;

    SP_DEVICE explicit Team(uint32_t threads) : size(threads), lane(threadIdx.x & (size - 1))
    {
    }

    /* Calls use(columns) for each piece of a row that falls to this thread. */
    template <class Function> SP_DEVICE void for_columns(uint32_t width, Function use) const
    {
        for (uint32_t column = 4 * lane; column < width; column += 4 * size)
            use(columns_from(column, width));
    }

    /* Over its threads in this warp. All get the same bits, since `combine` commutes. */
    template <class Combine> SP_DEVICE float reduce(float value, Combine combine) const
    {
        const uint32_t lanes = SP_MIN(size, warp_threads);
        const uint32_t mask = UINT32_MAX >> (warp_threads - lanes)
                                                << ((threadIdx.x - lane) % warp_threads);
        for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
            value = combine(value, __shfl_xor_sync(mask, value, static_cast<int>(distance)));
        return value;
    }

    SP_DEVICE float sum(float value) const
    {
        return reduce(value, [](float a, float b) { return a + b; });
    }
};

} // namespace sp
#endif
