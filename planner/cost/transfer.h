/* The bytes that take a table from one grid to another. */
#ifndef SP_PLANNER_COST_TRANSFER_H
#define SP_PLANNER_COST_TRANSFER_H

#include "planner/plan/plan.h"

/* A grid's cells, ordered by rank, row band and column band. */
typedef struct {
    const sp_grid *grid;
    int64_t *keys; /* to free(); NULL when out of memory */
    int64_t count;
} sp_holdings;

sp_holdings sp_list_holdings(const sp_grid *grid);

/* The weights, and the state of that optimizer, which ranks have under `grid` and did not hold. */
double sp_transfer_bytes(const sp_table *table, shardplan_optimizer_type state,
                         const sp_holdings *held, const sp_grid *grid);

#endif
