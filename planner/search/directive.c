/* Writing a placement as the shortest directive that gives it. */
#include "planner/search/state.h"

#include "base/alloc.h"

static int64_t size_along(const sp_priced_shard *cell, shardplan_sharding type)
{
    return type == SHARDPLAN_COLUMN_WISE ? cell->columns : cell->rows;
}

static bool list_ranks(const shardplan_plan *plan, const sp_placement *placement, sp_table *table)
{
    sp_directive *directive = &table->directive;
    const size_t count = placement->count;
    const int64_t length = placement->type == SHARDPLAN_COLUMN_WISE ? table->columns : table->rows;
    bool is_chunked = true, is_in_order = count == (size_t)plan->world_size;
    for (size_t i = 0; i < count; i++) {
        is_in_order &= placement->cells[i].rank == (int)i;
        is_chunked &= size_along(&placement->cells[i], placement->type) ==
                      sp_chunk(length, (int64_t)count, (int64_t)i).size;
    }
    if (count == 1 && sp_allows(table, SHARDPLAN_TABLE_WISE))
        directive->type = SHARDPLAN_TABLE_WISE;
    else if (is_chunked && is_in_order)
        return true;
    directive->count = count;
    directive->places = SP_NEW(int, count);
    directive->sizes = is_chunked ? NULL : SP_NEW(int64_t, count);
    if (!directive->places || (!is_chunked && !directive->sizes))
        return false;
    for (size_t i = 0; i < count; i++) {
        directive->places[i] = placement->cells[i].rank;
        if (!is_chunked)
            directive->sizes[i] = size_along(&placement->cells[i], placement->type);
    }
    return true;
}

static bool list_hosts(const shardplan_plan *plan, const sp_placement *placement,
                       sp_directive *directive)
{
    const sp_cut *cut = &placement->shape.cut;
    directive->count = placement->type == SHARDPLAN_GRID ? (size_t)cut->column_bands : 1;
    directive->places = SP_NEW(int, directive->count);
    for (size_t i = 0; directive->places && i < directive->count; i++)
        directive->places[i] = placement->cells[i * (size_t)cut->row_bands].rank / plan->local_size;
    return directive->places != NULL;
}

bool sp_write_directive(const shardplan_plan *plan, const sp_placement *placement, sp_table *table)
{
    const sp_shard_space space = {table->rows, table->columns, plan->world_size, plan->local_size};
    const shardplan_sharding type = table->directive.type = placement->type;
    table->was_auto = true;
    bool done = true;
    if (type == SHARDPLAN_TABLE_WISE || type == SHARDPLAN_ROW_WISE || type == SHARDPLAN_COLUMN_WISE)
        done = list_ranks(plan, placement, table);
    else if (type != SHARDPLAN_DATA_PARALLEL)
        done = list_hosts(plan, placement, &table->directive);
    return done && sp_shard_table(&table->directive, &space, &table->grid);
}
