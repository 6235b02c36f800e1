/* How a feature's ids reach their rows, and what that moves. The runtime, the memory model and the
 * cost model all ask here. */
#ifndef SP_PLANNER_PLAN_ROUTE_H
#define SP_PLANNER_PLAN_ROUTE_H

#include "planner/plan/band.h"

/* Ids travel as 32 bits, counted from their band's first row, so the runtime cuts a longer band. */
#define SP_MAX_BAND_ROWS (INT64_C(1) << 31)

/* What matters of a grid, so that a search can weigh one without building it. */
typedef struct {
    bool replicated;                 /* on more than one rank */
    int64_t row_bands, column_bands; /* not counting empty ones */
    int64_t hosts;                   /* under one column band */
} sp_cut;

sp_cut sp_cut_of(const shardplan_plan *plan, const sp_grid *grid);
/* The hosts of the row bands under the first column band, or the other way round. */
int64_t sp_count_hosts(const shardplan_plan *plan, const sp_grid *grid, bool of_rows);

typedef enum {
    /* Every band gets every id and skips those of other bands; every bag comes back from each. This
     * is also the route of uncut rows. */
    SP_ROUTE_MASKED,
    /* Each id goes to its band alone, and only non-empty partial bags come back. */
    SP_ROUTE_BUCKETIZED,
    /* Each id goes to its band once, however often it repeats. The asker pools the rows that come
     * back, and sums each one's gradient. */
    SP_ROUTE_DISTINCT
} sp_route;

/* Whether its ids repeat enough for the distinct route to be weighed. */
bool sp_repeats_ids(const shardplan_plan *plan, size_t feature);
sp_route sp_choose_route(const shardplan_plan *plan, size_t feature, const sp_cut *cut);

/* What one rank's batch of a feature is expected to exchange with one cell. */
typedef struct {
    double ids;          /* that it receives */
    double hits;         /* of those, in its rows */
    double bags;         /* that it pools and returns */
    double list_bytes;   /* of ids, offsets, weights, positions and scales */
    double column_bytes; /* of its partial bags' gradients, per column, and so of their room */
    double forward_column_bytes; /* of those bags: single rows and maxima travel as stored */
} sp_flow;

/* A band's part of the ids that the route sends. */
double sp_routed_share(const shardplan_plan *plan, size_t feature, sp_route route,
                       const sp_band *band);
/* `share` is the cell's part of those. */
sp_flow sp_expected_flow(const shardplan_plan *plan, size_t feature, const sp_cut *cut,
                         sp_route route, double share);

#endif
