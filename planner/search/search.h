#ifndef SP_PLANNER_SEARCH_SEARCH_H
#define SP_PLANNER_SEARCH_SEARCH_H

#include "base/error.h"
#include "planner/plan/plan.h"

/* Gives each auto table a directive and its grid, and sets was_auto. The plan is otherwise valid,
 * and its other tables have their grids. Directives' arrays are released with free(). `work`
 * counts as done, so that a test need not wait for the search to hurry. */
shardplan_status sp_place_auto_tables(shardplan_plan *plan, int64_t work, shardplan_error **error);
/* As sp_place_auto_tables(), but where the tables do not fit it raises the limits until they do. */
shardplan_status sp_place_or_overflow(shardplan_plan *plan, shardplan_error **error);

#endif
