/* A step takes at least the mean rank's time, and at least its busiest rank's. If no rank's shards
 * take more than some cap, each table must be cut at least that finely, and finer cuts add work.
 * The bound is where the two meet. */
#include "planner/search/bound.h"

#include "planner/memory.h"

#include <math.h>

enum { HALVINGS = 8 };

typedef enum { ROWS, COLUMNS, GRID, FAMILY_COUNT } family;

/* The least that a table adds to the mean rank, for each set of extra exchanges allowed. */
typedef struct {
    double seconds[SP_ALL_EXTRAS + 1];
    double common_seconds;
} least;

/* The seconds of a table under one cut. */
typedef struct {
    double shards; /* all together */
    double common, mean;
    unsigned extras;
} work;

static void offer(least *best, work cut)
{
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        if (!(cut.extras & ~extras))
            best->seconds[extras] = SP_MIN(best->seconds[extras], cut.mean);
    }
    best->common_seconds = SP_MIN(best->common_seconds, cut.common);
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
static work work_of(const sp_model *model, const sp_table *table, const sp_shape *shape,
                    double bands)
{
    const double columns = (double)shape->cut.column_bands;
    const sp_cost common = sp_common_cost(model, table, shape);
    work cut = {.common = sp_cost_seconds(&common), .extras = common.extras};
    if (!shape->cut.replicated) {
        const sp_cost cost =
            sp_shard_cost(model, table, shape, 1 / bands, (double)table->columns / columns);
        cut.shards = bands * columns * sp_cost_seconds(&cost);
    }
    cut.mean = cut.common + cut.shards / model->plan->world_size;
    return cut;
}

/* Bucketized bands return fewer bags when they are uneven, though never fewer than one band less
 * would. */
static work work_by_route(const sp_model *model, const sp_table *table, sp_shape shape,
                          sp_route route)
{
    shape.has_route = true;
    shape.route = route;
    return work_of(model, table, &shape,
                   (double)(shape.cut.row_bands - (route == SP_ROUTE_BUCKETIZED)));
}

/* Slivers on more ranks can change any feature's route, so each takes its cheaper one. */
static work work_by_rows(const sp_model *model, const sp_table *table, const sp_shape *shape)
{
    work cut = work_by_route(model, table, *shape, SP_ROUTE_BUCKETIZED);
    sp_table alone = *table;
    alone.feature_count = 1;
    for (size_t f = 0; f < table->feature_count; f++) {
        alone.first_feature = table->first_feature + f;
        const work masked = work_by_route(model, &alone, *shape, SP_ROUTE_MASKED);
        const work bucketized = work_by_route(model, &alone, *shape, SP_ROUTE_BUCKETIZED);
        cut.shards += SP_MIN(masked.shards - bucketized.shards, 0);
        cut.common += SP_MIN(masked.common - bucketized.common, 0);
        cut.mean += SP_MIN(masked.mean - bucketized.mean, 0);
        cut.extras |= masked.extras;
    }
    return cut;
}

static work least_work(const sp_model *model, const sp_table *table, family kind,
                       const sp_shape *shape)
{
    const double full_bands =
        (double)table->rows / (double)sp_divide_up(table->rows, shape->cut.row_bands);
    return kind == ROWS ? work_by_rows(model, table, shape)
                        : work_of(model, table, shape, full_bands);
}

/* Offers a family's coarsest cut that may keep under the cap. Each stands for the counts of pieces
 * from `fewest` to `most`: with the work of the one, and the small pieces of the other. */
static void offer_family(const sp_model *model, const sp_table *table, family kind, double cap,
                         double least_ranks, least *best)
{
    const shardplan_plan *plan = model->plan;
    const int64_t limit = kind == GRID ? plan->world_size / plan->local_size : plan->world_size;
    const int64_t last = SP_MIN(limit, kind == ROWS ? table->rows : table->columns);
    for (int64_t fewest = kind == COLUMNS ? 1 : 2; fewest <= last;) {
        const int64_t most = fewest + fewest / 8;
        const sp_shape shape = shape_of(plan, table, kind, fewest);
        const double ranks_each = kind == GRID ? (double)shape.cut.row_bands : 1;
        const work cut = least_work(model, table, kind, &shape);
        const double needed = SP_MAX(cut.shards / cap, least_ranks) / ranks_each;
        if ((double)most >= needed) {
            offer(best, cut);
            if (kind == ROWS && cut.extras) /* the route without a relay */
                offer(best, work_by_route(model, table, shape, SP_ROUTE_BUCKETIZED));
            return;
        }
        /* The work only grows, so no count short of that is enough. */
        fewest = SP_MAX(most + 1, (int64_t)SP_MIN(needed, (double)last + 1));
    }
}

static least least_of(const sp_model *model, const sp_table *table, double cap, double most_bytes)
{
    least best = {.common_seconds = INFINITY};
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++)
        best.seconds[extras] = INFINITY;
    const sp_memory storage =
        sp_storage_memory(table->dtype, table->optimizer.type, table->rows, table->columns);
    const double least_ranks = (double)sp_memory_total(storage) / most_bytes;
    if (least_ranks <= 1 && model->plan->world_size > 1) {
        const sp_shape copies = {.cut = {true, 1, 1, 1}, .column_hosts = 1};
        offer(&best, work_of(model, table, &copies, 1));
    }
    for (int kind = 0; kind < FAMILY_COUNT; kind++)
        offer_family(model, table, (family)kind, cap, least_ranks, &best);
    return best;
}

/* The least time of the mean rank under a cap, and the least of it that every rank spends. */
static double mean_seconds(const sp_model *model, double cap, double most_bytes, double *common)
{
    double sums[SP_ALL_EXTRAS + 1] = {0}, seconds = INFINITY;
    const sp_cost plain = sp_fixed_cost(model, 0);
    *common = sp_cost_seconds(&plain);
    for (size_t t = 0; t < model->plan->table_count; t++) {
        const least best = least_of(model, &model->plan->tables[t], cap, most_bytes);
        for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++)
            sums[extras] += best.seconds[extras];
        *common += best.common_seconds;
    }
    for (unsigned extras = 0; extras <= SP_ALL_EXTRAS; extras++) {
        const sp_cost fixed = sp_fixed_cost(model, extras);
        seconds = SP_MIN(seconds, sums[extras] + sp_cost_seconds(&fixed));
    }
    return seconds;
}

double sp_lower_bound(const sp_model *model, double most_bytes)
{
    double common, ignored;
    double low = mean_seconds(model, INFINITY, most_bytes, &common), high = 2 * low;
    /* A step of `guess` seconds caps the shards; if that makes the mean longer, it cannot be. */
    for (int i = 0; i <= HALVINGS; i++) {
        const double guess = i == 0 ? low : (low + high) / 2;
        const double mean =
            mean_seconds(model, SP_MAX(guess - common, 1e-15), most_bytes, &ignored);
        if (mean > guess)
            high = SP_MIN(high, mean);
        else
            high = guess;
        low = SP_MAX(low, SP_MIN(mean, guess));
        if (high <= low * 1.001)
            break;
    }
    return low;
}
