/* What each rank holds in all, against its limit. */
#ifndef SP_PLANNER_COST_FIT_H
#define SP_PLANNER_COST_FIT_H

#include "base/error.h"
#include "planner/plan/memory.h"

/* Fills ranks[world_size] with the dense layers and every table that has a grid yet. False when out
 * of memory. */
bool sp_plan_memory(const shardplan_plan *plan, sp_memory *ranks);

/* Refuses a plan whose `memory` takes a rank past 2^63 bytes or, if
 * `within_limits`, past memory_per_rank. */
shardplan_status sp_check_fit(const shardplan_plan *plan, bool within_limits,
                              shardplan_error **error);

/* Whether any rank is past memory_per_rank. */
bool sp_overflows(const shardplan_plan *plan);

/* The tables that a message about memory names. Start from {0}. */
enum { SP_LARGEST_NAMED = 3 };
typedef struct {
    const sp_table *table;
    double bytes;
} sp_holding;
typedef struct {
    sp_holding tables[SP_LARGEST_NAMED + 1];
} sp_largest;

void sp_note_largest(sp_largest *largest, const sp_table *table, double bytes);
void sp_put_largest(sp_text *out, const char *heading, const sp_largest *largest);

#endif
