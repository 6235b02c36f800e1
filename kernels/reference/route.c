/* Checking the caller's bags, and sorting their ids into lists. Each band reads all ids. */
#include "kernels/reference/kernels.h"

static int64_t integer_at(const void *array, bool wide, int64_t index)
{
    return wide ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

static int64_t id_at(const sp_feature_job *job, const sp_checked_ids *checked, uint32_t index)
{
    return sp_row_named(job, integer_at(job->ids, job->wide_ids, checked->first + index));
}

static uint32_t bag_count(const sp_feature_job *job, const sp_checked_ids *checked)
{
    return job->unpooled ? checked->count : job->bags;
}

static uint32_t bag_start(const sp_feature_job *job, const sp_checked_ids *checked, uint32_t bag)
{
    return job->unpooled || checked->one_per_bag ? bag : job->offsets[bag];
}

static bool is_in_band(const sp_feature_job *job, uint32_t band, int64_t id)
{
    return id >= job->cuts[band] && (id < job->cuts[band + 1] || band + 1 == job->bands);
}

static int64_t bag_length(const sp_feature_job *job, uint32_t bag)
{
    if (job->form == SP_BY_FIXED_LENGTH)
        return job->bag_length;
    const int64_t bound = integer_at(job->bounds, job->wide_bounds, bag);
    if (job->form == SP_BY_LENGTHS)
        return bound;
    return integer_at(job->bounds, job->wide_bounds, bag + 1) - bound;
}

static sp_checked_ids fault(sp_input_fault kind, int64_t place, int64_t value)
{
    return (sp_checked_ids){.fault = kind, .place = place, .value = value};
}

static sp_checked_ids check_bounds(const sp_feature_job *job)
{
    sp_checked_ids checked = {.one_per_bag = true};
    if (job->form == SP_BY_OFFSETS) {
        int64_t before = 0;
        for (uint32_t place = 0; place <= job->bags; place++) {
            const int64_t offset = integer_at(job->bounds, job->wide_bounds, place);
            if (offset < before || offset > job->capacity)
                return fault(SP_BAD_OFFSET, place, offset);
            before = offset;
        }
        checked.first = integer_at(job->bounds, job->wide_bounds, 0);
    }
    int64_t total = 0;
    for (uint32_t bag = 0; bag < job->bags; bag++) {
        const int64_t length = bag_length(job, bag);
        if (length < 0 || length > job->capacity - total)
            return fault(SP_BAD_LENGTH, bag, length);
        total += length;
        checked.one_per_bag &= length == 1;
    }
    if (total > SP_MAX_IDS)
        return fault(SP_TOO_MANY_IDS, 0, total);
    checked.count = (uint32_t)total;
    return checked;
}

static sp_checked_ids check_feature(const sp_feature_job *job)
{
    const sp_checked_ids checked = check_bounds(job);
    for (uint32_t i = 0; !job->has_raw_ids && i < checked.count; i++) {
        const int64_t id = id_at(job, &checked, i);
        if (id < 0 || id >= job->rows)
            return fault(SP_BAD_ID, checked.first + i, id);
    }
    return checked;
}

static void write_offsets(const sp_feature_job *job)
{
    job->offsets[0] = 0;
    for (uint32_t bag = 0; bag < job->bags; bag++)
        job->offsets[bag + 1] = job->offsets[bag] + (uint32_t)bag_length(job, bag);
}

static sp_band_count count_band(const sp_feature_job *job, const sp_checked_ids *checked,
                                uint32_t band)
{
    sp_band_count count = {0};
    for (uint32_t bag = 0; bag < bag_count(job, checked); bag++) {
        const uint32_t before = count.ids;
        for (uint32_t i = bag_start(job, checked, bag); i < bag_start(job, checked, bag + 1); i++)
            count.ids += is_in_band(job, band, id_at(job, checked, i));
        count.bags += count.ids > before;
    }
    return count;
}

static void check_ids(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      sp_checked_ids *results, sp_band_count *counts, size_t band_count)
{
    (void)queue;
    (void)band_count;
    for (size_t j = 0; j < count; j++) {
        const sp_feature_job *job = &jobs[j];
        results[j] = check_feature(job);
        if (results[j].fault != SP_INPUT_OK)
            continue;
        if (!job->unpooled && !results[j].one_per_bag)
            write_offsets(job);
        for (uint32_t i = 0; job->own_ids && results[j].count <= job->room && i < results[j].count;
             i++) {
            job->own_ids[i] = (uint32_t)id_at(job, &results[j], i);
            if (job->weights && job->own_weights)
                job->own_weights[i] = job->weights[results[j].first + i];
        }
        for (uint32_t band = 0; job->cuts && band < job->bands; band++)
            counts[job->first_band + band] = count_band(job, &results[j], band);
    }
}

static void put_id(const sp_feature_job *job, uint32_t index, int64_t first_row,
                   const sp_list *list, uint32_t place)
{
    if (list->ids)
        list->ids[place] = (uint32_t)(id_at(job, &job->checked, index) - first_row);
    if (list->keys)
        list->keys[place] =
            sp_mix((uint64_t)integer_at(job->ids, job->wide_ids, job->checked.first + index));
    if (list->weights)
        list->weights[place] = job->weights[job->checked.first + index];
    if (list->positions)
        list->positions[place] = index;
}

static void write_whole(const sp_feature_job *job, const sp_list *list)
{
    const uint32_t bags = bag_count(job, &job->checked);
    for (uint32_t i = 0; i < job->checked.count; i++)
        put_id(job, i, 0, list, i);
    for (uint32_t bag = 0; list->offsets && bags > 0 && bag <= bags; bag++)
        list->offsets[bag] = bag_start(job, &job->checked, bag);
}

static void write_band(const sp_feature_job *job, uint32_t band, const sp_list *list)
{
    const sp_checked_ids *checked = &job->checked;
    uint32_t place = 0, slot = 0;
    for (uint32_t bag = 0; bag < bag_count(job, checked); bag++) {
        const uint32_t start = place;
        for (uint32_t i = bag_start(job, checked, bag); i < bag_start(job, checked, bag + 1); i++) {
            if (!is_in_band(job, band, id_at(job, checked, i)))
                continue;
            job->picks[i] = (sp_pick){band, place == start ? slot : SP_NONE};
            if (job->places)
                job->places[i] = place;
            put_id(job, i, job->cuts[band], list, place++);
        }
        if (place == start)
            continue;
        if (list->offsets) {
            list->offsets[slot] = start;
            list->offsets[slot + 1] = place;
        }
        slot++;
    }
}

static void write_scales(const sp_feature_job *job)
{
    const sp_checked_ids *checked = &job->checked;
    for (uint32_t bag = 0; bag < bag_count(job, checked); bag++) {
        uint32_t ids = 0;
        for (uint32_t i = bag_start(job, checked, bag); i < bag_start(job, checked, bag + 1); i++)
            ids += id_at(job, checked, i) != job->padding;
        job->scales[bag] = ids > 0 ? 1 / (float)ids : 0;
    }
}

static void bucketize(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      const sp_list *lists, size_t band_count)
{
    (void)queue;
    (void)band_count;
    for (const sp_feature_job *job = jobs; count > 0; job++, count--) {
        if (job->scales)
            write_scales(job);
        if (!job->cuts)
            write_whole(job, &lists[job->first_band]);
        for (uint32_t band = 0; job->cuts && band < job->bands; band++)
            write_band(job, band, &lists[job->first_band + band]);
    }
}

static size_t no_workspace(const sp_device *device, const sp_feature_job *jobs, size_t count)
{
    (void)device;
    (void)jobs;
    (void)count;
    return 0;
}

void sp_use_reference_route(sp_device_ops *ops)
{
    ops->check_workspace = no_workspace;
    ops->check_ids = check_ids;
    ops->bucketize_workspace = no_workspace;
    ops->bucketize = bucketize;
}
