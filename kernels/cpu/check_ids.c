/* Checks and counts the caller's bags. A loop without branches asks whether anything is wrong, and
 * only then does a second look for the place. */
#include "kernels/cpu/bags.h"
#include "kernels/cpu/isa.h"

typedef struct {
    const sp_feature_job *jobs;
    sp_checked_ids *results;
    sp_band_count *counts;
    void *workspace;
} check_call;

static bool fault(sp_checked_ids *checked, sp_input_fault kind, int64_t place, int64_t value)
{
    checked->fault = kind;
    checked->place = place;
    checked->value = value;
    return false;
}

static bool set_count(sp_checked_ids *checked, int64_t count)
{
    checked->count = (uint32_t)count;
    return count <= SP_MAX_IDS || fault(checked, SP_TOO_MANY_IDS, 0, count);
}

static bool find_bad_offset(const sp_feature_job *job, sp_checked_ids *checked)
{
    int64_t before = 0;
    for (size_t i = 0; i <= job->bags; i++) {
        const int64_t offset = sp_index_at(job->bounds, job->wide_bounds, i);
        if (offset < before || offset > job->capacity)
            return fault(checked, SP_BAD_OFFSET, (int64_t)i, offset);
        before = offset;
    }
    return true;
}

SP_INLINE bool read_offsets(const sp_feature_job *job, bool wide, sp_checked_ids *checked)
{
    const void *bounds = job->bounds;
    const size_t bags = job->bags;
    const int64_t first = sp_index_at(bounds, wide, 0), last = sp_index_at(bounds, wide, bags);
    uint64_t signs = (uint64_t)first, not_one = 0;
#pragma omp simd reduction(| : signs, not_one)
    for (size_t i = 0; i < bags; i++) {
        const uint64_t end = (uint64_t)sp_index_at(bounds, wide, i + 1);
        const uint64_t length = end - (uint64_t)sp_index_at(bounds, wide, i);
        signs |= end | length;
        not_one |= length ^ 1;
    }
    if (signs >> 63 || last > job->capacity)
        return find_bad_offset(job, checked);
    checked->first = first;
    checked->one_per_bag = !not_one;
    uint32_t *offsets = job->offsets;
    if (not_one) {
#pragma omp simd
        for (size_t i = 0; i < bags + 1; i++)
            offsets[i] = (uint32_t)(sp_index_at(bounds, wide, i) - first);
    }
    return set_count(checked, last - first);
}

static bool read_lengths(const sp_feature_job *job, sp_checked_ids *checked)
{
    int64_t sum = 0, not_one = 0;
    job->offsets[0] = 0;
    for (size_t i = 0; i < job->bags; i++) {
        const int64_t length = sp_index_at(job->bounds, job->wide_bounds, i);
        if ((uint64_t)length > (uint64_t)(job->capacity - sum))
            return fault(checked, SP_BAD_LENGTH, (int64_t)i, length);
        sum += length;
        not_one |= length ^ 1;
        job->offsets[i + 1] = (uint32_t)sum;
    }
    checked->one_per_bag = !not_one;
    return set_count(checked, sum);
}

static bool read_bounds(const sp_feature_job *job, sp_checked_ids *checked)
{
    if (job->form == SP_BY_OFFSETS)
        return job->wide_bounds ? read_offsets(job, true, checked)
                                : read_offsets(job, false, checked);
    if (job->form == SP_BY_LENGTHS)
        return read_lengths(job, checked);
    checked->one_per_bag = job->bag_length == 1 || job->bags == 0;
    for (size_t i = 0; !checked->one_per_bag && i <= job->bags; i++)
        job->offsets[i] = (uint32_t)i * (uint32_t)job->bag_length;
    return set_count(checked, job->bags * job->bag_length);
}

/* The top bit of the result tells of a bad id. */
SP_INLINE uint64_t test_ids(const void *ids, bool wide, size_t count, uint64_t last_row,
                            uint32_t *copy)
{
    uint64_t signs = 0;
#pragma omp simd reduction(| : signs)
    for (size_t i = 0; i < count; i++) {
        const uint64_t id = (uint64_t)sp_index_at(ids, wide, i);
        signs |= id | (last_row - id);
        if (copy)
            copy[i] = (uint32_t)id;
    }
    return signs;
}

SP_INLINE bool check_range(const sp_feature_job *job, const void *ids, bool wide,
                           sp_checked_ids *checked)
{
    const size_t count = checked->count;
    const uint64_t last_row = (uint64_t)job->rows - 1;
    uint32_t *own = count <= job->room ? job->own_ids : NULL;
    uint64_t signs = 0;
    if (job->has_raw_ids)
        sp_write_slots(job, ids, own ? count : 0, own);
    else
        signs = own ? test_ids(ids, wide, count, last_row, own)
                    : test_ids(ids, wide, count, last_row, NULL);
    if (own && count > 0 && job->weights && job->own_weights)
        memcpy(job->own_weights, job->weights + checked->first, count * sizeof(float));
    for (size_t i = 0; signs >> 63 && i < count; i++) {
        const int64_t id = sp_index_at(ids, wide, i);
        if ((uint64_t)id > last_row)
            return fault(checked, SP_BAD_ID, checked->first + (int64_t)i, id);
    }
    return true;
}

/* With one id per bag and few bands, a vector pass per cut beats a counter per id. */
SP_INLINE void count_single_ids(const sp_feature_job *job, sp_routed_bags routed, bool wide,
                                sp_band_count *counts)
{
    uint32_t before = 0;
    for (uint32_t band = 0; band < job->bands; band++) {
        const int64_t cut = job->cuts[band + 1];
        uint32_t below = 0;
#pragma omp simd reduction(+ : below)
        for (size_t i = 0; i < routed.bags; i++)
            below += sp_index_at(routed.ids, wide, i) < cut;
        counts[band] = (sp_band_count){below - before, below - before};
        before = below;
    }
}

static void count_bands(const sp_feature_job *job, sp_routed_bags routed, const check_call *call)
{
    sp_band_cursor nearby[SP_NEARBY_BANDS] = {{0}};
    sp_band_cursor *cursors = sp_open_cursors(job, call->workspace, nearby);
    const uint32_t bands = job->bands;
    for (uint32_t bag = 0, i = 0; bag < routed.bags; bag++) {
        for (const uint32_t end = sp_bag_start(routed.offsets, bag + 1); i < end; i++) {
            sp_band_cursor *cursor =
                &cursors[sp_band_of(job->cuts, bands, sp_row_at(job, routed.ids, i))];
            cursor->ids++;
            cursor->bags += cursor->last_bag != bag;
            cursor->last_bag = bag;
        }
    }
    for (uint32_t band = 0; band < bands; band++)
        call->counts[job->first_band + band] =
            (sp_band_count){cursors[band].ids, cursors[band].bags};
}

static void check_feature(const void *context, size_t index, sp_share share)
{
    (void)share;
    const check_call *call = context;
    const sp_feature_job *job = &call->jobs[index];
    sp_checked_ids *checked = &call->results[index];
    *checked = (sp_checked_ids){0};
    if (!read_bounds(job, checked))
        return;
    const sp_routed_bags routed = sp_routed_bags_of(job, checked);
    const bool valid = job->wide_ids ? check_range(job, routed.ids, true, checked)
                                     : check_range(job, routed.ids, false, checked);
    if (!valid || !job->cuts)
        return;
    if (routed.offsets || job->bands > SP_LANES || job->has_raw_ids)
        count_bands(job, routed, call);
    else if (job->wide_ids)
        count_single_ids(job, routed, true, &call->counts[job->first_band]);
    else
        count_single_ids(job, routed, false, &call->counts[job->first_band]);
}

/* A guess: the ids are not counted yet, and other features may share their array. */
static uint64_t feature_bytes(const void *context, size_t index)
{
    const sp_feature_job *job = &((const check_call *)context)->jobs[index];
    return 1 + 8 * (job->bags + (uint64_t)SP_MIN(job->capacity, INT64_C(256) * job->bags));
}

static void check_ids(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      sp_checked_ids *results, sp_band_count *counts, size_t band_count)
{
    (void)band_count;
    const check_call call = {jobs, results, counts, queue->workspace};
    sp_run_tasks(&(sp_tasks){&call, count, feature_bytes, check_feature, SP_WHOLE_JOBS},
                 queue->device->threads);
}

void SP_ISA(sp_use_check_kernel)(sp_device_ops *ops)
{
    ops->check_workspace = sp_cursor_workspace;
    ops->check_ids = check_ids;
}
