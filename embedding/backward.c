#include "embedding/step.h"

#include <math.h>

static void check_turn(const shardplan_step *step, double scale, shardplan_error **error)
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
    else if (!isfinite((float)scale))
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "shardplan_backward: gradient_scale is %g; allowed: a finite number", scale);
}

static shardplan_status backward(shardplan_step *step, const shardplan_matrices *gradients,
                                 double scale, shardplan_error *local, shardplan_error **error)
{
    sp_intent intent = {
        .call = "shardplan_backward",
        .mismatch = "they must pass the same gradient_scale, and have set the same learning rates"};
    check_turn(step, scale, &local);
    if (!local) {
        sp_bind_outputs(&step->outputs, gradients, true, &local);
        intent.detail = sp_set_rules(&step->update, scale);
    }
    if (!local)
        sp_spread_gradients(&step->pooling);
    shardplan_status status = sp_step_agree(step, intent, local, error);
    bool weight_gradients = false;
    if (status == SHARDPLAN_OK)
        status = sp_ask_for_weight_gradients(&step->weight_gradients, &weight_gradients, error);
    if (status != SHARDPLAN_OK)
        return status;

    step->awaits_backward = step->is_being_read = false;
    status = sp_return_gradients(&step->pooling, error);
    if (status == SHARDPLAN_OK && weight_gradients) /* while the rows are as forward saw them */
        status = sp_run_weight_gradients(&step->weight_gradients, error);
    return status == SHARDPLAN_OK ? sp_run_update(&step->update, error) : status;
}

shardplan_status shardplan_backward(shardplan_step *step, const shardplan_matrices *gradients,
                                    const shardplan_call *call, shardplan_error **error)
{
    shardplan_call options;
    shardplan_error *local = NULL;
    const shardplan_status status = sp_step_begin(step, __func__, call, &options, &local, error);
    if (status != SHARDPLAN_OK)
        return status;
    const bool scaled = options.has_gradient_scale || options.gradient_scale != 0;
    return sp_step_end(
        step, backward(step, gradients, scaled ? options.gradient_scale : 1, local, error), error);
}
