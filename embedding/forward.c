#include "embedding/step.h"

static shardplan_status forward(shardplan_step *step, const shardplan_matrices *outputs,
                                shardplan_error *local, shardplan_error **error)
{
    sp_intent intent = {.call = "shardplan_forward",
                        .mismatch = "they must give each output the same dtype"};
    if (!step->routed)
        sp_add_fault(&local, SHARDPLAN_INVALID,
                     "shardplan_forward: the step has no batch; call shardplan_route first");
    if (!local)
        sp_read_outputs(&step->outputs, outputs, false, &local);
    intent.detail = 2 * step->outputs.types;
    intent.object = step->number;
    if (!local)
        sp_find_slots(&step->slots, &local);
    /* Pooling changes nothing that others see, so the ranks agree once it is done, in place of a
     * signal. New rows and max_norm do, as does writing over bags that are still being read. */
    const bool admits = step->context.training && step->context.layout->admits;
    if (admits || step->context.layout->renorms || step->is_being_read) {
        sp_intent early = intent;
        early.detail++;
        shardplan_status status = admits ? sp_admit(&step->admission, early, local, error)
                                         : sp_step_agree(step, early, local, error);
        if (status == SHARDPLAN_OK)
            status = sp_run_row_updates(&step->renorms, SP_STAGE_RENORM, error);
        if (status != SHARDPLAN_OK)
            return status;
        local = NULL;
    }
    if (!local) {
        sp_expect_distinct_rows(&step->distinct);
        sp_pool_bags(&step->pooling);
    }
    shardplan_status status = sp_step_agree(step, intent, local, error);
    step->is_being_read |= status == SHARDPLAN_OK;
    if (status == SHARDPLAN_OK)
        status = sp_deliver_bags(&step->pooling, error);
    if (status == SHARDPLAN_OK) {
        sp_pool_distinct_rows(&step->distinct);
        step->awaits_backward = step->context.training;
        step->forward_at = step->context.runtime->clock;
    }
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
    return sp_context_end(&step->context, forward(step, outputs, local, error), error);
}
