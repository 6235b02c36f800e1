/* The search: greedy passes, largest table first, that care more and more for memory until one
 * fits; then local moves. Its budgets count work, not time, so every machine ends on the same plan.
 */
#include "planner/search/search.h"

#include "base/alloc.h"
#include "planner/plan/keys.h"
#include "planner/search/state.h"

#include <inttypes.h>
#include <string.h>

/* A unit of work takes about 10 ns. */
enum {
    PASSES_WORK = 5000000,
    IMPROVING_WORK = 18000000,
    IMPROVING_WORK_PER_TABLE = 10000,
    REPAIRING_WORK = 30000000,
    REPAIRING_WORK_PER_TABLE = 20000,
    MOST_PASSES = 24,
};

/* The part of a rank to leave free where there is room: for later tables, and for larger batches.
 */
#define MARGIN 0.025
/* Near enough to a step without any imbalance. */
#define CLOSE_ENOUGH 1.002

/* What filling all memory costs, in steps. The last cares for nothing else. */
static const double pressures[] = {0.003, 0.1, 1, 1000};

/* All that decides a greedy pass. */
typedef struct {
    double means[SP_SHARD_STAGES]; /* expected of the finished plan */
    double headroom;               /* the ceilings, over those means */
    double pressure;
    unsigned free_extras;
} pass_settings;

static int by_size(const void *left, const void *right)
{
    const sp_item *a = left, *b = right;
    if (a->size != b->size)
        return a->size > b->size ? -1 : 1;
    return (a->table > b->table) - (a->table < b->table);
}

static double cell_seconds(const sp_option *option, int stage)
{
    const sp_cut *cut = &option->shape.cut;
    return option->cell.seconds[stage] * (double)(cut->row_bands * cut->column_bands);
}

/* Clears the board, and sets the policy and the items' order. */
static void start_pass(sp_search *search, const pass_settings *pass)
{
    for (sp_item *item = search->items; item < search->items + search->count; item++)
        sp_set_placed(search, item, false);
    const sp_balance pinned = sp_tally_balance(&search->tally);
    sp_policy *policy = &search->policy;
    *policy =
        (sp_policy){.byte_weight = 1 / search->mean_room,
                    .byte_seconds = pass->pressure * search->least_seconds / search->mean_room,
                    .margin = SP_MIN(search->spare_bytes / 4, search->mean_room * MARGIN),
                    .free_extras = pass->free_extras};
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
        policy->weight[stage] = 1 / (pass->means[stage] + 1e-9 * search->least_seconds);
        policy->ceiling[stage] = SP_MAX(pass->means[stage] * pass->headroom, pinned.peak[stage]);
    }
    /* Whatever memory costs, the fuller it will be, the sooner a large table must find its room. */
    const double fill = search->tally.has_limits ? 1 - search->spare_bytes / search->mean_room : 0;
    const double byte_size =
        policy->byte_seconds + fill * search->least_seconds / search->mean_room;
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        item->size = byte_size * item->least_bytes;
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            item->size += cell_seconds(&item->options[0], stage);
    }
    qsort(search->items, search->count, sizeof *search->items, by_size);
}

/* Places the items that are left, or only the rigid ones. With `gives_up`, stops at an overflow. */
static bool place_items(sp_search *search, bool only_rigid, bool gives_up)
{
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        if (item->is_placed || (only_rigid && !item->is_rigid))
            continue;
        sp_place(search, item);
        if (search->failed || (gives_up && sp_tally_overflow(&search->tally) > 0))
            return false;
        for (size_t i = 0; i < item->placement.count; i++) {
            const double *load = search->tally.ranks[item->placement.cells[i].rank].seconds;
            for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
                search->policy.ceiling[stage] = SP_MAX(search->policy.ceiling[stage], load[stage]);
        }
    }
    return true;
}

static bool run_pass(sp_search *search, const pass_settings *pass)
{
    start_pass(search, pass);
    /* Where memory is tight, the tables that cannot flow around others go first. */
    const bool is_tight = pass->pressure > pressures[0];
    return (!is_tight || place_items(search, true, true)) && place_items(search, false, true);
}

/* The quickest option whose cells leave room for others, in time and in memory. */
static const sp_option *likely_option(const sp_search *search, const sp_item *item)
{
    for (const sp_option *option = item->options; option < item->options + item->option_count;
         option++) {
        /* Copies have no cells: what they take from others is their extra time on every rank. */
        double seconds =
            option->shape.cut.replicated ? option->seconds - item->options[0].seconds : 0;
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            seconds += option->cell.seconds[stage];
        if (seconds < search->least_seconds / 3 &&
            (!search->tally.has_limits || option->cell.bytes < search->mean_room))
            return option;
    }
    return item->options;
}

static pass_settings first_settings(const sp_search *search)
{
    pass_settings pass = {.headroom = 1.05, .pressure = pressures[0], .free_extras = SP_ALL_EXTRAS};
    const sp_balance pinned = sp_tally_balance(&search->tally);
    memcpy(pass.means, pinned.mean, sizeof pass.means);
    for (const sp_item *item = search->items; item < search->items + search->count; item++) {
        const sp_option *option = likely_option(search, item);
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            pass.means[stage] += cell_seconds(option, stage) / search->plan->world_size;
    }
    return pass;
}

/* Running the pass again would not do: by then the search may be in a hurry. */
static void restore_placements(sp_search *search, const pass_settings *pass)
{
    start_pass(search, pass);
    for (sp_item *item = search->items; item < search->items + search->count; item++)
        sp_adopt(search, item, &item->kept);
}

/* With `best` just run, tries variations of it, and leaves the quickest placed. */
static void vary_passes(sp_search *search, pass_settings best)
{
    static const double headrooms[] = {1, 1.02, 1.1};
    const int64_t end = search->work + PASSES_WORK;
    sp_balance quickest = sp_tally_balance(&search->tally);
    sp_keep_placements(search);
    for (unsigned i = 0; i < MOST_PASSES && (i == 0 || search->work < end); i++) {
        pass_settings pass = best;
        memcpy(pass.means, quickest.mean, sizeof pass.means);
        pass.headroom = headrooms[i % SP_COUNT(headrooms)];
        pass.free_extras = ~i & SP_ALL_EXTRAS;
        const bool fits = run_pass(search, &pass);
        const sp_balance balance = sp_tally_balance(&search->tally);
        if (fits && balance.step_seconds < quickest.step_seconds) {
            best = pass;
            quickest = balance;
            sp_keep_placements(search);
        }
    }
    restore_placements(search, &best);
}

/* For when no greedy pass fits: packs the rigid tables, then the rest, repairing overflows. */
static sp_packing pack(sp_search *search, const pass_settings *pass, int64_t work)
{
    start_pass(search, pass);
    const sp_packing packing = sp_pack_whole_tables(search);
    (void)place_items(search, true, false);
    (void)sp_repair(search, work);
    (void)place_items(search, false, false);
    return packing;
}

static shardplan_status find_plan(sp_search *search, const shardplan_plan *previous,
                                  shardplan_error **error)
{
    const int64_t count = (int64_t)search->count;
    const int64_t repairing = REPAIRING_WORK + REPAIRING_WORK_PER_TABLE * SP_MIN(count, 10000);
    const int64_t improving = IMPROVING_WORK + IMPROVING_WORK_PER_TABLE * SP_MIN(count, 10000);
    pass_settings pass = first_settings(search);
    const shardplan_status room = sp_check_room(search, error);
    if (room != SHARDPLAN_OK)
        return room;
    bool fits = false;
    for (size_t i = 0; i < SP_COUNT(pressures) && !fits; i++) {
        pass.pressure = pressures[i];
        fits = run_pass(search, &pass);
    }
    sp_packing packing = SP_PACKING_UNKNOWN;
    if (fits)
        vary_passes(search, pass);
    else
        packing = pack(search, &pass, repairing);
    double overflow = sp_repair(search, repairing);
    search->policy.byte_seconds *= pressures[0] / pass.pressure;
    search->enough_seconds = CLOSE_ENOUGH * search->least_seconds;
    if (overflow == 0)
        sp_improve(search, improving);
    if (previous && !search->failed)
        overflow = sp_stay_near(search, previous, overflow, improving);
    if (overflow > 0 && !search->failed)
        return sp_report_overflow(search, packing, overflow, error);
    return search->failed ? sp_out_of_memory(error, "the search") : SHARDPLAN_OK;
}

static bool create_search(sp_search *search, shardplan_plan *plan, const sp_model *model)
{
    /* A grid may name each host several times, and a row cut each rank. */
    const size_t ranks = (size_t)plan->world_size, shards = SP_MOST_HOST_REPEATS * ranks;
    search->plan = plan;
    search->items = SP_NEW(sp_item, plan->table_count);
    search->grid = (sp_grid){.row_cuts = SP_NEW(int64_t, shards + 1),
                             .column_cuts = SP_NEW(int64_t, shards + 1),
                             .ranks = SP_NEW(int, shards),
                             .copy_stride = 1};
    search->candidates = SP_NEW(sp_candidate, 3 * ranks);
    search->loads = SP_NEW(double, 4 * ranks);
    search->limits = SP_NEW(int64_t, 2 * ranks);
    search->chosen = SP_NEW(int, ranks);
    if (!search->items || !search->chosen || !search->grid.row_cuts || !search->grid.column_cuts ||
        !search->grid.ranks || !search->candidates || !search->loads || !search->limits ||
        !sp_tally_plan(model, &search->tally))
        return false;
    search->selection = search->candidates + ranks;
    search->hosts = search->selection + ranks;
    search->rooms = search->loads + ranks;
    search->held_shares = search->rooms + ranks;
    search->held_middles = search->held_shares + ranks;
    for (size_t t = 0; t < plan->table_count; t++) {
        sp_table *table = &plan->tables[t];
        if (table->directive.type == SHARDPLAN_AUTO)
            search->items[search->count++].table = table;
    }
    if (!sp_list_options(search))
        return false;
    for (const sp_item *item = search->items; item < search->items + search->count; item++) {
        search->tally.common_bytes += item->least_common_bytes;
        search->tally.shards += item->least_shards;
    }
    return true;
}

static void destroy_search(sp_search *search)
{
    for (size_t i = 0; i < search->count; i++) {
        free(search->items[i].options);
        free(search->items[i].placement.cells);
        free(search->items[i].kept.cells);
        sp_home_destroy(search->items[i].home);
    }
    free(search->items);
    free(search->tally.ranks);
    sp_grid_destroy(&search->grid);
    free(search->trial.cells);
    free(search->best.cells);
    free(search->candidates);
    free(search->loads);
    free(search->limits);
    free(search->chosen);
}

static shardplan_status run_search(sp_search *search, const shardplan_plan *previous,
                                   shardplan_error **error)
{
    const shardplan_plan *plan = search->plan;
    if (search->tally.shards > SP_MAX_SHARDS)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: the tables need at least %" PRId64 " shards; allowed: at most %" PRId64,
                       plan->source ? plan->source : "plan", search->tally.shards,
                       (int64_t)SP_MAX_SHARDS);
    const shardplan_status status = find_plan(search, previous, error);
    for (size_t i = 0; i < search->count && status == SHARDPLAN_OK; i++) {
        if (!sp_write_directive(plan, &search->items[i].placement, search->items[i].table))
            return sp_out_of_memory(error, "the search");
    }
    return status;
}

shardplan_status sp_search_within_limits(shardplan_plan *plan, const sp_search_terms *terms,
                                         shardplan_error **error)
{
    sp_model model = sp_model_of(plan, &terms->hardware);
    model.hardware.memory_bytes = 0;
    sp_search search = {.work = terms->work};
    const shardplan_status status = create_search(&search, plan, &model)
                                        ? run_search(&search, terms->previous, error)
                                        : sp_out_of_memory(error, "the search");
    destroy_search(&search);
    return status;
}
