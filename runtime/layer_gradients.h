/* The gradients of dense layers: applied at once, or summed until an update. */
#ifndef SP_RUNTIME_LAYER_GRADIENTS_H
#define SP_RUNTIME_LAYER_GRADIENTS_H

#include "runtime/optimizer.h"

/* Gives every layer's shard a `gradient`, unless it has one. */
shardplan_status sp_reserve_layer_gradients(shardplan_runtime *runtime, shardplan_error **error);
/* `gradient` is shaped as this rank's shard. It is kept if call->deferred, and else applied. */
void sp_take_layer_gradient(shardplan_runtime *runtime, sp_queue *queue, size_t parameter,
                            const float *gradient, const shardplan_call *call);
void sp_apply_layer_gradients(shardplan_runtime *runtime, sp_queue *queue, double gradient_scale);
/* Gives the number of sums of squares that this rank adds to the norm, and writes them unless
 * `square_sums` is NULL. */
size_t sp_measure_layer_gradients(const shardplan_runtime *runtime, sp_queue *queue,
                                  float *square_sums);

#endif
