#include "checkpoint/names.h"

#include <string.h>

static const char *put_name(sp_text *scratch, const char *before, const char *key, size_t length,
                            const char *infix, const char *after)
{
    scratch->length = 0;
    sp_put(scratch, before);
    sp_text_append(scratch, key, length);
    sp_put(scratch, infix);
    sp_put(scratch, after);
    return scratch->failed ? "" : scratch->data;
}

const char *sp_join(sp_text *scratch, const char *start, const char *end)
{
    return put_name(scratch, start, "", 0, "", end);
}

/* A layer has two parameters, so their state keeps the ending. */
static size_t stem_length(const sp_parameter *parameter, const char *key)
{
    const char *dot = strrchr(key, '.');
    return parameter->layer < 0 && dot && strcmp(dot + 1, parameter->role) == 0
               ? (size_t)(dot - key)
               : strlen(key);
}

const char *sp_state_key(sp_text *scratch, const sp_parameter *parameter, const char *key,
                         const char *state)
{
    return put_name(scratch, "", key, stem_length(parameter, key), SP_STATE_INFIX, state);
}

const char *sp_key_beside(sp_text *scratch, const sp_parameter *parameter, const char *key,
                          const char *name)
{
    return put_name(scratch, "", key, stem_length(parameter, key), ".", name);
}

const char *sp_optimizer_key(sp_text *scratch, const sp_parameter *parameter, const char *key)
{
    return put_name(scratch, SP_OPTIMIZER_OF, key, stem_length(parameter, key), "", "");
}

const char *sp_any_state(int index)
{
    for (int type = 0; type < sp_optimizer_kind_count; type++) {
        const int count = sp_state_count((shardplan_optimizer_type)type);
        if (index < count)
            return sp_optimizer_kinds[type].state[index].name;
        index -= count;
    }
    return index == 0 ? SP_STEP_NAME : NULL;
}

const char *sp_text_about(sp_text *scratch, const char *prefix, const sp_tensor_entry *tensor)
{
    return shardplan_tensors_metadata(tensor->file, sp_join(scratch, prefix, tensor->name));
}

bool sp_is_reserved(const char *metadata_key)
{
    return strncmp(metadata_key, SP_RESERVED_PREFIX, strlen(SP_RESERVED_PREFIX)) == 0;
}

bool sp_has_checksums(const shardplan_tensors *file)
{
    for (size_t i = 0; i < file->metadata_count; i++) {
        if (strncmp(file->metadata[i].key, SP_CHECKSUM_OF, strlen(SP_CHECKSUM_OF)) == 0)
            return true;
    }
    return false;
}

const char *sp_saved_name(sp_text *scratch, const sp_tensor_entry *tensor, bool file_has_checksums)
{
    if (!shardplan_tensors_metadata(tensor->file, SP_VERSION_KEY))
        return NULL;
    const char *name = sp_text_about(scratch, SP_NAME_OF, tensor);
    if (name)
        return *name ? name : NULL;
    /* One without a checksum among those with one was added afterwards. */
    return !file_has_checksums || sp_text_about(scratch, SP_CHECKSUM_OF, tensor) ? tensor->name
                                                                                 : NULL;
}

bool sp_holds_changes(const shardplan_tensors *file)
{
    const char *version = shardplan_tensors_metadata(file, SP_VERSION_KEY);
    return version && strcmp(version, SP_CHANGES_VERSION) == 0;
}

shardplan_status sp_check_format_version(const shardplan_tensors *file, shardplan_error **error)
{
    const char *version = shardplan_tensors_metadata(file, SP_VERSION_KEY);
    if (!version || strcmp(version, SP_FORMAT_VERSION) == 0 ||
        strcmp(version, SP_CHANGES_VERSION) == 0)
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s has checkpoint format version %.32s, but shardplan %s reads only "
                   "version " SP_FORMAT_VERSION " and " SP_CHANGES_VERSION "; upgrade shardplan",
                   file->path, version, shardplan_version());
}
