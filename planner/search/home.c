/* Planning anew from an earlier plan. Tables start where it has them, and a byte that moves has a
 * price, which falls until the step is nearly as quick as a fresh plan's. */
#include "planner/search/state.h"

#include "base/alloc.h"
#include "planner/plan/memory.h"

#include <math.h>
#include <string.h>

/* What moving every byte costs, in steps, and how much slower than a fresh plan is then enough. The
 * more the last few percent would move, the less they are worth. */
static const struct {
    double price, slack;
} rounds[] = {{256, 1.05}, {32, 1.05},  {8, 1.05},    {4, 1.05},   {2, 1.05},   {1, 1.06},
              {0.7, 1.07}, {0.5, 1.08}, {0.35, 1.09}, {0.2, 1.09}, {0.1, 1.09}, {0.02, 1.09}};
enum { ROUNDS_PER_BUDGET = 3 };

static void resize(int64_t *cuts, int64_t bands, int64_t size)
{
    for (int64_t band = 0; band <= bands; band++)
        cuts[band] = band < bands ? SP_MIN(cuts[band], size) : size;
}

static bool lies_within(const sp_grid *grid, int world_size)
{
    for (int64_t cell = 0; cell < grid->row_bands * grid->column_bands; cell++) {
        if (grid->ranks[cell] >= world_size)
            return false;
    }
    return true;
}

/* The type that keeps the old cells on their ranks; auto if none does. */
static shardplan_sharding staying_type(const shardplan_plan *plan, const shardplan_plan *previous,
                                       const sp_table *old)
{
    const sp_grid *grid = &old->grid;
    if (!lies_within(grid, plan->world_size))
        return SHARDPLAN_AUTO;
    if (!sp_names_hosts(old->directive.type) || plan->local_size == previous->local_size)
        return old->directive.type;
    if (grid->column_bands == 1)
        return SHARDPLAN_ROW_WISE;
    return grid->row_bands == 1 ? SHARDPLAN_COLUMN_WISE : SHARDPLAN_AUTO;
}

/* False when out of memory. */
static bool price_staying(sp_search *search, sp_item *item, const sp_table *old)
{
    const shardplan_plan *plan = search->plan;
    const sp_table *table = item->table;
    const sp_shard_space space = {table->rows, table->columns, plan->world_size, plan->local_size};
    sp_home *home = item->home;
    /* These take no sizes, so they follow the table and the ranks. */
    const bool is_recut =
        sp_names_hosts(home->stay.type) || home->stay.type == SHARDPLAN_DATA_PARALLEL;
    sp_grid recut = {0};
    const sp_grid *grid = is_recut ? &recut : &home->grid;
    const bool done = (!is_recut || sp_shard_table(&old->directive, &space, &recut)) &&
                      sp_price_grid(search->tally.model, table, grid, &home->stay);
    if (done)
        home->stay.moved_bytes = sp_transfer_bytes(table, table->optimizer.type, &home->held, grid);
    sp_grid_destroy(&recut);
    return done;
}

/* False when out of memory. */
static bool find_home(sp_search *search, sp_item *item, const shardplan_plan *previous)
{
    const int64_t index = shardplan_plan_find_table(previous, item->table->name);
    if (index < 0)
        return true;
    const sp_table *old = &previous->tables[index];
    sp_home *home = item->home = SP_NEW(sp_home, 1);
    if (!home || !sp_grid_copy(&home->grid, &old->grid))
        return false;
    resize(home->grid.row_cuts, home->grid.row_bands, item->table->rows);
    resize(home->grid.column_cuts, home->grid.column_bands, item->table->columns);
    home->held = sp_list_holdings(&home->grid);
    home->stay.type = staying_type(search->plan, previous, old);
    home->can_stay = home->stay.type != SHARDPLAN_AUTO && sp_allows(item->table, home->stay.type);
    return home->held.keys && (!home->can_stay || price_staying(search, item, old));
}

void sp_home_destroy(sp_home *home)
{
    if (!home)
        return;
    sp_grid_destroy(&home->grid);
    free(home->held.keys);
    free(home->stay.cells);
    free(home);
}

void sp_find_holders(sp_search *search, const sp_item *item)
{
    const sp_grid *grid = &item->home->grid;
    const double rows = (double)item->table->rows, columns = (double)item->table->columns;
    memset(search->held_shares, 0, (size_t)search->plan->world_size * sizeof *search->held_shares);
    for (int64_t i = 0; i < sp_grid_shard_count(grid); i++) {
        const sp_shard shard = sp_grid_shard(grid, i);
        const sp_range along = grid->row_bands > 1 ? shard.rows : shard.columns;
        const double share = (double)shard.rows.size / rows * (double)shard.columns.size / columns;
        if (shard.rank >= search->plan->world_size || share <= search->held_shares[shard.rank])
            continue;
        search->held_shares[shard.rank] = share;
        search->held_middles[shard.rank] = ((double)along.offset + (double)along.size / 2) /
                                           (grid->row_bands > 1 ? rows : columns);
    }
    search->work += sp_grid_shard_count(grid) + search->plan->world_size / 8;
}

void sp_order_by_home(sp_search *search)
{
    sp_grid *grid = &search->grid;
    const int count = (int)(grid->row_bands * grid->column_bands);
    sp_candidate *ranks = search->selection;
    int holders = 0;
    for (int i = 0; i < count; i++) {
        const int rank = grid->ranks[i];
        const bool holds = search->held_shares[rank] > 0;
        ranks[i] = (sp_candidate){.score = holds ? search->held_middles[rank] : 2, .index = rank};
        holders += holds;
    }
    sp_sort_candidates(search, ranks, count);
    for (int i = 0, holder = 0, other = holders; i < count; i++) {
        const bool is_due =
            other == count || (holder < holders && ranks[holder].score * count < i + 1);
        grid->ranks[i] = ranks[is_due ? holder++ : other++].index;
    }
}

static bool can_stay(const sp_item *item)
{
    return item->home && item->home->can_stay;
}

static double step_seconds(const sp_search *search)
{
    return sp_tally_balance(&search->tally).step_seconds;
}

static void start_from_homes(sp_search *search)
{
    const sp_balance fresh = sp_tally_balance(&search->tally);
    memcpy(search->policy.ceiling, fresh.peak, sizeof fresh.peak);
    search->policy.noise = 0;
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        sp_set_placed(search, item, false);
        if (can_stay(item))
            sp_adopt(search, item, &item->home->stay);
    }
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        if (!item->is_placed && !search->failed)
            sp_place(search, item);
    }
}

/* Takes back each move that a step of `seconds` does not need. The largest tables come first. */
static void send_home(sp_search *search, double seconds)
{
    sp_placement former = {0};
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        if (!can_stay(item) || item->placement.moved_bytes <= item->home->stay.moved_bytes)
            continue;
        search->failed |= !sp_placement_copy(&former, &item->placement);
        sp_adopt(search, item, &item->home->stay);
        if (sp_tally_overflow(&search->tally) > 0 || step_seconds(search) > seconds)
            sp_adopt(search, item, &former);
    }
    free(former.cells);
}

double sp_stay_near(sp_search *search, const shardplan_plan *previous, double overflow,
                    int64_t work)
{
    double bytes = 0;
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        search->failed = search->failed || !find_home(search, item, previous);
        bytes += sp_table_bytes(item->table);
    }
    if (search->failed)
        return overflow;
    /* Tables that the search could not fit may still fit where they are. */
    const double fresh = overflow > 0 ? INFINITY : step_seconds(search);
    const double per_byte = step_seconds(search) / bytes;
    sp_keep_placements(search);
    search->policy.move_seconds = rounds[0].price * per_byte;
    start_from_homes(search);
    const double left = sp_repair(search, work);
    for (size_t i = 0; left == 0 && !search->failed && i < SP_COUNT(rounds); i++) {
        search->policy.move_seconds = rounds[i].price * per_byte;
        search->enough_seconds = rounds[i].slack * fresh;
        sp_improve(search, work / ROUNDS_PER_BUDGET);
        if (step_seconds(search) <= search->enough_seconds) {
            send_home(search, search->enough_seconds);
            return 0;
        }
    }
    if (overflow > 0)
        return SP_MIN(overflow, left);
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        /* The most that it can be, as the fresh plan knew no homes. */
        item->kept.moved_bytes = sp_table_bytes(item->table) * search->plan->world_size;
        sp_adopt(search, item, &item->kept);
    }
    send_home(search, rounds[SP_COUNT(rounds) - 1].slack * fresh);
    return 0;
}
