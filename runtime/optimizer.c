/* Learning rates and step counts, turned into the rule that kernels apply. */
#include "runtime/runtime.h"

#include <float.h>
#include <math.h>
#include <string.h>

sp_rule sp_next_rule(const shardplan_runtime *runtime, size_t parameter, double gradient_scale)
{
    const shardplan_optimizer *optimizer = &runtime->parameters[parameter].optimizer;
    const sp_parameter_state *state = &runtime->states[parameter];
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
                     .row_width = (uint32_t)runtime->parameters[parameter].columns};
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
