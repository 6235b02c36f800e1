/* A batch file, held against a plan. This folder needs only libshardplan. */
#ifndef SP_TOOLS_BATCH_FILE_H
#define SP_TOOLS_BATCH_FILE_H

#include "tools/batch/tensors.h"

/* Checks all that needs no pass over the data. Whatever the outcome, end with batch_close().
 * `plan` and `path` must outlive the batch. */
bool batch_open(batch_file *batch, const shardplan_plan *plan, const char *path,
                shardplan_error **error);
/* The same for a reader that ignores gradients, and needs no dense.input. */
bool batch_open_ids(batch_file *batch, const shardplan_plan *plan, const char *path,
                    shardplan_error **error);
void batch_close(batch_file *batch);

/* Whether the plan has an optimizer, so that a batch may have gradients. */
bool batch_plan_trains(const shardplan_plan *plan);

#endif
