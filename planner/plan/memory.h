/* The memory model: what a rank holds, with one step's buffers at batch_size. Validation, the
 * search, reports and the runtime's storage all count with these functions. Sizes stick at
 * SP_TOO_LARGE. */
#ifndef SP_PLANNER_PLAN_MEMORY_H
#define SP_PLANNER_PLAN_MEMORY_H

#include "planner/plan/route.h"

/* A step's buffers grow by this part more than its batch needs. */
enum { SP_HEADROOM_DIVISOR = 16 };

typedef struct sp_memory {
    int64_t weights, state, buffers;
} sp_memory;

static inline int64_t sp_memory_total(sp_memory memory)
{
    return sp_add(sp_add(memory.weights, memory.state), memory.buffers);
}

static inline void sp_memory_add(sp_memory *sum, sp_memory more)
{
    sum->weights = sp_add(sum->weights, more.weights);
    sum->state = sp_add(sum->state, more.state);
    sum->buffers = sp_add(sum->buffers, more.buffers);
}

/* The weights and state of one shard. */
sp_memory sp_storage_memory(shardplan_dtype dtype, shardplan_optimizer_type optimizer, int64_t rows,
                            int64_t columns);
/* A bit for each row of a table that can change, to save only those that did. */
static inline int64_t sp_mark_bytes(int64_t rows)
{
    return sp_divide_up(rows, 32) * (int64_t)sizeof(uint32_t);
}

/* The weights and state of one copy. */
double sp_table_bytes(const sp_table *table);

/* What one shard of a table adds to the rank that holds it. It never falls as the shard grows. */
sp_memory sp_shard_memory(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut,
                          const sp_band *band, int64_t columns);

/* The buffers that a table adds to every rank, for asking. */
int64_t sp_asking_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut);

/* Fills ranks[world_size] with every table that has a grid yet. */
void sp_tables_memory(const shardplan_plan *plan, sp_memory *ranks);

#endif
