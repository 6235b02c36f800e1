/* shardplan_route: everything that can fail for lack of memory happens here, and the ranks agree
 * on it before any id moves. */
#include "embedding/stages.h"

#include <inttypes.h>
#include <string.h>

static void lay_out(shardplan_step *step)
{
    sp_lay_out_lists(step);
    sp_lay_out_partials(step);
    if (step->layout->renorms)
        sp_lay_out_renorms(step);
    step->updates.count = step->replica_values = 0;
    if (step->training) {
        sp_lay_out_weight_gradients(step);
        sp_lay_out_updates(step);
        sp_lay_out_replicas(step);
    }
}

static shardplan_status grow_buffers(shardplan_step *step, shardplan_error **error)
{
    sp_ledger *ledger = &step->runtime->ledger;
    sp_transport *transport = step->runtime->transport;
    size_t largest = sp_replica_exchange_bytes(step);
    sp_window_measure(&step->window);
    for (const sp_mailbox *box = step->boxes; box < step->boxes + SP_BOX_COUNT; box++) {
        largest = SP_MAX(largest, sp_span_bytes(box->outgoing, 0, box->ranks, box->rank));
        largest = SP_MAX(largest, sp_span_bytes(box->incoming, 0, box->ranks, box->rank));
        sp_mailbox_count(box, &step->scratch, &step->window);
    }
    shardplan_status status = sp_window_place(&step->window, ledger, error);
    if (status == SHARDPLAN_OK)
        status = sp_buffer_reserve(ledger, &step->buffer, (int64_t)step->scratch.used,
                                   "a step's buffers", error);
    return status == SHARDPLAN_OK ? transport->ops->reserve(transport, largest, largest, error)
                                  : status;
}

static size_t visit_workspace(const shardplan_step *step, const sp_row_visits *visits,
                              shardplan_error **error)
{
    if (visits->count == 0)
        return 0;
    int64_t ids = 0, bags = 0;
    for (size_t i = 0; i < visits->lookup_count; i++) {
        ids += visits->lookups[i].list.count;
        bags += visits->lookups[i].list.bags;
    }
    if (SP_MAX(ids, bags) <= SP_MAX_IDS)
        return step->ops->visit_workspace(step->runtime->device, visits->jobs, visits->count,
                                          visits->lookups);
    sp_add_fault(error, SHARDPLAN_INVALID,
                 "rank %d would sort %" PRId64 " ids of %" PRId64 " bags; allowed: up to %d of "
                 "each in a step; use a smaller batch",
                 step->runtime->rank, ids, bags, SP_MAX_IDS);
    return 0;
}

static void prepare(shardplan_step *step, shardplan_error **error)
{
    step->scratch = (sp_arena){0};
    for (sp_box box = 0; box < SP_BOX_COUNT; box++)
        sp_mailbox_measure(&step->boxes[box]);
    lay_out(step);
    if (grow_buffers(step, error) != SHARDPLAN_OK)
        return;
    step->scratch = (sp_arena){.base = step->buffer.data};
    for (sp_box box = 0; box < SP_BOX_COUNT; box++)
        sp_mailbox_place(&step->boxes[box], &step->scratch, &step->window);
    lay_out(step);

    const size_t scatter = step->ops->scatter_workspace(step->runtime->device, step->features,
                                                        step->runtime->plan->feature_count);
    const size_t pool = step->ops->pool_workspace(step->lookups, step->layout->lookups);
    const size_t renorm = visit_workspace(step, &step->renorms, error);
    const size_t update = visit_workspace(step, &step->updates, error);
    if (!*error)
        (void)sp_step_reserve_workspace(step, SP_MAX(SP_MAX(scatter, pool), SP_MAX(renorm, update)),
                                        error);
}

static shardplan_status route(shardplan_step *step, const shardplan_inputs *inputs, bool training,
                              shardplan_error *local, shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_route",
                              .detail = training,
                              .mismatch = "they must pass the same step, and agree on training"};
    step->routed = step->awaits_backward = false;
    step->training = training && step->layout->trains;
    memset(step->stages, 0, sizeof step->stages);
    if (!local)
        sp_survey_inputs(step, inputs, &local);
    sp_step_end_stage(step, SP_STAGE_CHECK);
    shardplan_status status = sp_step_agree(step, intent, local, error);
    if (status == SHARDPLAN_OK)
        status = sp_exchange_headers(step, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_step_end_stage(step, SP_STAGE_EXCHANGE_IDS);

    local = NULL;
    prepare(step, &local);
    status = sp_step_agree(step, intent, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    step->ops->scatter(step->queue, step->features, step->runtime->plan->feature_count, step->lists,
                       step->layout->lists);
    step->ops->copy(step->queue, step->list_copies.jobs, step->list_copies.count);
    sp_step_end_stage(step, SP_STAGE_ROUTE);
    status = sp_step_deliver(step, SP_STAGE_EXCHANGE_IDS, SP_BOX_IDS, error);
    sp_step_end_stage(step, SP_STAGE_EXCHANGE_IDS);
    step->routed = status == SHARDPLAN_OK;
    return status;
}

/* Buffers that an earlier batch made large may be all that stands in this one's way. Ranks agree on
 * a status, so they all try again or none does. */
static shardplan_status route_in_any_room(shardplan_step *step, const shardplan_inputs *inputs,
                                          bool training, shardplan_error *local,
                                          shardplan_error **error)
{
    shardplan_error *faults = NULL;
    shardplan_status status = route(step, inputs, training, local, &faults);
    if (status == SHARDPLAN_OUT_OF_MEMORY && step->has_old_buffers) {
        sp_step_release_buffers(step);
        shardplan_error_destroy(faults);
        faults = NULL;
        status = route(step, inputs, training, NULL, &faults);
    }
    step->has_old_buffers = status != SHARDPLAN_OUT_OF_MEMORY;
    if (status == SHARDPLAN_OUT_OF_MEMORY)
        sp_step_release_buffers(step);
    sp_error_move(error, faults);
    return status;
}

shardplan_status shardplan_route(shardplan_step *step, const shardplan_inputs *inputs,
                                 const shardplan_call *call, shardplan_error **error)
{
    shardplan_call options;
    shardplan_error *local = NULL;
    const shardplan_status status = sp_step_begin(step, __func__, call, &options, &local, error);
    if (status != SHARDPLAN_OK)
        return status;
    return sp_step_end(step, route_in_any_room(step, inputs, options.training, local, error),
                       error);
}
