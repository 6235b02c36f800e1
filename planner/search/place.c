/* Placing one table among those that are placed already. */
#include "planner/search/state.h"

#include "base/random.h"
#include "planner/plan/keys.h"

#include <math.h>
#include <string.h>

/* Column cuts keep to multiples of this where they can, for the kernels' vector loads. */
enum { COLUMN_GRANULE = 4 };
enum { PATIENCE = 3, PATIENT_WORK = 1 << 19, FEW_TABLES = 64 };
/* Past this much work the search takes the first option that fits; past twice as much, it tries
 * only those that are likely to. */
#define HURRYING_WORK INT64_C(1000000000)
/* An uneven cut is harder to read, so it must save this part of the step. */
#define UNEVEN_PENALTY 2e-4

typedef struct {
    double overflow, cost, excess;
} verdict;

typedef struct {
    sp_search *search;
    sp_item *item;
    double overflow; /* without the item */
    int64_t most_shards;
    verdict best;
    struct {
        double overflow;
        int64_t bands;
    } closest; /* of the row cuts over any ranks */
} placing;

double sp_chance(sp_search *search)
{
    return (double)(int64_t)(sp_random_at(0, search->draws++) >> 11) * 0x1p-53;
}

static void count_placement(sp_search *search, const sp_item *item, const sp_placement *placement,
                            int sign)
{
    sp_tally_add(&search->tally, placement, sign);
    search->tally.common_bytes -= sign * item->least_common_bytes;
    search->tally.shards -= sign * item->least_shards;
}

void sp_set_placed(sp_search *search, sp_item *item, bool is_placed)
{
    if (item->is_placed != is_placed)
        count_placement(search, item, &item->placement, is_placed ? 1 : -1);
    item->is_placed = is_placed;
}

void sp_adopt(sp_search *search, sp_item *item, const sp_placement *placement)
{
    sp_set_placed(search, item, false);
    search->failed = search->failed || !sp_placement_copy(&item->placement, placement);
    sp_set_placed(search, item, !search->failed);
}

void sp_keep_placements(sp_search *search)
{
    for (sp_item *item = search->items; item < search->items + search->count; item++)
        search->failed |= !sp_placement_copy(&item->kept, &item->placement);
}

static double latency_seconds(const sp_search *search, unsigned extras)
{
    const unsigned paid = sp_tally_extras(&search->tally) | search->policy.free_extras;
    if (!(extras & ~paid))
        return 0;
    const sp_cost before = sp_fixed_cost(search->tally.model, paid);
    const sp_cost after = sp_fixed_cost(search->tally.model, paid | extras);
    return sp_cost_seconds(&after) - sp_cost_seconds(&before);
}

/* How far a placement that the tally holds has lifted ranks past the ceilings. */
static double lifted_seconds(const sp_search *search, const sp_placement *trial)
{
    double seconds = 0, *own = search->rooms; /* a rank may have several of the cells */
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
        double most = 0;
        for (size_t i = 0; i < trial->count; i++)
            own[trial->cells[i].rank] = 0;
        for (size_t i = 0; i < trial->count; i++) {
            const sp_priced_shard *cell = &trial->cells[i];
            const double over =
                search->tally.ranks[cell->rank].seconds[stage] - search->policy.ceiling[stage];
            own[cell->rank] += cell->seconds[stage];
            most = SP_MAX(most, SP_MIN(over, own[cell->rank]));
        }
        seconds += most;
    }
    return seconds;
}

/* The most of a rank's margin that it has taken, from 0 to 1. All of it doubles a table's cost. */
static double crowding(const sp_search *search, const sp_placement *trial)
{
    const double margin = search->tally.has_limits ? search->policy.margin : 0;
    double most = 0;
    for (size_t i = 0; margin > 0 && i < trial->count; i++) {
        const double taken = margin - sp_free_bytes(&search->tally, trial->cells[i].rank);
        most = SP_MAX(most, SP_MIN(taken, trial->cells[i].bytes) / margin);
    }
    return SP_MIN(most, 1);
}

/* A placement costs the work and memory that it adds to the mean rank, and its excess: what an
 * uneven cut of the same ranks might avoid. */
static verdict judge(sp_search *search, const sp_item *item, const sp_placement *trial)
{
    double seconds = 0, bytes = 0;
    for (size_t i = 0; i < trial->count; i++) {
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            seconds += trial->cells[i].seconds[stage];
        bytes += trial->cells[i].bytes;
    }
    const double price = search->policy.byte_seconds;
    verdict found = {.cost = (seconds + price * bytes) / search->plan->world_size +
                             price * trial->common_bytes + sp_cost_seconds(&trial->common) +
                             latency_seconds(search, trial->common.extras) +
                             search->policy.move_seconds * trial->moved_bytes};
    count_placement(search, item, trial, 1);
    found.overflow = sp_tally_overflow(&search->tally);
    found.excess =
        lifted_seconds(search, trial) + item->options[0].seconds * crowding(search, trial);
    found.cost += found.excess;
    count_placement(search, item, trial, -1);
    return found;
}

static void price_trial(sp_search *search, const sp_item *item, shardplan_sharding type,
                        int64_t distinct_cells)
{
    const sp_table *table = item->table;
    search->trial.type = type;
    search->failed |= !sp_price_grid(search->tally.model, table, &search->grid, &search->trial);
    if (table->id_profile && search->grid.row_bands > 1)
        distinct_cells = (int64_t)search->trial.count;
    search->work += (2 + distinct_cells) * sp_pricing_work(table) +
                    4 * (int64_t)search->trial.count + search->plan->world_size / 4;
    search->trial.moved_bytes = 0;
    if (item->home) {
        search->trial.moved_bytes =
            sp_transfer_bytes(table, table->optimizer.type, &item->home->held, &search->grid);
        search->work += SP_PRICING_WORK / 4 * search->trial.shards;
    }
}

static bool fits(const placing *run)
{
    return run->best.overflow <= run->overflow;
}

static bool is_rushed(const sp_search *search)
{
    return search->tally.has_limits && search->work > 2 * HURRYING_WORK;
}

/* Keeps search->trial if it is the best so far. */
static verdict consider(placing *run, const sp_option *option, double penalty)
{
    sp_search *search = run->search;
    verdict found = judge(search, run->item, &search->trial);
    found.cost += penalty;
    if (option->type == SHARDPLAN_ROW_WISE && !option->hosts &&
        found.overflow < run->closest.overflow) {
        run->closest.overflow = found.overflow;
        run->closest.bands = option->shards;
    }
    if (found.overflow < run->best.overflow ||
        (found.overflow == run->best.overflow && found.cost < run->best.cost)) {
        run->best = found;
        search->failed |= !sp_placement_copy(&search->best, &search->trial);
    }
    return found;
}

static bool try_uneven(placing *run, const sp_option *option, int64_t granule, double margin)
{
    sp_search *search = run->search;
    sp_cut_unevenly(search, run->item, option, granule, margin);
    price_trial(search, run->item, option->type,
                search->grid.row_bands * search->grid.column_bands);
    return consider(run, option, UNEVEN_PENALTY * search->least_seconds).overflow <= run->overflow;
}

static bool is_level(const placing *run, verdict found)
{
    return found.overflow <= run->overflow &&
           found.excess <= UNEVEN_PENALTY * run->search->least_seconds;
}

static void try_by_ids(placing *run, const sp_option *option, const sp_cut *cut, sp_range hot_rows,
                       verdict *found)
{
    sp_search *search = run->search;
    const sp_table *table = run->item->table;
    sp_grid_chunk(&search->grid, table->rows, option->shards, table->columns, 1);
    memcpy(search->grid.ranks, search->chosen, (size_t)option->shards * sizeof *search->chosen);
    if (!sp_cut_by_ids(search, run->item, option, *cut, hot_rows, search->policy.margin) &&
        (fits(run) || !sp_cut_by_ids(search, run->item, option, *cut, hot_rows, 0)))
        return;
    price_trial(search, run->item, option->type, 1);
    *found = consider(run, option, UNEVEN_PENALTY * search->least_seconds);
}

/* Where the hot rows lie together, a cut by ids leaves the cold ones, their memory and their cache
 * misses to a few ranks. So it also tries to deal out hot and cold rows apart. Whether any fits. */
static bool try_skewed(placing *run, const sp_option *option)
{
    static const int64_t hot_parts[] = {4, 256}; /* of a band's rows */
    sp_search *search = run->search;
    const sp_table *table = run->item->table;
    const sp_cut cut = search->trial.shape.cut;
    verdict found = {INFINITY, INFINITY, INFINITY};
    if (!run->item->home)
        sp_order_by_load(search, run->item, option, false);
    memcpy(search->chosen, search->grid.ranks, (size_t)option->shards * sizeof *search->chosen);
    try_by_ids(run, option, &cut, (sp_range){0}, &found);
    for (size_t i = 0;
         i < SP_COUNT(hot_parts) && !is_level(run, found) && 2 * option->shards < run->most_shards;
         i++) {
        const sp_range hot_rows = sp_hot_rows(table, table->rows / option->shards / hot_parts[i]);
        if (sp_band_at(table, hot_rows).share * (double)option->shards > 1)
            try_by_ids(run, option, &cut, hot_rows, &found);
    }
    return fits(run);
}

static void try_option(placing *run, const sp_option *option)
{
    sp_search *search = run->search;
    const int64_t columns = run->item->table->columns;
    const bool by_columns = option->type == SHARDPLAN_COLUMN_WISE;
    const bool can_be_uneven =
        option->shards > 1 && (by_columns || option->type == SHARDPLAN_ROW_WISE);
    const bool is_granular =
        by_columns && columns % COLUMN_GRANULE == 0 && columns >= COLUMN_GRANULE * option->shards;
    const int64_t granule = is_granular ? COLUMN_GRANULE : 1;
    const bool is_skewed = can_be_uneven && !by_columns && run->item->table->id_profile;
    sp_choose_ranks(search, run->item, option);
    if (is_skewed && !run->item->home)
        sp_order_by_load(search, run->item, option, true);
    price_trial(search, run->item, option->type, 1);
    const bool has_gaps = (int64_t)search->trial.count < option->shards;
    if (!can_be_uneven || (!has_gaps && option->cell.columns % granule == 0)) {
        if (is_level(run, consider(run, option, 0)) || !can_be_uneven)
            return;
    }
    /* A cut by rows is the last resort under skew: it shares out what fits nowhere. */
    if (is_skewed ? try_skewed(run, option)
                  : try_uneven(run, option, granule, search->policy.margin) || fits(run))
        return;
    sp_choose_ranks(search, run->item, option);
    price_trial(search, run->item, option->type, 1);
    (void)try_uneven(run, option, 1, 0);
}

/* Too few bands do not hold the table, and each more adds buffers on every rank. So the counts that
 * fit may all lie between two options: this closes in on them from the nearest miss. */
static void try_counts_between(placing *run)
{
    sp_search *search = run->search;
    const sp_table *table = run->item->table;
    const int64_t most = SP_MIN(SP_MIN(search->plan->world_size, table->rows), run->most_shards);
    int64_t step = 1;
    while (8 * step <= run->closest.bands)
        step *= 2;
    for (; step > 0 && run->closest.bands >= SP_EVERY_COUNT; step /= 2) {
        const int64_t middle = run->closest.bands;
        for (int64_t bands = middle - step; bands <= SP_MIN(middle + step, most);
             bands += 2 * step) {
            if (fits(run) || search->failed || is_rushed(search))
                return;
            const sp_option option =
                sp_price_option(search->tally.model, table, SHARDPLAN_ROW_WISE, 0, bands);
            search->work += 2 * sp_pricing_work(table);
            try_option(run, &option);
        }
    }
}

static void try_staying(placing *run)
{
    sp_search *search = run->search;
    const sp_home *home = run->item->home;
    sp_find_holders(search, run->item);
    if (!home->can_stay || home->stay.shards > run->most_shards)
        return;
    run->best = judge(search, run->item, &home->stay);
    search->failed |= !sp_placement_copy(&search->best, &home->stay);
}

/* What an option costs at best: on ranks that hold nothing. */
static double least_cost(const sp_search *search, const sp_option *option)
{
    double cost = option->seconds + latency_seconds(search, option->extras) +
                  search->policy.byte_seconds * option->bytes / search->plan->world_size;
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
        cost += SP_MAX(option->cell.seconds[stage] - search->policy.ceiling[stage], 0);
    return cost;
}

/* How many options in a row may fail to beat the best before the rest go untried: few in a large
 * search, unless the table is heavy. */
static double patience_for(const sp_search *search, const sp_item *item)
{
    const double world_size = search->plan->world_size;
    const double ranks_worth = world_size * item->options[0].seconds / search->least_seconds;
    return PATIENCE * (1 + 2 * ranks_worth) + PATIENT_WORK / ((double)search->count * world_size);
}

/* Whether enough ranks have room for the option's even cut. */
static bool has_room(sp_search *search, const sp_item *item, const sp_option *option)
{
    const double needed = option->cell.bytes + option->common_bytes - item->least_common_bytes;
    int64_t roomy = 0;
    for (int rank = 0; rank < search->plan->world_size; rank++)
        roomy += sp_free_bytes(&search->tally, rank) >= needed;
    search->work += search->plan->world_size / 4;
    return roomy >= option->shards;
}

/* The likeliest to fit where no even cut does: the widest row cut, or else the smallest cells. */
static const sp_option *last_resort(const placing *run)
{
    const sp_item *item = run->item;
    const sp_option *best = NULL;
    double least = INFINITY;
    for (const sp_option *option = item->options; option < item->options + item->option_count;
         option++) {
        const double bytes = option->type == SHARDPLAN_ROW_WISE
                                 ? -(double)option->shards
                                 : option->cell.bytes + option->common_bytes;
        if (option->shards <= run->most_shards && bytes < least) {
            best = option;
            least = bytes;
        }
    }
    return best;
}

void sp_place(sp_search *search, sp_item *item)
{
    placing run = {search,
                   item,
                   sp_tally_overflow(&search->tally),
                   .most_shards = SP_MAX_SHARDS - search->tally.shards + item->least_shards,
                   .best = {INFINITY, INFINITY, 0},
                   .closest = {INFINITY, 0}};
    const sp_option *last = &item->options[item->option_count - 1];
    /* Passing over some options lets a dearer one in, which other tables may then suit. */
    const bool may_skip =
        run.overflow == 0 && last->shards <= run.most_shards && search->count <= FEW_TABLES;
    const double skipped = may_skip ? search->policy.noise : 0;
    const double patience = patience_for(search, item);
    int64_t misses = 0;
    if (item->home)
        try_staying(&run);
    for (const sp_option *option = item->options; option <= last && !search->failed; option++) {
        const verdict before = run.best;
        const bool fitted = fits(&run);
        if (option->shards > run.most_shards ||
            (fitted && least_cost(search, option) * (1 + 1e-9) >= before.cost) ||
            (skipped > 0 && (option < last || before.cost < INFINITY) &&
             sp_chance(search) < skipped))
            continue;
        if (is_rushed(search) && !has_room(search, item, option))
            continue;
        try_option(&run, option);
        misses = fitted && run.best.cost >= before.cost ? misses + 1 : 0;
        if ((double)misses >= patience || (fits(&run) && search->work > HURRYING_WORK))
            break;
    }
    const sp_option *widest = is_rushed(search) && !fits(&run) ? last_resort(&run) : NULL;
    if (widest)
        try_option(&run, widest);
    try_counts_between(&run);
    sp_adopt(search, item, &search->best);
}

void sp_place_whole(sp_search *search, sp_item *item, int rank)
{
    sp_choose_ranks(search, item, &item->options[0]);
    search->grid.ranks[0] = rank;
    price_trial(search, item, SHARDPLAN_TABLE_WISE, 1);
    sp_adopt(search, item, &search->trial);
}
