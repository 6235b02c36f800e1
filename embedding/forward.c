#include "embedding/step.h"

static shardplan_status forward(shardplan_step *step, const shardplan_matrices *outputs,
                                shardplan_error *local, shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_forward",
                              .mismatch = "they must pass the same step"};
    if (!step->routed)
        sp_add_fault(&local, SHARDPLAN_INVALID,
                     "shardplan_forward: the step has no batch; call shardplan_route first");
    if (!local)
        sp_bind_outputs(&step->outputs, outputs, false, &local);
    shardplan_status status = sp_step_agree(step, intent, local, error);
    if (status == SHARDPLAN_OK)
        status = sp_run_row_updates(&step->renorms, SP_STAGE_RENORM, error);
    if (status == SHARDPLAN_OK)
        status = sp_pool_bags(&step->pooling, error);
    if (status == SHARDPLAN_OK)
        step->awaits_backward = step->context.training;
    return status;
}

shardplan_status shardplan_forward(shardplan_step *step, const shardplan_matrices *outputs,
                                   const shardplan_call *call, shardplan_error **error)
{
    shardplan_call options;
    shardplan_error *local = NULL;
    const shardplan_status status = sp_step_begin(step, __func__, call, &options, &local, error);
    if (status != SHARDPLAN_OK)
        return status;
    return sp_step_end(step, forward(step, outputs, local, error), error);
}
