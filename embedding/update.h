/* The optimizers' step on the named rows. */
#ifndef SP_EMBEDDING_UPDATE_H
#define SP_EMBEDDING_UPDATE_H

#include "embedding/replicas.h"

typedef struct {
    sp_row_updates rows;
    sp_replicas replicas;
} sp_update;

/* The lookups' matrices hold the gradients when it runs. */
void sp_update_init(sp_update *update, sp_context *step, sp_lookup *lookups, sp_arena *host);
void sp_lay_out_update(sp_update *update);
/* Gives each job its rule, and returns a hash of what the caller chose for them. */
uint64_t sp_set_rules(sp_update *update, double gradient_scale);
shardplan_status sp_run_update(sp_update *update, shardplan_error **error);

#endif
