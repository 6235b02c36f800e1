#include "planner/cost/tally.h"

#include "base/alloc.h"
#include "planner/cost/fit.h"

#include <math.h>
#include <string.h>

sp_priced_shard sp_price_cell(const sp_model *model, const sp_table *table, const sp_shape *shape,
                              const sp_band *band, int64_t columns)
{
    const sp_cost cost = sp_shard_cost(model, table, shape, band, (double)columns);
    const sp_memory memory = sp_shard_memory(model->plan, table, &shape->cut, band, columns);
    sp_priced_shard cell = {
        .rows = band->rows, .columns = columns, .bytes = (double)sp_memory_total(memory)};
    memcpy(cell.seconds, cost.seconds, sizeof cell.seconds);
    return cell;
}

double sp_common_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut)
{
    const int64_t asking = sp_asking_bytes(plan, table, cut);
    if (!cut->replicated)
        return (double)asking;
    const sp_band whole = sp_typical_band(table, 1);
    return (double)sp_add(
        asking, sp_memory_total(sp_shard_memory(plan, table, cut, &whole, table->columns)));
}

bool sp_price_grid(const sp_model *model, const sp_table *table, const sp_grid *grid,
                   sp_placement *out)
{
    out->shape = (sp_shape){.cut = sp_cut_of(model->plan, grid),
                            .column_hosts = sp_count_hosts(model->plan, grid, false)};
    out->shards = sp_grid_shard_count(grid);
    out->common = sp_common_cost(model, table, &out->shape);
    out->common_bytes = sp_common_bytes(model->plan, table, &out->shape.cut);
    out->count = 0;
    if (out->shape.cut.replicated)
        return true;
    if (!sp_reserve(&out->cells, &out->capacity, (size_t)out->shards, sizeof *out->cells))
        return false;
    sp_priced_shard cell = {0};
    for (int64_t i = 0; i < out->shards; i++) {
        const sp_shard shard = sp_grid_shard(grid, i);
        if (shard.rows.size == 0 || shard.columns.size == 0)
            continue;
        if (shard.rows.size != cell.rows || shard.columns.size != cell.columns ||
            (table->id_profile && shard.rows.offset != cell.first_row)) {
            const sp_band band = sp_band_at(table, shard.rows);
            cell = sp_price_cell(model, table, &out->shape, &band, shard.columns.size);
        }
        cell.first_row = shard.rows.offset;
        cell.rank = shard.rank;
        out->cells[out->count++] = cell;
    }
    return true;
}

bool sp_placement_copy(sp_placement *copy, const sp_placement *placement)
{
    if (!sp_reserve(&copy->cells, &copy->capacity, placement->count, sizeof *copy->cells))
        return false;
    sp_priced_shard *cells = copy->cells;
    const size_t capacity = copy->capacity;
    *copy = *placement;
    copy->cells = cells;
    copy->capacity = capacity;
    for (size_t i = 0; i < placement->count; i++)
        cells[i] = placement->cells[i];
    return true;
}

/* The memory model has the last word on what is placed already, as it also counts what belongs to
 * no table. */
static bool measure_room(sp_tally *tally)
{
    const shardplan_plan *plan = tally->model->plan;
    sp_memory *used = SP_NEW(sp_memory, plan->world_size);
    const bool done = used && sp_plan_memory(plan, used);
    for (int rank = 0; done && rank < plan->world_size; rank++)
        tally->ranks[rank].room = sp_rank_limit(tally->model, rank) -
                                  (double)sp_memory_total(used[rank]) + tally->common_bytes;
    free(used);
    return done;
}

bool sp_tally_plan(const sp_model *model, sp_tally *tally)
{
    const shardplan_plan *plan = model->plan;
    *tally = (sp_tally){.model = model,
                        .ranks = SP_NEW(sp_rank_load, plan->world_size),
                        .has_limits = sp_rank_limit(model, 0) > 0};
    bool done = tally->ranks != NULL;
    sp_placement placement = {0};
    for (size_t t = 0; done && t < plan->table_count; t++) {
        const sp_table *table = &plan->tables[t];
        if (!table->grid.ranks)
            continue;
        done = sp_price_grid(model, table, &table->grid, &placement);
        sp_tally_add(tally, &placement, 1);
    }
    free(placement.cells);
    return done && measure_room(tally);
}

void sp_tally_add(sp_tally *tally, const sp_placement *placement, int sign)
{
    for (size_t i = 0; i < placement->count; i++) {
        const sp_priced_shard *cell = &placement->cells[i];
        sp_rank_load *rank = &tally->ranks[cell->rank];
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            rank->seconds[stage] += sign * cell->seconds[stage];
        rank->room -= sign * cell->bytes;
    }
    sp_cost_add(&tally->common, &placement->common, sign);
    tally->common_bytes += sign * placement->common_bytes;
    tally->moved_bytes += sign * placement->moved_bytes;
    tally->shards += sign * placement->shards;
    for (int extra = 0; extra < SP_EXTRA_COUNT; extra++)
        tally->users[extra] += placement->common.extras >> extra & 1 ? sign : 0;
}

unsigned sp_tally_extras(const sp_tally *tally)
{
    unsigned extras = 0;
    for (int extra = 0; extra < SP_EXTRA_COUNT; extra++)
        extras |= (unsigned)(tally->users[extra] > 0) << extra;
    return extras;
}

sp_cost sp_tally_common(const sp_tally *tally)
{
    sp_cost cost = sp_fixed_cost(tally->model, sp_tally_extras(tally));
    sp_cost_add(&cost, &tally->common, 1);
    return cost;
}

sp_balance sp_tally_balance(const sp_tally *tally)
{
    const int world_size = tally->model->plan->world_size;
    const sp_cost fixed = sp_fixed_cost(tally->model, sp_tally_extras(tally));
    sp_balance balance = {.step_seconds =
                              sp_cost_seconds(&fixed) + sp_cost_seconds(&tally->common)};
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
        double sum = 0, squares = 0, peak = 0;
        for (int rank = 0; rank < world_size; rank++) {
            const double seconds = tally->ranks[rank].seconds[stage];
            sum += seconds;
            squares += seconds * seconds;
            if (seconds > peak) {
                peak = seconds;
                balance.slowest[stage] = rank;
            }
        }
        const double mean = sum / world_size;
        balance.mean[stage] = mean;
        balance.peak[stage] = peak;
        balance.deviation[stage] = sqrt(SP_MAX(squares / world_size - mean * mean, 0));
        balance.step_seconds += peak;
    }
    return balance;
}

double sp_tally_overflow(const sp_tally *tally)
{
    double overflow = 0;
    for (int rank = 0; tally->has_limits && rank < tally->model->plan->world_size; rank++)
        overflow += SP_MAX(-sp_free_bytes(tally, rank), 0);
    return overflow;
}
