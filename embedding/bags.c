#include "embedding/bags.h"

#include "base/sized.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

sp_rank_text sp_on_rank(int rank)
{
    sp_rank_text out = {""};
    if (rank != SP_NO_RANK)
        (void)snprintf(out.text, sizeof out.text, " on rank %d", rank);
    return out;
}

static const sp_table *table_of(const sp_caller *caller, size_t feature)
{
    return &caller->plan->tables[caller->plan->feature_tables[feature]];
}

bool sp_read_input(const shardplan_inputs *theirs, size_t index, shardplan_input *out,
                   shardplan_error **error)
{
    if (sp_read_element(
            out, sizeof *out, (const char *)theirs->features + index * theirs->element_size,
            theirs->element_size, "shardplan_inputs.element_size", error) != SHARDPLAN_OK)
        return false;
    if (out->absent) {
        *out = (shardplan_input){.absent = true};
    } else if (!out->has_bags && out->bags == 0) {
        out->bags = theirs->bags;
        out->first_bag = theirs->first_bag;
    }
    return true;
}

void sp_check_input(const sp_caller *caller, size_t feature, const shardplan_input *input,
                    shardplan_error **error)
{
    const int64_t bags = input->bags;
    const shardplan_pooling pooling = table_of(caller, feature)->pooling;
    const int64_t fixed_ids = sp_multiply(SP_MAX(bags, 0), SP_MAX(input->bag_length, 1));
    if (bags < 0 || bags >= SP_MAX_IDS)
        SP_FEATURE_FAULT(caller, feature, error, "it has %" PRId64 " bags; allowed: 0 to %d", bags,
                         SP_MAX_IDS - 1);
    else if ((unsigned)input->id_type > SHARDPLAN_INT32 ||
             (unsigned)input->offset_type > SHARDPLAN_INT32)
        SP_FEATURE_FAULT(
            caller, feature, error,
            "id_type is %d and offset_type %d; allowed: SHARDPLAN_INT64, SHARDPLAN_INT32",
            (int)input->id_type, (int)input->offset_type);
    else if (input->id_count < 0 || (input->id_count > 0 && !input->ids))
        SP_FEATURE_FAULT(caller, feature, error, "id_count is %" PRId64 "; allowed: 0%s",
                         input->id_count, input->ids ? " or more" : ", as ids is NULL");
    else if ((input->offsets != NULL) + (input->lengths != NULL) + (input->bag_length != 0) > 1)
        SP_FEATURE_FAULT(caller, feature, error, "%s",
                         "give only one of offsets, lengths and bag_length");
    else if (input->bag_length < 0)
        SP_FEATURE_FAULT(caller, feature, error, "bag_length is %" PRId64 "; allowed: 1 or more",
                         input->bag_length);
    else if (!input->offsets && !input->lengths && fixed_ids > SP_MIN(input->id_count, SP_MAX_IDS))
        SP_FEATURE_FAULT(caller, feature, error,
                         "without offsets or lengths its %" PRId64 " bags take %" PRId64
                         " ids; allowed: id_count, which is %" PRId64 ", and at most %d",
                         bags, fixed_ids, input->id_count, SP_MAX_IDS);
    else if (input->weights && pooling != SHARDPLAN_POOL_SUM)
        SP_FEATURE_FAULT(caller, feature, error,
                         "it has weights, but its pooling is %s; allowed: sum",
                         shardplan_pooling_name(pooling));
}

void sp_set_job(sp_feature_job *job, const sp_table *table, const shardplan_input *input)
{
    const bool has_raw_ids = table->ids != SHARDPLAN_IDS_ROWS;
    sp_bag_form form = input->offsets ? SP_BY_OFFSETS : SP_BY_LENGTHS;
    if (!input->offsets && !input->lengths)
        form = SP_BY_FIXED_LENGTH;
    memset(job, 0, sizeof *job);
    job->ids = input->ids;
    job->bounds = input->offsets ? input->offsets : input->lengths;
    job->weights = input->weights;
    job->capacity = input->id_count;
    job->bag_length = SP_MAX(input->bag_length, 1);
    job->bags = (uint32_t)input->bags;
    job->form = form;
    job->wide_ids = input->id_type == SHARDPLAN_INT64;
    job->wide_bounds = input->offset_type == SHARDPLAN_INT64;
    job->rows = table->rows;
    job->padding = has_raw_ids && table->has_padding ? table->rows : sp_padding_row(table);
    job->padding_id = table->padding_id;
    job->has_raw_ids = has_raw_ids;
    job->unpooled = table->pooling == SHARDPLAN_POOL_NONE;
    job->bands = 1;
}

/* The bag that holds ids[place]. The bounds are valid, but may lie on a device. */
static int64_t bag_of(sp_queue *queue, const sp_feature_job *job, int64_t place)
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
            queue->device->ops->download(queue, &piece, ends + bag * bytes,
                                         SP_MIN(length, job->bags - bag) * bytes);
        const int64_t bound =
            job->wide_bounds ? piece.wide[bag % length] : piece.narrow[bag % length];
        end = job->form == SP_BY_OFFSETS ? bound : end + bound;
        if (place < end)
            return bag;
    }
    return job->bags;
}

void sp_report_bad_bags(const sp_caller *caller, size_t feature, const sp_feature_job *job,
                        const shardplan_inputs *theirs, size_t index, shardplan_error **error)
{
    const sp_checked_ids *checked = &job->checked;
    shardplan_input input;
    if (checked->fault == SP_INPUT_OK || !sp_read_input(theirs, index, &input, error))
        return;
    const int64_t first_bag = input.first_bag;
    if (checked->fault == SP_BAD_OFFSET)
        SP_FEATURE_FAULT(caller, feature, error,
                         "offsets[%" PRId64 "] is %" PRId64
                         "; offsets may not fall, and stay within "
                         "the ids: 0 to %" PRId64,
                         first_bag + checked->place, checked->value, job->capacity);
    else if (checked->fault == SP_BAD_LENGTH)
        SP_FEATURE_FAULT(caller, feature, error,
                         "lengths[%" PRId64 "] is %" PRId64
                         "; lengths are 0 or more, and add up to "
                         "at most the %" PRId64 " ids",
                         first_bag + checked->place, checked->value, job->capacity);
    else if (checked->fault == SP_TOO_MANY_IDS)
        SP_FEATURE_FAULT(caller, feature, error,
                         "its bags hold %" PRId64 " ids; allowed: up to %d in a step",
                         checked->value, SP_MAX_IDS);
    else
        SP_FEATURE_FAULT(caller, feature, error,
                         "ids[%" PRId64 "], in bag %" PRId64 ", is %" PRId64
                         "; allowed in table \"%s\": 0 to %" PRId64 "%s",
                         input.first_id + checked->place,
                         first_bag + bag_of(caller->queue, job, checked->place), checked->value,
                         table_of(caller, feature)->name, job->rows - 1,
                         checked->value < 0 && checked->value + job->rows == job->padding
                             ? "; a negative padding_idx counts from the end, so that -1 names the "
                               "last row: pad with that row's own number"
                             : "");
}

shardplan_status sp_read_matrix(const shardplan_matrices *theirs, size_t index,
                                const sp_table *table, shardplan_matrix *out,
                                shardplan_error **error)
{
    const shardplan_status status = sp_read_element(
        out, sizeof *out, (const char *)theirs->features + index * theirs->element_size,
        theirs->element_size, "shardplan_matrices.element_size", error);
    if (status == SHARDPLAN_OK && out->row_stride == 0)
        out->row_stride = table->columns;
    return status;
}

void sp_check_matrix(const sp_caller *caller, size_t feature, const shardplan_matrix *matrix,
                     uint32_t rows, bool is_gradient, shardplan_error **error)
{
    const sp_table *table = table_of(caller, feature);
    const int64_t width = table->columns;
    const char *what = is_gradient ? "gradient" : "output";
    if (!matrix->data && rows > 0 &&
        (!is_gradient || table->optimizer.type || matrix->weights_grad))
        SP_FEATURE_FAULT(caller, feature, error, "its %s is NULL; every feature needs one%s", what,
                         is_gradient ? ", unless its table is frozen and it has no weights_grad"
                                     : "");
    else if ((unsigned)matrix->dtype > SHARDPLAN_BF16)
        SP_FEATURE_FAULT(
            caller, feature, error,
            "its %s has dtype %d; allowed: SHARDPLAN_FP32, SHARDPLAN_FP16, SHARDPLAN_BF16", what,
            (int)matrix->dtype);
    else if (matrix->row_stride < width)
        SP_FEATURE_FAULT(caller, feature, error,
                         "its %s has row_stride %" PRId64 "; allowed: 0, or %" PRId64 " or more",
                         what, matrix->row_stride, width);
    else if (sp_multiply(rows, matrix->row_stride) > PTRDIFF_MAX / 8)
        SP_FEATURE_FAULT(caller, feature, error,
                         "its %s has row_stride %" PRId64 ", which no memory holds", what,
                         matrix->row_stride);
}

void sp_report_overlap(const sp_caller *caller, const size_t features[2], bool are_gradients,
                       shardplan_error **error)
{
    SP_FEATURE_FAULT(
        caller, features[1], error, "its %s overlaps that of feature \"%s\"; %s",
        are_gradients ? "weights_grad" : "output", caller->plan->feature_names[features[0]],
        are_gradients ? "give each its own"
                      : "features that lie side by side need the whole matrix's width as "
                        "their row_stride");
}
