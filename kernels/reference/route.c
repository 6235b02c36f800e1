/* Checking the caller's bags, and sorting their ids into lists. Each band reads all ids. */
#include "kernels/reference/kernels.h"

static int64_t integer_at(const void *array, bool wide, int64_t index)
{
    return wide ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

static int64_t id_at(const sp_feature_job *job, const sp_survey *survey, uint32_t index)
{
    return integer_at(job->ids, job->wide_ids, survey->first + index);
}

static uint32_t bag_count(const sp_feature_job *job, const sp_survey *survey)
{
    return job->unpooled ? survey->count : job->bags;
}

static uint32_t bag_start(const sp_feature_job *job, const sp_survey *survey, uint32_t bag)
{
    return job->unpooled || survey->one_per_bag ? bag : job->offsets[bag];
}

static bool is_in_band(const sp_feature_job *job, uint32_t band, int64_t id)
{
    return id >= job->cuts[band] && id < job->cuts[band + 1];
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

static sp_survey fault(sp_input_fault kind, int64_t place, int64_t value)
{
    return (sp_survey){.fault = kind, .place = place, .value = value};
}

static sp_survey check_bounds(const sp_feature_job *job)
{
    sp_survey survey = {.one_per_bag = true};
    if (job->form == SP_BY_OFFSETS) {
        int64_t before = 0;
        for (uint32_t place = 0; place <= job->bags; place++) {
            const int64_t offset = integer_at(job->bounds, job->wide_bounds, place);
            if (offset < before || offset > job->capacity)
                return fault(SP_BAD_OFFSET, place, offset);
            before = offset;
        }
        survey.first = integer_at(job->bounds, job->wide_bounds, 0);
    }
    int64_t total = 0;
    for (uint32_t bag = 0; bag < job->bags; bag++) {
        const int64_t length = bag_length(job, bag);
        if (length < 0 || length > job->capacity - total)
            return fault(SP_BAD_LENGTH, bag, length);
        total += length;
        survey.one_per_bag &= length == 1;
    }
    if (total > SP_MAX_IDS)
        return fault(SP_TOO_MANY_IDS, 0, total);
    survey.count = (uint32_t)total;
    return survey;
}

static sp_survey check_feature(const sp_feature_job *job)
{
    const sp_survey survey = check_bounds(job);
    for (uint32_t i = 0; i < survey.count; i++) {
        const int64_t id = id_at(job, &survey, i);
        if (id < 0 || id >= job->rows)
            return fault(SP_BAD_ID, survey.first + i, id);
    }
    return survey;
}

static void write_offsets(const sp_feature_job *job)
{
    job->offsets[0] = 0;
    for (uint32_t bag = 0; bag < job->bags; bag++)
        job->offsets[bag + 1] = job->offsets[bag] + (uint32_t)bag_length(job, bag);
}

static sp_band_count count_band(const sp_feature_job *job, const sp_survey *survey, uint32_t band)
{
    sp_band_count count = {0};
    for (uint32_t bag = 0; bag < bag_count(job, survey); bag++) {
        const uint32_t before = count.ids;
        for (uint32_t i = bag_start(job, survey, bag); i < bag_start(job, survey, bag + 1); i++)
            count.ids += is_in_band(job, band, id_at(job, survey, i));
        count.bags += count.ids > before;
    }
    return count;
}

static void survey(sp_queue *queue, const sp_feature_job *jobs, size_t count, sp_survey *surveys,
                   sp_band_count *counts, size_t band_count)
{
    (void)queue;
    (void)band_count;
    for (size_t j = 0; j < count; j++) {
        const sp_feature_job *job = &jobs[j];
        surveys[j] = check_feature(job);
        if (surveys[j].fault != SP_INPUT_OK)
            continue;
        if (!job->unpooled && !surveys[j].one_per_bag)
            write_offsets(job);
        for (uint32_t i = 0; job->own_ids && surveys[j].count <= job->room && i < surveys[j].count;
             i++) {
            job->own_ids[i] = (uint32_t)id_at(job, &surveys[j], i);
            if (job->weights && job->own_weights)
                job->own_weights[i] = job->weights[surveys[j].first + i];
        }
        for (uint32_t band = 0; job->cuts && band < job->bands; band++)
            counts[job->first_band + band] = count_band(job, &surveys[j], band);
    }
}

static void put_id(const sp_feature_job *job, uint32_t index, int64_t first_row,
                   const sp_list *list, uint32_t place)
{
    if (list->ids)
        list->ids[place] = (uint32_t)(id_at(job, &job->survey, index) - first_row);
    if (list->weights)
        list->weights[place] = job->weights[job->survey.first + index];
    if (list->positions)
        list->positions[place] = index;
}

static void scatter_whole(const sp_feature_job *job, const sp_list *list)
{
    const uint32_t bags = bag_count(job, &job->survey);
    for (uint32_t i = 0; i < job->survey.count; i++)
        put_id(job, i, 0, list, i);
    for (uint32_t bag = 0; list->offsets && bags > 0 && bag <= bags; bag++)
        list->offsets[bag] = bag_start(job, &job->survey, bag);
}

static void scatter_band(const sp_feature_job *job, uint32_t band, const sp_list *list)
{
    const sp_survey *survey = &job->survey;
    uint32_t place = 0, slot = 0;
    for (uint32_t bag = 0; bag < bag_count(job, survey); bag++) {
        const uint32_t start = place;
        for (uint32_t i = bag_start(job, survey, bag); i < bag_start(job, survey, bag + 1); i++) {
            if (!is_in_band(job, band, id_at(job, survey, i)))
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
    const sp_survey *survey = &job->survey;
    for (uint32_t bag = 0; bag < bag_count(job, survey); bag++) {
        uint32_t ids = 0;
        for (uint32_t i = bag_start(job, survey, bag); i < bag_start(job, survey, bag + 1); i++)
            ids += id_at(job, survey, i) != job->padding;
        job->scales[bag] = ids > 0 ? 1 / (float)ids : 0;
    }
}

static void scatter(sp_queue *queue, const sp_feature_job *jobs, size_t count, const sp_list *lists,
                    size_t band_count)
{
    (void)queue;
    (void)band_count;
    for (const sp_feature_job *job = jobs; count > 0; job++, count--) {
        if (job->scales)
            write_scales(job);
        if (!job->cuts)
            scatter_whole(job, &lists[job->first_band]);
        for (uint32_t band = 0; job->cuts && band < job->bands; band++)
            scatter_band(job, band, &lists[job->first_band + band]);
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
    ops->survey_workspace = no_workspace;
    ops->survey = survey;
    ops->scatter_workspace = no_workspace;
    ops->scatter = scatter;
}
