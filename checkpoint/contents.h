/* The tensors of a runtime's checkpoint: their types and shapes, which no sharding changes. */
#ifndef SP_CHECKPOINT_CONTENTS_H
#define SP_CHECKPOINT_CONTENTS_H

#include "runtime/runtime.h"

#include <shardplan/checkpoint.h>

/* The optimizer's state array i is part SP_STATE + i. */
typedef enum { SP_WEIGHTS, SP_STATE, SP_STEP_COUNT = SP_STATE + SP_MAX_STATES, SP_PARTS } sp_part;

typedef struct {
    size_t parameter;
    sp_part part;
    const char *state;     /* the end of its name; NULL for weights */
    shardplan_dtype dtype; /* of its rows in memory */
    shardplan_tensor_type type;
    size_t axes;
    int64_t shape[2];
    int64_t rows; /* that move, from the first on: all, unless a load finds fewer */
} sp_checkpoint_tensor;

typedef struct {
    const char *name;
    size_t parameter;
} sp_named_parameter;

typedef struct {
    const shardplan_runtime *runtime;
    size_t count;
    sp_checkpoint_tensor *tensors; /* parameter by parameter, each with its weights first */
    size_t *first;                 /* each parameter's first tensor, and then the count */
    char **names;                  /* of each parameter's weights, such as "user.weight" */
    sp_named_parameter *by_name;
} sp_checkpoint_contents;

/* False when out of memory. Either way, end with sp_checkpoint_contents_destroy(). */
bool sp_checkpoint_contents_create(sp_checkpoint_contents *contents,
                                   const shardplan_runtime *runtime, bool with_state);
void sp_checkpoint_contents_destroy(sp_checkpoint_contents *contents);

/* The table's weight_key, or NULL. */
const char *sp_weight_key(const shardplan_runtime *runtime, size_t parameter);

static inline const char *sp_kind_of(const sp_parameter *parameter)
{
    return parameter->layer < 0 ? "table" : "layer";
}

#endif
