/* The tensors of a runtime's checkpoint: their types and shapes, which no sharding changes. */
#ifndef SP_CHECKPOINT_CONTENTS_H
#define SP_CHECKPOINT_CONTENTS_H

#include "checkpoint/selection.h"

#include <shardplan/checkpoint.h>

/* The optimizer's state array i is part SP_STATE + i. */
typedef enum {
    SP_WEIGHTS,
    SP_STATE,
    SP_STEP_COUNT = SP_STATE + SP_MAX_STATES,
    SP_IDS,        /* of a dynamic table, or of changed rows */
    SP_LAST_STEPS, /* of a dynamic table */
    SP_DROPPED,    /* of a dynamic table's changes */
    SP_PARTS
} sp_part;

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
    const shardplan_plan *plan;
    const sp_parameter *parameters;
    size_t parameter_count;
    const sp_selection *selection; /* of a save; else NULL, and tables have num_embeddings rows */
    size_t count;
    sp_checkpoint_tensor *tensors; /* parameter by parameter, each with its weights first */
    size_t *first;                 /* each parameter's first tensor, and then the count */
    char **names;                  /* of each parameter's weights, such as "user.weight" */
    sp_named_parameter *by_name;
} sp_checkpoint_contents;

static inline sp_checkpoint_contents sp_contents_of(const shardplan_runtime *runtime,
                                                    const sp_selection *selection)
{
    return (sp_checkpoint_contents){runtime->plan, runtime->parameters, runtime->parameter_count,
                                    .selection = selection};
}

/* Fills in all from `count` on. False when out of memory. Either way, end with
 * sp_checkpoint_contents_destroy(). */
bool sp_list_contents(sp_checkpoint_contents *contents, bool with_state);
void sp_checkpoint_contents_destroy(sp_checkpoint_contents *contents);

/* The table's weight_key, or NULL. */
const char *sp_weight_key(const sp_checkpoint_contents *contents, size_t parameter);

static inline bool sp_is_state(sp_part part)
{
    return part >= SP_STATE && part <= SP_STEP_COUNT;
}

static inline const char *sp_kind_of(const sp_parameter *parameter)
{
    return parameter->layer < 0 ? "table" : "layer";
}

#endif
