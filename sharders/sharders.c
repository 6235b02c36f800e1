#include "sharders/sharders.h"

bool sp_shard_table(const sp_directive *directive, const sp_shard_space *space, sp_grid *grid)
{
    const shardplan_sharding type = directive->type;
    const bool by_columns = sp_cuts_columns(type);
    const int per_place = sp_names_hosts(type) ? space->local_size : 1;
    const int64_t cells = type == SHARDPLAN_DATA_PARALLEL ? 1 : sp_count_shards(directive, space);
    /* A grid has a column band for each host. */
    const int64_t row_bands = by_columns ? 1 : type == SHARDPLAN_GRID ? per_place : cells;
    if (!sp_grid_create(grid, space->rows, row_bands, space->columns, cells / row_bands))
        return false;
    if (type == SHARDPLAN_DATA_PARALLEL)
        grid->copies = space->world_size;
    int64_t *cuts = by_columns ? grid->column_cuts : grid->row_cuts;
    for (int i = 0; i < cells; i++) {
        grid->ranks[i] =
            directive->places ? directive->places[i / per_place] * per_place + i % per_place : i;
        if (directive->sizes)
            cuts[i + 1] = cuts[i] + directive->sizes[i];
    }
    return true;
}

int64_t sp_count_shards(const sp_directive *directive, const sp_shard_space *space)
{
    if (sp_names_hosts(directive->type))
        return (int64_t)directive->count * space->local_size;
    return directive->count > 0 ? (int64_t)directive->count : space->world_size;
}
