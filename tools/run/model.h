/* A plan's tables and dense layers, run on one batch after another. All calls are collective. */
#ifndef SP_TOOLS_RUN_MODEL_H
#define SP_TOOLS_RUN_MODEL_H

#include "tools/run/arrays.h"

#include <shardplan/dense.h>

/* From the flags. */
typedef struct {
    int64_t accumulate;   /* training steps to an update */
    double max_grad_norm; /* 0: no clipping */
    shardplan_dtype output_dtype;
} model_controls;

static inline bool model_defers(const model_controls *controls)
{
    return controls->accumulate > 1 || controls->max_grad_norm > 0;
}

/* The caller sets the first two, and zeroes the rest. */
typedef struct {
    model_controls controls;
    int64_t training_steps, trained; /* of the whole run, and so far */
    /* Each is NULL where the plan has no such part. */
    shardplan_step *tables;
    shardplan_dense *layers;
} model_handles;

bool model_create(tool_job *job, model_handles *model);
void model_destroy(model_handles *model);

/* One step, which trains if the batch has gradients. An update follows the last of each group of
 * those. The step's results are added to `arrays`. */
bool model_run(tool_job *job, model_handles *model, const batch_file *batch, step_arrays *arrays);

#endif
