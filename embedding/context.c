#include "embedding/context.h"

#include "base/alloc.h"
#include "base/clock.h"

static size_t take_arrays(sp_context *step, void (*init)(sp_context *, sp_arena *))
{
    sp_arena host = {.base = step->host_memory.data};
    sp_exchanges_init(&step->exchanges, &host, step->runtime->transport, step->rank,
                      step->plan->world_size);
    init(step, &host);
    return host.used;
}

shardplan_status sp_context_open(sp_context *step, shardplan_runtime *runtime,
                                 void (*init)(sp_context *, sp_arena *), shardplan_error **error)
{
    *step = (sp_context){.runtime = runtime,
                         .plan = runtime->plan,
                         .layout = runtime->layout,
                         .ops = runtime->device->ops,
                         .rank = runtime->rank};
    const size_t bytes = take_arrays(step, init);
    shardplan_status status =
        sp_budget_charge(&runtime->budget, (int64_t)bytes, "a step's descriptors", error);
    if (status != SHARDPLAN_OK)
        return status;
    step->host_memory = (sp_span){sp_alloc(bytes, 1), bytes};
    if (!step->host_memory.data)
        return sp_out_of_memory(error, "a step's descriptors");
    take_arrays(step, init);
    status = sp_runtime_open_queue(runtime, &step->link, error);
    step->queue = step->link.queue;
    /* No array goes to the device more often in a step than the lookups: to pool, for the weights'
     * gradients, and to be sorted. */
    return status == SHARDPLAN_OK ? step->ops->queue_reserve(step->queue, 4 * bytes, error)
                                  : status;
}

shardplan_status sp_context_place(sp_context *step, void (*lay_out)(sp_context *),
                                  shardplan_error **error)
{
    sp_budget *budget = &step->runtime->budget;
    step->scratch = (sp_arena){0};
    sp_exchanges_measure(&step->exchanges);
    lay_out(step);
    shardplan_status status = sp_exchanges_reserve(&step->exchanges, &step->scratch, budget, error);
    if (status == SHARDPLAN_OK)
        status = sp_buffer_reserve(budget, &step->buffer, (int64_t)step->scratch.used,
                                   "a step's buffers", error);
    if (status != SHARDPLAN_OK)
        return status;
    step->scratch = (sp_arena){.base = step->buffer.data};
    sp_exchanges_place(&step->exchanges, &step->scratch);
    lay_out(step);
    return SHARDPLAN_OK;
}

void sp_context_release(sp_context *step)
{
    sp_budget *budget = &step->runtime->budget;
    sp_exchanges_release(&step->exchanges, budget);
    sp_buffer_release(budget, &step->buffer);
    sp_buffer_release(budget, &step->workspace);
}

void sp_context_close(sp_context *step)
{
    sp_runtime_close_queue(step->runtime, &step->link);
    sp_context_release(step);
    sp_budget_refund(&step->runtime->budget, (int64_t)step->host_memory.bytes);
    free(step->host_memory.data);
}

shardplan_status sp_context_end(sp_context *step, shardplan_status status, shardplan_error **error)
{
    const shardplan_status ended =
        step->ops->end(step->queue, status == SHARDPLAN_OK ? error : NULL);
    return sp_runtime_note(step->runtime, status == SHARDPLAN_OK ? ended : status);
}

shardplan_status sp_reserve_workspace(sp_context *step, size_t bytes, shardplan_error **error)
{
    const shardplan_status status = sp_buffer_reserve(&step->runtime->budget, &step->workspace,
                                                      (int64_t)bytes, "a step's workspace", error);
    step->queue->workspace = step->workspace.data;
    step->queue->workspace_bytes = step->workspace.bytes;
    return status;
}

void sp_start_timing(sp_context *step, bool timing)
{
    step->timing = timing;
    step->stage_start = timing ? sp_seconds() : 0;
}

void sp_end_stage(sp_context *step, sp_stage stage)
{
    if (!step->timing)
        return;
    (void)step->ops->wait(step->queue, NULL); /* the call's end reports a failure */
    const double time = sp_seconds();
    step->stages[stage].seconds += time - step->stage_start;
    step->stage_start = time;
}

void sp_count_sent(sp_context *step, sp_stage stage, const sp_span *sent)
{
    const shardplan_plan *plan = step->plan;
    const int rank = step->rank, first_on_host = rank - rank % plan->local_size;
    const size_t all = sp_span_bytes(sent, 0, plan->world_size, rank);
    const size_t on_host = sp_span_bytes(sent, first_on_host, plan->local_size, rank);
    step->stages[stage].sent_bytes += (int64_t)all;
    step->stages[stage].sent_off_host_bytes += (int64_t)(all - on_host);
}

shardplan_status sp_send(sp_context *step, sp_stage stage, const sp_all_to_all *buffer,
                         sp_signal signal, shardplan_error **error)
{
    sp_exchanges *all = &step->exchanges;
    sp_count_sent(step, stage, buffer->outgoing);
    if (signal == SP_HAND_OVER &&
        sp_window_hand_over(&all->window, buffer->outgoing, buffer->incoming, error))
        return SHARDPLAN_TRANSPORT_ERROR;
    return sp_exchanges_run(all, sp_transport_of(step, stage), step->queue, buffer->outgoing,
                            buffer->incoming, error);
}

bool sp_has_every_feature(const sp_context *step, const char *what, const void *features,
                          size_t count, shardplan_error **error)
{
    const size_t wanted = step->plan->feature_count;
    if (count == wanted && (features || wanted == 0))
        return true;
    sp_add_fault(error, SHARDPLAN_INVALID,
                 "rank %d gave %s for %zu features, but the plan has %zu; give all, in its order",
                 step->rank, what, features ? count : 0, wanted);
    return false;
}

void sp_check_memory(const sp_context *step, size_t feature, const char *what, const void *array,
                     sp_known_memory *known, shardplan_error **error)
{
    const char *place = sp_foreign_memory(step->runtime->device, array, known);
    if (place)
        SP_FEATURE_FAULT(step, feature, error, "its " SP_FOREIGN_MEMORY, what, place);
}
