/* The tensors of a checkpoint: their names, types and shapes, none of which the sharding changes.
 */
#ifndef SP_CHECKPOINT_CONTENTS_H
#define SP_CHECKPOINT_CONTENTS_H

#include "runtime/runtime.h"

#include <shardplan/checkpoint.h>
#include <shardplan/tensors.h>

#define SP_RESERVED_PREFIX "shardplan."
#define SP_VERSION_KEY SP_RESERVED_PREFIX "format_version"
#define SP_FORMAT_VERSION "1"
#define SP_STEP_NAME "step"
/* Followed by a table's name, or a layer's with its role, it holds the optimizer's type. */
#define SP_OPTIMIZER_KEY SP_RESERVED_PREFIX "optimizer."

/* The optimizer's state array i is part SP_STATE + i. */
typedef enum { SP_WEIGHTS, SP_STATE, SP_STEP_COUNT = SP_STATE + SP_MAX_STATES, SP_PARTS } sp_part;

typedef struct {
    char *name;
    const char *state; /* the end of that name; NULL for weights */
    size_t parameter;
    sp_part part;
    shardplan_dtype dtype; /* of its rows in memory */
    shardplan_tensor_type type;
    size_t axes;
    int64_t shape[2];
    int64_t source; /* loading: its index in the file, or -1 to start from zero */
} sp_checkpoint_tensor;

/* Parameter by parameter, each with its weights first. */
typedef struct {
    size_t count;
    sp_checkpoint_tensor *tensors;
    const char **sorted_names;
} sp_checkpoint_contents;

/* Refuses names that clash. Whatever the outcome, end with sp_checkpoint_contents_destroy(). */
shardplan_status sp_checkpoint_contents_create(sp_checkpoint_contents *contents,
                                               const shardplan_runtime *runtime, bool with_state,
                                               shardplan_error **error);
void sp_checkpoint_contents_destroy(sp_checkpoint_contents *contents);
bool sp_checkpoint_has_name(const sp_checkpoint_contents *contents, const char *name);

/* A text to free(), or NULL when out of memory. */
char *sp_optimizer_key(const sp_parameter *parameter);

#endif
