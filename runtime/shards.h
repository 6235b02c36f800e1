/* This rank's shards: their memory and their first values. */
#ifndef SP_RUNTIME_SHARDS_H
#define SP_RUNTIME_SHARDS_H

#include "runtime/runtime.h"

/* None is collective. */
shardplan_status sp_shards_create(shardplan_runtime *runtime, shardplan_error **error);
shardplan_status sp_shards_fill(shardplan_runtime *runtime, shardplan_error **error);
/* Gives one parameter's state its first values again; and `with_weights`, those from the seed. */
shardplan_status sp_shards_reset(shardplan_runtime *runtime, size_t parameter, bool with_weights,
                                 shardplan_error **error);
void sp_shards_destroy(shardplan_runtime *runtime);

typedef enum { SP_KEEP_WEIGHTS, SP_ZERO_WEIGHTS, SP_SEED_WEIGHTS } sp_filling;
/* Gives some rows of a dynamic shard their first state, and weights. The arrays are the device's.
 */
void sp_fill_slots(const shardplan_runtime *runtime, sp_queue *queue, const sp_stored_shard *shard,
                   const uint32_t *slots, const uint64_t *keys, uint32_t count, sp_filling how);

/* Of a row of its weights, which are array 0, or of its state; 0 where there is no such array. */
size_t sp_array_row_bytes(const shardplan_runtime *runtime, const sp_stored_shard *shard,
                          int array);
/* Up to 2^31 rows of a shard, from its row `first`, as the kernels take them. */
sp_cell sp_shard_cell(const shardplan_runtime *runtime, const sp_stored_shard *shard, int64_t first,
                      int64_t rows);

/* A rank has one shard of a layer's parameter, or none if that would be empty. */
static inline const sp_stored_shard *sp_layer_shard(const shardplan_runtime *runtime,
                                                    size_t parameter)
{
    const sp_parameter_state *state = &runtime->states[parameter];
    return state->shard_count ? &runtime->shards[state->first_shard] : NULL;
}

/* The row's index among `rows`, or SP_NONE if it lies outside. */
static inline uint32_t sp_row_within(int64_t row, sp_range rows)
{
    return row >= rows.offset && row - rows.offset < rows.size ? (uint32_t)(row - rows.offset)
                                                               : SP_NONE;
}

#endif
