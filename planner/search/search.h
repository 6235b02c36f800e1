#ifndef SP_PLANNER_SEARCH_SEARCH_H
#define SP_PLANNER_SEARCH_SEARCH_H

#include "planner/cost/hardware.h"

typedef struct {
    sp_hardware hardware;
    const shardplan_plan *previous; /* from which to move few bytes; or NULL */
    bool allow_overflow; /* where the tables do not fit, the limits are raised until they do */
    int64_t work;        /* counts as done, so that a test need not wait for the search to hurry */
} sp_search_terms;

/* Gives each auto table a directive and its grid, and sets was_auto. The plan is otherwise valid,
 * and its other tables have their grids. Directives' arrays are released with free(). Without
 * memory_per_rank it keeps within the hardware's cards where it can. */
shardplan_status sp_place_auto_tables(shardplan_plan *plan, const sp_search_terms *terms,
                                      shardplan_error **error);
/* One search of that, which heeds plan->memory_limits and no other. */
shardplan_status sp_search_within_limits(shardplan_plan *plan, const sp_search_terms *terms,
                                         shardplan_error **error);

#endif
