/* Writes checked ids to their lists, as 32 bits or as keys. */
#include "kernels/cpu/bags.h"
#include "kernels/cpu/isa.h"

typedef struct {
    const sp_feature_job *jobs;
    const sp_list *lists;
    void *workspace;
} bucketize_call;

static void write_keys(const void *ids, bool wide, size_t count, uint64_t *keys)
{
    for (size_t i = 0; i < count; i++)
        keys[i] = sp_mix((uint64_t)sp_index_at(ids, wide, i));
}

static void copy_whole(const sp_feature_job *job, sp_routed_bags routed, const sp_list *list)
{
    const size_t count = job->checked.count;
    uint32_t *ids = list->ids;
    if (!ids && !list->keys)
        return;
    if (!ids) {
        write_keys(routed.ids, job->wide_ids, count, list->keys);
    } else if (job->has_raw_ids) {
        sp_write_slots(job, routed.ids, count, ids);
    } else if (job->wide_ids) {
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            ids[i] = (uint32_t)((const int64_t *)routed.ids)[i];
    } else if (count > 0) {
        memcpy(ids, routed.ids, count * sizeof *ids);
    }
    if (list->weights && count > 0)
        memcpy(list->weights, job->weights + job->checked.first, count * sizeof(float));
    for (size_t bag = 0; list->offsets && !routed.offsets && bag <= routed.bags; bag++)
        list->offsets[bag] = (uint32_t)bag;
    if (list->offsets && routed.offsets)
        memcpy(list->offsets, routed.offsets, (routed.bags + (size_t)1) * sizeof(uint32_t));
    for (size_t i = 0; list->positions && i < count; i++)
        list->positions[i] = (uint32_t)i;
}

static void bucketize_bags(const sp_feature_job *job, sp_routed_bags routed, const sp_list *lists,
                           void *workspace)
{
    sp_band_cursor nearby[SP_NEARBY_BANDS] = {{0}};
    sp_band_cursor *cursors = sp_open_cursors(job, workspace, nearby);
    const uint32_t bands = job->bands;
    for (uint32_t bag = 0, i = 0; bag < routed.bags; bag++) {
        for (const uint32_t end = sp_bag_start(routed.offsets, bag + 1); i < end; i++) {
            const int64_t id = sp_row_at(job, routed.ids, i);
            const uint32_t band = sp_band_of(job->cuts, bands, id);
            const sp_list *list = &lists[band];
            sp_band_cursor *cursor = &cursors[band];
            const uint32_t place = cursor->ids++, opens = cursor->last_bag != bag;
            job->picks[i] = (sp_pick){band, cursor->bags | (opens - 1)}; /* else SP_NONE */
            cursor->bags += opens;
            cursor->last_bag = bag;
            if (list->keys)
                list->keys[place] = sp_mix((uint64_t)sp_index_at(routed.ids, job->wide_ids, i));
            else
                list->ids[place] = (uint32_t)(id - job->cuts[band]);
            if (list->offsets)
                list->offsets[cursor->bags] = place + 1;
            if (list->weights)
                list->weights[place] = job->weights[job->checked.first + i];
            if (list->positions)
                list->positions[place] = i;
            if (job->places)
                job->places[i] = place;
        }
    }
    for (uint32_t band = 0; band < bands; band++) {
        if (lists[band].offsets)
            lists[band].offsets[0] = 0;
    }
}

/* The same for the commonest case, in far fewer instructions: one id per bag, and nothing beside.
 */
static void bucketize_single_ids(const sp_feature_job *from, sp_routed_bags routed,
                                 const sp_list *lists)
{
    const sp_feature_job job = *from; /* a copy, as the stores could alias it */
    uint32_t placed[SP_NEARBY_BANDS] = {0};
    for (uint32_t i = 0; i < routed.bags; i++) {
        const int64_t id = sp_row_at(&job, routed.ids, i);
        const uint32_t band = sp_band_of(job.cuts, job.bands, id), place = placed[band]++;
        job.picks[i] = (sp_pick){band, place};
        lists[band].ids[place] = (uint32_t)(id - job.cuts[band]);
    }
}

static bool has_only_ids(const sp_feature_job *job, const sp_list *lists)
{
    bool only_ids = !job->places;
    for (uint32_t band = 0; band < job->bands; band++)
        only_ids &= !lists[band].offsets && !lists[band].weights && !lists[band].positions &&
                    !lists[band].keys;
    return only_ids;
}

static void write_scales(const sp_feature_job *job, sp_routed_bags routed)
{
    for (uint32_t bag = 0; bag < routed.bags; bag++) {
        const uint32_t start = sp_bag_start(routed.offsets, bag);
        const uint32_t end = sp_bag_start(routed.offsets, bag + 1);
        uint32_t count = end - start;
        for (uint32_t i = start; job->padding >= 0 && i < end; i++)
            count -= sp_index_at(routed.ids, job->wide_ids, i) == job->padding_id;
        job->scales[bag] = count > 0 ? 1 / (float)count : 0;
    }
}

static void bucketize_feature(const void *context, size_t index, sp_share share)
{
    (void)share;
    const bucketize_call *call = context;
    const sp_feature_job *job = &call->jobs[index];
    const sp_routed_bags routed = sp_routed_bags_of(job, &job->checked);
    const sp_list *lists = &call->lists[job->first_band];
    if (!job->cuts)
        copy_whole(job, routed, lists);
    else if (!routed.offsets && job->bands <= SP_NEARBY_BANDS && has_only_ids(job, lists))
        bucketize_single_ids(job, routed, lists);
    else
        bucketize_bags(job, routed, lists, call->workspace);
    if (job->scales)
        write_scales(job, routed);
}

static uint64_t feature_bytes(const void *context, size_t index)
{
    const sp_feature_job *job = &((const bucketize_call *)context)->jobs[index];
    if (job->own_ids && !job->scales)
        return 1;
    return 1 + (uint64_t)4 * job->bags + (uint64_t)12 * job->checked.count;
}

static void bucketize(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      const sp_list *lists, size_t band_count)
{
    (void)band_count;
    const bucketize_call call = {jobs, lists, queue->workspace};
    sp_run_tasks(&(sp_tasks){&call, count, feature_bytes, bucketize_feature, SP_WHOLE_JOBS},
                 queue->device->threads);
}

void SP_ISA(sp_use_bucketize_kernel)(sp_device_ops *ops)
{
    ops->bucketize_workspace = sp_cursor_workspace;
    ops->bucketize = bucketize;
}
