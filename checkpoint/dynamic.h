/* Dynamic tables in a file. Each band saves a run of rows. A load takes them in any order, so every
 * rank reads all ids, and then the pieces of the other tensors that have a row of its own. */
#ifndef SP_CHECKPOINT_DYNAMIC_H
#define SP_CHECKPOINT_DYNAMIC_H

#include "checkpoint/match.h"

/* Each copy of a tensor reads it anew. */
typedef struct {
    uint64_t of_all, readings; /* the sum of all that was read, and how often the first row was */
    uint64_t of_first;         /* of the first copy alone */
} sp_tensor_sums;

static inline void sp_add_reading(sp_tensor_sums *sums, uint64_t sum, sp_range rows, bool is_repeat)
{
    sums->of_all += sum;
    sums->readings += rows.offset == 0;
    sums->of_first += is_repeat ? 0 : sum;
}

/* Neither is collective. The first makes room, and changes no row. */
shardplan_status sp_prepare_dynamic_tables(shardplan_runtime *runtime, sp_match *match,
                                           shardplan_error **error);
shardplan_status sp_load_dynamic_tables(shardplan_runtime *runtime, sp_match *match,
                                        sp_tensor_sums *sums, shardplan_error **error);

#endif
