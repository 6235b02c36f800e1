#ifndef SP_PLANNER_COST_DENSE_H
#define SP_PLANNER_COST_DENSE_H

#include "planner/cost/tally.h"

/* sp_model_of() and sp_tally_plan(), with the dense layers' time, which no table's place changes
 * and so the search leaves out. False when out of memory; free(tally->ranks) either way. */
bool sp_tally_step(const shardplan_plan *plan, const sp_hardware *hardware, sp_model *model,
                   sp_tally *tally);

#endif
