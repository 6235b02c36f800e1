/* The inside of a step.
 *
 *   route      check, [find distinct ids,] exchange counts, lay out every later message, bucketize,
 *              exchange ids
 *   forward    [find or make rows,] renorm, pool, [exchange, sum within the host,] exchange partial
 *              bags, combine, [pool distinct rows]
 *   backward   [sum for distinct rows,] spread, exchange, [spread within the host, exchange,]
 * weight gradients, update or keep */
#ifndef SP_EMBEDDING_STEP_H
#define SP_EMBEDDING_STEP_H

#include "embedding/admission.h"
#include "embedding/distinct.h"
#include "embedding/renorm.h"
#include "embedding/update.h"
#include "embedding/weight_gradients.h"

struct shardplan_step {
    sp_context context;
    sp_inputs inputs;
    sp_outputs outputs;
    sp_lists lists;
    sp_slots slots;
    sp_admission admission;
    sp_row_updates renorms;
    sp_pooling pooling;
    sp_distinct distinct;
    sp_weight_gradients weight_gradients;
    sp_update update;

    uint64_t number;
    uint64_t forward_at; /* by the runtime's clock */
    bool routed, awaits_backward;
    bool is_being_read;   /* by neighbours, perhaps: the ranks last agreed within its forward */
    bool has_old_buffers; /* sized for an earlier batch */
    bool is_settled;      /* no work of its own has been queued since shardplan_step_wait() */
    bool is_in_a_graph;   /* which uses its buffers and its kernels' arguments */
};

/* Starts a public call: reads `call` and opens the queue. A failure in *local still has to be
 * agreed on; one that is returned ends the call at once. */
shardplan_status sp_step_begin(shardplan_step *step, const char *name, const shardplan_call *theirs,
                               shardplan_call *call, shardplan_error **local,
                               shardplan_error **error);
/* Consumes `local`, which is NULL where this rank has no fault. */
shardplan_status sp_step_agree(shardplan_step *step, sp_intent intent, shardplan_error *local,
                               shardplan_error **error);

#endif
