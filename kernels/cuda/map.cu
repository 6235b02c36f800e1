/* A dynamic table's map, a thread per key. Only the order within a chain depends on timing. */
#include "kernels/cuda/columns.cuh"

namespace sp
{
namespace
{

SP_DEVICE uint64_t thread_number()
{
    return uint64_t{blockIdx.x} * block_threads + threadIdx.x;
}

SP_DEVICE uint32_t slot_of(const sp_find &job, uint64_t key)
{
    if (job.has_padding && key == job.padding)
        return SP_NONE;
    uint32_t slot = job.map.heads[sp_bucket_of(&job.map, key)];
    while (slot != 0 && job.map.entries[slot].key != key)
        slot = job.map.entries[slot].next;
    return slot;
}

SP_DEVICE void find_key(const sp_find &job, uint32_t i, sp_tally &tally)
{
    if (job.mode == SP_VERIFY) {
        if (sp_has_lost_its_row(&job, i))
            atomicAdd(&tally.missing, 1U);
        return;
    }
    if (job.mode != SP_UNTOUCH && (job.mode != SP_RESOLVE || job.slots[i] == 0))
        job.slots[i] = slot_of(job, job.keys[i]);
    const uint32_t slot = job.slots[i];
    if (job.mode == SP_TOUCH && slot == 0) {
        job.log[i] = job.keys[i];
        atomicAdd(&tally.missing, 1U);
    }
    if (slot == 0 || slot == SP_NONE)
        return;
    int64_t *stamp = &job.map.entries[slot].stamp;
    if (job.mode == SP_UNTOUCH && job.log[i] != job.stamp)
        *stamp = job.log[i];
    if (job.mode != SP_TOUCH)
        return;
    const int64_t old = atomicExch(reinterpret_cast<unsigned long long *>(stamp),
                                   static_cast<unsigned long long>(job.stamp));
    job.log[i] = old;
    if (old == job.stamp)
        return;
    atomicAdd(&tally.stamped, 1U);
    mark(job.map.changed, slot);
}

__global__ void find_kernel(Grid grid, const sp_find *jobs)
{
    __shared__ sp_tally of_block;
    if (threadIdx.x == 0)
        of_block = {};
    __syncthreads();
    const Share share = grid.share();
    const sp_find job = jobs[share.job];
    if (share.thread() < job.count)
        find_key(job, share.thread(), of_block);
    __syncthreads();
    if (threadIdx.x == 0 && (of_block.missing > 0 || of_block.stamped > 0)) {
        atomicAdd(&job.tally->missing, of_block.missing);
        atomicAdd(&job.tally->stamped, of_block.stamped);
    }
}

void find(sp_queue *queue, const sp_find *jobs, size_t count)
{
    run_jobs(queue, find_kernel, {count, jobs},
             [](const sp_find &job) { return blocks_for(job.count); });
}

__global__ void insert_kernel(sp_insert job)
{
    const uint64_t i = thread_number();
    if (i >= job.count)
        return;
    const uint32_t next =
        atomicExch(&job.map.heads[sp_bucket_of(&job.map, job.keys[i])], job.slots[i]);
    job.map.entries[job.slots[i]] = {job.keys[i], job.stamps ? job.stamps[i] : job.stamp, next,
                                     job.birth};
    mark(job.map.changed, job.slots[i]);
}

void insert(sp_queue *queue, const sp_insert *job)
{
    launch(queue, insert_kernel, blocks_for(job->count), *job);
}

/* Of the threads whose slots share a bucket, one gets its chain, and the others 0. */
__global__ void claim_kernel(sp_map map, uint32_t *slots, uint32_t count)
{
    const uint64_t i = thread_number();
    if (i >= count)
        return;
    sp_entry &entry = map.entries[slots[i]];
    entry.stamp = SP_VACANT;
    slots[i] = atomicExch(&map.heads[sp_bucket_of(&map, entry.key)], 0U);
}

__global__ void relink_kernel(sp_map map, const uint32_t *chains, uint32_t count)
{
    if (thread_number() < count)
        sp_relink(&map, chains[thread_number()]);
}

void vacate(sp_queue *queue, const sp_map *map, uint32_t *slots, uint32_t count)
{
    launch(queue, claim_kernel, blocks_for(count), *map, slots, count);
    launch(queue, relink_kernel, blocks_for(count), *map, slots, count);
}

__global__ void split_kernel(sp_map map, uint32_t first)
{
    if (first + thread_number() < map.buckets)
        sp_split_into(&map, first + thread_number());
}

void split(sp_queue *queue, const sp_map *map, uint32_t first)
{
    launch(queue, split_kernel, blocks_for(map->buckets - first), *map, first);
}

template <class Unit>
__global__ void pack_rows_kernel(Unit *packed, Unit *array, uint64_t width, const uint32_t *rows,
                                 uint32_t count, bool unpacks)
{
    const uint64_t i = thread_number();
    if (i >= count * width)
        return;
    Unit &unit = array[rows[i / width] * width + i % width];
    if (unpacks)
        unit = packed[i];
    else
        packed[i] = unit;
}

void pack_rows(sp_queue *queue, void *packed, void *array, size_t row_bytes, const uint32_t *rows,
               uint32_t count, bool unpacks)
{
    const auto move = [&](auto unit) {
        using Unit = decltype(unit);
        launch(queue, pack_rows_kernel<Unit>, blocks_for(count * row_bytes / sizeof unit),
               static_cast<Unit *>(packed), static_cast<Unit *>(array), row_bytes / sizeof unit,
               rows, count, unpacks);
    };
    if (row_bytes % 4 == 0)
        move(uint32_t{});
    else
        move(uint8_t{});
}

} // namespace
} // namespace sp

void sp_use_cuda_map(sp_device_ops *ops)
{
    ops->find = sp::find;
    ops->insert = sp::insert;
    ops->vacate = sp::vacate;
    ops->split = sp::split;
    ops->pack_rows = sp::pack_rows;
}
