/* Placing tables that do not fit, so that the plan can still be explained. */
#include "planner/search/search.h"

#include "base/alloc.h"
#include "planner/plan/memory.h"

/* Whether the search found no room. Any other failure goes to `error`. */
static bool is_refused(shardplan_plan *plan, shardplan_status *status, shardplan_error **error)
{
    shardplan_error *faults = NULL;
    (void)sp_place_auto_tables(plan, 0, &faults);
    *status = shardplan_error_status(faults);
    const bool refused = *status == SHARDPLAN_DOES_NOT_FIT || *status == SHARDPLAN_NO_PLAN_FOUND;
    sp_error_move(refused ? NULL : error, faults);
    return refused;
}

/* By how much the limits must grow to hold the weights and state alone. */
static double least_factor(const shardplan_plan *plan)
{
    double tables = 0, limits = 0;
    for (size_t t = 0; t < plan->table_count; t++)
        tables += sp_table_bytes(&plan->tables[t]);
    for (int rank = 0; rank < plan->world_size; rank++)
        limits += (double)plan->memory_limits[rank];
    return SP_MAX(tables / limits, 1);
}

/* Without limits the search would copy tables freely, and overstate what is short. */
static shardplan_status place_in_more_memory(shardplan_plan *plan, shardplan_error **error)
{
    static const double margins[] = {1.03, 1.1, 1.3, 2, 4, 16};
    int64_t *limits = plan->memory_limits, *raised = SP_NEW(int64_t, plan->world_size);
    if (!raised)
        return sp_out_of_memory(error, "the search");
    const double factor = least_factor(plan);
    shardplan_status status = SHARDPLAN_OK;
    bool refused = true;
    plan->memory_limits = raised;
    for (size_t i = 0; refused && i < SP_COUNT(margins); i++) {
        for (int rank = 0; rank < plan->world_size; rank++)
            raised[rank] = sp_whole_bytes((double)limits[rank] * factor * margins[i]);
        refused = is_refused(plan, &status, error);
    }
    plan->memory_limits = NULL;
    if (refused)
        status = sp_place_auto_tables(plan, 0, error);
    plan->memory_limits = limits;
    free(raised);
    return status;
}

shardplan_status sp_place_or_overflow(shardplan_plan *plan, shardplan_error **error)
{
    shardplan_status status;
    return is_refused(plan, &status, error) ? place_in_more_memory(plan, error) : status;
}
