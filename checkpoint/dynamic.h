/* Dynamic tables in a file. Each band saves a run of rows. A load takes them in any order, so every
 * rank reads all ids, and then the pieces of the other tensors that have a row of its own. */
#ifndef SP_CHECKPOINT_DYNAMIC_H
#define SP_CHECKPOINT_DYNAMIC_H

#include "checkpoint/match.h"

/* Gives each table's rows, to be freed, and each store its first_in_file. Collective. */
shardplan_status sp_count_held_rows(shardplan_runtime *runtime, const char *call, int64_t **held,
                                    shardplan_error **error);

/* Neither is collective. The first makes room, and changes no row. `sums` are as in load.c. */
shardplan_status sp_prepare_dynamic_tables(shardplan_runtime *runtime, sp_match *match,
                                           shardplan_error **error);
shardplan_status sp_load_dynamic_tables(shardplan_runtime *runtime, sp_match *match, uint64_t *sums,
                                        shardplan_error **error);

#endif
