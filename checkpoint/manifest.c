#include "checkpoint/manifest.h"

#include "base/alloc.h"
#include "checkpoint/changes.h"
#include "checkpoint/description.h"
#include "checkpoint/names.h"
#include "checkpoint/search.h"

#include <string.h>

typedef struct {
    sp_manifest *manifest;
    const shardplan_runtime *runtime;
    shardplan_tensors *older;
    sp_found *found;   /* by parameter: its tensor in the older file, whose key it keeps */
    bool *is_replaced; /* by tensor of the older file */
    size_t metadata_capacity;
    sp_text scratch; /* failed, after any lack of memory */
} lister;

static char *copy_name(lister *at, const char *name)
{
    char *copy = strdup(name);
    at->scratch.failed |= !copy;
    return copy;
}

/* Does nothing for a NULL value, which is borrowed. */
static void add_text(lister *at, const char *key, const char *value)
{
    sp_tensors_header *header = &at->manifest->header;
    if (!value || at->scratch.failed)
        return;
    at->scratch.failed = !sp_reserve(&header->metadata, &at->metadata_capacity,
                                     header->metadata_count + 1, sizeof *header->metadata);
    if (!at->scratch.failed)
        header->metadata[header->metadata_count++] =
            (sp_metadata_entry){copy_name(at, key), (char *)value};
}

/* `checksum` is NULL where it is still to be computed. */
static void add_tensor(lister *at, sp_tensor_entry tensor, const char *checksum)
{
    sp_manifest *manifest = at->manifest;
    const size_t index = manifest->header.count++;
    tensor.name = copy_name(at, tensor.name);
    manifest->header.tensors[index] = tensor;
    manifest->checksums[index] = sp_format_checksum(0);
    if (tensor.name)
        add_text(at, sp_join(&at->scratch, SP_CHECKSUM_OF, tensor.name),
                 checksum ? checksum : manifest->checksums[index].text);
}

static void replace(lister *at, const char *key)
{
    const int64_t index = shardplan_tensors_find(at->older, key);
    if (index >= 0)
        at->is_replaced[index] = true;
}

static void keep_key(lister *at, size_t parameter)
{
    const sp_tensor_entry *tensor = at->found[parameter].tensor;
    if (at->found[parameter].rival || at->is_replaced[tensor - at->older->tensors]) {
        at->found[parameter].tensor = NULL;
        return;
    }
    replace(at, tensor->name);
    if (sp_is_8_bit_float(tensor->type))
        replace(at, sp_join(&at->scratch, tensor->name, SP_SCALE_SUFFIX));
    for (int i = 0; sp_any_state(i); i++)
        replace(at, sp_state_key(&at->scratch, &at->runtime->parameters[parameter], tensor->name,
                                 sp_any_state(i)));
    const sp_parameter *own = &at->runtime->parameters[parameter];
    const char *kind = sp_text_about(&at->scratch, SP_IDS_OF, tensor);
    if (own->ids == SHARDPLAN_IDS_DYNAMIC || (kind && strcmp(kind, "dynamic") == 0)) {
        replace(at, sp_key_beside(&at->scratch, own, tensor->name, SP_IDS_NAME));
        replace(at, sp_key_beside(&at->scratch, own, tensor->name, SP_LAST_STEP_NAME));
    }
}

/* Where two tables came from one tensor, that which did so by its weight_key gives way. */
static void keep_keys(lister *at)
{
    const sp_weight_source source = {.files = &at->older, .count = 1};
    sp_search_source(&at->manifest->contents, &source, at->found, &at->scratch);
    for (int by_key = 0; by_key < 2; by_key++) {
        for (size_t p = 0; p < at->runtime->parameter_count; p++) {
            if (at->found[p].tensor && (at->found[p].claim == SP_HAS_KEY) == by_key)
                keep_key(at, p);
        }
    }
}

static const char *key_of(const lister *at, size_t parameter)
{
    const sp_tensor_entry *older = at->found[parameter].tensor;
    return older ? older->name : at->manifest->contents.names[parameter];
}

static void add_own_text(lister *at, const char *prefix, const char *key, const char *value)
{
    char *copy = at->manifest->texts[at->manifest->text_count++] = copy_name(at, value);
    add_text(at, sp_join(&at->scratch, prefix, key), copy);
}

static void describe_table(lister *at, size_t index, const char *key)
{
    const sp_table *table = &at->runtime->plan->tables[index];
    const sp_base *base = &at->runtime->states[index].base;
    const sp_selection *selection = at->manifest->contents.selection;
    at->scratch.length = 0;
    sp_put_description(&at->scratch, at->runtime->plan, table);
    add_own_text(at, SP_TABLE_OF, key, at->scratch.failed ? "" : at->scratch.data);
    if (selection->changes_only)
        add_own_text(at, SP_FOLLOWS_OF, key,
                     sp_format_follows(base, selection->tables[index].held).text);
    else if (sp_is_quantized(table->dtype) && base->is_derived)
        add_own_text(at, SP_MADE_FROM_OF, key, sp_format_made_from(base).text);
}

static void list_own_tensor(lister *at, const sp_checkpoint_tensor *tensor)
{
    const sp_parameter *parameter = &at->runtime->parameters[tensor->parameter];
    const char *key = key_of(at, tensor->parameter);
    const char *name = at->manifest->contents.names[tensor->parameter];
    const char *own_key = tensor->part == SP_WEIGHTS
                              ? key
                              : (sp_is_state(tensor->part) ? sp_state_key : sp_key_beside)(
                                    &at->scratch, parameter, key, tensor->state);
    add_tensor(at, sp_new_tensor(own_key, tensor->type, tensor->axes, tensor->shape), NULL);
    if (tensor->part == SP_WEIGHTS && parameter->layer < 0)
        describe_table(at, tensor->parameter, key);
    if (tensor->part == SP_WEIGHTS && parameter->ids != SHARDPLAN_IDS_ROWS)
        add_text(at, sp_join(&at->scratch, SP_IDS_OF, key), shardplan_id_kind_name(parameter->ids));
    if (tensor->part == SP_WEIGHTS && strcmp(key, name) != 0)
        add_text(at, sp_join(&at->scratch, SP_NAME_OF, key), name);
    if (tensor->part == SP_STEP_COUNT)
        add_text(at, sp_optimizer_key(&at->scratch, parameter, key),
                 shardplan_optimizer_name(parameter->optimizer.type));
}

/* The optimizer's type stays with a step count that stays. */
static void keep_optimizer_type(lister *at, const char *key)
{
    static const char ending[] = SP_STATE_INFIX SP_STEP_NAME;
    const size_t length = strlen(key), stem = length - SP_MIN(length, strlen(ending));
    if (strcmp(key + stem, ending) != 0)
        return;
    sp_join(&at->scratch, SP_OPTIMIZER_OF, "");
    sp_text_append(&at->scratch, key, stem);
    if (!at->scratch.failed)
        add_text(at, at->scratch.data, shardplan_tensors_metadata(at->older, at->scratch.data));
}

static void list_kept_tensor(lister *at, const sp_tensor_entry *tensor, bool file_has_checksums)
{
    sp_text *scratch = &at->scratch;
    const char *name = sp_saved_name(scratch, tensor, file_has_checksums);
    static const char *const prefixes[] = {SP_WEIGHT_KEY_OF, SP_IDS_OF, SP_TABLE_OF,
                                           SP_MADE_FROM_OF};
    at->manifest->kept[at->manifest->header.count] = tensor;
    /* A new checksum would hide any damage. */
    add_tensor(at, *tensor, sp_text_about(scratch, SP_CHECKSUM_OF, tensor));
    if (name != tensor->name)
        add_text(at, sp_join(scratch, SP_NAME_OF, tensor->name), name ? name : "");
    for (size_t i = 0; i < SP_COUNT(prefixes); i++) {
        const char *text = sp_text_about(scratch, prefixes[i], tensor);
        add_text(at, sp_join(scratch, prefixes[i], tensor->name), text);
    }
    keep_optimizer_type(at, tensor->name);
}

/* Needs the metadata sorted, and finds a tensor there by its checksum. */
static void note_taken_weight_keys(lister *at, size_t sorted)
{
    const sp_tensors_header *header = &at->manifest->header;
    for (size_t p = 0; p < at->runtime->parameter_count; p++) {
        const char *weight_key = sp_weight_key(&at->manifest->contents, p), *key = key_of(at, p);
        if (weight_key && strcmp(weight_key, key) != 0 && !at->scratch.failed &&
            sp_find_by_name(sp_join(&at->scratch, SP_CHECKSUM_OF, weight_key), header->metadata,
                            sorted, sizeof *header->metadata))
            add_text(at, sp_join(&at->scratch, SP_WEIGHT_KEY_OF, key), weight_key);
    }
}

/* Needs the metadata sorted. The caller's texts replace the older file's. */
static void keep_texts(lister *at, size_t sorted)
{
    const sp_tensors_header *header = &at->manifest->header;
    for (size_t i = 0; !at->scratch.failed && at->older && i < at->older->metadata_count; i++) {
        const sp_metadata_entry *text = &at->older->metadata[i];
        if (!sp_is_reserved(text->key) &&
            !sp_find_by_name(text->key, header->metadata, sorted, sizeof *text))
            add_text(at, text->key, text->value);
    }
}

/* Gives how many are sorted. Equal contents thus give equal bytes. */
static size_t sort_texts(const lister *at)
{
    const sp_tensors_header *header = &at->manifest->header;
    if (!at->scratch.failed)
        sp_sort_by_name(header->metadata, header->metadata_count, sizeof *header->metadata);
    return header->metadata_count;
}

static void list_all(lister *at, const shardplan_checkpoint_options *options)
{
    const sp_checkpoint_contents *contents = &at->manifest->contents;
    if (at->older)
        keep_keys(at);
    add_text(at, SP_VERSION_KEY, options->changes_only ? SP_CHANGES_VERSION : SP_FORMAT_VERSION);
    *at->manifest->seal = sp_format_checksum(0);
    add_text(at, SP_SEAL_KEY, options->changes_only ? at->manifest->seal->text : NULL);
    for (size_t i = 0; i < contents->count; i++)
        list_own_tensor(at, &contents->tensors[i]);
    const bool has_checksums = at->older && sp_has_checksums(at->older);
    for (size_t i = 0; at->older && i < at->older->count; i++) {
        if (!at->is_replaced[i])
            list_kept_tensor(at, &at->older->tensors[i], has_checksums);
    }
    for (size_t i = 0; i < options->metadata_count; i++)
        add_text(at, options->metadata_keys[i], options->metadata_values[i]);
    const size_t sorted = sort_texts(at);
    note_taken_weight_keys(at, sorted);
    keep_texts(at, sorted);
    sort_texts(at);
}

static shardplan_status check_callers_texts(const shardplan_checkpoint_options *options,
                                            shardplan_error **error)
{
    for (size_t i = 0; i < options->metadata_count; i++) {
        if (!options->metadata_keys || !options->metadata_values || !options->metadata_keys[i] ||
            !options->metadata_values[i])
            return sp_fail(error, SHARDPLAN_INVALID,
                           "shardplan_checkpoint_save: metadata entry %zu is NULL", i);
        if (sp_is_reserved(options->metadata_keys[i]))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "shardplan_checkpoint_save: the metadata key \"%s\" is reserved, as are "
                           "all that start with \"" SP_RESERVED_PREFIX "\"",
                           options->metadata_keys[i]);
    }
    return SHARDPLAN_OK;
}

shardplan_status sp_manifest_create(sp_manifest *manifest, const shardplan_runtime *runtime,
                                    const sp_selection *selection, const char *path,
                                    shardplan_tensors *older,
                                    const shardplan_checkpoint_options *options,
                                    shardplan_error **error)
{
    *manifest = (sp_manifest){.contents = sp_contents_of(runtime, selection)};
    if (check_callers_texts(options, error) || (older && sp_check_format_version(older, error)))
        return SHARDPLAN_INVALID;
    const bool listed = sp_list_contents(&manifest->contents, !options->weights_only);
    const size_t older_count = older ? older->count : 0;
    const size_t most = manifest->contents.count + older_count;
    manifest->header.tensors = SP_NEW(sp_tensor_entry, most);
    manifest->kept = SP_NEW(const sp_tensor_entry *, most);
    manifest->checksums = SP_NEW(sp_checksum_text, most + 1);
    manifest->texts = SP_NEW(char *, 2 * runtime->plan->table_count);
    lister at = {.manifest = manifest,
                 .runtime = runtime,
                 .older = older,
                 .found = SP_NEW(sp_found, runtime->parameter_count),
                 .is_replaced = SP_NEW(bool, older_count)};
    const bool allocated = listed && manifest->header.tensors && manifest->kept &&
                           manifest->checksums && manifest->texts && at.found && at.is_replaced;
    if (allocated) {
        manifest->seal = manifest->checksums + most;
        list_all(&at, options);
    }
    free(at.found);
    free(at.is_replaced);
    free(at.scratch.data);
    return allocated && !at.scratch.failed ? sp_lay_out_header(&manifest->header, path, error)
                                           : sp_out_of_memory(error, "a checkpoint's header");
}

void sp_manifest_destroy(sp_manifest *manifest)
{
    sp_tensors_header *header = &manifest->header;
    for (size_t i = 0; i < header->count; i++)
        free(header->tensors[i].name);
    for (size_t i = 0; i < header->metadata_count; i++)
        free(header->metadata[i].key);
    for (size_t i = 0; i < manifest->text_count; i++)
        free(manifest->texts[i]);
    free((void *)manifest->texts);
    free(header->tensors);
    free(header->metadata);
    free(header->bytes.data);
    free((void *)manifest->kept);
    free(manifest->checksums);
    sp_checkpoint_contents_destroy(&manifest->contents);
}
