/* shardplan_route: everything that can fail for lack of memory happens here, and the ranks agree
 * on it before any id moves. */
#include "embedding/step.h"

#include <string.h>

static void lay_out(shardplan_step *step)
{
    sp_lay_out_lists(&step->lists);
    sp_lay_out_pooling(&step->pooling);
    if (step->context.layout->renorms)
        sp_lay_out_renorm(&step->renorms, &step->lists);
    if (step->context.training)
        sp_lay_out_weight_gradients(&step->weight_gradients);
    sp_lay_out_update(&step->update);
}

static void prepare(shardplan_step *step, shardplan_error **error)
{
    sp_context *context = &step->context;
    sp_budget *budget = &context->runtime->budget;
    context->scratch = (sp_arena){0};
    sp_exchanges_measure(&context->exchanges);
    lay_out(step);
    if (sp_exchanges_reserve(&context->exchanges, &context->scratch,
                             sp_replica_exchange_bytes(&step->update.replicas), budget, error) ||
        sp_buffer_reserve(budget, &step->buffer, (int64_t)context->scratch.used, "a step's buffers",
                          error))
        return;
    context->scratch = (sp_arena){.base = step->buffer.data};
    sp_exchanges_place(&context->exchanges, &context->scratch);
    lay_out(step);

    const size_t bucketize = context->ops->bucketize_workspace(
        context->runtime->device, step->inputs.features, context->plan->feature_count);
    const size_t pool =
        context->ops->pool_workspace(step->pooling.lookups, context->layout->lookups);
    const size_t renorm = sp_row_update_workspace(&step->renorms, error);
    const size_t update = sp_row_update_workspace(&step->update.rows, error);
    if (!*error)
        (void)sp_reserve_workspace(context, SP_MAX(SP_MAX(bucketize, pool), SP_MAX(renorm, update)),
                                   error);
}

static shardplan_status route(shardplan_step *step, const shardplan_inputs *inputs, bool training,
                              shardplan_error *local, shardplan_error **error)
{
    sp_context *context = &step->context;
    sp_intent intent = {.call = "shardplan_route",
                        .detail = training,
                        .mismatch = "they must agree on training",
                        .send = step->lists.header_buffer.outgoing,
                        .receive = step->lists.header_buffer.incoming};
    step->routed = step->awaits_backward = step->is_being_read = false;
    context->training = training && context->layout->trains;
    memset(context->stages, 0, sizeof context->stages);
    if (!local)
        sp_check_inputs(&step->inputs, inputs, &local);
    sp_end_stage(context, SP_STAGE_CHECK);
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
        status = sp_send(context, SP_STAGE_EXCHANGE_IDS, &step->lists.ids, SP_AGREED, error);
    sp_end_stage(context, SP_STAGE_EXCHANGE_IDS);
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
