/* A plan's tables and dense layers, run on one batch after another. All calls are collective. */
#ifndef SP_TOOLS_RUN_MODEL_H
#define SP_TOOLS_RUN_MODEL_H

#include "tools/run/arrays.h"

#include <shardplan/dense.h>

/* Start from {0}. Each is NULL where the plan has no such part. */
typedef struct {
    shardplan_step *tables;
    shardplan_dense *layers;
} model_handles;

bool model_create(tool_job *job, model_handles *model);
void model_destroy(model_handles *model);

/* One step, which trains if the batch has gradients. Its results are added to `arrays`. */
bool model_run(tool_job *job, model_handles *model, const batch_file *batch, step_arrays *arrays);

#endif
