/* Lists each id once. A hash table keeps the lowest index of each, whichever thread comes first,
 * and a running sum over those first ones numbers them. */
#include "kernels/cuda/features.cuh"
#include "kernels/cuda/sorter.h"

namespace sp
{
namespace
{

/* A job's part of the sorter's room. */
struct Dedupe {
    sp_dedupe job;
    uint32_t *table;  /* [2 * count] */
    uint32_t *firsts; /* [count]: each id's place in the table, and then the index of its first */
    uint32_t *marks;  /* [count]: 1 at each first; then summed, from the first job on */
    bool follows;     /* other jobs' marks */
};

/* Calls act(dedupe, index) where the thread has an id. */
template <class Act> SP_DEVICE void for_own_id(const Grid &grid, const Dedupe *jobs, Act act)
{
    const Share share = grid.share();
    if (share.thread() < jobs[share.job].job.count)
        act(jobs[share.job], static_cast<uint32_t>(share.thread()));
}

SP_DEVICE bool is_skipped(const sp_dedupe &job, uint32_t i)
{
    return job.skipped && job.skipped[i];
}

__global__ void enter_kernel(Grid grid, const Dedupe *jobs)
{
    for_own_id(grid, jobs, [](const Dedupe &d, uint32_t i) {
        if (is_skipped(d.job, i))
            return;
        const int64_t id = integer_at(d.job.ids, d.job.wide, i);
        const uint32_t size = 2 * d.job.count;
        uint32_t at = sp_slot_of(sp_mix(id), size), other;
        while ((other = atomicCAS(&d.table[at], SP_NONE, i)) != SP_NONE &&
               integer_at(d.job.ids, d.job.wide, other) != id)
            at = at + 1 < size ? at + 1 : 0;
        if (other != SP_NONE && other > i)
            atomicMin(&d.table[at], i);
        d.firsts[i] = at;
    });
}

__global__ void mark_kernel(Grid grid, const Dedupe *jobs)
{
    for_own_id(grid, jobs, [](const Dedupe &d, uint32_t i) {
        d.firsts[i] = is_skipped(d.job, i) ? SP_NONE : d.table[d.firsts[i]];
        d.marks[i] = d.firsts[i] == i;
    });
}

__global__ void list_kernel(Grid grid, const Dedupe *jobs)
{
    for_own_id(grid, jobs, [](const Dedupe &d, uint32_t i) {
        const sp_dedupe &job = d.job;
        const uint32_t before = d.follows ? d.marks[-1] : 0;
        if (i == job.count - 1)
            *job.found = d.marks[i] - before;
        if (d.firsts[i] == SP_NONE)
            return;
        const int64_t id = integer_at(job.ids, job.wide, i);
        const uint32_t place = d.marks[d.firsts[i]] - before - 1;
        if (d.firsts[i] == i)
            job.distinct[place] = id;
        if (job.indexes)
            job.indexes[i] = job.has_padding && id == job.padding ? SP_NONE : place;
    });
}

sp_sort_size size_of(const sp_dedupe *jobs, size_t count)
{
    sp_sort_size size = {};
    for (size_t j = 0; j < count; j++)
        size.pairs += jobs[j].count;
    return size;
}

size_t dedupe_workspace(const sp_device *device, const sp_dedupe *jobs, size_t count)
{
    return sp_sorter_bytes(device, size_of(jobs, count));
}

void dedupe(sp_queue *queue, const sp_dedupe *given, size_t count)
{
    const sp_sort_size size = size_of(given, count);
    Staged<Dedupe> jobs{count};
    Deal grid(count);
    Upload upload;
    sp_sorter sorter;
    if (size.pairs == 0 || !sp_sorter_open(queue, size, &sorter) || !upload.pack(queue, jobs, grid))
        return;
    uint32_t *tables = sorter.sides[0].keys; /* and the values behind them */
    const sp_pairs rest = sorter.sides[1];
    for (size_t j = 0, first = 0; j < count; first += given[j++].count)
        jobs.host[j] = {given[j], tables + 2 * first, rest.keys + first, rest.values + first,
                        first > 0};
    grid.deal(jobs, [](const Dedupe &d) { return blocks_for(d.job.count); });
    upload.send(queue);
    sp_cuda_queued(
        queue,
        cudaMemsetAsync(tables, 0xff, 2 * size.pairs * sizeof *tables, sp_cuda_stream(queue)),
        "clearing a hash table");
    grid.launch(queue, upload, enter_kernel, upload[jobs]);
    grid.launch(queue, upload, mark_kernel, upload[jobs]);
    sp_sorter_running_sum(queue, &sorter, rest.values, size.pairs);
    grid.launch(queue, upload, list_kernel, upload[jobs]);
}

} // namespace
} // namespace sp

void sp_use_cuda_dedupe(sp_device_ops *ops)
{
    ops->dedupe_workspace = sp::dedupe_workspace;
    ops->dedupe = sp::dedupe;
}
