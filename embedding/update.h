/* The optimizers' step on the named rows. */
#ifndef SP_EMBEDDING_UPDATE_H
#define SP_EMBEDDING_UPDATE_H

#include "embedding/replicas.h"

typedef struct {
    bool *takes_part; /* [tables], set by the owner */
    sp_row_updates rows;
    sp_replicas replicas;
} sp_update;

void sp_update_init(sp_update *update, sp_context *step, sp_arena *host);
/* A cell's lookups of several backwards follow each other. Their matrices hold the gradients when
 * it runs. */
void sp_lay_out_update(sp_update *update, sp_lookup *lookups, size_t backwards);
shardplan_status sp_run_update(sp_update *update, double gradient_scale, shardplan_error **error);

#endif
