/* Each group of stages lasts at least as long as on the mean rank, and as its largest shard. Finer
 * cuts shrink the shards, but add work. This finds where the two meet, by branch and bound on the
 * groups' largest shards, with a Lagrangian bound that lets each table choose its cut alone. */
#include "planner/cost/bound.h"

#include "base/alloc.h"
#include "planner/cost/relaxation.h"

#include <math.h>

enum { MOST_BOXES = 2048, ASCENT_STEPS = 6, MOST_WORK = 50000000 };
#define PRECISION 1e-3

/* The plans whose largest shard in each group lies between `low` and `high`. */
typedef struct {
    double low[SP_GROUPS], high[SP_GROUPS];
    unsigned extras;       /* that they may use */
    double mix[SP_GROUPS]; /* how far `low` stands for a group's time, in place of the mean */
    double seconds;        /* that none of them beats */
    int loosest;           /* the group to split next, or -1 if that cannot help */
    double split;
} box;

typedef struct {
    const sp_model *model;
    sp_relaxation tables;
    int64_t work;
} bounding;

static bool admits(const box *plans, const sp_relaxed_cut *cut)
{
    bool fits = !(cut->extras & ~plans->extras);
    for (int group = 0; group < SP_GROUPS; group++)
        fits &= cut->largest[group] <= plans->high[group];
    return fits;
}

/* Lets each table take its best cut under a mix. Gives the bound, and the sum of those cuts. */
static double choose_cuts(bounding *run, const box *plans, const double *mix, sp_relaxed_cut *sum)
{
    const sp_cost fixed = sp_fixed_cost(run->model, plans->extras);
    const sp_relaxed_cut *best = NULL, *end = run->tables.cuts + run->tables.count;
    double seconds = sp_cost_seconds(&fixed), least = INFINITY;
    *sum = (sp_relaxed_cut){0};
    run->work += (int64_t)run->tables.count;
    for (const sp_relaxed_cut *cut = run->tables.cuts; cut < end; cut++) {
        double cost = cut->common;
        for (int group = 0; group < SP_GROUPS; group++)
            cost += (1 - mix[group]) * cut->mean[group];
        if (cost < least && admits(plans, cut)) {
            least = cost;
            best = cut;
        }
        if (!cut->ends_table)
            continue;
        if (!best)
            return INFINITY;
        seconds += least;
        for (int group = 0; group < SP_GROUPS; group++) {
            sum->mean[group] += best->mean[group];
            sum->largest[group] = SP_MAX(sum->largest[group], best->largest[group]);
        }
        best = NULL;
        least = INFINITY;
    }
    for (int group = 0; group < SP_GROUPS; group++)
        seconds += mix[group] * plans->low[group];
    return seconds;
}

/* Finds the group whose largest shard is furthest above the time that the bound counts for it. */
static void find_split(box *plans, const sp_relaxed_cut *sum)
{
    double most = PRECISION * plans->seconds;
    for (int group = 0; group < SP_GROUPS; group++) {
        const double mix = plans->mix[group];
        const double counted = fmax(plans->low[group], (1 - mix) * sum->mean[group]);
        if (sum->largest[group] - counted > most) {
            most = sum->largest[group] - counted;
            plans->loosest = group;
            plans->split = counted + most / 2;
        }
    }
}

/* Every mix gives a bound, so a rough ascent will do. */
static void weigh(bounding *run, box *plans)
{
    double mix[SP_GROUPS], best = -INFINITY, stride = 0.5;
    sp_relaxed_cut sum, all = {0};
    for (int group = 0; group < SP_GROUPS; group++)
        mix[group] = plans->mix[group];
    for (int step = 0, moved = true; step < ASCENT_STEPS && moved; step++) {
        const double seconds = choose_cuts(run, plans, mix, &sum);
        moved = false;
        for (int group = 0; group < SP_GROUPS; group++) {
            if (seconds > best) {
                plans->mix[group] = mix[group];
                all.mean[group] = sum.mean[group];
            }
            all.largest[group] = fmax(all.largest[group], sum.largest[group]);
            const double next =
                mix[group] + (plans->low[group] > sum.mean[group] ? stride : -stride);
            moved |= fmin(fmax(next, 0), 1) != mix[group] && seconds < INFINITY;
            mix[group] = fmin(fmax(next, 0), 1);
        }
        best = fmax(best, seconds);
        stride *= 0.55;
    }
    plans->seconds = fmax(plans->seconds, best);
    plans->loosest = -1;
    find_split(plans, &all);
}

static double branch(bounding *run, box *boxes)
{
    size_t count = 0;
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        boxes[count] = (box){.high = {INFINITY, INFINITY, INFINITY}, .extras = extras};
        weigh(run, &boxes[count++]);
    }
    for (;;) {
        box *least = boxes;
        for (box *other = boxes; other < boxes + count; other++)
            least = other->seconds < least->seconds ? other : least;
        if (least->loosest < 0 || count == MOST_BOXES || run->work > MOST_WORK)
            return least->seconds;
        box *upper = &boxes[count++];
        *upper = *least;
        least->high[least->loosest] = upper->low[least->loosest] = least->split;
        weigh(run, least);
        weigh(run, upper);
    }
}

bool sp_lower_bound(const sp_model *model, double most_bytes, double *seconds)
{
    bounding run = {model, .tables = sp_relax_tables(model, most_bytes)};
    box *boxes = run.tables.failed ? NULL : SP_NEW(box, MOST_BOXES);
    const bool done = boxes != NULL;
    if (done)
        *seconds = branch(&run, boxes);
    free(boxes);
    free(run.tables.cuts);
    return done;
}
