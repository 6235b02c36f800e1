/* The cost model: what one table adds to each stage of a step. docs/sharding.md has the formulas.
 * It uses only correctly rounded arithmetic, so that every machine chooses the same plan. */
#ifndef SP_PLANNER_COST_COST_H
#define SP_PLANNER_COST_COST_H

#include "planner/cost/hardware.h"
#include "planner/plan/route.h"

/* The stages that shards load come first; the others take the same time on every rank. */
typedef enum {
    SP_COST_SEND_IDS,
    SP_COST_POOL,
    SP_COST_SEND_BAGS,
    SP_COST_SEND_GRADIENTS,
    SP_COST_UPDATE,
    SP_COST_ROUTE,
    SP_COST_COMBINE,
    SP_COST_SPREAD,
    SP_COST_ALL_REDUCE,
    SP_COST_DENSE_FORWARD,
    SP_COST_DENSE_BACKWARD,
    SP_STAGES
} sp_cost_stage;
enum { SP_SHARD_STAGES = SP_COST_UPDATE + 1 };

/* Exchanges that a step makes only if some table needs them. */
enum { SP_RELAYS = 1, SP_ALL_REDUCES = 2, SP_SUMS_ROWS = 4, SP_ALL_EXTRAS = 7 };
enum { SP_EXTRA_COUNT = 3 };

typedef struct {
    const shardplan_plan *plan;
    sp_hardware hardware;
    bool trains;
    double coldness; /* up to 1: how far what one stage leaves has left the cache by the next */
    double dense_seconds[2]; /* forward and backward */
} sp_model;

typedef struct {
    sp_cut cut;
    int64_t column_hosts; /* that the shards of one row band lie on */
    bool has_route;       /* the bound tries each route; the runtime's choice holds otherwise */
    sp_route route;
} sp_shape;

typedef struct {
    double seconds[SP_STAGES];
    double gathered_bytes, updated_bytes, host_bytes, network_bytes;
    unsigned extras; /* set in a common cost */
} sp_cost;

/* What the search lets a rank hold: its memory_per_rank, or else its card's; 0 for no limit. */
static inline double sp_rank_limit(const sp_model *model, int rank)
{
    const int64_t *limits = model->plan->memory_limits;
    return limits ? (double)limits[rank] : model->hardware.memory_bytes;
}

sp_model sp_model_of(const shardplan_plan *plan, const sp_hardware *hardware);

/* What a shard costs its rank. Exchanges count at the shard's end alone: on average the askers' end
 * is as busy, and links carry both ways at once. */
sp_cost sp_shard_cost(const sp_model *model, const sp_table *table, const sp_shape *shape,
                      const sp_band *band, double columns);
/* What a table costs every rank: for asking, and for its copy if it is replicated. */
sp_cost sp_common_cost(const sp_model *model, const sp_table *table, const sp_shape *shape);
/* Of one collective among `ranks`, `near` of which share a host. */
double sp_latency_seconds(const double *unit, int ranks, int near);
/* Launches, latencies and dense layers, which do not grow with the tables. */
sp_cost sp_fixed_cost(const sp_model *model, unsigned extras);

void sp_cost_add(sp_cost *sum, const sp_cost *more, double times);
double sp_cost_seconds(const sp_cost *cost);

const char *sp_cost_stage_name(sp_cost_stage stage);
/* Lists the stages that the plan's step has, in their order, and gives their count. */
size_t sp_list_stages(const sp_model *model, sp_cost_stage stages[SP_STAGES]);

#endif
