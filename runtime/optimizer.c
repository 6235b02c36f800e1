#include "runtime/optimizer.h"

#include "base/half.h"
#include "base/random.h"
#include "runtime/tracking.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static uint64_t hash_number(uint64_t hash, double number)
{
    return sp_random_at(hash, sp_float_bits((float)number));
}

static uint64_t check_rules(const shardplan_runtime *runtime, const char *name,
                            const shardplan_call *call, sp_range parameters,
                            shardplan_error **error)
{
    const double scale = sp_gradient_scale(call);
    if (!isfinite((float)scale))
        sp_add_fault(error, SHARDPLAN_INVALID, "%s: gradient_scale is %g; allowed: a finite number",
                     name, scale);
    uint64_t hash = hash_number(0, scale);
    for (int64_t p = parameters.offset; p < parameters.offset + parameters.size; p++) {
        const sp_parameter_state *state = &runtime->states[p];
        hash =
            hash_number(hash + 2 * (uint64_t)state->steps + state->is_kept, state->learning_rate);
    }
    return hash;
}

uint64_t sp_check_update(const shardplan_runtime *runtime, const char *name,
                         const shardplan_call *call, shardplan_error **error)
{
    if (!(call->max_grad_norm >= 0))
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "%s: max_grad_norm is %g; allowed: 0 (no clipping) or more", name,
                     call->max_grad_norm);
    const sp_range all = {0, (int64_t)runtime->parameter_count};
    return hash_number(check_rules(runtime, name, call, all, error), call->max_grad_norm);
}

uint64_t sp_check_backward(const shardplan_runtime *runtime, const char *name,
                           const shardplan_call *call, sp_range parameters, shardplan_error **error)
{
    if (!call->deferred && call->max_grad_norm != 0)
        sp_add_fault(error, SHARDPLAN_INVALID,
                     "%s: max_grad_norm is %g, but only shardplan_runtime_update clips; set "
                     "call.deferred, and then call that",
                     name, call->max_grad_norm);
    for (int64_t p = parameters.offset; p < parameters.offset + parameters.size; p++) {
        if (!call->deferred && runtime->states[p].is_kept && !*error)
            sp_add_fault(error, SHARDPLAN_INVALID,
                         "%s would update \"%s\" without the gradient that is kept of it; set "
                         "call.deferred here too, or first call shardplan_runtime_update or "
                         "shardplan_runtime_drop_gradients",
                         name, runtime->parameters[p].owner);
    }
    return sp_random_at(check_rules(runtime, name, call, parameters, error), call->deferred);
}

static uint64_t rounding_key(const shardplan_runtime *runtime, size_t index)
{
    const sp_parameter *parameter = &runtime->parameters[index];
    if (!parameter->optimizer.stochastic_rounding || parameter->dtype == SHARDPLAN_FP32)
        return 0;
    const uint64_t table =
        sp_hash(~runtime->options.seed, parameter->owner, strlen(parameter->owner));
    return sp_random_at(table, (uint64_t)runtime->states[index].steps) | 1;
}

sp_rule sp_next_rule(const shardplan_runtime *runtime, size_t parameter, double gradient_scale)
{
    const shardplan_optimizer *optimizer = &runtime->parameters[parameter].optimizer;
    const sp_parameter_state *state = &runtime->states[parameter];
    const bool decoupled = optimizer->decoupled_weight_decay;
    double rate = state->learning_rate;
    if (sp_optimizer_kinds[optimizer->type].needs_step_count) {
        const double step = (double)state->steps + 1;
        rate *= sqrt(1 - pow(optimizer->beta2, step)) / (1 - pow(optimizer->beta1, step));
    }
    return (sp_rule){.type = optimizer->type,
                     .scale = (float)gradient_scale,
                     .rate = (float)rate,
                     .eps = (float)optimizer->eps,
                     .decay1 = (float)(1 - optimizer->beta1),
                     .decay2 = (float)(1 - optimizer->beta2),
                     .decay = decoupled ? 0 : (float)optimizer->weight_decay,
                     .shrink =
                         decoupled ? (float)(state->learning_rate * optimizer->weight_decay) : 0,
                     .row_width = (uint32_t)runtime->parameters[parameter].columns,
                     .rounding_key = rounding_key(runtime, parameter)};
}

void sp_set_steps(shardplan_runtime *runtime, size_t parameter, int64_t steps)
{
    runtime->states[parameter].steps = steps;
    runtime->states[parameter].epoch++;
    runtime->states[parameter].changed_at = ++runtime->clock;
}

int64_t shardplan_runtime_step_count(const shardplan_runtime *runtime, size_t table)
{
    return runtime && table < runtime->plan->table_count ? runtime->states[table].steps : -1;
}

shardplan_status shardplan_runtime_set_step_count(shardplan_runtime *runtime, size_t table,
                                                  int64_t count, shardplan_error **error)
{
    const shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    if (table >= runtime->plan->table_count)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: table is %zu, but the plan has %zu", __func__,
                       table, runtime->plan->table_count);
    const int64_t most = sp_most_steps(&runtime->parameters[table]);
    if (count < 0 || count > most)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the step count of table \"%s\" is %" PRId64 "; allowed: 0 to %" PRId64,
                       runtime->plan->tables[table].name, count, most);
    if (runtime->states[table].is_kept && sp_is_dynamic(&runtime->plan->tables[table]))
        return sp_fail(error, SHARDPLAN_INVALID, SP_KEPT_OF_DYNAMIC,
                       runtime->plan->tables[table].name);
    sp_set_steps(runtime, table, count);
    sp_stop_tracking(runtime, table);
    return SHARDPLAN_OK;
}

shardplan_status shardplan_runtime_set_learning_rate(shardplan_runtime *runtime, const char *name,
                                                     double rate, shardplan_error **error)
{
    const shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    if (!(rate >= 0 && rate <= FLT_MAX))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the learning rate is %g; allowed: a finite number, 0 or more", rate);
    bool found = false;
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        const sp_parameter *parameter = &runtime->parameters[p];
        if (parameter->optimizer.type != SHARDPLAN_NO_OPTIMIZER &&
            (!name || strcmp(name, parameter->owner) == 0)) {
            runtime->states[p].learning_rate = rate;
            found = true;
        }
    }
    if (found)
        return SHARDPLAN_OK;
    if (!name)
        return sp_fail(error, SHARDPLAN_INVALID, "the plan has no optimizer, so no learning rate");
    return sp_fail(error, SHARDPLAN_INVALID,
                   "the plan has no table or layer \"%s\" with an optimizer", name);
}
