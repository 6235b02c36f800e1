#include "embedding/inputs.h"

#include "base/sized.h"

#include <inttypes.h>
#include <string.h>

void sp_inputs_init(sp_inputs *inputs, sp_context *step, sp_arena *host)
{
    inputs->step = step;
    inputs->features = SP_TAKE(host, sp_feature_job, step->layout->jobs);
    inputs->is_absent = SP_TAKE(host, bool, step->plan->feature_count);
    inputs->rooms = SP_TAKE(host, sp_list_room, step->plan->feature_count);
    inputs->results = SP_TAKE(host, sp_checked_ids, step->plan->feature_count);
    for (size_t i = 0; i < SP_COUNT(inputs->band_counts); i++)
        inputs->band_counts[i] = SP_TAKE(host, sp_band_count, step->layout->lists + 1);
    inputs->dedupes = SP_TAKE(host, sp_dedupe, step->layout->jobs - step->plan->feature_count);
}

void sp_inputs_release(sp_inputs *inputs)
{
    sp_buffer_release(&inputs->step->runtime->budget, &inputs->buffer);
    for (size_t f = 0; inputs->rooms && f < inputs->step->plan->feature_count; f++)
        inputs->rooms[f] = (sp_list_room){0};
}

/* A call's arrays of one kind often lie in one allocation. */
typedef struct {
    sp_known_memory ids, bounds, weights;
} known_memory;

static void check_input_memory(const sp_context *step, size_t f, const sp_feature_job *job,
                               known_memory *known, shardplan_error **error)
{
    if (job->capacity > 0) {
        sp_check_memory(step, f, "array of ids", job->ids, &known->ids, error);
        sp_check_memory(step, f, "array of weights", job->weights, &known->weights, error);
    }
    if (job->form == SP_BY_OFFSETS)
        sp_check_memory(step, f, "array of offsets", job->bounds, &known->bounds, error);
    else if (job->bags > 0)
        sp_check_memory(step, f, "array of lengths", job->bounds, &known->bounds, error);
}

static void check_no_wait(const sp_context *step, size_t f, const shardplan_input *input,
                          shardplan_error **error)
{
    const sp_feature_layout *feature = &step->layout->features[f];
    const sp_table *table = feature->table->table;
    if (input->offsets || input->lengths)
        SP_FEATURE_FAULT(step, f, error, "it has %s; allowed with no_wait: bag_length",
                         input->offsets ? "offsets" : "lengths");
    else if (!input->absent && (feature->bucketized || sp_is_dynamic(table)))
        SP_FEATURE_FAULT(step, f, error, "no_wait cannot route it, as table \"%s\" %s", table->name,
                         sp_is_dynamic(table) ? "is dynamic"
                                              : "sorts its ids by owner; allowed: "
                                                "uncut rows, and no id_profile");
}

/* As yet for the spare list behind all others, which goes nowhere. */
static void set_job(sp_feature_job *job, const sp_layout *layout, const sp_table *table,
                    const shardplan_input *input)
{
    sp_set_job(job, table, input);
    job->first_band = (uint32_t)layout->lists;
}

static void aim_at_owners(sp_feature_job *job, const sp_feature_layout *feature)
{
    job->cuts = feature->bucketized ? feature->table->device_row_cuts : NULL;
    job->bands = feature->lists;
    job->first_band = feature->first_list;
}

static void read_inputs(sp_inputs *inputs, const shardplan_inputs *theirs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    if (!sp_has_every_feature(step, "inputs", theirs->features, theirs->count, error))
        return;
    known_memory known = {0};
    for (size_t f = 0; f < theirs->count && !*error; f++) {
        shardplan_input input;
        if (!sp_read_input(theirs, f, &input, error))
            return;
        sp_check_input(SP_CALLER(step), f, &input, error);
        if (step->no_wait && !*error)
            check_no_wait(step, f, &input, error);
        inputs->is_absent[f] = input.absent;
        const sp_feature_layout *feature = &step->layout->features[f];
        set_job(&inputs->features[f], step->layout, feature->table->table, &input);
        if (!feature->distinct)
            aim_at_owners(&inputs->features[f], feature);
        if (!*error)
            check_input_memory(step, f, &inputs->features[f], &known, error);
    }
}

/* Gives the bytes of the own lists, which follow the offsets. */
static size_t place_arrays(sp_inputs *inputs, sp_arena *memory)
{
    const size_t count = inputs->step->plan->feature_count;
    for (sp_feature_job *job = inputs->features; job < inputs->features + count; job++)
        job->offsets = sp_arena_take(memory, (job->bags + (size_t)1) * sizeof(uint32_t), 16);
    inputs->alarm = sp_arena_take(memory, sizeof *inputs->alarm, 16);
    const size_t offset_bytes = memory->used;
    for (size_t f = 0; f < count; f++) {
        sp_feature_job *job = &inputs->features[f];
        const size_t bytes = (job->room = inputs->rooms[f].ids) * sizeof(uint32_t);
        job->own_ids = bytes > 0 ? sp_arena_take(memory, bytes, 16) : NULL;
        job->own_weights = inputs->rooms[f].has_weights ? sp_arena_take(memory, bytes, 16) : NULL;
        const size_t routed = inputs->step->layout->features[f].job;
        if (routed == f)
            continue;
        inputs->dedupes[routed - count].distinct = sp_arena_take(memory, 2 * bytes, 16);
        inputs->dedupes[routed - count].found = sp_arena_take(memory, sizeof(uint32_t), 16);
        inputs->features[routed].offsets = sp_arena_take(memory, 2 * sizeof(uint32_t), 16);
    }
    return memory->used - offset_bytes;
}

static shardplan_status reserve_arrays(sp_inputs *inputs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    sp_budget *budget = &step->runtime->budget;
    sp_arena memory = {0};
    const int64_t list_bytes = (int64_t)place_arrays(inputs, &memory);
    if (memory.used > inputs->buffer.bytes) {
        sp_buffer_release(budget, &inputs->buffer);
        /* The lists have their headroom each. */
        const int64_t bytes =
            list_bytes + sp_with_headroom(budget, (int64_t)memory.used - list_bytes);
        if (sp_buffer_create(budget, &inputs->buffer, bytes, "a step's ids and offsets", error))
            return SHARDPLAN_OUT_OF_MEMORY;
    }
    place_arrays(inputs, &(sp_arena){.base = inputs->buffer.data});
    return sp_reserve_workspace(step,
                                step->ops->check_workspace(step->runtime->device, inputs->features,
                                                           step->plan->feature_count),
                                error);
}

/* Gives whether some own list did not fit, and so was not written. */
static bool widen_rooms(sp_inputs *inputs)
{
    sp_context *step = inputs->step;
    bool widened = false;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const sp_feature_job *job = &inputs->features[f];
        const sp_feature_layout *feature = &step->layout->features[f];
        sp_list_room *room = &inputs->rooms[f];
        if ((job->checked.count <= room->ids && (room->has_weights || !job->weights)) ||
            !(feature->distinct || sp_is_own_list(feature, step->rank)))
            continue;
        const int64_t bytes =
            sp_with_headroom(&step->runtime->budget, 4 * (int64_t)job->checked.count);
        room->ids = SP_MAX(room->ids, (uint32_t)(bytes / 4));
        room->has_weights |= job->weights != NULL;
        widened = true;
    }
    return widened;
}

/* A feature on the distinct route keeps its bags, as indexes into one bag of its distinct ids. */
static void ask_for_distinct_ids(sp_inputs *inputs, size_t f)
{
    const sp_feature_layout *feature = &inputs->step->layout->features[f];
    const sp_feature_job *own = &inputs->features[f];
    sp_feature_job *routed = &inputs->features[feature->job];
    sp_dedupe *dedupe = &inputs->dedupes[feature->job - inputs->step->plan->feature_count];
    const uint32_t count = own->checked.count;
    dedupe->ids =
        count ? (const char *)own->ids + own->checked.first * (own->wide_ids ? 8 : 4) : NULL;
    dedupe->wide = own->wide_ids;
    dedupe->count = count;
    dedupe->indexes = own->own_ids;
    dedupe->has_padding = own->padding >= 0 && !own->unpooled;
    dedupe->padding = own->padding_id;
    const shardplan_input input = {.ids = dedupe->distinct,
                                   .id_count = count,
                                   .lengths = count ? dedupe->found : NULL,
                                   .offset_type = SHARDPLAN_INT32,
                                   .bags = count > 0};
    uint32_t *offsets = routed->offsets;
    set_job(routed, inputs->step->layout, feature->table->table, &input);
    routed->offsets = offsets;
    routed->unpooled = true;
    aim_at_owners(routed, feature);
}

static shardplan_status check_now(sp_inputs *inputs, sp_feature_job *jobs, size_t count,
                                  sp_band_count *band_counts, shardplan_error **error)
{
    sp_context *step = inputs->step;
    step->ops->check_ids(step->queue, jobs, count, inputs->results, band_counts,
                         step->layout->lists + 1);
    const shardplan_status status = step->ops->wait(step->queue, error);
    for (size_t i = 0; status == SHARDPLAN_OK && i < count; i++)
        jobs[i].checked = inputs->results[i];
    return status;
}

static void find_distinct_ids(sp_inputs *inputs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    const sp_device *device = step->runtime->device;
    const size_t features = step->plan->feature_count, count = step->layout->jobs - features;
    for (size_t f = 0; f < features; f++) {
        if (step->layout->features[f].distinct)
            ask_for_distinct_ids(inputs, f);
    }
    if (sp_checks_later(step)) /* then they are all absent */
        return;
    const size_t to_dedupe = step->ops->dedupe_workspace(device, inputs->dedupes, count);
    const size_t to_check = step->ops->check_workspace(device, inputs->features + features, count);
    if (sp_reserve_workspace(step, SP_MAX(to_dedupe, to_check), error) != SHARDPLAN_OK)
        return;
    step->ops->dedupe(step->queue, inputs->dedupes, count);
    (void)check_now(inputs, inputs->features + features, count, inputs->band_counts[1], error);
}

static void check_later(sp_inputs *inputs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    const size_t count = step->plan->feature_count;
    for (sp_feature_job *job = inputs->features; job < inputs->features + count; job++)
        job->checked =
            (sp_checked_ids){.count = (uint32_t)(job->bags * job->bag_length),
                             .one_per_bag = job->bag_length == 1 || job->bags == 0,
                             .has_long_bag = job->bags > 0 && job->bag_length > SP_LONG_BAG};
    for (size_t i = 0; i < SP_COUNT(inputs->band_counts); i++)
        memset(inputs->band_counts[i], 0, step->layout->lists * sizeof(sp_band_count));
    (void)widen_rooms(inputs);
    if (reserve_arrays(inputs, error) == SHARDPLAN_OK)
        step->ops->check_ids_later(step->queue, inputs->features, count, inputs->alarm);
}

static void check_and_wait(sp_inputs *inputs, const shardplan_inputs *batch,
                           shardplan_error **error)
{
    do {
        if (reserve_arrays(inputs, error) != SHARDPLAN_OK ||
            check_now(inputs, inputs->features, batch->count, inputs->band_counts[0], error))
            return;
        for (size_t f = 0; f < batch->count && !*error; f++)
            sp_report_bad_bags(SP_CALLER(inputs->step), f, &inputs->features[f], batch, f, error);
    } while (!*error && widen_rooms(inputs));
}

void sp_check_inputs(sp_inputs *inputs, const shardplan_inputs *theirs, shardplan_error **error)
{
    const sp_context *step = inputs->step;
    shardplan_inputs batch;
    if (sp_read_sized(&batch, sizeof batch, theirs, "shardplan_inputs", error) == SHARDPLAN_OK)
        read_inputs(inputs, &batch, error);
    if (*error)
        return;
    if (sp_checks_later(step))
        check_later(inputs, error);
    else
        check_and_wait(inputs, &batch, error);
    if (!*error && step->layout->jobs > batch.count)
        find_distinct_ids(inputs, error);
}

void sp_take_late_fault(const sp_inputs *inputs, shardplan_error **error)
{
    const sp_context *step = inputs->step;
    sp_checked_ids fault;
    size_t f;
    if (!step->ops->take_late_fault || !step->ops->take_late_fault(step->queue, &f, &fault))
        return;
    const sp_table *table = step->layout->features[f].table->table;
    SP_FEATURE_FAULT(step, f, error,
                     "in an earlier batch, routed with no_wait, ids[%" PRId64 "] was %" PRId64
                     "; allowed in table \"%s\": 0 to %" PRId64
                     "; that batch gave zeros and changed no row",
                     fault.place, fault.value, table->name, table->rows - 1);
}
