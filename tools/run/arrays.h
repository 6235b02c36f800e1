/* One step's arrays on the runtime's device: read from the batch, or written to the output file.
 * After a failure, which is left in the job, calls do nothing and give NULL. */
#ifndef SP_TOOLS_RUN_ARRAYS_H
#define SP_TOOLS_RUN_ARRAYS_H

#include "tools/batch/file.h"
#include "tools/job.h"

#include <shardplan/writer.h>

/* Start from {0}. */
typedef struct {
    struct device_array *first, *last;
    size_t result_count;
} step_arrays;

void *arrays_upload(tool_job *job, step_arrays *arrays, const void *host, size_t bytes);
/* As I64, I32, F32, F16 or BF16. NULL where the batch lacks the tensor. */
void *arrays_read(tool_job *job, step_arrays *arrays, const batch_file *batch,
                  const batch_tensor *tensor, shardplan_tensor_type as, piece elements);
/* Room for this rank's elements of the tensor OWNER.ROLE, which has one or two axes. */
void *arrays_add_result(tool_job *job, step_arrays *arrays, const char *owner, const char *role,
                        shardplan_tensor_type type, size_t axes, const int64_t *shape,
                        piece elements);
/* Writes the results, and leaves the writer to be committed. Collective. */
bool arrays_write_results(tool_job *job, const step_arrays *arrays, const char *path,
                          shardplan_writer **writer);
void arrays_release(tool_job *job, step_arrays *arrays);

#endif
