/* The update of replicated tables. Each rank sums its own gradients into one dense array, with a
 * mark on every row that it named. Rank r adds up piece r of all ranks' arrays, in rank order, and
 * sends it to all, so that every copy gets the same bits. */
#ifndef SP_EMBEDDING_REPLICAS_H
#define SP_EMBEDDING_REPLICAS_H

#include "embedding/row_updates.h"

typedef struct {
    sp_context *step;
    const sp_row_updates *rows; /* its jobs that accumulate are for these tables */
    sp_dense_update *jobs;
    sp_buffer buffer; /* its own, as a dynamic table grows after the route */
    float *gradients, *inbox;
    size_t values, row_count;
    sp_span *spans;       /* [2 * ranks] */
    const float **pieces; /* [ranks] */
} sp_replicas;

void sp_replicas_init(sp_replicas *replicas, const sp_row_updates *rows, sp_arena *host);
void sp_measure_replicas(sp_replicas *replicas);
/* For the rows as they are now. */
shardplan_status sp_place_replicas(sp_replicas *replicas, shardplan_error **error);
void sp_replicas_release(sp_replicas *replicas);
void sp_clear_replica_gradients(const sp_replicas *replicas);
/* With `square_sums` it changes nothing, and writes there each row's sum of squares. */
shardplan_status sp_update_replicas(const sp_replicas *replicas, float *square_sums,
                                    shardplan_error **error);

#endif
