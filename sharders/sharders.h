/* A sharder turns a directive into a grid, and does nothing else. */
#ifndef SP_SHARDERS_SHARDERS_H
#define SP_SHARDERS_SHARDERS_H

#include "sharders/grid.h"

#include <shardplan/plan.h>

typedef struct {
    shardplan_sharding type;
    size_t count;   /* entries in `places` and `sizes` */
    int *places;    /* the rank, ranks, host or hosts that it names, or NULL */
    int64_t *sizes; /* or NULL */
    unsigned allow; /* auto: bit 1 << type for each allowed type; 0 allows all */
} sp_directive;

typedef struct {
    int64_t rows, columns;
    int world_size, local_size;
} sp_shard_space;

static inline bool sp_names_hosts(shardplan_sharding type)
{
    return type >= SHARDPLAN_TABLE_ROW_WISE;
}

/* By columns alone, unlike a grid. */
static inline bool sp_cuts_columns(shardplan_sharding type)
{
    return type == SHARDPLAN_COLUMN_WISE || type == SHARDPLAN_TABLE_COLUMN_WISE;
}

/* Empty ones and copies included. The directive must not be auto. */
int64_t sp_count_shards(const sp_directive *directive, const sp_shard_space *space);
/* The directive must be valid and not auto. False when out of memory. */
bool sp_shard_table(const sp_directive *directive, const sp_shard_space *space, sp_grid *grid);

#endif
