/* The files of changes in a load: which tables they go to, and whether each follows the last. */
#ifndef SP_CHECKPOINT_CHAIN_H
#define SP_CHECKPOINT_CHAIN_H

#include "checkpoint/changes.h"
#include "checkpoint/match.h"

typedef struct {
    size_t count;
    sp_table_changes *links; /* in order */
    bool takes_state;
    int64_t lowering; /* of the last steps, where state starts afresh */
} sp_table_chain;

typedef struct {
    size_t table_count;
    sp_table_chain *tables;
    size_t link_count;
} sp_chain;

/* Neither is collective. The first reads the changes, and may take the state out of the match.
 * Whatever the outcome, end with sp_chain_destroy(), which also takes {0}. */
shardplan_status sp_chain_create(sp_chain *chain, const shardplan_runtime *runtime, sp_match *match,
                                 const shardplan_weights *weights,
                                 const shardplan_checkpoint_options *options,
                                 shardplan_error **error);
/* Once the match's dynamic tables are surveyed: lowers their last steps together with these.
 * Collective. */
shardplan_status sp_settle_lowering(sp_chain *chain, const shardplan_runtime *runtime,
                                    sp_match *match, shardplan_error **error);
void sp_chain_destroy(sp_chain *chain);

/* Tests the rows' checksums, a share on each rank. Collective; its faults are alike on all. */
shardplan_status sp_verify_chain(const sp_chain *chain, shardplan_runtime *runtime,
                                 shardplan_error **error);

#endif
