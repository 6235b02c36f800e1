/* A step's life, and what its calls share. Its arrays of jobs are as long as they can get. */
#include "embedding/step.h"

#include "base/alloc.h"
#include "base/sized.h"

static void init(sp_context *context, sp_arena *host)
{
    shardplan_step *step = (shardplan_step *)context;
    sp_inputs_init(&step->inputs, context, host);
    sp_outputs_init(&step->outputs, &step->inputs, host);
    sp_lists_init(&step->lists, &step->inputs, host);
    sp_renorm_init(&step->renorms, context, host);
    sp_pooling_init(&step->pooling, &step->lists, &step->outputs, host);
    sp_weight_gradients_init(&step->weight_gradients, &step->pooling, host);
    sp_update_init(&step->update, context, host);
}

shardplan_status shardplan_step_create(shardplan_runtime *runtime, shardplan_step **out,
                                       shardplan_error **error)
{
    *out = NULL;
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    shardplan_step *step = SP_NEW(shardplan_step, 1);
    runtime->handles += step != NULL;
    status = step ? sp_context_open(&step->context, runtime, init, &local)
                  : sp_out_of_memory(&local, "a step");
    const sp_intent intent = {.call = __func__};
    status = sp_runtime_note(runtime, sp_comm_agree(runtime->comm, &intent, status, local, error));
    if (status == SHARDPLAN_OK && step) {
        step->number = sp_comm_number(runtime->comm);
        *out = step;
    } else {
        shardplan_step_destroy(step);
    }
    return status;
}

void shardplan_step_destroy(shardplan_step *step)
{
    if (!step)
        return;
    sp_context_close(&step->context);
    sp_inputs_release(&step->inputs);
    sp_runtime_drop_handle(step->context.runtime, step->number);
    free(step);
}

int64_t shardplan_step_output_rows(const shardplan_step *step, size_t feature)
{
    if (!step || !step->routed || feature >= step->context.runtime->plan->feature_count)
        return -1;
    return sp_output_rows(&step->inputs.features[feature]);
}

shardplan_status sp_step_begin(shardplan_step *step, const char *name, const shardplan_call *theirs,
                               shardplan_call *call, shardplan_error **local,
                               shardplan_error **error)
{
    if (!step || !sp_runtime_can_agree(step->context.runtime))
        return sp_runtime_check(step ? step->context.runtime : NULL, name, error);
    (void)sp_runtime_check(step->context.runtime, name, local);
    (void)sp_read_sized(call, sizeof *call, theirs, "shardplan_call", local);
    step->context.ops->begin(step->context.queue, call->stream);
    sp_start_timing(&step->context, call->timing);
    return SHARDPLAN_OK;
}

shardplan_status sp_step_agree(shardplan_step *step, sp_intent intent, shardplan_error *local,
                               shardplan_error **error)
{
    intent.object = step->number;
    return sp_comm_agree(step->context.runtime->comm, &intent, shardplan_error_status(local), local,
                         error);
}

size_t shardplan_step_stage_count(const shardplan_step *step)
{
    return step ? SP_STAGE_COUNT : 0;
}

shardplan_status shardplan_step_stage(const shardplan_step *step, size_t index,
                                      shardplan_stage *out)
{
    static const char *const names[SP_STAGE_COUNT] = {
        [SP_STAGE_CHECK] = "check",
        [SP_STAGE_ROUTE] = "route",
        [SP_STAGE_EXCHANGE_IDS] = "exchange_ids",
        [SP_STAGE_RENORM] = "renorm",
        [SP_STAGE_POOL] = "pool",
        [SP_STAGE_EXCHANGE_BAGS] = "exchange_bags",
        [SP_STAGE_COMBINE] = "combine",
        [SP_STAGE_SPREAD] = "spread",
        [SP_STAGE_EXCHANGE_GRADIENTS] = "exchange_gradients",
        [SP_STAGE_WEIGHT_GRADIENTS] = "weight_gradients",
        [SP_STAGE_UPDATE] = "update",
        [SP_STAGE_ALL_REDUCE] = "all_reduce",
    };
    if (index >= shardplan_step_stage_count(step))
        return SHARDPLAN_INVALID;
    const shardplan_stage stage = {.name = names[index],
                                   .seconds = step->context.stages[index].seconds,
                                   .sent_bytes = step->context.stages[index].sent_bytes,
                                   .sent_off_host_bytes =
                                       step->context.stages[index].sent_off_host_bytes,
                                   .backward = index >= SP_STAGE_SPREAD};
    return sp_write_sized(out, &stage, sizeof stage);
}
