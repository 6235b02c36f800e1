/* Ruin and recreate: take a few tables off the worst rank and off others, place them again, and
 * keep the result unless it is worse. */
#include "planner/search/state.h"

#include "base/alloc.h"

enum { MOST_MOVED = 10, PATIENCE = 200, PATIENCE_PER_TABLE = 20 };

typedef struct {
    sp_item *items[MOST_MOVED];
    size_t count;
    sp_placement former[MOST_MOVED];
} move;

static size_t draw_below(sp_search *search, size_t count)
{
    return (size_t)(sp_chance(search) * (double)count);
}

static bool lies_on(const sp_item *item, int rank)
{
    for (size_t i = 0; i < item->placement.count; i++) {
        if (item->placement.cells[i].rank == rank)
            return true;
    }
    return rank < 0;
}

/* Takes up to `count` random items off a rank, or off any for -1. They stay ordered by size. */
static void ruin(sp_search *search, move *moved, int rank, size_t count)
{
    for (size_t tries = 0; tries < 2 * search->count && count > 0 && moved->count < MOST_MOVED;
         tries++) {
        sp_item *item = &search->items[draw_below(search, search->count)];
        search->work += 2 + (int64_t)item->placement.count / 4;
        if (!item->is_placed || !lies_on(item, rank))
            continue;
        sp_set_placed(search, item, false);
        size_t at = moved->count++;
        for (; at > 0 && moved->items[at - 1]->size < item->size; at--)
            moved->items[at] = moved->items[at - 1];
        moved->items[at] = item;
        count--;
    }
}

static void swap_with_later(sp_search *search, move *moved, size_t at)
{
    const size_t other = at + draw_below(search, moved->count - at);
    sp_item *item = moved->items[at];
    moved->items[at] = moved->items[other];
    moved->items[other] = item;
}

static void recreate(sp_search *search, move *moved)
{
    /* The largest may be the one that best flows around the others. */
    if (search->policy.is_best_fit) {
        for (size_t at = 0; at + 1 < moved->count; at++)
            swap_with_later(search, moved, at);
    } else if (moved->count > 1 && sp_chance(search) < 0.3) {
        swap_with_later(search, moved, 0);
    }
    for (size_t i = 0; i < moved->count; i++) {
        search->failed |= !sp_placement_copy(&moved->former[i], &moved->items[i]->placement);
        sp_place(search, moved->items[i]);
    }
}

static void undo(sp_search *search, move *moved)
{
    for (size_t i = 0; i < moved->count && !search->failed; i++)
        sp_adopt(search, moved->items[i], &moved->former[i]);
}

/* Moves tables between `worst` and the freer of two random ranks, and sometimes others. */
static void shake(sp_search *search, move *moved, int worst, int stage)
{
    const size_t world_size = (size_t)search->plan->world_size;
    const sp_rank_load *ranks = search->tally.ranks;
    const size_t a = draw_below(search, world_size), b = draw_below(search, world_size);
    const bool a_is_freer = stage < 0 ? ranks[a].room > ranks[b].room
                                      : ranks[a].seconds[stage] < ranks[b].seconds[stage];
    moved->count = 0;
    ruin(search, moved, worst, 1 + draw_below(search, 3));
    /* A rank that holds no cell overflows with the buffers of cuts that lie elsewhere. */
    if (moved->count == 0 && stage < 0)
        ruin(search, moved, -1, 2 + draw_below(search, 4));
    ruin(search, moved, (int)(a_is_freer ? a : b), draw_below(search, 4));
    if (sp_chance(search) < 0.4)
        ruin(search, moved, -1, 1 + draw_below(search, 4));
    search->policy.noise = sp_chance(search) < 0.3 ? sp_chance(search) : 0;

    recreate(search, moved);
}

static void release(move *moved)
{
    for (size_t i = 0; i < MOST_MOVED; i++)
        free(moved->former[i].cells);
}

static int overflowing_rank(sp_search *search)
{
    const int world_size = search->plan->world_size;
    int rank = (int)draw_below(search, (size_t)world_size);
    for (int i = 0; i < world_size && sp_free_bytes(&search->tally, rank) >= 0; i++)
        rank = (rank + 1) % world_size;
    return rank;
}

double sp_repair(sp_search *search, int64_t work)
{
    const int64_t end = search->work + work;
    const double margin = search->policy.margin;
    const size_t patience = PATIENCE_PER_TABLE * search->count;
    double overflow = sp_tally_overflow(&search->tally), least = overflow;
    move moved = {0};
    for (size_t idle = 0; overflow > 0 && search->work < end && !search->failed; idle++) {
        search->policy.margin = 2 * margin * sp_chance(search);
        search->policy.is_best_fit = sp_chance(search) < 0.3;
        shake(search, &moved, overflowing_rank(search), -1);
        const double now = sp_tally_overflow(&search->tally);
        /* Now and then a worse packing is kept, as the way out of a dead end; at last, any. */
        const bool is_stuck = idle > patience && now > overflow;
        if (now < overflow || is_stuck)
            idle = 0;
        if (now <= overflow || is_stuck ||
            (now <= overflow + search->spare_bytes && sp_chance(search) < 0.02))
            overflow = now;
        else
            undo(search, &moved);
        least = SP_MIN(least, overflow);
        search->work += search->plan->world_size;
    }
    search->policy.margin = margin;
    search->policy.is_best_fit = false;
    release(&moved);
    return least;
}

/* The step's time alone is flat wherever two ranks share a peak, so part of each peak gives way to
 * the mean and the deviation, which every rank moves. */
static double potential(const sp_search *search, const sp_balance *balance, double softness)
{
    double seconds =
        balance->step_seconds + search->policy.move_seconds * search->tally.moved_bytes;
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
        seconds +=
            softness * (balance->mean[stage] + balance->deviation[stage] - balance->peak[stage]);
    return seconds;
}

/* A stage, drawn by how much its imbalance costs. */
static int uneven_stage(sp_search *search, const sp_balance *balance)
{
    int chosen = 0;
    double sum = 0;
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
        const double lost = balance->peak[stage] - balance->mean[stage];
        sum += lost;
        if (sp_chance(search) * sum < lost)
            chosen = stage;
    }
    return chosen;
}

/* Ends when `work` is done, or many moves in a row have gained next to nothing. */
static void local_search(sp_search *search, move *moved, double softness, int64_t work)
{
    const int64_t end = search->work + work;
    const size_t patience = PATIENCE + PATIENCE_PER_TABLE * search->count;
    sp_balance balance = sp_tally_balance(&search->tally);
    double reached = potential(search, &balance, softness), milestone = reached;
    for (size_t idle = 0; idle < patience && search->work < end && !search->failed &&
                          balance.step_seconds > search->enough_seconds;
         idle++) {
        const double overflow = sp_tally_overflow(&search->tally), height = sp_chance(search);
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            search->policy.ceiling[stage] =
                balance.mean[stage] + height * (balance.peak[stage] - balance.mean[stage]);
        search->policy.free_extras = sp_chance(search) < 0.2 ? SP_ALL_EXTRAS : 0;
        const int stage = uneven_stage(search, &balance);
        shake(search, moved, balance.slowest[stage], stage);
        const sp_balance now = sp_tally_balance(&search->tally);
        search->work += 3 * (int64_t)search->plan->world_size;
        if (sp_tally_overflow(&search->tally) <= overflow &&
            potential(search, &now, softness) < reached * (1 - 1e-9)) {
            balance = now;
            reached = potential(search, &now, softness);
        } else {
            undo(search, moved);
        }
        if (reached < milestone * (1 - 1e-3)) {
            milestone = reached;
            idle = 0;
        }
    }
}

void sp_improve(sp_search *search, int64_t work)
{
    move moved = {0};
    local_search(search, &moved, 0.7, work / 2);
    local_search(search, &moved, 0.1, work / 2);
    release(&moved);
}
