/* Lists each id once, through an open hash table of places in that list. */
#include "kernels/cpu/bags.h"
#include "kernels/cpu/map.h"
#include "kernels/cpu/tasks.h"

#include <string.h>

/* Of the table, for each id. A probe that misses is a mispredicted branch. */
enum { PLACES_PER_ID = 4 };

typedef struct {
    const sp_dedupe *jobs;
    uint32_t *tables;
} dedupe_call;

static size_t places_before(const sp_dedupe *jobs, size_t count)
{
    size_t ids = 0;
    for (size_t j = 0; j < count; j++)
        ids += jobs[j].count;
    return PLACES_PER_ID * ids;
}

static size_t dedupe_workspace(const sp_device *device, const sp_dedupe *jobs, size_t count)
{
    (void)device;
    return places_before(jobs, count) * sizeof(uint32_t);
}

static size_t count_listed(const sp_dedupe *job)
{
    size_t listed = job->count;
    for (size_t i = 0; job->skipped && i < job->count; i++)
        listed -= job->skipped[i] != 0;
    return listed;
}

static void dedupe_job(const void *context, size_t index, sp_share share)
{
    (void)share;
    const dedupe_call *call = context;
    const sp_dedupe job = call->jobs[index];
    const size_t size = PLACES_PER_ID * count_listed(&job);
    uint32_t *table = call->tables + places_before(call->jobs, index), found = 0;
    memset(table, 0xff, size * sizeof *table);
    for (size_t i = 0; i < job.count; i++) {
        if (job.skipped && job.skipped[i])
            continue;
        const int64_t id = sp_index_at(job.ids, job.wide, i);
        size_t at = (size_t)sp_slot_of(sp_mix((uint64_t)id), (int64_t)size);
        job.distinct[found] = id;
        /* An empty place stands for that last one, so the usual case takes no branch. */
        while (job.distinct[SP_MIN(table[at], found)] != id)
            at = at + 1 < size ? at + 1 : 0;
        const uint32_t place = table[at] = SP_MIN(table[at], found);
        found += place == found;
        if (job.indexes)
            job.indexes[i] = job.has_padding && id == job.padding ? SP_NONE : place;
    }
    *job.found = found;
}

static uint64_t dedupe_bytes(const void *context, size_t index)
{
    return ((const dedupe_call *)context)->jobs[index].count * (uint64_t)32;
}

static void dedupe(sp_queue *queue, const sp_dedupe *jobs, size_t count)
{
    const dedupe_call call = {jobs, queue->workspace};
    sp_run_tasks(&(sp_tasks){&call, count, dedupe_bytes, dedupe_job, SP_WHOLE_JOBS},
                 queue->device->threads);
}

void sp_use_dedupe_kernel(sp_device_ops *ops)
{
    ops->dedupe_workspace = dedupe_workspace;
    ops->dedupe = dedupe;
}
