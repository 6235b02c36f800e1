/* Moves weights and optimizer state between the shards and a file, in bounded runs of whole rows.
 */
#ifndef SP_CHECKPOINT_TRANSFER_H
#define SP_CHECKPOINT_TRANSFER_H

#include "checkpoint/contents.h"

#include <shardplan/writer.h>

/* Both are collective, and change nothing if their staging does not fit. The writer's tensors are
 * numbered as the contents', and a failed write is left for its commit to report. */
shardplan_status sp_write_shards(shardplan_runtime *runtime, const sp_checkpoint_contents *contents,
                                 shardplan_writer *writer, shardplan_error **error);
shardplan_status sp_read_shards(shardplan_runtime *runtime, const sp_checkpoint_contents *contents,
                                const shardplan_tensors *file, shardplan_error **error);

#endif
