#include "base/alloc.h"
#include "base/sized.h"
#include "checkpoint/transfer.h"
#include "exchange/comm.h"

#include <string.h>

/* What the writer is told. The first `own_count` keys are allocated; the caller's follow. */
typedef struct {
    sp_checkpoint_contents contents;
    shardplan_tensor *tensors;
    char **keys;
    const char **values;
    size_t own_count, metadata_count;
} manifest;

static shardplan_status check_keys(const shardplan_checkpoint_options *options,
                                   shardplan_error **error)
{
    for (size_t i = 0; i < options->metadata_count; i++) {
        if (!options->metadata_keys || !options->metadata_values || !options->metadata_keys[i])
            return sp_fail(error, SHARDPLAN_INVALID,
                           "shardplan_checkpoint_save: metadata entry %zu is NULL", i);
        if (strncmp(options->metadata_keys[i], SP_RESERVED_PREFIX, strlen(SP_RESERVED_PREFIX)) == 0)
            return sp_fail(error, SHARDPLAN_INVALID,
                           "shardplan_checkpoint_save: the metadata key \"%s\" is reserved, as are "
                           "all that start with \"" SP_RESERVED_PREFIX "\"",
                           options->metadata_keys[i]);
    }
    return SHARDPLAN_OK;
}

static bool add_own_text(manifest *list, char *key, const char *value)
{
    list->keys[list->own_count] = key;
    list->values[list->own_count++] = value;
    return key != NULL;
}

static bool fill_manifest(manifest *list, const shardplan_runtime *runtime,
                          const shardplan_checkpoint_options *options)
{
    const size_t most_texts = 1 + runtime->parameter_count + options->metadata_count;
    list->tensors = SP_NEW(shardplan_tensor, list->contents.count);
    list->keys = SP_NEW(char *, most_texts);
    list->values = SP_NEW(const char *, most_texts);
    bool ok = list->tensors && list->keys && list->values &&
              add_own_text(list, strdup(SP_VERSION_KEY), SP_FORMAT_VERSION);
    for (size_t i = 0; ok && i < list->contents.count; i++) {
        const sp_checkpoint_tensor *tensor = &list->contents.tensors[i];
        const sp_parameter *parameter = &runtime->parameters[tensor->parameter];
        list->tensors[i] = (shardplan_tensor){.name = tensor->name,
                                              .axes = tensor->axes,
                                              .shape = tensor->shape,
                                              .type = tensor->type};
        if (tensor->part == SP_STEP_COUNT)
            ok = add_own_text(list, sp_optimizer_key(parameter),
                              shardplan_optimizer_name(parameter->optimizer.type));
    }
    list->metadata_count = list->own_count;
    for (size_t i = 0; ok && i < options->metadata_count; i++) {
        list->keys[list->metadata_count] = (char *)options->metadata_keys[i];
        list->values[list->metadata_count++] = options->metadata_values[i];
    }
    return ok;
}

static shardplan_status prepare(manifest *list, shardplan_runtime *runtime,
                                const shardplan_checkpoint_options *given, shardplan_error **error)
{
    shardplan_checkpoint_options options;
    shardplan_status status =
        sp_read_sized(&options, sizeof options, given, "shardplan_checkpoint_options", error);
    if (status == SHARDPLAN_OK)
        status = check_keys(&options, error);
    if (status == SHARDPLAN_OK)
        status =
            sp_checkpoint_contents_create(&list->contents, runtime, !options.weights_only, error);
    if (status == SHARDPLAN_OK && !fill_manifest(list, runtime, &options))
        status = sp_out_of_memory(error, "a checkpoint's header");
    return status == SHARDPLAN_OK ? sp_runtime_wait(runtime, error) : status;
}

static shardplan_status write_file(const manifest *list, shardplan_runtime *runtime,
                                   const char *path, shardplan_error **error)
{
    const shardplan_contents contents = {.size = sizeof contents,
                                         .tensors = list->tensors,
                                         .count = list->contents.count,
                                         .element_size = sizeof *list->tensors,
                                         .metadata_keys = (const char *const *)list->keys,
                                         .metadata_values = list->values,
                                         .metadata_count = list->metadata_count};
    shardplan_writer *writer;
    shardplan_status status =
        shardplan_writer_create(runtime->comm, path, &contents, &writer, error);
    for (size_t i = 0; writer && runtime->rank == 0 && i < contents.count; i++) {
        const sp_checkpoint_tensor *tensor = &list->contents.tensors[i];
        if (tensor->part == SP_STEP_COUNT)
            shardplan_writer_write(writer, i, 0, 1, &runtime->states[tensor->parameter].steps);
    }
    if (status == SHARDPLAN_OK)
        status = sp_write_shards(runtime, &list->contents, writer, error);
    if (status == SHARDPLAN_OK)
        status = shardplan_writer_commit(writer, error);
    shardplan_writer_destroy(writer);
    return status;
}

shardplan_status shardplan_checkpoint_save(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_checkpoint_save"};
    shardplan_status status = sp_runtime_check(runtime, intent.call, error);
    if (status != SHARDPLAN_OK)
        return status;
    manifest list = {0};
    shardplan_error *local = NULL;
    status = prepare(&list, runtime, options, &local);
    status = sp_comm_agree(runtime->comm, &intent, status, local, error);
    if (status == SHARDPLAN_OK)
        status = write_file(&list, runtime, path, error);
    for (size_t i = 0; i < list.own_count; i++)
        free(list.keys[i]);
    free(list.keys);
    free(list.values);
    free(list.tensors);
    sp_checkpoint_contents_destroy(&list.contents);
    return sp_runtime_note(runtime, status);
}
