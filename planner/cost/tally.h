/* Tables priced where they lie, and their running sum over the ranks. Bytes are doubles, which hold
 * any real size exactly and cannot overflow. */
#ifndef SP_PLANNER_COST_TALLY_H
#define SP_PLANNER_COST_TALLY_H

#include "planner/cost/cost.h"

typedef struct {
    int rank;
    int64_t first_row, rows, columns;
    double bytes;
    double seconds[SP_SHARD_STAGES];
} sp_priced_shard;

/* Start from {0}, and free() `cells`. */
typedef struct {
    shardplan_sharding type;
    sp_shape shape;
    int64_t shards;         /* as the plan lists them, empty ones and copies included */
    sp_priced_shard *cells; /* the shards that hold something; none of a replicated table */
    size_t count, capacity;
    sp_cost common;      /* on every rank */
    double common_bytes; /* likewise */
    double moved_bytes;  /* from an earlier plan, where a search has one */
} sp_placement;

sp_priced_shard sp_price_cell(const sp_model *model, const sp_table *table, const sp_shape *shape,
                              const sp_band *band, int64_t columns);
double sp_common_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut);
/* Both are false when out of memory. */
bool sp_price_grid(const sp_model *model, const sp_table *table, const sp_grid *grid,
                   sp_placement *out);
bool sp_placement_copy(sp_placement *copy, const sp_placement *placement);

typedef struct {
    double seconds[SP_SHARD_STAGES];
    double room; /* bytes left, before common_bytes */
} sp_rank_load;

typedef struct {
    const sp_model *model;
    sp_rank_load *ranks;
    bool has_limits; /* without, every rank starts with a room of 0 */
    sp_cost common;
    double common_bytes, moved_bytes;
    int64_t users[SP_EXTRA_COUNT]; /* tables that need each extra exchange */
    int64_t shards;
} sp_tally;

/* Sums the dense layers' memory and every table that has a grid. False when out of memory. Release
 * with free(tally->ranks) either way. */
bool sp_tally_plan(const sp_model *model, sp_tally *tally);
/* `sign` is 1 to add a table and -1 to take it away. */
void sp_tally_add(sp_tally *tally, const sp_placement *placement, int sign);
unsigned sp_tally_extras(const sp_tally *tally);
/* What every rank spends, the fixed cost included. */
sp_cost sp_tally_common(const sp_tally *tally);

/* Over the ranks, of each stage that shards load. */
typedef struct {
    double mean[SP_SHARD_STAGES], peak[SP_SHARD_STAGES], deviation[SP_SHARD_STAGES];
    int slowest[SP_SHARD_STAGES];
    double step_seconds; /* each stage lasts as long as its slowest rank */
} sp_balance;

sp_balance sp_tally_balance(const sp_tally *tally);
/* The bytes by which ranks pass their limits, in all. */
double sp_tally_overflow(const sp_tally *tally);

static inline double sp_free_bytes(const sp_tally *tally, int rank)
{
    return tally->ranks[rank].room - tally->common_bytes;
}

#endif
