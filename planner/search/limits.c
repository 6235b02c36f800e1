/* The limits that the search works under: the plan's or the cards', raised where tables that do not
 * fit must be placed all the same. */
#include "planner/search/search.h"

#include "base/alloc.h"
#include "planner/cost/fit.h"

enum { ASKING_DIVISOR = 32 };

/* Whether the search found no room. Any other failure goes to `error`. */
static bool is_refused(shardplan_plan *plan, const sp_search_terms *terms, shardplan_status *status,
                       shardplan_error **error)
{
    shardplan_error *faults = NULL;
    (void)sp_search_within_limits(plan, terms, &faults);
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
static shardplan_status place_in_more_memory(shardplan_plan *plan, const sp_search_terms *terms,
                                             shardplan_error **error)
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
        refused = is_refused(plan, terms, &status, error);
    }
    plan->memory_limits = NULL;
    if (refused)
        status = sp_search_within_limits(plan, terms, error);
    plan->memory_limits = limits;
    free(raised);
    return status;
}

static shardplan_status place_or_overflow(shardplan_plan *plan, const sp_search_terms *terms,
                                          shardplan_error **error)
{
    shardplan_status status;
    return is_refused(plan, terms, &status, error) ? place_in_more_memory(plan, terms, error)
                                                   : status;
}

/* A rank that its pinned shards overfill must not raise the others' limits. It needs some room to
 * ask for the auto tables. */
static shardplan_status place_on_cards(shardplan_plan *plan, const sp_search_terms *terms,
                                       shardplan_error **error)
{
    const int64_t card = sp_whole_bytes(terms->hardware.memory_bytes);
    sp_memory *pinned = SP_NEW(sp_memory, plan->world_size);
    int64_t *limits = SP_NEW(int64_t, plan->world_size);
    const bool ready = pinned && limits && sp_plan_memory(plan, pinned);
    for (int rank = 0; ready && rank < plan->world_size; rank++) {
        const int64_t bytes = sp_memory_total(pinned[rank]);
        limits[rank] = bytes > card ? sp_add(bytes, card / ASKING_DIVISOR) : SP_MAX(card, 1);
    }
    plan->memory_limits = limits;
    const shardplan_status status =
        ready ? place_or_overflow(plan, terms, error) : sp_out_of_memory(error, "the search");
    plan->memory_limits = NULL;
    free(plan->refusal); /* it speaks of memory_per_rank */
    plan->refusal = NULL;
    free(limits);
    free(pinned);
    return status;
}

shardplan_status sp_place_auto_tables(shardplan_plan *plan, const sp_search_terms *terms,
                                      shardplan_error **error)
{
    if (!plan->memory_limits && terms->hardware.memory_bytes > 0)
        return place_on_cards(plan, terms, error);
    return terms->allow_overflow ? place_or_overflow(plan, terms, error)
                                 : sp_search_within_limits(plan, terms, error);
}
