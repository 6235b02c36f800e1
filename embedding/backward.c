#include "base/random.h"
#include "embedding/kept.h"
#include "embedding/step.h"

static void check_turn(const shardplan_step *step, shardplan_error **error)
{
    if (!step->context.layout->trains)
        sp_add_fault(
            error, SHARDPLAN_INVALID,
            "shardplan_backward: no table has an optimizer; add \"optimizer\" to the plan");
    else if (!step->routed || !step->context.training)
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "shardplan_backward needs a training forward: set call.training in "
                     "shardplan_route, then call shardplan_forward");
    else if (!step->awaits_backward)
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "shardplan_backward runs once after each training forward, and this step has "
                     "had none since it was routed or last ran backward");
}

static shardplan_status backward(shardplan_step *step, const shardplan_matrices *gradients,
                                 const shardplan_call *call, shardplan_error *local,
                                 shardplan_error **error)
{
    shardplan_runtime *runtime = step->context.runtime;
    bool weight_gradients = false;
    sp_intent intent = {.call = "shardplan_backward",
                        .mismatch = "they must pass the same gradient_scale, call.deferred and "
                                    "dtypes, and have the same learning rates and kept gradients",
                        .any = &weight_gradients};
    check_turn(step, &local);
    if (!local)
        intent.detail =
            sp_check_backward(runtime, intent.call, call, sp_table_parameters(runtime), &local);
    if (!local)
        sp_read_outputs(&step->outputs, gradients, true, &local);
    intent.detail = sp_random_at(intent.detail + sp_kept_backwards(runtime), step->outputs.types);
    if (!local)
        weight_gradients =
            sp_ask_for_weight_gradients(&step->weight_gradients, step->forward_at, &local);
    if (!local)
        sp_check_slots(&step->slots, &local);
    if (!local) {
        sp_sum_distinct_gradients(&step->distinct);
        sp_spread_gradients(&step->pooling);
    }
    if (!local && call->deferred)
        (void)sp_make_room_to_keep(&step->update, &local);
    else if (!local && step->context.layout->admits)
        (void)sp_place_replicas(&step->update.replicas, &local);
    shardplan_status status = sp_step_agree(step, intent, local, error);
    if (status != SHARDPLAN_OK)
        return status;

    step->awaits_backward = step->is_being_read = false;
    sp_weigh_distinct_rows(&step->distinct);
    status = sp_return_gradients(&step->pooling, weight_gradients, error);
    if (status == SHARDPLAN_OK && weight_gradients) /* while the rows are as forward saw them */
        status = sp_run_weight_gradients(&step->weight_gradients, error);
    if (status != SHARDPLAN_OK)
        return status;
    if (!call->deferred)
        return sp_run_update(&step->update, sp_gradient_scale(call), error);
    sp_spare_slots(&step->slots);
    sp_keep(&step->update, sp_gradient_scale(call));
    return SHARDPLAN_OK;
}

shardplan_status shardplan_backward(shardplan_step *step, const shardplan_matrices *gradients,
                                    const shardplan_call *call, shardplan_error **error)
{
    shardplan_call options;
    shardplan_error *local = NULL;
    const shardplan_status status = sp_step_begin(step, __func__, call, &options, &local, error);
    if (status != SHARDPLAN_OK)
        return status;
    return sp_context_end(&step->context, backward(step, gradients, &options, local, error), error);
}
