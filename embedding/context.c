#include "embedding/context.h"

#include "base/clock.h"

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
    return sp_exchanges_run(all, step->queue, buffer->outgoing, buffer->incoming, error);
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
