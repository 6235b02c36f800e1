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
    shardplan_id_kind ids;
    int64_t padding_row; /* -1: none */
    double init_min, init_max;
    shardplan_optimizer optimizer; /* never row-wise for a layer */
    sp_grid grid;
} sp_parameter;

/* A dynamic row's stamp holds its last step in 40 bits. */
static inline int64_t sp_most_steps(const sp_parameter *parameter)
{
    return (INT64_C(1) << (parameter->ids == SHARDPLAN_IDS_DYNAMIC ? 38 : 62)) - 1;
}

/* Names point into the plan. Release with sp_parameters_destroy(). False when out of memory. */
bool sp_list_parameters(const shardplan_plan *plan, sp_parameter **parameters, size_t *count);
void sp_parameters_destroy(sp_parameter *parameters, size_t count);

#endif
