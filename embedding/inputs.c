#include "embedding/inputs.h"

#include "base/sized.h"

#include <inttypes.h>

void sp_inputs_init(sp_inputs *inputs, sp_context *step, sp_arena *host)
{
    inputs->step = step;
    inputs->features = SP_TAKE(host, sp_feature_job, step->plan->feature_count);
    inputs->is_absent = SP_TAKE(host, bool, step->plan->feature_count);
    inputs->rooms = SP_TAKE(host, sp_list_room, step->plan->feature_count);
    inputs->results = SP_TAKE(host, sp_checked_ids, step->plan->feature_count);
    inputs->band_counts = SP_TAKE(host, sp_band_count, step->layout->lists);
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

static void check_input(const sp_context *step, size_t f, const shardplan_input *input,
                        shardplan_error **error)
{
    const int64_t bags = input->bags;
    const shardplan_pooling pooling = step->layout->features[f].table->table->pooling;
    const int64_t fixed_ids = sp_multiply(SP_MAX(bags, 0), SP_MAX(input->bag_length, 1));
    if (bags < 0 || bags >= SP_MAX_IDS)
        SP_FEATURE_FAULT(step, f, error, "it has %" PRId64 " bags; allowed: 0 to %d", bags,
                         SP_MAX_IDS - 1);
    else if ((unsigned)input->id_type > SHARDPLAN_INT32 ||
             (unsigned)input->offset_type > SHARDPLAN_INT32)
        SP_FEATURE_FAULT(
            step, f, error,
            "id_type is %d and offset_type %d; allowed: SHARDPLAN_INT64, SHARDPLAN_INT32",
            (int)input->id_type, (int)input->offset_type);
    else if (input->id_count < 0 || (input->id_count > 0 && !input->ids))
        SP_FEATURE_FAULT(step, f, error, "id_count is %" PRId64 "; allowed: 0%s", input->id_count,
                         input->ids ? " or more" : ", as ids is NULL");
    else if ((input->offsets != NULL) + (input->lengths != NULL) + (input->bag_length != 0) > 1)
        SP_FEATURE_FAULT(step, f, error, "%s", "give only one of offsets, lengths and bag_length");
    else if (input->bag_length < 0)
        SP_FEATURE_FAULT(step, f, error, "bag_length is %" PRId64 "; allowed: 1 or more",
                         input->bag_length);
    else if (!input->offsets && !input->lengths && fixed_ids > SP_MIN(input->id_count, SP_MAX_IDS))
        SP_FEATURE_FAULT(step, f, error,
                         "without offsets or lengths its %" PRId64 " bags take %" PRId64
                         " ids; allowed: id_count, which is %" PRId64 ", and at most %d",
                         bags, fixed_ids, input->id_count, SP_MAX_IDS);
    else if (input->weights && pooling != SHARDPLAN_POOL_SUM)
        SP_FEATURE_FAULT(step, f, error, "it has weights, but its pooling is %s; allowed: sum",
                         shardplan_pooling_name(pooling));
}

static sp_feature_job job_of(const sp_feature_layout *feature, const shardplan_input *input)
{
    const sp_table *table = feature->table->table;
    sp_bag_form form = input->offsets ? SP_BY_OFFSETS : SP_BY_LENGTHS;
    if (!input->offsets && !input->lengths)
        form = SP_BY_FIXED_LENGTH;
    return (sp_feature_job){.ids = input->ids,
                            .bounds = input->offsets ? input->offsets : input->lengths,
                            .weights = input->weights,
                            .capacity = input->id_count,
                            .bag_length = SP_MAX(input->bag_length, 1),
                            .bags = (uint32_t)input->bags,
                            .form = form,
                            .wide_ids = input->id_type == SHARDPLAN_INT64,
                            .wide_bounds = input->offset_type == SHARDPLAN_INT64,
                            .rows = table->rows,
                            .padding = table->padding_row,
                            .unpooled = table->pooling == SHARDPLAN_POOL_NONE,
                            .cuts = feature->bucketized ? feature->table->device_row_cuts : NULL,
                            .bands = feature->lists,
                            .first_band = feature->first_list};
}

static bool read_input(const shardplan_inputs *theirs, size_t f, shardplan_input *out,
                       shardplan_error **error)
{
    if (sp_read_element(out, sizeof *out, (const char *)theirs->features + f * theirs->element_size,
                        theirs->element_size, "shardplan_inputs.element_size",
                        error) != SHARDPLAN_OK)
        return false;
    if (out->absent) {
        *out = (shardplan_input){.absent = true};
    } else if (!out->has_bags && out->bags == 0) {
        out->bags = theirs->bags;
        out->first_bag = theirs->first_bag;
    }
    return true;
}

static void read_inputs(sp_inputs *inputs, const shardplan_inputs *theirs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    if (!sp_has_every_feature(step, "inputs", theirs->features, theirs->count, error))
        return;
    known_memory known = {0};
    for (size_t f = 0; f < theirs->count && !*error; f++) {
        shardplan_input input;
        if (!read_input(theirs, f, &input, error))
            return;
        check_input(step, f, &input, error);
        inputs->is_absent[f] = input.absent;
        inputs->features[f] = job_of(&step->layout->features[f], &input);
        if (!*error)
            check_input_memory(step, f, &inputs->features[f], &known, error);
    }
}

/* The bag that holds ids[place]. The bounds are valid, but may lie on a device. */
static int64_t bag_of(const sp_context *step, const sp_feature_job *job, int64_t place)
{
    if (job->form == SP_BY_FIXED_LENGTH)
        return place / job->bag_length;
    union {
        int64_t wide[256];
        int32_t narrow[256];
    } piece = {{0}};
    const size_t bytes = job->wide_bounds ? 8 : 4, length = SP_COUNT(piece.wide);
    const char *ends = (const char *)job->bounds + (job->form == SP_BY_OFFSETS ? bytes : 0);
    int64_t end = 0;
    for (uint32_t bag = 0; bag < job->bags; bag++) {
        if (bag % length == 0)
            step->ops->download(step->queue, &piece, ends + bag * bytes,
                                SP_MIN(length, job->bags - bag) * bytes);
        const int64_t bound =
            job->wide_bounds ? piece.wide[bag % length] : piece.narrow[bag % length];
        end = job->form == SP_BY_OFFSETS ? bound : end + bound;
        if (place < end)
            return bag;
    }
    return job->bags;
}

static void report_fault(sp_inputs *inputs, size_t f, const shardplan_inputs *theirs,
                         shardplan_error **error)
{
    sp_context *step = inputs->step;
    const sp_feature_job *job = &inputs->features[f];
    const sp_checked_ids *checked = &job->checked;
    shardplan_input input;
    if (checked->fault == SP_INPUT_OK || !read_input(theirs, f, &input, error))
        return;
    const int64_t first_bag = input.first_bag;
    if (checked->fault == SP_BAD_OFFSET)
        SP_FEATURE_FAULT(step, f, error,
                         "offsets[%" PRId64 "] is %" PRId64
                         "; offsets may not fall, and stay within "
                         "the ids: 0 to %" PRId64,
                         first_bag + checked->place, checked->value, job->capacity);
    else if (checked->fault == SP_BAD_LENGTH)
        SP_FEATURE_FAULT(step, f, error,
                         "lengths[%" PRId64 "] is %" PRId64
                         "; lengths are 0 or more, and add up to "
                         "at most the %" PRId64 " ids",
                         first_bag + checked->place, checked->value, job->capacity);
    else if (checked->fault == SP_TOO_MANY_IDS)
        SP_FEATURE_FAULT(step, f, error,
                         "its bags hold %" PRId64 " ids; allowed: up to %d in a step",
                         checked->value, SP_MAX_IDS);
    else
        SP_FEATURE_FAULT(step, f, error,
                         "ids[%" PRId64 "], in bag %" PRId64 ", is %" PRId64
                         "; allowed in table \"%s\": 0 to %" PRId64 "%s",
                         input.first_id + checked->place,
                         first_bag + bag_of(step, job, checked->place), checked->value,
                         step->layout->features[f].table->table->name, job->rows - 1,
                         checked->value < 0 && checked->value + job->rows == job->padding
                             ? "; a negative padding_idx counts from the end, so that -1 names the "
                               "last row: pad with that row's own number"
                             : "");
}

/* Gives the bytes of the own lists, which follow the offsets. */
static size_t place_arrays(sp_inputs *inputs, sp_arena *memory)
{
    const size_t count = inputs->step->plan->feature_count;
    for (sp_feature_job *job = inputs->features; job < inputs->features + count; job++)
        job->offsets = sp_arena_take(memory, (job->bags + (size_t)1) * sizeof(uint32_t), 16);
    const size_t offset_bytes = memory->used;
    for (size_t f = 0; f < count; f++) {
        sp_feature_job *job = &inputs->features[f];
        const size_t bytes = (job->room = inputs->rooms[f].ids) * sizeof(uint32_t);
        job->own_ids = bytes > 0 ? sp_arena_take(memory, bytes, 16) : NULL;
        job->own_weights = inputs->rooms[f].has_weights ? sp_arena_take(memory, bytes, 16) : NULL;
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
        sp_list_room *room = &inputs->rooms[f];
        if ((job->checked.count <= room->ids && (room->has_weights || !job->weights)) ||
            !sp_is_own_list(&step->layout->features[f], step->rank))
            continue;
        const int64_t bytes =
            sp_with_headroom(&step->runtime->budget, 4 * (int64_t)job->checked.count);
        room->ids = SP_MAX(room->ids, (uint32_t)(bytes / 4));
        room->has_weights |= job->weights != NULL;
        widened = true;
    }
    return widened;
}

void sp_check_inputs(sp_inputs *inputs, const shardplan_inputs *theirs, shardplan_error **error)
{
    sp_context *step = inputs->step;
    shardplan_inputs batch;
    if (sp_read_sized(&batch, sizeof batch, theirs, "shardplan_inputs", error) == SHARDPLAN_OK)
        read_inputs(inputs, &batch, error);
    do {
        if (*error || reserve_arrays(inputs, error) != SHARDPLAN_OK)
            return;
        step->ops->check_ids(step->queue, inputs->features, batch.count, inputs->results,
                             inputs->band_counts, step->layout->lists);
        if (step->ops->wait(step->queue, error) != SHARDPLAN_OK)
            return;
        for (size_t f = 0; f < batch.count && !*error; f++) {
            inputs->features[f].checked = inputs->results[f];
            report_fault(inputs, f, &batch, error);
        }
    } while (!*error && widen_rooms(inputs));
}
