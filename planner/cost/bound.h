#ifndef SP_PLANNER_COST_BOUND_H
#define SP_PLANNER_COST_BOUND_H

#include "planner/cost/cost.h"

/* The seconds under which no sharding of the plan's tables can go, if no rank holds more than
 * `most_bytes`. False when out of memory. */
bool sp_lower_bound(const sp_model *model, double most_bytes, double *seconds);

#endif
