/* shardplan_route: everything that can fail for lack of memory happens here, and the ranks agree
 * on it before any id moves. */
#include "base/random.h"
#include "embedding/step.h"

#include <string.h>

static void lay_out(sp_context *context)
{
    shardplan_step *step = (shardplan_step *)context;
    sp_lay_out_lists(&step->lists);
    sp_lay_out_slots(&step->slots);
    sp_lay_out_distinct(&step->distinct);
    sp_lay_out_pooling(&step->pooling);
    if (context->layout->renorms)
        sp_lay_out_renorm(&step->renorms, &step->lists);
    if (context->training)
        sp_lay_out_weight_gradients(&step->weight_gradients);
    sp_lay_out_update(&step->update, step->pooling.lookups, 1);
}

static void choose_tables_to_update(shardplan_step *step)
{
    const shardplan_plan *plan = step->context.plan;
    bool *takes_part = step->update.takes_part;
    memset(takes_part, 0, plan->table_count * sizeof *takes_part);
    for (size_t f = 0; step->context.training && f < plan->feature_count; f++) {
        const size_t t = plan->feature_tables[f];
        takes_part[t] |= !step->inputs.is_absent[f] && sp_table_trains(&plan->tables[t]);
    }
}

static void prepare(shardplan_step *step, shardplan_error **error)
{
    sp_context *context = &step->context;
    choose_tables_to_update(step);
    if (sp_context_place(context, lay_out, error) != SHARDPLAN_OK ||
        sp_place_replicas(&step->update.replicas, error) != SHARDPLAN_OK)
        return;
    const size_t bucketize = context->ops->bucketize_workspace(
        context->runtime->device, step->inputs.features, context->layout->jobs);
    const size_t pool =
        context->ops->pool_workspace(step->pooling.lookups, context->layout->lookups);
    const size_t renorm = sp_row_update_workspace(&step->renorms, error);
    const size_t update = sp_row_update_workspace(&step->update.rows, error);
    const size_t distinct = sp_distinct_workspace(&step->distinct, error);
    const size_t bytes = SP_MAX(SP_MAX(bucketize, pool), SP_MAX(renorm, update));
    if (!*error)
        (void)sp_reserve_workspace(context, SP_MAX(bytes, distinct), error);
}

static shardplan_status route(shardplan_step *step, const shardplan_inputs *inputs,
                              const shardplan_call *call, shardplan_error *local,
                              shardplan_error **error)
{
    sp_context *context = &step->context;
    sp_intent intent = {
        .call = "shardplan_route",
        .mismatch = "they must agree on training and no_wait, and on which features are absent",
        .send = step->lists.header_buffer.outgoing,
        .receive = step->lists.header_buffer.incoming};
    step->routed = step->awaits_backward = step->is_being_read = false;
    context->training = call->training && context->layout->trains;
    context->no_wait = call->no_wait;
    memset(context->stages, 0, sizeof context->stages);
    if (!local)
        sp_take_late_fault(&step->inputs, &local);
    if (!local)
        sp_check_inputs(&step->inputs, inputs, &local);
    sp_end_stage(context, SP_STAGE_CHECK);
    intent.detail = sp_hash(call->training + 2U * call->no_wait, step->inputs.is_absent,
                            context->plan->feature_count);
    if (!local)
        sp_post_headers(&step->lists);
    shardplan_status status = sp_step_agree(step, intent, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_collect_headers(&step->lists);
    sp_end_stage(context, SP_STAGE_EXCHANGE_IDS);

    local = NULL;
    prepare(step, &local);
    if (!local)
        sp_write_lists(&step->lists);
    sp_end_stage(context, SP_STAGE_ROUTE);
    intent.send = intent.receive = NULL;
    status = sp_step_agree(step, intent, local, error);
    if (status == SHARDPLAN_OK)
        status = sp_send_lists(&step->lists, error);
    sp_end_stage(context, SP_STAGE_EXCHANGE_IDS);
    step->routed = status == SHARDPLAN_OK;
    step->is_in_a_graph |= step->routed && context->queue->is_captured;
    return status;
}

static void release_buffers(shardplan_step *step)
{
    sp_context_release(&step->context);
    sp_inputs_release(&step->inputs);
    sp_replicas_release(&step->update.replicas);
}

/* Buffers that an earlier batch made large may be all that stands in this one's way. Ranks agree on
 * a status, so they all try again or none does. */
static shardplan_status route_in_any_room(shardplan_step *step, const shardplan_inputs *inputs,
                                          const shardplan_call *call, shardplan_error *local,
                                          shardplan_error **error)
{
    shardplan_error *faults = NULL;
    shardplan_status status = route(step, inputs, call, local, &faults);
    if (status == SHARDPLAN_OUT_OF_MEMORY && step->has_old_buffers) {
        release_buffers(step);
        shardplan_error_destroy(faults);
        faults = NULL;
        status = route(step, inputs, call, NULL, &faults);
    }
    step->has_old_buffers = status != SHARDPLAN_OUT_OF_MEMORY;
    if (status == SHARDPLAN_OUT_OF_MEMORY)
        release_buffers(step);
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
    return sp_context_end(&step->context, route_in_any_room(step, inputs, &options, local, error),
                          error);
}
