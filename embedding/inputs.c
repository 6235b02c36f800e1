/* Reads the caller's inputs, outputs and gradients, and says what is wrong with them. */
#include "base/sized.h"
#include "embedding/stages.h"

#include <inttypes.h>

#define FEATURE_FAULT(step, feature, error, format, ...)                                           \
    sp_add_fault(error, SHARDPLAN_INVALID, "feature \"%s\" on rank %d: " format,                   \
                 (step)->runtime->plan->feature_names[feature], (step)->runtime->rank,             \
                 __VA_ARGS__)

static bool has_every_feature(const shardplan_step *step, const char *what, const void *features,
                              size_t count, shardplan_error **error)
{
    const size_t wanted = step->runtime->plan->feature_count;
    if (count == wanted && (features || wanted == 0))
        return true;
    sp_add_fault(error, SHARDPLAN_INVALID,
                 "rank %d gave %s for %zu features, but the plan has %zu; give all, in its order",
                 step->runtime->rank, what, features ? count : 0, wanted);
    return false;
}

/* A call's arrays of one kind often lie in one allocation. */
typedef struct {
    sp_known_memory ids, bounds, weights, values;
} known_memory;

static void check_memory(const shardplan_step *step, size_t f, const char *what, const void *array,
                         sp_known_memory *known, shardplan_error **error)
{
    const char *place = sp_foreign_memory(step->runtime->device, array, known);
    if (place)
        FEATURE_FAULT(step, f, error, "its " SP_FOREIGN_MEMORY, what, place);
}

static void check_input_memory(const shardplan_step *step, size_t f, known_memory *known,
                               shardplan_error **error)
{
    const sp_feature_job *job = &step->features[f];
    if (job->capacity > 0) {
        check_memory(step, f, "array of ids", job->ids, &known->ids, error);
        check_memory(step, f, "array of weights", job->weights, &known->weights, error);
    }
    if (job->form == SP_BY_OFFSETS)
        check_memory(step, f, "array of offsets", job->bounds, &known->bounds, error);
    else if (job->bags > 0)
        check_memory(step, f, "array of lengths", job->bounds, &known->bounds, error);
}

static void check_input(const shardplan_step *step, size_t f, const shardplan_input *input,
                        int64_t bags, shardplan_error **error)
{
    const shardplan_pooling pooling = step->layout->features[f].table->table->pooling;
    const int64_t fixed_ids = sp_multiply(bags, SP_MAX(input->bag_length, 1));
    if ((unsigned)input->id_type > SHARDPLAN_INT32 ||
        (unsigned)input->offset_type > SHARDPLAN_INT32)
        FEATURE_FAULT(step, f, error,
                      "id_type is %d and offset_type %d; allowed: SHARDPLAN_INT64, SHARDPLAN_INT32",
                      (int)input->id_type, (int)input->offset_type);
    else if (input->id_count < 0 || (input->id_count > 0 && !input->ids))
        FEATURE_FAULT(step, f, error, "id_count is %" PRId64 "; allowed: 0%s", input->id_count,
                      input->ids ? " or more" : ", as ids is NULL");
    else if ((input->offsets != NULL) + (input->lengths != NULL) + (input->bag_length != 0) > 1)
        FEATURE_FAULT(step, f, error, "%s", "give only one of offsets, lengths and bag_length");
    else if (input->bag_length < 0)
        FEATURE_FAULT(step, f, error, "bag_length is %" PRId64 "; allowed: 1 or more",
                      input->bag_length);
    else if (!input->offsets && !input->lengths && fixed_ids > SP_MIN(input->id_count, SP_MAX_IDS))
        FEATURE_FAULT(step, f, error,
                      "without offsets or lengths its %" PRId64 " bags take %" PRId64
                      " ids; allowed: id_count, which is %" PRId64 ", and at most %d",
                      bags, fixed_ids, input->id_count, SP_MAX_IDS);
    else if (input->weights && pooling != SHARDPLAN_POOL_SUM)
        FEATURE_FAULT(step, f, error, "it has weights, but its pooling is %s; allowed: sum",
                      shardplan_pooling_name(pooling));
}

static sp_feature_job job_of(const sp_feature_layout *feature, const shardplan_input *input,
                             int64_t bags)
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
                            .bags = (uint32_t)bags,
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

static bool read_input(const shardplan_inputs *inputs, size_t f, shardplan_input *out,
                       shardplan_error **error)
{
    return sp_read_element(
               out, sizeof *out, (const char *)inputs->features + f * inputs->element_size,
               inputs->element_size, "shardplan_inputs.element_size", error) == SHARDPLAN_OK;
}

static void read_inputs(shardplan_step *step, const shardplan_inputs *inputs,
                        shardplan_error **error)
{
    if (inputs->bags < 0 || inputs->bags >= SP_MAX_IDS) {
        sp_add_fault(error, SHARDPLAN_INVALID, "rank %d gave %" PRId64 " bags; allowed: 0 to %d",
                     step->runtime->rank, inputs->bags, SP_MAX_IDS - 1);
        return;
    }
    if (!has_every_feature(step, "inputs", inputs->features, inputs->count, error))
        return;
    known_memory known = {0};
    for (size_t f = 0; f < inputs->count && !*error; f++) {
        shardplan_input input;
        if (!read_input(inputs, f, &input, error))
            return;
        check_input(step, f, &input, inputs->bags, error);
        step->features[f] = job_of(&step->layout->features[f], &input, inputs->bags);
        if (!*error)
            check_input_memory(step, f, &known, error);
    }
}

/* The bag that holds ids[place]. The bounds are valid, but may lie on a device. */
static int64_t bag_of(shardplan_step *step, const sp_feature_job *job, int64_t place)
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

static void report_survey(shardplan_step *step, size_t f, const shardplan_inputs *inputs,
                          shardplan_error **error)
{
    const sp_feature_job *job = &step->features[f];
    const sp_survey *survey = &job->survey;
    const int64_t first_bag = inputs->first_bag;
    shardplan_input input;
    if (survey->fault == SP_INPUT_OK || !read_input(inputs, f, &input, error))
        return;
    if (survey->fault == SP_BAD_OFFSET)
        FEATURE_FAULT(step, f, error,
                      "offsets[%" PRId64 "] is %" PRId64 "; offsets may not fall, and stay within "
                      "the ids: 0 to %" PRId64,
                      first_bag + survey->place, survey->value, job->capacity);
    else if (survey->fault == SP_BAD_LENGTH)
        FEATURE_FAULT(step, f, error,
                      "lengths[%" PRId64 "] is %" PRId64 "; lengths are 0 or more, and add up to "
                      "at most the %" PRId64 " ids",
                      first_bag + survey->place, survey->value, job->capacity);
    else if (survey->fault == SP_TOO_MANY_IDS)
        FEATURE_FAULT(step, f, error, "its bags hold %" PRId64 " ids; allowed: up to %d in a step",
                      survey->value, SP_MAX_IDS);
    else
        FEATURE_FAULT(step, f, error,
                      "ids[%" PRId64 "], in bag %" PRId64 ", is %" PRId64
                      "; allowed in table \"%s\": 0 to %" PRId64,
                      input.first_id + survey->place, first_bag + bag_of(step, job, survey->place),
                      survey->value, step->layout->features[f].table->table->name, job->rows - 1);
}

/* Gives the bytes of the own lists, which follow the offsets. */
static size_t place_survey(shardplan_step *step, sp_arena *memory)
{
    const size_t count = step->runtime->plan->feature_count;
    for (sp_feature_job *job = step->features; job < step->features + count; job++)
        job->offsets = sp_arena_take(memory, (job->bags + (size_t)1) * sizeof(uint32_t), 16);
    const size_t offset_bytes = memory->used;
    for (size_t f = 0; f < count; f++) {
        sp_feature_job *job = &step->features[f];
        const size_t bytes = (job->room = step->rooms[f].ids) * sizeof(uint32_t);
        job->own_ids = bytes > 0 ? sp_arena_take(memory, bytes, 16) : NULL;
        job->own_weights = step->rooms[f].has_weights ? sp_arena_take(memory, bytes, 16) : NULL;
    }
    return memory->used - offset_bytes;
}

static shardplan_status reserve_survey(shardplan_step *step, shardplan_error **error)
{
    sp_ledger *ledger = &step->runtime->ledger;
    sp_arena memory = {0};
    const int64_t list_bytes = (int64_t)place_survey(step, &memory);
    if (memory.used > step->survey_buffer.bytes) {
        sp_buffer_release(ledger, &step->survey_buffer);
        /* The lists have their headroom each. */
        const int64_t bytes =
            list_bytes + sp_with_headroom(ledger, (int64_t)memory.used - list_bytes);
        if (sp_buffer_create(ledger, &step->survey_buffer, bytes, "a step's ids and offsets",
                             error))
            return SHARDPLAN_OUT_OF_MEMORY;
    }
    place_survey(step, &(sp_arena){.base = step->survey_buffer.data});
    return sp_step_reserve_workspace(
        step,
        step->ops->survey_workspace(step->runtime->device, step->features,
                                    step->runtime->plan->feature_count),
        error);
}

/* Gives whether some own list did not fit, and so was not written. */
static bool widen_rooms(shardplan_step *step)
{
    bool widened = false;
    for (size_t f = 0; f < step->runtime->plan->feature_count; f++) {
        const sp_feature_job *job = &step->features[f];
        sp_list_room *room = &step->rooms[f];
        if ((job->survey.count <= room->ids && (room->has_weights || !job->weights)) ||
            !sp_is_own_list(&step->layout->features[f], step->runtime->rank))
            continue;
        const int64_t bytes =
            sp_with_headroom(&step->runtime->ledger, 4 * (int64_t)job->survey.count);
        room->ids = SP_MAX(room->ids, (uint32_t)(bytes / 4));
        room->has_weights |= job->weights != NULL;
        widened = true;
    }
    return widened;
}

void sp_survey_inputs(shardplan_step *step, const shardplan_inputs *inputs, shardplan_error **error)
{
    shardplan_inputs batch;
    if (sp_read_sized(&batch, sizeof batch, inputs, "shardplan_inputs", error) == SHARDPLAN_OK)
        read_inputs(step, &batch, error);
    do {
        if (*error || reserve_survey(step, error) != SHARDPLAN_OK)
            return;
        step->ops->survey(step->queue, step->features, batch.count, step->surveys,
                          step->band_counts, step->layout->lists);
        if (step->ops->wait(step->queue, error) != SHARDPLAN_OK)
            return;
        for (size_t f = 0; f < batch.count && !*error; f++) {
            step->features[f].survey = step->surveys[f];
            report_survey(step, f, &batch, error);
        }
    } while (!*error && widen_rooms(step));
}

static void check_matrix(const shardplan_step *step, size_t f, bool backward, known_memory *known,
                         shardplan_error **error)
{
    const shardplan_matrix *matrix = &step->matrices[f];
    const sp_feature_job *job = &step->features[f];
    const int64_t width = step->layout->features[f].table->table->columns;
    const char *what = backward ? "gradient" : "output";
    if (!matrix->data && sp_output_rows(job) > 0)
        FEATURE_FAULT(step, f, error, "its %s is NULL; every feature needs one", what);
    else if (matrix->dtype != SHARDPLAN_FP32)
        FEATURE_FAULT(step, f, error, "its %s has dtype %d; allowed: SHARDPLAN_FP32", what,
                      (int)matrix->dtype);
    else if (matrix->row_stride < width)
        FEATURE_FAULT(step, f, error,
                      "its %s has row_stride %" PRId64 "; allowed: 0, or %" PRId64 " or more", what,
                      matrix->row_stride, width);
    else if (backward && matrix->weights_grad && !job->weights && job->survey.count > 0)
        FEATURE_FAULT(step, f, error, "%s", "weights_grad is set, but its input had no weights");
    else if (sp_output_rows(job) > 0)
        check_memory(step, f, what, matrix->data, &known->values, error);
    if (backward && job->weights && job->survey.count > 0)
        check_memory(step, f, "weights_grad", matrix->weights_grad, &known->weights, error);
}

void sp_bind_matrices(shardplan_step *step, const shardplan_matrices *matrices, bool backward,
                      shardplan_error **error)
{
    shardplan_matrices all;
    if (sp_read_sized(&all, sizeof all, matrices, "shardplan_matrices", error) != SHARDPLAN_OK ||
        !has_every_feature(step, backward ? "gradients" : "outputs", all.features, all.count,
                           error))
        return;
    known_memory known = {0};
    for (size_t f = 0; f < all.count && !*error; f++) {
        shardplan_matrix *matrix = &step->matrices[f];
        if (sp_read_element(matrix, sizeof *matrix,
                            (const char *)all.features + f * all.element_size, all.element_size,
                            "shardplan_matrices.element_size", error))
            return;
        if (matrix->row_stride == 0)
            matrix->row_stride = step->layout->features[f].table->table->columns;
        check_matrix(step, f, backward, &known, error);
    }
    for (size_t i = 0; i < step->outlet_count && !*error; i++) {
        const sp_outlet *outlet = &step->outlets[i];
        const shardplan_matrix *matrix = &step->matrices[outlet->feature];
        outlet->records->values =
            matrix->data ? (float *)matrix->data + outlet->first_column : NULL;
        outlet->records->stride = matrix->row_stride;
    }
}
