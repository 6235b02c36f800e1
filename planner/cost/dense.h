#ifndef SP_PLANNER_COST_DENSE_H
#define SP_PLANNER_COST_DENSE_H

#include "planner/cost/cost.h"

/* As sp_model_of(), with the dense layers' time, which no table's place changes and so the search
 * leaves out. False when out of memory. */
bool sp_model_with_layers(const shardplan_plan *plan, const sp_hardware *hardware, sp_model *out);

#endif
