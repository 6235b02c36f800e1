/* Weight files in the order given, where a Hugging Face index stands for the files that it lists.
 */
#ifndef SP_BASE_SAFETENSORS_WEIGHTS_H
#define SP_BASE_SAFETENSORS_WEIGHTS_H

#include "base/safetensors/file.h"

/* One given path. The files of an index count as one. */
typedef struct {
    char *path;
    shardplan_tensors **files;
    size_t count;
} sp_weight_source;

struct shardplan_weights {
    sp_weight_source *sources;
    size_t count;
};

bool sp_names_an_index(const char *path);
/* The tensor of that name, or NULL. */
const sp_tensor_entry *sp_source_tensor(const sp_weight_source *source, const char *name);

#endif
