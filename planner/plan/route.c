#include "planner/plan/route.h"

#include "planner/plan/keys.h"

#include <math.h>

/* In bytes moved within a host. They are constants, not part of a hardware profile, so that a
 * profile never changes the order of a sum. */
enum { BUCKETIZING_ONE_ID = 16, POOLING_ONE_ID_AT_HOME = 24, ONE_BYTE_BETWEEN_HOSTS = 8 };

static int64_t count_bands(const int64_t *cuts, int64_t bands)
{
    int64_t count = 0;
    for (int64_t band = 0; band < bands; band++)
        count += cuts[band + 1] > cuts[band];
    return count;
}

int64_t sp_count_hosts(const shardplan_plan *plan, const sp_grid *grid, bool of_rows)
{
    const int64_t bands = of_rows ? grid->row_bands : grid->column_bands;
    const int64_t *cuts = of_rows ? grid->row_cuts : grid->column_cuts;
    if (bands == 1)
        return 1;
    uint64_t seen[SP_MAX_RANKS / 64] = {0};
    int64_t count = 0;
    for (int64_t band = 0; band < bands; band++) {
        const int host = grid->ranks[of_rows ? band : band * grid->row_bands] / plan->local_size;
        const uint64_t bit = UINT64_C(1) << host % 64;
        if (cuts[band + 1] > cuts[band] && !(seen[host / 64] & bit)) {
            seen[host / 64] |= bit;
            count++;
        }
    }
    return count;
}

sp_cut sp_cut_of(const shardplan_plan *plan, const sp_grid *grid)
{
    return (sp_cut){.replicated = grid->copies > 1,
                    .row_bands = count_bands(grid->row_cuts, grid->row_bands),
                    .column_bands = count_bands(grid->column_cuts, grid->column_bands),
                    .hosts = sp_count_hosts(plan, grid, true)};
}

/* The chance that a bag of mean length `length` names a row of a band. It multiplies rather than
 * call pow(), whose last bit differs between machines that must choose the same plan. */
static double chance_of_a_hit(double share, double length)
{
    const double whole = floor(SP_MIN(length, 0x1p40));
    double miss = 1 - share * (SP_MIN(length, 0x1p40) - whole), factor = 1 - share;
    for (uint64_t power = (uint64_t)whole; power > 0; power >>= 1) {
        if (power & 1)
            miss *= factor;
        factor *= factor;
    }
    return 1 - miss;
}

double sp_routed_share(const shardplan_plan *plan, size_t feature, sp_route route,
                       const sp_band *band)
{
    const sp_table *table = &plan->tables[plan->feature_tables[feature]];
    const double ids = (double)plan->batch_size * plan->pooling_factors[feature];
    if (route != SP_ROUTE_DISTINCT || band->within.size == table->rows)
        return band->share;
    return sp_distinct_ids(table, band, ids) / (ids * plan->distinct_parts[feature]);
}

static double id_bytes(const sp_table *table)
{
    return sp_is_dynamic(table) ? 8 : 4;
}

static sp_flow distinct_flow(const sp_table *table, double ids)
{
    return (sp_flow){ids,
                     ids,
                     ids,
                     ids * id_bytes(table),
                     ids * sizeof(float),
                     ids * (sp_value_dtype(table->dtype) == SHARDPLAN_FP32 ? 4 : 2)};
}

sp_flow sp_expected_flow(const shardplan_plan *plan, size_t feature, const sp_cut *cut,
                         sp_route route, double share)
{
    const sp_table *table = &plan->tables[plan->feature_tables[feature]];
    const shardplan_pooling pooling = table->pooling;
    const double factor = plan->pooling_factors[feature], ids = (double)plan->batch_size * factor;
    if (route == SP_ROUTE_DISTINCT)
        return distinct_flow(table, ids * plan->distinct_parts[feature] * share);
    const bool unpooled = pooling == SHARDPLAN_POOL_NONE, is_max = pooling == SHARDPLAN_POOL_MAX;
    const double length = unpooled ? 1 : factor;
    sp_flow flow = {.ids = ids, .hits = ids * share};
    flow.bags = unpooled ? ids : (double)plan->batch_size;
    bool has_offsets = length != 1;
    if (route == SP_ROUTE_BUCKETIZED) {
        flow.ids = flow.hits;
        flow.bags *= chance_of_a_hit(share, length);
        has_offsets = length > 1;
    }
    const bool has_positions = is_max && route == SP_ROUTE_BUCKETIZED;
    const bool has_scales = pooling == SHARDPLAN_POOL_MEAN && cut->row_bands == 1;
    flow.list_bytes = flow.ids * (id_bytes(table) + 4 * (has_positions + table->weighted)) +
                      4 * flow.bags * (has_offsets + has_scales);
    /* A partial max carries its winner, unless it is whole and no gradient will follow. */
    const bool trains = table->optimizer.type != SHARDPLAN_NO_OPTIMIZER;
    flow.column_bytes = flow.bags * (is_max && (cut->row_bands > 1 || trains) ? 8 : 4);
    const bool are_stored_values = is_max || (!has_offsets && !table->weighted);
    flow.forward_column_bytes =
        flow.column_bytes -
        (are_stored_values && sp_value_dtype(table->dtype) != SHARDPLAN_FP32 ? 2 * flow.bags : 0);
    return flow;
}

static double route_cost(const shardplan_plan *plan, size_t feature, const sp_cut *cut,
                         sp_route route)
{
    const sp_table *table = &plan->tables[plan->feature_tables[feature]];
    const double bands = (double)cut->row_bands;
    const sp_flow flow = sp_expected_flow(plan, feature, cut, route, 1 / bands);
    const double partial = flow.column_bytes * (double)table->columns / (double)cut->column_bands;
    const double off_host = 1 - (double)plan->local_size / plan->world_size;
    const double crossings = route == SP_ROUTE_MASKED ? (double)cut->hosts : bands;
    const double ids = (double)plan->batch_size * plan->pooling_factors[feature];
    const double at_home =
        route == SP_ROUTE_DISTINCT ? POOLING_ONE_ID_AT_HOME * ids + bands * partial / 2 : 0;
    return bands * (flow.list_bytes + partial) + at_home +
           ONE_BYTE_BETWEEN_HOSTS * off_host * (bands * flow.list_bytes + crossings * partial) +
           (route != SP_ROUTE_MASKED ? BUCKETIZING_ONE_ID * bands * flow.ids : 0);
}

static sp_route choose_for_every_id(const shardplan_plan *plan, size_t feature, const sp_cut *cut)
{
    const sp_table *table = &plan->tables[plan->feature_tables[feature]];
    if (cut->row_bands == 1 && (table->rows <= SP_MAX_BAND_ROWS || sp_is_dynamic(table)))
        return SP_ROUTE_MASKED;
    if (table->rows > SP_MAX_BAND_ROWS || sp_is_dynamic(table) ||
        table->pooling == SHARDPLAN_POOL_NONE)
        return SP_ROUTE_BUCKETIZED;
    return route_cost(plan, feature, cut, SP_ROUTE_MASKED) <
                   route_cost(plan, feature, cut, SP_ROUTE_BUCKETIZED)
               ? SP_ROUTE_MASKED
               : SP_ROUTE_BUCKETIZED;
}

bool sp_repeats_ids(const shardplan_plan *plan, size_t feature)
{
    const sp_table *table = &plan->tables[plan->feature_tables[feature]];
    /* The gradient of per-id weights must see what a later max_norm did to the owner's rows. */
    return plan->world_size > 1 && plan->distinct_parts[feature] < 0.75 &&
           !(table->max_norm > 0 && table->pooling == SHARDPLAN_POOL_SUM);
}

sp_route sp_choose_route(const shardplan_plan *plan, size_t feature, const sp_cut *cut)
{
    const sp_route plain = choose_for_every_id(plan, feature, cut);
    return !cut->replicated && sp_repeats_ids(plan, feature) &&
                   route_cost(plan, feature, cut, SP_ROUTE_DISTINCT) <
                       route_cost(plan, feature, cut, plain)
               ? SP_ROUTE_DISTINCT
               : plain;
}
