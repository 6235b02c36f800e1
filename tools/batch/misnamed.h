/* A batch's other tensors are ignored, so one under a wrong name would change results in silence.
 */
#ifndef SP_TOOLS_BATCH_MISNAMED_H
#define SP_TOOLS_BATCH_MISNAMED_H

#include "tools/batch/tensors.h"

/* Fails if a tensor's name and shape look meant as one that its feature lacks. */
bool batch_refuse_misnamed(const batch_file *batch, shardplan_error **error);

#endif
