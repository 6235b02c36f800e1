/* Scenarios of check_ids and bucketize. */
#include "tests/kernels/rig.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The most are too many for a GPU's block to count by itself. */
enum { MANY_BANDS = 70, MOST_BANDS = 1030 };

static void *put_integers(rig *r, const char *name, const int64_t *values, size_t count, bool wide)
{
    if (wide)
        return rig_put(r, name, values, count, sizeof *values, RIG_EXACT);
    int32_t *narrow = SP_TEST_NEW(int32_t, count);
    for (size_t i = 0; i < count; i++)
        narrow[i] = (int32_t)values[i];
    return rig_take(r, name, narrow, count, sizeof *narrow, RIG_EXACT);
}

static void draw_rows(rig *r, sp_feature_job *job, int64_t *cuts)
{
    const bool has_most = job->bags > MOST_BANDS && r->round % 2;
    const bool bucketized = has_most || !rig_one_in(r, 3), huge = job->wide_ids && rig_one_in(r, 3);
    job->bands = bucketized ? rig_draw(r, 1, rig_one_in(r, 4) ? MANY_BANDS : 5) : 1;
    if (has_most)
        job->bands = MOST_BANDS;
    const bool even = rig_one_in(r, 2);
    const uint32_t longest = huge ? UINT32_C(1) << 31 : rig_draw(r, 1, 40);
    cuts[0] = 0;
    for (uint32_t band = 0; band < job->bands; band++)
        cuts[band + 1] = cuts[band] + (even ? longest : rig_draw(r, 1, longest));
    job->rows = cuts[job->bands];
    job->padding = rig_one_in(r, 2) ? -1 : sp_draw_between(&r->dice, 0, job->rows - 1);
    job->padding_id = job->padding;
    if (bucketized)
        job->cuts = rig_put(r, "cuts", cuts, job->bands + 1, sizeof *cuts, RIG_EXACT);
}

/* Returns the range of the id array that the bags use. */
static sp_checked_ids draw_bounds(rig *r, sp_feature_job *job)
{
    uint32_t *offsets = rig_host_offsets(r, job->bags);
    job->form = (sp_bag_form)rig_draw(r, SP_BY_OFFSETS, SP_BY_FIXED_LENGTH);
    job->bag_length = rig_one_in(r, 2) ? 1 : rig_draw(r, 2, 5);
    const bool regular = job->form == SP_BY_FIXED_LENGTH || rig_one_in(r, 4);
    for (uint32_t bag = 0; regular && bag <= job->bags; bag++)
        offsets[bag] = bag * job->bag_length;
    const bool by_offsets = job->form == SP_BY_OFFSETS;
    const sp_checked_ids used = {.first = by_offsets ? rig_draw(r, 0, 7) : 0,
                                 .count = offsets[job->bags]};
    int64_t *bounds = SP_TEST_NEW(int64_t, job->bags + 1);
    for (uint32_t i = 0; i < job->bags + by_offsets; i++)
        bounds[i] = by_offsets ? used.first + offsets[i] : offsets[i + 1] - offsets[i];
    if (job->form != SP_BY_FIXED_LENGTH)
        job->bounds = put_integers(r, "bounds", bounds, job->bags + by_offsets, job->wide_bounds);
    free(bounds);
    free(offsets);
    return used;
}

static int64_t draw_id(rig *r, const sp_feature_job *job, const int64_t *cuts)
{
    if (job->padding >= 0 && rig_one_in(r, 4))
        return job->padding;
    const uint32_t band = rig_draw(r, 0, job->bands - 1);
    if (rig_one_in(r, 3))
        return rig_one_in(r, 2) ? cuts[band] : cuts[band + 1] - 1;
    return sp_draw_between(&r->dice, cuts[band], cuts[band + 1] - 1);
}

/* Ids that no bag uses are always bad; a spoiled feature has some more. */
static sp_feature_job draw_feature(rig *r, uint32_t bags, bool spoiled)
{
    sp_feature_job job = {.bags = bags, .wide_ids = rig_one_in(r, 2)};
    job.wide_bounds = rig_one_in(r, 2);
    job.unpooled = rig_one_in(r, 5);
    int64_t cuts[MOST_BANDS + 1];
    draw_rows(r, &job, cuts);
    const sp_checked_ids used = draw_bounds(r, &job);
    job.capacity = used.first + used.count + rig_draw(r, 0, 3);
    int64_t *ids = SP_TEST_NEW(int64_t, job.capacity);
    for (int64_t i = 0; i < job.capacity; i++) {
        const bool good = i >= used.first && i < used.first + used.count &&
                          !(spoiled && rig_one_in(r, (int)used.count / 3 + 1));
        ids[i] = good ? draw_id(r, &job, cuts) : i % 2 ? -1 - i : job.rows + i;
    }
    job.ids = put_integers(r, "ids", ids, job.capacity, job.wide_ids);
    free(ids);
    if (!job.unpooled && rig_one_in(r, 3))
        job.weights = rig_floats(r, "id weights", job.capacity, -1, 1);
    job.offsets = rig_put(r, "offsets", NULL, bags + 1, sizeof *job.offsets, RIG_EXACT);
    if (!job.cuts && rig_one_in(r, 2)) {
        const rig_match match = spoiled ? RIG_UNSPECIFIED : RIG_EXACT;
        job.room = rig_draw(r, used.count - (used.count > 0), used.count + 2);
        job.own_ids = rig_put(r, "own ids", NULL, job.room, sizeof(uint32_t), match);
        if (rig_one_in(r, 2))
            job.own_weights = rig_put(r, "own weights", NULL, job.room, sizeof(float), match);
    }
    return job;
}

/* Puts what the check must find among the rig's arrays, to be compared with them. */
static void note_findings(rig *r, const sp_feature_job *job, const sp_band_count *counts)
{
    const sp_checked_ids *found = &job->checked;
    const int64_t fault[] = {found->fault, found->place, found->value};
    const int64_t result[] = {SP_INPUT_OK, found->count, found->count ? found->first : 0,
                              job->unpooled || found->one_per_bag};
    if (found->fault != SP_INPUT_OK)
        rig_put(r, "findings", fault, SP_COUNT(fault), sizeof *fault, RIG_EXACT);
    else
        rig_put(r, "findings", result, SP_COUNT(result), sizeof *result, RIG_EXACT);
    if (found->fault == SP_INPUT_OK && job->cuts)
        rig_put(r, "band counts", counts, job->bands, sizeof *counts, RIG_EXACT);
    if (found->fault != SP_INPUT_OK || found->one_per_bag || job->unpooled)
        rig_leave_unspecified(r, job->offsets);
}

static uint32_t *room(rig *r, const char *name, bool wanted, size_t count)
{
    return wanted ? rig_put(r, name, NULL, count, sizeof(uint32_t), RIG_EXACT) : NULL;
}

static void make_room(rig *r, sp_feature_job *job, const sp_band_count *counts, sp_list *lists)
{
    const uint32_t ids = job->checked.count;
    const bool positions = job->cuts && rig_one_in(r, 2);
    const bool has_keys = job->has_raw_ids && rig_one_in(r, 2);
    if (!job->unpooled && rig_one_in(r, 2))
        job->scales = rig_put(r, "scales", NULL, job->bags, sizeof(float), RIG_FP32);
    if (job->cuts)
        job->picks = rig_put(r, "picks", NULL, ids, sizeof(sp_pick), RIG_EXACT);
    job->places = room(r, "places", job->cuts && rig_one_in(r, 2), ids);
    for (uint32_t band = 0; band < job->bands; band++) {
        sp_list *list = &lists[band];
        *list = (sp_list){0};
        list->count = job->cuts ? counts[band].ids : ids;
        list->bags = job->cuts ? counts[band].bags : job->unpooled ? ids : job->bags;
        const bool ragged =
            job->cuts ? list->bags < list->count : !job->unpooled && !job->checked.one_per_bag;
        if (job->own_ids)
            continue;
        if (has_keys)
            list->keys = rig_put(r, "list keys", NULL, list->count, sizeof(uint64_t), RIG_EXACT);
        list->ids = room(r, "list ids", !has_keys, list->count);
        list->offsets = room(r, "list offsets", ragged, list->bags + 1);
        list->weights = (float *)room(r, "list weights", job->weights, list->count);
        list->positions = room(r, "list positions", positions, list->count);
    }
}

static void route(rig *r, bool spoiled)
{
    sp_feature_job jobs[RIG_JOBS];
    sp_checked_ids results[RIG_JOBS];
    sp_band_count counts[RIG_JOBS * MOST_BANDS];
    sp_list lists[RIG_JOBS * MOST_BANDS];
    uint32_t bands = 0;
    for (int j = 0; j < RIG_JOBS; j++) {
        jobs[j] = draw_feature(r, rig_job_bags(r, j), spoiled && j != 5);
        jobs[j].first_band = bands;
        bands += jobs[j].bands;
    }
    memset(results, 0xff, sizeof results);
    memset(counts, 0xff, sizeof counts);
    rig_workspace(r, r->ops->check_workspace(r->queue->device, jobs, RIG_JOBS));
    r->ops->check_ids(r->queue, jobs, RIG_JOBS, results, counts, bands);
    for (int j = 0; j < RIG_JOBS; j++) {
        jobs[j].checked = results[j];
        note_findings(r, &jobs[j], &counts[jobs[j].first_band]);
    }
    if (spoiled)
        return;
    for (int j = 0; j < RIG_JOBS; j++) {
        assert_int_equal(results[j].fault, SP_INPUT_OK);
        make_room(r, &jobs[j], &counts[jobs[j].first_band], &lists[jobs[j].first_band]);
    }
    rig_workspace(r, r->ops->bucketize_workspace(r->queue->device, jobs, RIG_JOBS));
    r->ops->bucketize(r->queue, jobs, RIG_JOBS, lists, bands);
}

void play_route(rig *r)
{
    route(r, false);
}

#define FAR (INT64_C(1) << 32)

/* Three bags, or none with an "only offset", over these six ids and ten rows. */
static const int64_t known_ids[] = {9, 0, 3, 10, FAR + 1, -1};
static const struct {
    const char *name;
    sp_bag_form form;
    sp_input_fault fault;
    int64_t bounds[4], place, value;
} known_faults[] = {
    {"negative first offset", SP_BY_OFFSETS, SP_BAD_OFFSET, {-1, 1, 2, 3}, 0, -1},
    {"negative only offset", SP_BY_OFFSETS, SP_BAD_OFFSET, {-1}, 0, -1},
    {"only offset past the ids", SP_BY_OFFSETS, SP_BAD_OFFSET, {7}, 0, 7},
    {"falling offsets", SP_BY_OFFSETS, SP_BAD_OFFSET, {0, 3, 2, 1}, 2, 2},
    {"offset before bad ids", SP_BY_OFFSETS, SP_BAD_OFFSET, {0, 5, 6, 7}, 3, 7},
    {"offset far past the ids", SP_BY_OFFSETS, SP_BAD_OFFSET, {0, FAR + 1, 2, 3}, 1, FAR + 1},
    {"extreme offsets", SP_BY_OFFSETS, SP_BAD_OFFSET, {1, INT64_MIN, INT64_MAX, 3}, 1, INT64_MIN},
    {"negative length", SP_BY_LENGTHS, SP_BAD_LENGTH, {2, -1, -2}, 1, -1},
    {"lengths past the ids", SP_BY_LENGTHS, SP_BAD_LENGTH, {3, 3, 1}, 2, 1},
    {"length of 1 in 32 bits", SP_BY_LENGTHS, SP_BAD_LENGTH, {1, FAR + 1, 1}, 1, FAR + 1},
    {"lengths that overflow",
     SP_BY_LENGTHS,
     SP_BAD_LENGTH,
     {2, INT64_MAX, INT64_MAX},
     1,
     INT64_MAX},
    {"id equal to the rows", SP_BY_LENGTHS, SP_BAD_ID, {2, 2, 2}, 3, 10},
    {"id of 1 in 32 bits", SP_BY_OFFSETS, SP_BAD_ID, {4, 4, 5, 6}, 4, FAR + 1},
    {"negative id", SP_BY_OFFSETS, SP_BAD_ID, {5, 5, 5, 6}, 5, -1},
};

static void check_known_fault(rig *r, size_t c, bool bucketized)
{
    static const int64_t cuts[] = {0, 4, 10};
    sp_feature_job job = {.capacity = SP_COUNT(known_ids),
                          .bags = strstr(known_faults[c].name, "only offset") ? 0 : 3,
                          .form = known_faults[c].form,
                          .wide_ids = true,
                          .wide_bounds = true,
                          .rows = 10,
                          .padding = -1,
                          .bands = bucketized ? 2 : 1};
    job.ids = put_integers(r, "ids", known_ids, SP_COUNT(known_ids), true);
    job.bounds =
        put_integers(r, "bounds", known_faults[c].bounds, 3 + (job.form == SP_BY_OFFSETS), true);
    job.cuts = bucketized ? put_integers(r, "cuts", cuts, SP_COUNT(cuts), true) : NULL;
    job.offsets = rig_put(r, "offsets", NULL, 4, sizeof *job.offsets, RIG_UNSPECIFIED);
    sp_checked_ids got;
    sp_band_count counts[2];
    rig_workspace(r, r->ops->check_workspace(r->queue->device, &job, 1));
    r->ops->check_ids(r->queue, &job, 1, &got, counts, job.bands);
    if (got.fault != known_faults[c].fault || got.place != known_faults[c].place ||
        got.value != known_faults[c].value)
        fail_msg("%s: fault %d at %" PRId64 ", with value %" PRId64, known_faults[c].name,
                 (int)got.fault, got.place, got.value);
}

void play_bad_input(rig *r)
{
    route(r, true);
    const size_t count = SP_COUNT(known_faults), round = (size_t)r->round;
    check_known_fault(r, round % count, round / count % 2);
}
