/* Writes a table's changed rows into this rank's shards. */
#ifndef SP_CHECKPOINT_PATCH_H
#define SP_CHECKPOINT_PATCH_H

#include "checkpoint/chain.h"

/* Not collective. A failure may leave some of them written. */
shardplan_status sp_patch_tables(shardplan_runtime *runtime, const sp_chain *chain,
                                 shardplan_error **error);

#endif
