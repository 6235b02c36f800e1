/* Whether all ranks have opened the same version of a file. */
#ifndef SP_CHECKPOINT_ONE_VERSION_H
#define SP_CHECKPOINT_ONE_VERSION_H

#include "base/safetensors/file.h"

#include <shardplan/runtime.h>

/* Collective, after an agreement that every rank has a file. */
shardplan_status sp_compare_versions(shardplan_comm *comm, const shardplan_tensors *file,
                                     shardplan_error **error);

#endif
