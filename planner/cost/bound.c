/* A step takes at least the mean rank's time. It also takes at least the busiest rank's time in
 * some stages, plus the mean rank's in the rest. So a quick step caps a rank's time in those
 * stages; each table must then be cut at least that finely, and finer cuts add work. The bound is
 * where the two meet. */
#include "planner/cost/bound.h"

#include "planner/plan/memory.h"

#include <math.h>

enum { HALVINGS = 10, MOST_TIGHTENINGS = 4 };
#define PRECISION 1.001

typedef enum { ROWS, COLUMNS, GRID, FAMILY_COUNT } family;

/* What no rank's shards may pass. */
typedef struct {
    const sp_model *model;
    unsigned stages; /* a bit for each that `seconds` covers */
    double seconds, bytes;
} cap;

/* The seconds of a table under one cut. */
typedef struct {
    double capped;     /* of all its shards, in the cap's stages */
    double mean, rest; /* on the mean rank: in all, and outside `capped` */
    unsigned extras;
} work;

/* The least of each, for each set of extra exchanges allowed. */
typedef struct {
    double mean[SP_ALL_EXTRAS + 1], rest[SP_ALL_EXTRAS + 1];
} least;

static void offer(least *best, work cut)
{
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        if (cut.extras & ~extras)
            continue;
        best->mean[extras] = SP_MIN(best->mean[extras], cut.mean);
        best->rest[extras] = SP_MIN(best->rest[extras], cut.rest);
    }
}

/* The cut of a family into `pieces`, on the fewest hosts. A grid that names a host again only adds
 * work to the cut that names it once, so it needs no shape of its own. */
static sp_shape shape_of(const shardplan_plan *plan, const sp_table *table, family kind,
                         int64_t pieces)
{
    const int64_t hosts = sp_divide_up(pieces, plan->local_size);
    const int64_t host_bands =
        sp_divide_up(table->rows, sp_divide_up(table->rows, plan->local_size));
    if (kind == COLUMNS)
        return (sp_shape){.cut = {false, 1, pieces, 1}, .column_hosts = hosts};
    if (kind == GRID)
        return (sp_shape){.cut = {false, host_bands, pieces, 1},
                          .column_hosts = plan->world_size > plan->local_size ? pieces : 1};
    return (sp_shape){.cut = {false, pieces, 1, hosts}, .column_hosts = 1};
}

/* With the rows cut evenly in `bands`, which need not be whole. */
static work work_of(const cap *limit, const sp_table *table, const sp_shape *shape, double bands)
{
    const sp_model *model = limit->model;
    const double columns = (double)shape->cut.column_bands;
    const sp_cost common = sp_common_cost(model, table, shape);
    work cut = {.rest = sp_cost_seconds(&common), .extras = common.extras};
    if (!shape->cut.replicated) {
        const sp_cost cost =
            sp_shard_cost(model, table, shape, 1 / bands, (double)table->columns / columns);
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
            const double seconds = bands * columns * cost.seconds[stage];
            if (limit->stages >> stage & 1)
                cut.capped += seconds;
            else
                cut.rest += seconds / model->plan->world_size;
        }
    }
    cut.mean = cut.rest + cut.capped / model->plan->world_size;
    return cut;
}

/* Bucketized bands return fewer bags when they are uneven, though never fewer than one band less
 * would. A grid's bands are even but for the last. */
static work work_by_route(const cap *limit, const sp_table *table, sp_shape shape, sp_route route)
{
    const int64_t bands = shape.cut.row_bands;
    shape.has_route = true;
    shape.route = route;
    if (shape.cut.column_bands > 1)
        return work_of(limit, table, &shape,
                       (double)table->rows / (double)sp_divide_up(table->rows, bands));
    return work_of(limit, table, &shape, (double)(bands - (route == SP_ROUTE_BUCKETIZED)));
}

/* More bands, even slivers, can change any feature's route, so each takes its cheaper one. */
static work work_by_rows(const cap *limit, const sp_table *table, const sp_shape *shape)
{
    work cut = work_by_route(limit, table, *shape, SP_ROUTE_BUCKETIZED);
    sp_table alone = *table;
    alone.feature_count = 1;
    for (size_t f = 0; f < table->feature_count; f++) {
        alone.first_feature = table->first_feature + f;
        const work masked = work_by_route(limit, &alone, *shape, SP_ROUTE_MASKED);
        const work bucketized = work_by_route(limit, &alone, *shape, SP_ROUTE_BUCKETIZED);
        cut.capped += SP_MIN(masked.capped - bucketized.capped, 0);
        cut.rest += SP_MIN(masked.rest - bucketized.rest, 0);
        cut.mean += SP_MIN(masked.mean - bucketized.mean, 0);
        cut.extras |= masked.extras;
    }
    return cut;
}

/* A masked feature needs no relay if each band has its own host, which a grid's never do. */
static work work_without_relay(const cap *limit, const sp_table *table, sp_shape shape)
{
    const shardplan_plan *plan = limit->model->plan;
    if (shape.cut.column_bands > 1 || shape.cut.row_bands > plan->world_size / plan->local_size)
        return work_by_route(limit, table, shape, SP_ROUTE_BUCKETIZED);
    shape.cut.hosts = shape.cut.row_bands;
    return work_by_rows(limit, table, &shape);
}

/* Offers a family's coarsest cut that may keep under the cap. Each stands for the counts of pieces
 * from `fewest` to `most`: with the work of the one, and the small pieces of the other. */
static void offer_family(const cap *limit, const sp_table *table, family kind, double least_ranks,
                         least *best)
{
    const shardplan_plan *plan = limit->model->plan;
    const int64_t places = kind == GRID ? plan->world_size / plan->local_size : plan->world_size;
    const int64_t last = SP_MIN(places, kind == ROWS ? table->rows : table->columns);
    for (int64_t fewest = kind == COLUMNS ? 1 : 2; fewest <= last;) {
        const int64_t most = fewest + fewest / 8;
        const sp_shape shape = shape_of(plan, table, kind, fewest);
        const double ranks_each = kind == GRID ? (double)shape.cut.row_bands : 1;
        const work cut = shape.cut.row_bands > 1 ? work_by_rows(limit, table, &shape)
                                                 : work_of(limit, table, &shape, 1);
        const double needed = SP_MAX(cut.capped / limit->seconds, least_ranks) / ranks_each;
        if ((double)most >= needed) {
            offer(best, cut);
            if (cut.extras & SP_RELAYS)
                offer(best, work_without_relay(limit, table, shape));
            return;
        }
        /* The work only grows, so no count short of that is enough. */
        fewest = SP_MAX(most + 1, (int64_t)SP_MIN(needed, (double)last + 1));
    }
}

static least least_of(const cap *limit, const sp_table *table)
{
    least best;
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++)
        best.mean[extras] = best.rest[extras] = INFINITY;
    const double least_ranks = sp_table_bytes(table) / limit->bytes;
    if (least_ranks <= 1 && limit->model->plan->world_size > 1) {
        const sp_shape copies = {.cut = {true, 1, 1, 1}, .column_hosts = 1};
        offer(&best, work_of(limit, table, &copies, 1));
    }
    for (int kind = 0; kind < FAMILY_COUNT; kind++)
        offer_family(limit, table, (family)kind, least_ranks, &best);
    return best;
}

static least least_of_all(const cap *limit)
{
    const shardplan_plan *plan = limit->model->plan;
    least sums;
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        const sp_cost fixed = sp_fixed_cost(limit->model, extras);
        sums.mean[extras] = sums.rest[extras] = sp_cost_seconds(&fixed);
    }
    for (size_t t = 0; t < plan->table_count; t++) {
        const least best = least_of(limit, &plan->tables[t]);
        for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
            sums.mean[extras] += best.mean[extras];
            sums.rest[extras] += best.rest[extras];
        }
    }
    return sums;
}

/* What a step of `guess` seconds leaves for the capped stages; -INFINITY if the mean passes it. */
static double seconds_left(const least *sums, double guess)
{
    double left = -INFINITY;
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        if (sums->mean[extras] <= guess)
            left = SP_MAX(left, guess - sums->rest[extras]);
    }
    return left;
}

/* Whether no step is as quick as `guess`. Each cap adds to the rest, which lowers the cap. */
static bool is_too_quick(cap limit, const least *uncapped, double guess)
{
    double left = seconds_left(uncapped, guess);
    for (int i = 0; i < MOST_TIGHTENINGS && left >= 0 && left * PRECISION < limit.seconds; i++) {
        limit.seconds = SP_MAX(left, 1e-15);
        const least sums = least_of_all(&limit);
        left = seconds_left(&sums, guess);
    }
    return left < 0;
}

static double raise_bound(const cap *limit, double low)
{
    const least uncapped = least_of_all(limit);
    double mean = INFINITY;
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++)
        mean = SP_MIN(mean, uncapped.mean[extras]);
    low = SP_MAX(low, mean);
    double high = 2 * low;
    for (int i = 0; i <= HALVINGS && high > low * PRECISION; i++) {
        const double guess = i == 0 ? low * PRECISION : (low + high) / 2;
        *(is_too_quick(*limit, &uncapped, guess) ? &low : &high) = guess;
    }
    return low;
}

double sp_lower_bound(const sp_model *model, double most_bytes)
{
    /* Long bags load these stages more than the exchanges of bags, where other tables leave slack.
     */
    enum { IDS = 1 << SP_COST_SEND_IDS, POOL = 1 << SP_COST_POOL, UPDATE = 1 << SP_COST_UPDATE };
    static const unsigned sets[] = {POOL | UPDATE, IDS | POOL | UPDATE, (1 << SP_SHARD_STAGES) - 1};
    double low = 0;
    for (size_t i = 0; i < SP_COUNT(sets); i++)
        low = raise_bound(&(cap){model, sets[i], INFINITY, most_bytes}, low);
    return low;
}
