/* Every trainable matrix of a plan, as storage and checkpoints see it: the tables in order, then
 * each dense layer's weight and bias. */
#ifndef SP_PLANNER_PLAN_PARAMETERS_H
#define SP_PLANNER_PLAN_PARAMETERS_H

#include "planner/plan/plan.h"

typedef struct {
    const char *owner; /* the table's or layer's name */
    const char *role;  /* "weight" or "bias" */
    int64_t layer;     /* -1 for a table */
    bool is_vector;    /* one column, and one axis in a file */
    int64_t rows, columns;
    shardplan_dtype dtype;
    int64_t padding_row; /* -1: none */
    double init_min, init_max;
    shardplan_optimizer optimizer; /* never row-wise for a layer */
    sp_grid grid;
} sp_parameter;

/* Names point into the plan. Release with sp_parameters_destroy(). False when out of memory. */
bool sp_list_parameters(const shardplan_plan *plan, sp_parameter **parameters, size_t *count);
void sp_parameters_destroy(sp_parameter *parameters, size_t count);

/* How many fp32 arrays of state an optimizer keeps, and how wide each is. */
static inline int sp_state_count(shardplan_optimizer_type type)
{
    if (type == SHARDPLAN_ADAM)
        return 2;
    return type == SHARDPLAN_ADAGRAD || type == SHARDPLAN_ROWWISE_ADAGRAD;
}

static inline int64_t sp_state_width(shardplan_optimizer_type type, int64_t columns)
{
    return type == SHARDPLAN_ROWWISE_ADAGRAD ? 1 : columns;
}

#endif
