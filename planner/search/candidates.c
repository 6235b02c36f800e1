/* Choosing the ranks for an option's cells. */
#include "planner/search/state.h"

#include "planner/plan/memory.h"

#include <stdlib.h>

/* What a rank's present load weighs, against lengthening the step. */
#define LOAD_WEIGHT 0.25

/* What the sum of the loads' squares gains from one cell: on a rank, and on top of another. */
static double added_square_load(const sp_search *search, const sp_priced_shard *cell,
                                const double *seconds, double used_bytes)
{
    const sp_policy *policy = &search->policy;
    double sum = policy->byte_seconds * cell->bytes * used_bytes * policy->byte_weight;
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
        sum += cell->seconds[stage] * seconds[stage] * policy->weight[stage];
    return sum;
}

double sp_relative_load(const sp_search *search, const sp_priced_shard *cell, int rank)
{
    const sp_rank_load *load = &search->tally.ranks[rank];
    return added_square_load(search, cell, load->seconds, search->mean_room - load->room) /
           added_square_load(search, cell, cell->seconds, cell->bytes);
}

static void weigh_ranks(sp_search *search, const sp_item *item, const sp_option *option)
{
    const sp_policy *policy = &search->policy;
    const sp_priced_shard *cell = &option->cell;
    const double needed = cell->bytes + option->common_bytes - item->least_common_bytes;
    const double noise =
        policy->noise * added_square_load(search, cell, cell->seconds, cell->bytes);
    const double moving = item->home ? policy->move_seconds * sp_table_bytes(item->table) : 0;
    const double piece = 1 / (double)option->shards;
    for (int rank = 0; rank < search->plan->world_size; rank++) {
        const sp_rank_load *load = &search->tally.ranks[rank];
        double excess = -moving * SP_MIN(search->held_shares[rank], piece);
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
            const double over =
                load->seconds[stage] + cell->seconds[stage] - policy->ceiling[stage];
            excess += SP_MAX(SP_MIN(over, cell->seconds[stage]), 0);
        }
        const double blur = noise > 0 ? sp_chance(search) : 0;
        const double shortage = needed - sp_free_bytes(&search->tally, rank);
        const double score =
            added_square_load(search, cell, load->seconds, search->mean_room - load->room) +
            noise * blur;
        search->candidates[rank] =
            (sp_candidate){search->tally.has_limits ? SP_MAX(shortage, 0) : 0,
                           policy->is_best_fit ? policy->noise * blur * cell->bytes - shortage
                                               : excess + LOAD_WEIGHT * score,
                           rank};
    }
    search->work += search->plan->world_size;
}

/* A total order, so that no choice depends on how a list is searched. */
static bool is_better(const sp_candidate *a, const sp_candidate *b)
{
    if (a->shortage != b->shortage)
        return a->shortage < b->shortage;
    return a->score != b->score ? a->score < b->score : a->index < b->index;
}

static int by_merit(const void *left, const void *right)
{
    return (int)is_better(right, left) - (int)is_better(left, right);
}

void sp_sort_candidates(sp_search *search, sp_candidate *candidates, int count)
{
    qsort(candidates, (size_t)count, sizeof *candidates, by_merit);
    search->work += 6 * (int64_t)count;
}

/* The worst of the `wanted` best candidates, by Hoare's selection. */
static sp_candidate last_of_the_best(const sp_candidate *candidates, int count, int wanted,
                                     sp_candidate *scratch)
{
    sp_candidate best = candidates[0];
    for (int i = 0; i < count; i++) {
        scratch[i] = candidates[i];
        if (is_better(&candidates[i], &best))
            best = candidates[i];
    }
    if (wanted == 1)
        return best;
    for (int low = 0, high = count - 1; low < high;) {
        const sp_candidate pivot = scratch[wanted - 1];
        int i = low, j = high;
        while (i <= j) {
            while (is_better(&scratch[i], &pivot))
                i++;
            while (is_better(&pivot, &scratch[j]))
                j--;
            if (i <= j) {
                const sp_candidate swapped = scratch[i];
                scratch[i++] = scratch[j];
                scratch[j--] = swapped;
            }
        }
        low = j < wanted - 1 ? i : low;
        high = wanted - 1 < i ? j : high;
    }
    return scratch[wanted - 1];
}

/* Moves the `wanted` best candidates to the front, in the order that they had. */
static void keep_best(sp_search *search, sp_candidate *candidates, int count, int wanted)
{
    if (wanted == count)
        return;
    const sp_candidate last = last_of_the_best(candidates, count, wanted, search->selection);
    for (int i = 0, kept = 0; kept < wanted; i++) {
        if (!is_better(&last, &candidates[i]))
            candidates[kept++] = candidates[i];
    }
    search->work += wanted > 1 ? 2 * count : 0;
}

static void weigh_hosts(sp_search *search, int host_count, int host_size, int wanted)
{
    for (int host = 0; host < host_count; host++) {
        sp_candidate *ranks = &search->candidates[(size_t)host * (size_t)host_size];
        keep_best(search, ranks, host_size, wanted);
        search->hosts[host] = (sp_candidate){.index = host};
        for (int i = 0; i < wanted; i++) {
            search->hosts[host].shortage += ranks[i].shortage;
            search->hosts[host].score += ranks[i].score;
        }
    }
}

/* A grid may name a host again, so its column bands choose one by one. */
static void deal_column_bands(sp_search *search, const sp_option *option, int host_count)
{
    const sp_priced_shard *cell = &option->cell;
    const int local = option->ranks, filled = (int)option->shape.cut.row_bands;
    const double added =
        filled * LOAD_WEIGHT * added_square_load(search, cell, cell->seconds, cell->bytes);
    double *free_bytes = search->loads;
    for (int host = 0; host < host_count; host++) {
        free_bytes[host] = sp_free_bytes(&search->tally, host * local);
        for (int i = 1; i < filled; i++)
            free_bytes[host] =
                SP_MIN(free_bytes[host], sp_free_bytes(&search->tally, host * local + i));
    }
    for (int band = 0; band < option->hosts; band++) {
        const int host = last_of_the_best(search->hosts, host_count, 1, search->selection).index;
        for (int i = 0; i < local; i++)
            search->grid.ranks[band * local + i] = host * local + i;
        free_bytes[host] -= cell->bytes;
        if (search->tally.has_limits)
            search->hosts[host].shortage = filled * SP_MAX(cell->bytes - free_bytes[host], 0);
        search->hosts[host].score += added * (1 + 1 / LOAD_WEIGHT);
    }
    search->work += (int64_t)option->hosts * host_count;
}

void sp_choose_ranks(sp_search *search, const sp_item *item, const sp_option *option)
{
    const shardplan_plan *plan = search->plan;
    const shardplan_sharding type = option->type;
    const int64_t rows = item->table->rows, columns = item->table->columns;
    sp_grid *grid = &search->grid;
    grid->copies = type == SHARDPLAN_DATA_PARALLEL ? plan->world_size : 1;
    if (type == SHARDPLAN_DATA_PARALLEL) {
        sp_grid_chunk(grid, rows, 1, columns, 1);
        grid->ranks[0] = 0;
        return;
    }
    const int host_size = option->hosts ? plan->local_size : plan->world_size;
    const int host_count = plan->world_size / host_size, hosts = SP_MAX(option->hosts, 1);
    weigh_ranks(search, item, option);
    weigh_hosts(search, host_count, host_size, option->ranks);
    if (type == SHARDPLAN_GRID) {
        sp_grid_chunk(grid, rows, option->ranks, columns, hosts);
        deal_column_bands(search, option, host_count);
        return;
    }
    const bool by_columns = sp_cuts_columns(type);
    sp_grid_chunk(grid, rows, by_columns ? 1 : option->shards, columns,
                  by_columns ? option->shards : 1);
    keep_best(search, search->hosts, host_count, hosts);
    for (int i = 0; i < option->shards; i++) {
        const int host = search->hosts[i / option->ranks].index;
        grid->ranks[i] = search->candidates[host * host_size + i % option->ranks].index;
    }
    if (item->home && !sp_names_hosts(type))
        sp_order_by_home(search);
}
