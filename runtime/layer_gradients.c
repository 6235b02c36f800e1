#include "runtime/layer_gradients.h"

#include "base/arena.h"
#include "runtime/shards.h"

static size_t place_gradients(shardplan_runtime *runtime)
{
    sp_arena arena = {.base = runtime->layer_gradients.data};
    for (size_t i = shardplan_runtime_shard_count(runtime); i < runtime->shard_count; i++) {
        sp_stored_shard *shard = &runtime->shards[i];
        shard->gradient = SP_TAKE(&arena, float, (shard->rows.size * shard->columns.size));
    }
    return arena.used;
}

shardplan_status sp_reserve_layer_gradients(shardplan_runtime *runtime, shardplan_error **error)
{
    if (runtime->layer_gradients.data)
        return SHARDPLAN_OK;
    const shardplan_status status =
        sp_buffer_create(&runtime->budget, &runtime->layer_gradients,
                         (int64_t)place_gradients(runtime), "the layers' kept gradients", error);
    place_gradients(runtime);
    return status;
}

static sp_dense_update job_on(const shardplan_runtime *runtime, const sp_stored_shard *shard,
                              const float *gradient, double gradient_scale)
{
    return (sp_dense_update){.cell = sp_shard_cell(runtime, shard, 0, shard->rows.size),
                             .rule = sp_next_rule(runtime, shard->parameter, gradient_scale),
                             .gradient = gradient};
}

static void apply(shardplan_runtime *runtime, sp_queue *queue, size_t parameter,
                  const float *gradient, double gradient_scale)
{
    const sp_stored_shard *shard = sp_layer_shard(runtime, parameter);
    if (shard) {
        const sp_dense_update job =
            job_on(runtime, shard, gradient ? gradient : shard->gradient, gradient_scale);
        runtime->device->ops->update_dense(queue, &job, 1);
    }
    sp_count_update(runtime, parameter);
}

/* Adding is SGD on the sum, at a rate of -1. */
static void keep(shardplan_runtime *runtime, sp_queue *queue, size_t parameter,
                 const float *gradient, double gradient_scale)
{
    const sp_stored_shard *shard = sp_layer_shard(runtime, parameter);
    if (shard) {
        sp_dense_update job = job_on(runtime, shard, gradient, gradient_scale);
        job.cell.weights = shard->gradient;
        job.rule = (sp_rule){.type = SHARDPLAN_SGD, .scale = job.rule.scale, .rate = -1};
        const sp_copy zeros = {.to = shard->gradient,
                               .bytes = (uint64_t)job.cell.rows * job.cell.row_bytes};
        if (!runtime->states[parameter].is_kept)
            runtime->device->ops->copy(queue, &zeros, 1);
        runtime->device->ops->update_dense(queue, &job, 1);
    }
    runtime->states[parameter].is_kept = true;
}

void sp_take_layer_gradient(shardplan_runtime *runtime, sp_queue *queue, size_t parameter,
                            const float *gradient, const shardplan_call *call)
{
    (call->deferred ? keep : apply)(runtime, queue, parameter, gradient, sp_gradient_scale(call));
}

void sp_apply_layer_gradients(shardplan_runtime *runtime, sp_queue *queue, double gradient_scale)
{
    for (size_t p = runtime->plan->table_count; p < runtime->parameter_count; p++) {
        if (runtime->states[p].is_kept)
            apply(runtime, queue, p, NULL, gradient_scale);
    }
}

size_t sp_measure_layer_gradients(const shardplan_runtime *runtime, sp_queue *queue,
                                  float *square_sums)
{
    size_t count = 0;
    for (size_t p = runtime->plan->table_count; p < runtime->parameter_count; p++) {
        const sp_stored_shard *shard = sp_layer_shard(runtime, p);
        const sp_grid *grid = &runtime->parameters[p].grid;
        const bool is_first_copy = shard && shard->index < grid->row_bands * grid->column_bands;
        if (!is_first_copy || !runtime->states[p].is_kept)
            continue;
        if (square_sums) {
            sp_dense_update job = job_on(runtime, shard, shard->gradient, 1);
            job.square_sums = square_sums + count;
            runtime->device->ops->update_dense(queue, &job, 1);
        }
        count += (size_t)shard->rows.size;
    }
    return count;
}
