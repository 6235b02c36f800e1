/* A step's life, and what its calls share. Its arrays of jobs are as long as they can get. */
#include "embedding/step.h"

#include "base/alloc.h"
#include "base/sized.h"

#include <string.h>

static void init(sp_context *context, sp_arena *host)
{
    shardplan_step *step = (shardplan_step *)context;
    sp_inputs_init(&step->inputs, context, host);
    sp_outputs_init(&step->outputs, &step->inputs, host);
    sp_lists_init(&step->lists, &step->inputs, host);
    sp_slots_init(&step->slots, &step->lists, host);
    sp_admission_init(&step->admission, &step->slots, host);
    sp_renorm_init(&step->renorms, context, host);
    sp_pooling_init(&step->pooling, &step->lists, &step->outputs, host);
    sp_distinct_init(&step->distinct, &step->outputs, host);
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
    sp_inputs_release(&step->inputs);
    sp_context_close(&step->context);
    sp_replicas_release(&step->update.replicas);
    sp_runtime_drop_handle(step->context.runtime, step->number);
    free(step);
}

int64_t shardplan_step_output_rows(const shardplan_step *step, size_t feature)
{
    if (!step || !step->routed || feature >= step->context.runtime->plan->feature_count)
        return -1;
    return sp_output_rows(&step->inputs.features[feature]);
}

static const char *obstacle_to_capture(const shardplan_step *step, const char *name,
                                       const shardplan_call *call)
{
    const bool routes = strcmp(name, "shardplan_route") == 0;
    if (call->timing || call->deferred)
        return "call.timing and call.deferred must be unset";
    if (routes ? !call->no_wait : !step->is_in_a_graph)
        return "a graph starts with a route that has call.no_wait";
    if (routes && (!step->routed || !step->is_settled || step->is_in_a_graph))
        return "a step is captured once: first run it on a batch of this size, and call "
               "shardplan_step_wait";
    for (size_t t = 0; call->training && t < step->context.plan->table_count; t++) {
        const shardplan_optimizer *optimizer = &step->context.plan->tables[t].optimizer;
        if (sp_optimizer_kinds[optimizer->type].needs_step_count || optimizer->stochastic_rounding)
            return "Adam and stochastic rounding go by the step count, which a replay does not "
                   "advance";
    }
    return NULL;
}

static void check_capture(shardplan_step *step, const char *name, const shardplan_call *call,
                          shardplan_error **error)
{
    const bool is_captured = step->context.queue->is_captured;
    const char *obstacle = is_captured ? obstacle_to_capture(step, name, call) : NULL;
    if (obstacle)
        sp_add_fault(error, SHARDPLAN_INVALID, "%s cannot be captured in a graph: %s", name,
                     obstacle);
    else if (!is_captured && step->is_in_a_graph)
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "%s: the step was captured in a graph, which uses its "
                     "buffers; create another step for calls outside the graph",
                     name);
    step->is_settled &= is_captured;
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
    if (!*local && strcmp(name, "shardplan_step_wait") != 0)
        check_capture(step, name, call, local);
    sp_start_timing(&step->context, call->timing && !*local);
    return SHARDPLAN_OK;
}

shardplan_status sp_step_agree(shardplan_step *step, sp_intent intent, shardplan_error *local,
                               shardplan_error **error)
{
    intent.object = step->number;
    return sp_comm_agree(step->context.runtime->comm, &intent, shardplan_error_status(local), local,
                         error);
}

shardplan_status shardplan_step_wait(shardplan_step *step, const shardplan_call *call,
                                     shardplan_error **error)
{
    shardplan_call options;
    shardplan_error *local = NULL;
    const shardplan_status status = sp_step_begin(step, __func__, call, &options, &local, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_context *context = &step->context;
    if (context->queue->is_captured)
        sp_add_fault(&local, SHARDPLAN_INVALID, "%s cannot be captured in a graph", __func__);
    if (!local && context->ops->drain(context->queue, &local) == SHARDPLAN_OK) {
        step->is_settled = true;
        sp_take_late_fault(&step->inputs, &local);
    }
    return sp_context_end(context, sp_step_agree(step, (sp_intent){.call = __func__}, local, error),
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
