#include "checkpoint/changes.h"

#include "base/alloc.h"
#include "checkpoint/description.h"
#include "checkpoint/names.h"

#include <inttypes.h>
#include <stdio.h>

#define DAMAGED "%s is damaged: "

uint64_t sp_seal_of(const sp_metadata_entry *metadata, size_t count, const sp_tensor_entry *tensors,
                    size_t tensor_count)
{
    uint64_t seal = 0;
    for (const sp_tensor_entry *tensor = tensors; tensor < tensors + tensor_count; tensor++)
        seal += sp_hash(sp_hash(tensor->type, tensor->name, strlen(tensor->name)), tensor->shape,
                        tensor->axes * sizeof *tensor->shape);
    for (const sp_metadata_entry *text = metadata; text < metadata + count; text++) {
        if (sp_is_reserved(text->key) && strcmp(text->key, SP_SEAL_KEY) != 0)
            seal +=
                sp_hash(sp_hash(0, text->key, strlen(text->key)), text->value, strlen(text->value));
    }
    return seal;
}

shardplan_status sp_check_seal(const shardplan_tensors *file, shardplan_error **error)
{
    const char *seal = shardplan_tensors_metadata(file, SP_SEAL_KEY);
    const uint64_t expected =
        sp_seal_of(file->metadata, file->metadata_count, file->tensors, file->count);
    return seal && strcmp(seal, sp_format_checksum(expected).text) == 0
               ? SHARDPLAN_OK
               : sp_fail(error, SHARDPLAN_INVALID,
                         DAMAGED "its header does not match \"" SP_SEAL_KEY "\"; use another copy",
                         file->path);
}

sp_version sp_version_after(sp_version before, const uint64_t sums[SP_PARTS], bool has_state)
{
    sp_version version = before;
    for (sp_part part = SP_WEIGHTS; part < SP_PARTS; part++) {
        uint64_t *own =
            sp_is_state(part) || part == SP_LAST_STEPS ? &version.state : &version.weights;
        *own = sp_random_at(*own, sums[part]) | 2; /* and so none of the special values */
    }
    version.state = has_state ? version.state : SP_FRESH_STATE;
    return version;
}

static shardplan_status add_whole_sum(const sp_tensor_entry *tensor, uint64_t *sum,
                                      shardplan_error **error)
{
    return sp_read_rows(&(sp_origin){.tensor = tensor}, (sp_range){0, sp_rows_of(tensor)},
                        tensor->type, NULL, sum, error);
}

shardplan_status sp_base_of(const sp_origin origins[SP_PARTS], const uint64_t *sums, sp_base *out,
                            shardplan_error **error)
{
    uint64_t known[SP_PARTS] = {0};
    shardplan_status status = SHARDPLAN_OK;
    bool has_state = false;
    for (sp_part part = SP_WEIGHTS; status == SHARDPLAN_OK && part < SP_PARTS; part++) {
        const sp_origin *origin = &origins[part];
        has_state |= origin->tensor && sp_is_state(part);
        if (origin->checksum)
            known[part] = strtoull(origin->checksum, NULL, 16);
        else if (origin->tensor && sums && part != SP_STEP_COUNT)
            known[part] = sums[part];
        else if (origin->tensor)
            status = add_whole_sum(origin->tensor, &known[part], error);
        if (status == SHARDPLAN_OK && origin->scale)
            status = add_whole_sum(origin->scale, &known[part], error);
    }
    const sp_origin *weights = &origins[SP_WEIGHTS];
    *out = (sp_base){.version = sp_version_after((sp_version){0}, known, has_state),
                     .is_derived = weights->made_from || sp_quantizes(weights)};
    if (weights->made_from)
        out->version.weights = strtoull(weights->made_from, NULL, 16);
    if (weights->tensor && sp_value_dtype(weights->dtype) != SHARDPLAN_FP32 &&
        weights->tensor->type != sp_row_formats[weights->dtype].file_type) {
        out->unrounded = out->version;
        out->version.weights = sp_random_at(out->version.weights, weights->dtype) | 2;
    }
    return status;
}

sp_base_text sp_format_made_from(const sp_base *base)
{
    sp_base_text out;
    (void)snprintf(out.text, sizeof out.text, "%016" PRIx64 " %" PRId64, base->version.weights,
                   base->lowering);
    return out;
}

int64_t sp_lowering_in(const sp_origin *weights)
{
    const int64_t most = INT64_C(1) << 38;
    const char *space = weights->made_from ? strchr(weights->made_from, ' ') : NULL;
    const int64_t lowering = space ? strtoll(space, NULL, 10) : 0;
    return lowering > -most && lowering < most ? lowering : 0;
}

sp_base_text sp_format_follows(const sp_base *base, int64_t table_rows)
{
    sp_base_text out;
    (void)snprintf(out.text, sizeof out.text,
                   "%" PRId64 " %016" PRIx64 " %016" PRIx64 " %016" PRIx64 " %016" PRIx64,
                   table_rows, base->version.weights, base->version.state, base->alias.weights,
                   base->alias.state);
    return out;
}

/* Gives the table's rows. */
static int64_t parse_follows(const char *text, sp_base *base)
{
    char *rest;
    const int64_t rows = strtoll(text, &rest, 10);
    uint64_t *numbers[] = {&base->version.weights, &base->version.state, &base->alias.weights,
                           &base->alias.state};
    for (size_t i = 0; i < SP_COUNT(numbers); i++)
        *numbers[i] = strtoull(rest, &rest, 16);
    return rows;
}

typedef struct {
    sp_table_changes *out;
    const sp_parameter *parameter;
    const char *key; /* of its weights */
    sp_text scratch;
    shardplan_error **error;
} reader;

/* Any number of `rows` will do for -1, and 0 `columns` stand for one axis. */
static shardplan_status take(reader *in, sp_part part, const char *key, int64_t rows,
                             int64_t columns, shardplan_tensor_type type)
{
    const shardplan_tensors *file = in->out->file;
    const size_t axes = part == SP_STEP_COUNT ? 0 : 1 + (columns != 0);
    size_t index;
    if (shardplan_tensors_require(file, key, axes, (int64_t[]){rows, columns}, &index, in->error))
        return SHARDPLAN_INVALID;
    const sp_tensor_entry *tensor = &file->tensors[index];
    in->out->origins[part] = sp_origin_of(&in->scratch, tensor, true);
    if (!in->out->origins[part].checksum)
        return sp_fail(in->error, SHARDPLAN_INVALID, DAMAGED "tensor \"%s\" has no checksum",
                       file->path, tensor->name);
    return type == SHARDPLAN_TENSOR_OTHER || tensor->type == type
               ? SHARDPLAN_OK
               : sp_fail(in->error, SHARDPLAN_INVALID, DAMAGED "tensor \"%s\" is %s; expected %s",
                         file->path, tensor->name, tensor->type_name,
                         sp_tensor_type_of(type)->name);
}

static shardplan_status read_numbers(reader *in, sp_part part, const char *name, int64_t rows,
                                     int64_t **out)
{
    shardplan_status status =
        take(in, part, sp_key_beside(&in->scratch, in->parameter, in->key, name), rows, 0,
             SHARDPLAN_TENSOR_I64);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_origin *origin = &in->out->origins[part];
    if (!(*out = SP_NEW(int64_t, origin->tensor->elements)))
        return sp_out_of_memory(in->error, "the ids of changed rows");
    uint64_t sum = 0;
    status = sp_read_rows(origin, (sp_range){0, origin->tensor->elements}, SHARDPLAN_TENSOR_I64,
                          *out, &sum, in->error);
    const bool is_dynamic = in->parameter->ids == SHARDPLAN_IDS_DYNAMIC;
    const int64_t most =
        part == SP_LAST_STEPS ? sp_most_steps(in->parameter) : in->parameter->rows - 1;
    if (status == SHARDPLAN_OK)
        status = sp_compare_checksum(origin, sum, 1, in->error);
    for (int64_t i = 0, *at = *out; status == SHARDPLAN_OK && i < origin->tensor->elements; i++) {
        const bool fits = part == SP_LAST_STEPS ? at[i] >= -most && at[i] <= most
                          : is_dynamic
                              ? i == 0 || sp_mix((uint64_t)at[i]) > sp_mix((uint64_t)at[i - 1])
                              : at[i] > (i ? at[i - 1] : -1) && at[i] <= most;
        if (!fits)
            status = sp_fail(in->error, SHARDPLAN_INVALID,
                             DAMAGED "tensor \"%s\" holds %" PRId64 " at [%" PRId64
                                     "], which is out of order or out of range",
                             in->out->file->path, origin->tensor->name, at[i], i);
    }
    return status;
}

static shardplan_status read_state(reader *in)
{
    sp_table_changes *out = in->out;
    const shardplan_optimizer_type type = in->parameter->optimizer.type;
    out->optimizer = shardplan_tensors_metadata(
        out->file, sp_optimizer_key(&in->scratch, in->parameter, in->key));
    if (!out->optimizer || !type || strcmp(out->optimizer, shardplan_optimizer_name(type)) != 0)
        return SHARDPLAN_OK;
    shardplan_status status =
        take(in, SP_STEP_COUNT, sp_state_key(&in->scratch, in->parameter, in->key, SP_STEP_NAME), 0,
             0, SHARDPLAN_TENSOR_I64);
    if (status == SHARDPLAN_OK)
        status = sp_read_steps(&out->origins[SP_STEP_COUNT], sp_most_steps(in->parameter),
                               &out->steps, in->error);
    for (int s = 0; status == SHARDPLAN_OK && s < sp_state_count(type); s++) {
        const sp_state_array *array = &sp_optimizer_kinds[type].state[s];
        status =
            take(in, SP_STATE + s, sp_state_key(&in->scratch, in->parameter, in->key, array->name),
                 out->count, array->per_row ? 0 : in->parameter->columns, SHARDPLAN_TENSOR_F32);
    }
    return status;
}

static shardplan_status read_table(reader *in, int64_t table_rows)
{
    sp_table_changes *out = in->out;
    const sp_parameter *parameter = in->parameter;
    const char *saved =
        shardplan_tensors_metadata(out->file, sp_join(&in->scratch, SP_IDS_OF, in->key));
    const char *kind = saved ? saved : shardplan_id_kind_name(SHARDPLAN_IDS_ROWS);
    if (strcmp(kind, shardplan_id_kind_name(parameter->ids)) != 0)
        return sp_fail(in->error, SHARDPLAN_INVALID, SP_OTHER_IDS, out->file->path, in->key, kind,
                       "table", parameter->owner, shardplan_id_kind_name(parameter->ids));
    if (table_rows > parameter->rows)
        return sp_fail(in->error, SHARDPLAN_INVALID,
                       "%s was saved from %" PRId64
                       " rows; allowed in table \"%s\": up to its num_embeddings, %" PRId64
                       "; use the trainer's size",
                       out->file->path, table_rows, parameter->owner, parameter->rows);
    shardplan_status status = take(in, SP_WEIGHTS, in->key, -1, -1, SHARDPLAN_TENSOR_OTHER);
    if (status != SHARDPLAN_OK)
        return status;
    sp_origin *weights = &out->origins[SP_WEIGHTS];
    weights->dtype = parameter->dtype;
    out->count = weights->tensor->shape[0];
    if (out->count > 0)
        status = sp_check_row_format(&in->scratch, weights->tensor, parameter, in->error);
    if (status == SHARDPLAN_OK && out->count > 0)
        status = shardplan_tensors_require(out->file, in->key, 2,
                                           (int64_t[]){-1, sp_width_in(weights->tensor, parameter)},
                                           &(size_t){0}, in->error);
    if (status == SHARDPLAN_OK)
        status = read_numbers(in, SP_IDS, SP_IDS_NAME, out->count, &out->ids);
    if (status == SHARDPLAN_OK && parameter->ids == SHARDPLAN_IDS_DYNAMIC)
        status = read_numbers(in, SP_LAST_STEPS, SP_LAST_STEP_NAME, out->count, &out->last_steps);
    if (status == SHARDPLAN_OK && parameter->ids == SHARDPLAN_IDS_DYNAMIC)
        status = read_numbers(in, SP_DROPPED, SP_DROPPED_NAME, -1, &out->dropped);
    if (status == SHARDPLAN_OK && out->dropped)
        out->dropped_count = out->origins[SP_DROPPED].tensor->elements;
    return status == SHARDPLAN_OK ? read_state(in) : status;
}

shardplan_status sp_read_table_changes(sp_table_changes *out, const shardplan_tensors *file,
                                       const sp_checkpoint_contents *contents, size_t table,
                                       shardplan_error **error)
{
    *out = (sp_table_changes){0};
    shardplan_error *faults = NULL;
    reader in = {out, &contents->parameters[table], contents->names[table], .error = &faults};
    const char *follows =
        shardplan_tensors_metadata(file, sp_join(&in.scratch, SP_FOLLOWS_OF, in.key));
    if (!follows && (in.key = sp_weight_key(contents, table)))
        follows = shardplan_tensors_metadata(file, sp_join(&in.scratch, SP_FOLLOWS_OF, in.key));
    shardplan_status status = SHARDPLAN_OK;
    if (follows) {
        out->file = file;
        status = read_table(&in, parse_follows(follows, &out->follows));
    }
    uint64_t sums[SP_PARTS] = {0};
    for (sp_part part = SP_WEIGHTS; part < SP_PARTS; part++)
        sums[part] =
            out->origins[part].checksum ? strtoull(out->origins[part].checksum, NULL, 16) : 0;
    out->result = sp_version_after(out->follows.version, sums, out->origins[SP_STEP_COUNT].tensor);
    free(in.scratch.data);
    /* Without memory for a name a tensor seems to be missing. */
    sp_error_move(in.scratch.failed ? NULL : error, faults);
    return in.scratch.failed ? sp_out_of_memory(error, "a checkpoint's names") : status;
}

void sp_table_changes_destroy(sp_table_changes *changes)
{
    free(changes->ids);
    free(changes->last_steps);
    free(changes->dropped);
}

shardplan_status sp_check_order(const sp_table_changes *changes, const sp_base *base,
                                const char *table, bool with_state, shardplan_error **error)
{
    const char *path = changes->file->path;
    const sp_version theirs[] = {changes->follows.version, changes->follows.alias};
    const sp_version ours[] = {base->version, base->alias, base->unrounded};
    bool has_weights = false;
    for (const sp_version *own = ours; own < ours + SP_COUNT(ours); own++) {
        for (size_t i = 0; own->weights && i < SP_COUNT(theirs); i++) {
            has_weights |= own->weights == theirs[i].weights;
            if (own->weights == theirs[i].weights &&
                (!with_state || (own->state == theirs[i].state && own->state != SP_UNSAVED_STATE)))
                return SHARDPLAN_OK;
        }
    }
    if (!base->version.weights)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s holds only changes, and table \"%s\" lacks their base; first give the "
                       "file that they follow",
                       path, table);
    if (has_weights)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s follows another optimizer state of table \"%s\"; give the base that has "
                       "it, or start all state afresh with --weights-only (from C, weights_only)",
                       path, table);
    return sp_fail(
        error, SHARDPLAN_INVALID,
        base->version.weights == changes->result.weights
            ? "%s has already been applied to table \"%s\""
            : "%s does not follow the weights of table \"%s\": it was saved after another "
              "file, or from another dtype; give its base, and then each file of changes in the "
              "order of saving",
        path, table);
}
