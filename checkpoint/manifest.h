/* What a save will write: the runtime's tensors, and what it keeps of the file that it replaces. */
#ifndef SP_CHECKPOINT_MANIFEST_H
#define SP_CHECKPOINT_MANIFEST_H

#include "base/safetensors/header.h"
#include "checkpoint/checksum.h"
#include "checkpoint/contents.h"

typedef struct {
    sp_checkpoint_contents contents;
    /* The contents' tensors, and then those that are kept. It owns their names, and the keys. */
    sp_tensors_header header;
    const sp_tensor_entry **kept; /* in the older file; NULL beside the contents' tensors */
    sp_checksum_text *checksums;  /* to be filled in, and the header laid out again */
    sp_checksum_text *seal;       /* as is this, in a file of changes */
    char **texts;                 /* the values that it owns */
    size_t text_count;
} sp_manifest;

/* Not collective. `older` is the file whose other tensors are kept, or NULL; it must outlive the
 * manifest, as must the options' texts. Whatever the outcome, end with sp_manifest_destroy(). */
shardplan_status sp_manifest_create(sp_manifest *manifest, const shardplan_runtime *runtime,
                                    const sp_selection *selection, const char *path,
                                    shardplan_tensors *older,
                                    const shardplan_checkpoint_options *options,
                                    shardplan_error **error);
void sp_manifest_destroy(sp_manifest *manifest);

#endif
