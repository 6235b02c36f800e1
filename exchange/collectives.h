/* Collectives on a communicator's all-to-all. None allocates unless it says so. */
#ifndef SP_EXCHANGE_COLLECTIVES_H
#define SP_EXCHANGE_COLLECTIVES_H

#include "exchange/comm.h"

typedef enum { SP_REDUCE_SUM, SP_REDUCE_MAX } sp_reduce_op;

shardplan_status sp_comm_all_gather(shardplan_comm *comm, const void *mine, void *all, size_t bytes,
                                    shardplan_error **error);
/* Every rank's `bytes`, at most SP_GATHERED_BYTES, in rank order and until the next collective.
 * NULL stands for SHARDPLAN_TRANSPORT_ERROR. */
const void *sp_comm_gather(shardplan_comm *comm, const void *mine, size_t bytes,
                           shardplan_error **error);
shardplan_status sp_comm_broadcast(shardplan_comm *comm, void *data, size_t bytes, int root,
                                   shardplan_error **error);
/* In place. */
shardplan_status sp_comm_maximum(shardplan_comm *comm, uint64_t *value, shardplan_error **error);
/* In place, and in rank order. */
shardplan_status sp_comm_all_reduce(shardplan_comm *comm, float *values, size_t count,
                                    sp_reduce_op op, shardplan_error **error);

/* Ranks of one color form a group, where each has the rank that it names. It allocates, and fails
 * on all ranks or none. The last agreement gives it its number. */
shardplan_status sp_comm_split(shardplan_comm *comm, int color, int rank, shardplan_comm **out,
                               shardplan_error **error);

/* From now on, ranks that can share memory exchange through that. Once, on a link's first group. */
shardplan_status sp_comm_share_memory(shardplan_comm *comm, shardplan_error **error);

/* Replaces each sum with that of all ranks. */
shardplan_status sp_comm_add(shardplan_comm *comm, uint64_t *sums, size_t count,
                             shardplan_error **error);

#endif
