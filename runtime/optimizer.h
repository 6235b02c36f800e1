/* Learning rates and step counts, turned into the rule that kernels apply. */
#ifndef SP_RUNTIME_OPTIMIZER_H
#define SP_RUNTIME_OPTIMIZER_H

#include "runtime/runtime.h"

static inline double sp_gradient_scale(const shardplan_call *call)
{
    return call->gradient_scale != 0 || call->has_gradient_scale ? call->gradient_scale : 1;
}

/* These two add a fault where `call` will not do: for an update, and for a backward of some
 * parameters. Both give a hash of all that must be the same on every rank, or copies would part. */
uint64_t sp_check_update(const shardplan_runtime *runtime, const char *name,
                         const shardplan_call *call, shardplan_error **error);
uint64_t sp_check_backward(const shardplan_runtime *runtime, const char *name,
                           const shardplan_call *call, sp_range parameters,
                           shardplan_error **error);

/* The rule of a parameter's next update, for a cell that starts at its first row and column. */
sp_rule sp_next_rule(const shardplan_runtime *runtime, size_t parameter, double gradient_scale);
/* Its rows would no longer be spared for them. */
#define SP_KEPT_OF_DYNAMIC                                                                         \
    "gradients of the dynamic table \"%s\" are kept; first update, or drop them"
/* After an update or a load. */
void sp_set_steps(shardplan_runtime *runtime, size_t parameter, int64_t steps);

static inline void sp_count_update(shardplan_runtime *runtime, size_t parameter)
{
    sp_set_steps(runtime, parameter, runtime->states[parameter].steps + 1);
}

static inline sp_range sp_table_parameters(const shardplan_runtime *runtime)
{
    return (sp_range){0, (int64_t)runtime->plan->table_count};
}

static inline sp_range sp_layer_parameters(const shardplan_runtime *runtime)
{
    const size_t tables = runtime->plan->table_count;
    return (sp_range){(int64_t)tables, (int64_t)(runtime->parameter_count - tables)};
}

#endif
