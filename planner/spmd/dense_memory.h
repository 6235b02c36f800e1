#ifndef SP_PLANNER_SPMD_DENSE_MEMORY_H
#define SP_PLANNER_SPMD_DENSE_MEMORY_H

#include "planner/plan/memory.h"

/* Adds the dense layers to ranks[world_size]. False when out of memory. */
bool sp_add_dense_memory(const shardplan_plan *plan, sp_memory *ranks);

#endif
