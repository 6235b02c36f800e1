/* Initial weights, copies and sums of arrays. */
#include "base/random.h"
#include "kernels/cuda/rows.cuh"

namespace sp
{
namespace
{

/* A block takes in_flight items per thread, with neighbouring threads on neighbouring items. */
SP_DEVICE uint64_t item_of(const Share &share, int turn)
{
    return (uint64_t{share.block} * in_flight + turn) * block_threads + threadIdx.x;
}

/* A thread takes a value, or a whole row that is quantized. */
SP_SHARED_INLINE uint32_t items_per_row(const sp_cell &cell)
{
    return sp_is_quantized(cell.dtype) ? 1 : cell.width;
}

__global__ void fill_kernel(Grid grid, const sp_fill *jobs)
{
    const Share share = grid.share();
    const sp_fill job = jobs[share.job];
    for (int turn = 0; turn < in_flight; turn++) {
        const uint64_t element = item_of(share, turn);
        const uint64_t index = element / items_per_row(job.cell);
        const uint32_t column = element % job.cell.width;
        if (index >= job.cell.rows)
            return;
        if (sp_is_quantized(job.cell.dtype)) {
            sp_fill_quantized(&job, index);
            continue;
        }
        const uint32_t row = job.rows ? job.rows[index] : index;
        const float value = sp_initial_weight(sp_fill_key(&job, index), job.first_column + column,
                                              job.low, job.span);
        Quad<false>::store(job.cell, row, {column, 1}, {{row == job.padding ? 0 : value}});
    }
}

void fill(sp_queue *queue, const sp_fill *jobs, size_t count)
{
    run_jobs(queue, fill_kernel, {count, jobs}, [](const sp_fill &job) {
        return blocks_for(uint64_t{job.cell.rows} * items_per_row(job.cell), in_flight);
    });
}

SP_SHARED_INLINE bool copies_16_bytes(const sp_copy &job)
{
    return is_aligned(job.to, 16) && is_aligned(job.from, 16);
}

template <class T> SP_DEVICE void copy_items(const sp_copy &job, const Share &share)
{
    const uint64_t count = job.bytes / sizeof(T);
    T items[in_flight] = {};
#pragma unroll
    for (int turn = 0; turn < in_flight; turn++) {
        if (job.from && item_of(share, turn) < count)
            items[turn] = static_cast<const T *>(job.from)[item_of(share, turn)];
    }
#pragma unroll
    for (int turn = 0; turn < in_flight; turn++) {
        if (item_of(share, turn) < count)
            static_cast<T *>(job.to)[item_of(share, turn)] = items[turn];
    }
    const uint64_t last_word = count * (sizeof(T) / 4) + share.thread();
    if (last_word < job.bytes / 4)
        static_cast<uint32_t *>(job.to)[last_word] =
            job.from ? static_cast<const uint32_t *>(job.from)[last_word] : 0;
}

__global__ void copy_kernel(Grid grid, const sp_copy *jobs)
{
    const Share share = grid.share();
    const sp_copy job = jobs[share.job];
    if (copies_16_bytes(job))
        copy_items<uint4>(job, share);
    else
        copy_items<uint32_t>(job, share);
}

void copy(sp_queue *queue, const sp_copy *jobs, size_t count)
{
    run_jobs(queue, copy_kernel, {count, jobs}, [](const sp_copy &job) {
        return blocks_for(job.bytes, in_flight * (copies_16_bytes(job) ? 16 : 4));
    });
}

/* Element `item` of array number `array` of the job. */
SP_DEVICE float operand(const sp_reduction &job, const float *const *arrays, uint32_t array,
                        uint64_t item)
{
    if (!job.picks)
        return arrays[array][item];
    return arrays[size_t{job.picks[item].band} * job.arrays + array][job.places[item]];
}

__global__ void reduce_kernel(Grid grid, const sp_reduction *jobs, const float *const *arrays)
{
    const Share share = grid.share();
    const sp_reduction job = jobs[share.job];
    float results[in_flight] = {};
    for (uint32_t array = 0; array < job.arrays; array++) {
        float values[in_flight] = {};
#pragma unroll
        for (int turn = 0; turn < in_flight; turn++) {
            if (item_of(share, turn) < job.count)
                values[turn] = operand(job, arrays + job.first_array, array, item_of(share, turn));
        }
#pragma unroll
        for (int turn = 0; turn < in_flight; turn++) {
            const float value = values[turn], before = results[turn];
            results[turn] = array == 0   ? value
                            : job.is_max ? sp_greater(value, before)
                                         : before + value;
        }
    }
#pragma unroll
    for (int turn = 0; turn < in_flight; turn++) {
        if (item_of(share, turn) < job.count)
            job.out[item_of(share, turn)] = results[turn];
    }
}

void reduce(sp_queue *queue, const sp_reduction *jobs, size_t count, const float *const *arrays,
            size_t array_count)
{
    run_jobs(
        queue, reduce_kernel, {count, jobs},
        [](const sp_reduction &job) { return blocks_for(job.count, in_flight); },
        Staged<const float *>{array_count, arrays});
}

} // namespace
} // namespace sp

void sp_use_cuda_arrays(sp_device_ops *ops)
{
    ops->fill = sp::fill;
    ops->copy = sp::copy;
    ops->reduce = sp::reduce;
}
