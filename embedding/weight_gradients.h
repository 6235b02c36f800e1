/* Gradients of per-id weights. Each cell dots its part of an id's row with the bag's gradient, and
 * the asker adds the cells' answers. */
#ifndef SP_EMBEDDING_WEIGHT_GRADIENTS_H
#define SP_EMBEDDING_WEIGHT_GRADIENTS_H

#include "embedding/pooling.h"

typedef struct {
    const sp_pooling *pooling;
    sp_reductions sums; /* one per feature */
    sp_all_to_all answers;
} sp_weight_gradients;

void sp_weight_gradients_init(sp_weight_gradients *stage, const sp_pooling *pooling,
                              sp_arena *host);
void sp_lay_out_weight_gradients(sp_weight_gradients *stage);
/* Gives whether this rank wants any. They cost a second gather, so owners must learn of that. */
bool sp_ask_for_weight_gradients(sp_weight_gradients *stage, uint64_t forward_at,
                                 shardplan_error **error);
shardplan_status sp_run_weight_gradients(sp_weight_gradients *stage, shardplan_error **error);

#endif
