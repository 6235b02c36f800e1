#include "checkpoint/search.h"

#include "checkpoint/names.h"

#include <string.h>

static const sp_named_parameter *named(const sp_checkpoint_contents *contents, const char *name)
{
    return sp_find_by_name(name, contents->by_name, contents->parameter_count,
                           sizeof *contents->by_name);
}

/* The longest name in the plan that the key ends in, after a dot, as in TorchRec's files. */
static const sp_named_parameter *named_by_ending(const sp_checkpoint_contents *contents,
                                                 const char *key)
{
    const sp_named_parameter *owner = NULL;
    for (const char *dot = strchr(key, '.'); dot && !owner; dot = strchr(dot + 1, '.'))
        owner = named(contents, dot + 1);
    return owner;
}

static void offer(const sp_checkpoint_contents *contents, const sp_tensor_entry *tensor,
                  const char *saved_name, sp_found *all)
{
    sp_claim claim = saved_name ? SP_SAVED_FOR_NAME : SP_HAS_NAME;
    const sp_named_parameter *owner = named(contents, saved_name ? saved_name : tensor->name);
    if (!owner && !saved_name) {
        claim = SP_ENDS_IN_NAME;
        owner = named_by_ending(contents, tensor->name);
    }
    if (!owner || (!saved_name && sp_weight_key(contents, owner->parameter)))
        return;
    sp_found *found = &all[owner->parameter];
    if (claim > found->claim)
        *found = (sp_found){.tensor = tensor, .claim = claim};
    else if (claim == found->claim && !found->rival)
        found->rival = tensor;
}

static void follow_weight_key(const sp_weight_source *source, const char *key, sp_found *found,
                              sp_text *scratch)
{
    const sp_tensor_entry *tensor = sp_source_tensor(source, key);
    /* A table that began as a copy of another must not do so again on resuming. */
    const char *began_as =
        found->tensor ? sp_text_about(scratch, SP_WEIGHT_KEY_OF, found->tensor) : NULL;
    if (tensor && (!began_as || strcmp(began_as, key) != 0))
        *found = (sp_found){.tensor = tensor, .claim = SP_HAS_KEY};
}

void sp_search_source(const sp_checkpoint_contents *contents, const sp_weight_source *source,
                      sp_found *found, sp_text *scratch)
{
    memset(found, 0, contents->parameter_count * sizeof *found);
    for (size_t f = 0; f < source->count; f++) {
        const shardplan_tensors *file = source->files[f];
        const bool has_checksums = sp_has_checksums(file);
        for (size_t i = 0; i < file->count; i++) {
            const sp_tensor_entry *tensor = &file->tensors[i];
            if (!tensor->is_stale)
                offer(contents, tensor, sp_saved_name(scratch, tensor, has_checksums), found);
        }
    }
    for (size_t p = 0; p < contents->parameter_count; p++) {
        if (sp_weight_key(contents, p))
            follow_weight_key(source, sp_weight_key(contents, p), &found[p], scratch);
    }
}
