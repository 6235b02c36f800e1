#include "planner/plan/memory.h"

#include <math.h>

/* Bytes that the step keeps beside its messages. */
enum {
    PER_STEP = 2048,       /* the padding of its arrays of descriptors */
    PER_RANK = 768,        /* a span of each all-to-all buffer, and its padding */
    PER_FEATURE = 768,     /* its descriptors, from the input to the update */
    PER_LIST = 160,        /* its counts, its descriptors and its padding in a message */
    PER_LOOKUP = 320,      /* the same, and the padding of its partial bags */
    PER_KEPT_LOOKUP = 768, /* its descriptors in a kept backward, and its arrays' padding */
    PER_PICK = 8,          /* where a bucketized id's partial bag comes back */
    PER_SORTED_ID = 16,    /* a (row, bag) pair, and room to sort it */
    PER_GRADIENT_BAG = 16, /* where a bag's gradient lies */
    PER_MAX_ID = 24,       /* the same with its winners, which max keeps per id */
    PER_DEDUPED_ID = 28,   /* its index, its place among the distinct, and a hash table */
    PER_STORED_ROW = 31,   /* a dynamic row's entry, buckets and share of the oldest */
    PER_LOST_ROW = 8,      /* its key, from its dropping to the next save */
    PER_KEY = 20,          /* its slot, its old stamp, and its place among the new */
    PER_STORE = 8192,      /* the least of its pieces and of its oldest rows */
    GPU_SPAN_IDS = 256,    /* a GPU sums hot rows and long bags in such pieces */
};

/* A profile's estimate of distinct ids is less sure than that of their number. */
#define DISTINCT_MARGIN 1.15

static int64_t with_headroom(double bytes)
{
    bytes += bytes / SP_HEADROOM_DIVISOR;
    return bytes < 0x1p62 ? (int64_t)bytes + 1 : SP_TOO_LARGE;
}

sp_memory sp_storage_memory(shardplan_dtype dtype, shardplan_optimizer_type optimizer, int64_t rows,
                            int64_t columns)
{
    const sp_state_bytes state = sp_state_bytes_of(optimizer);
    return (sp_memory){.weights = sp_multiply(rows, sp_row_bytes(dtype, columns)),
                       .state = sp_multiply(rows, columns * state.per_element + state.per_row)};
}

double sp_table_bytes(const sp_table *table)
{
    return (double)sp_memory_total(
        sp_storage_memory(table->dtype, table->optimizer.type, table->rows, table->columns));
}

/* What changing each named row once takes: for the update, or for max_norm. */
static double row_update_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut,
                               double rows, double columns, double ids, double bags)
{
    const shardplan_optimizer_type optimizer = table->optimizer.type;
    const bool renorms = table->max_norm > 0;
    if (optimizer == SHARDPLAN_NO_OPTIMIZER && !renorms)
        return 0;
    double bytes = ids * PER_SORTED_ID;
    if (optimizer != SHARDPLAN_NO_OPTIMIZER)
        bytes += table->pooling == SHARDPLAN_POOL_MAX ? ids * PER_MAX_ID : bags * PER_GRADIENT_BAG;
    /* A GPU's tiles of sorted ids carry a row each. The sort's spare half holds 512 columns. */
    if (optimizer != SHARDPLAN_NO_OPTIMIZER && plan->device == SHARDPLAN_CUDA)
        bytes += ids / GPU_SPAN_IDS * SP_MAX(columns - 512, 0) * sizeof(float);
    if (cut->column_bands > 1 && sp_needs_whole_rows(table))
        bytes += SP_MIN(ids, rows) * sizeof(float) * 2 * (double)cut->column_bands;
    /* The dense gradient with its touched column, and two halves of an all-reduce. */
    if (cut->replicated && optimizer != SHARDPLAN_NO_OPTIMIZER)
        bytes += rows * ((double)table->columns + 1) * sizeof(float) * (2 - 1.0 / plan->world_size);
    return bytes;
}

/* How far `count` random ids may exceed their mean: three deviations, less the headroom. */
static double sampling_margin(double count)
{
    return count > 0 ? 1 + SP_MAX(3 / sqrt(count) - 1.0 / SP_HEADROOM_DIVISOR, 0) : 1;
}

static double share_at_most(const shardplan_plan *plan, size_t feature, sp_route route,
                            const sp_band *band, double askers)
{
    const double ids = askers * (double)plan->batch_size * plan->pooling_factors[feature];
    const double share = sp_share_at_most(&plan->tables[plan->feature_tables[feature]], band);
    if (route != SP_ROUTE_DISTINCT)
        return SP_MIN(share * sampling_margin(ids * share), 1);
    const double part = plan->distinct_parts[feature];
    const double distinct = DISTINCT_MARGIN * sp_routed_share(plan, feature, route, band) +
                            (share - band->share) / part;
    return distinct * sampling_margin(ids * part * distinct);
}

/* Beside a dynamic shard's share of the rows: their map, and the rows that chance or a step's
 * eviction, which begins with the first band, may give it beyond that share. */
static double store_bytes(const sp_table *table, const sp_cut *cut, int64_t rows, int64_t columns,
                          double ids)
{
    const double share = (double)rows, row_bytes = (double)sp_memory_total(sp_storage_memory(
                                           table->dtype, table->optimizer.type, 1, columns));
    const double more = 1 + (cut->row_bands > 1 ? 5 * sqrt(share) + SP_MIN(share / 16, ids) : 0);
    return PER_STORE + 2 * row_bytes + SP_MIN(share, 1 << 17) * 2 +
           share * (PER_STORED_ROW + (table->optimizer.type ? PER_LOST_ROW : 0)) +
           more * (row_bytes + PER_STORED_ROW);
}

sp_memory sp_shard_memory(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut,
                          const sp_band *band, int64_t columns)
{
    const int64_t rows = band->rows;
    if (rows == 0 || columns == 0)
        return (sp_memory){0};
    const double askers = cut->replicated && !sp_copies_hear_all(table) ? 1 : plan->world_size;
    /* A rank's own list and partial bags are counted with its asking, and uncut rows are pooled
     * straight into its output, which takes those partial bags back. */
    double answered = cut->replicated ? 0 : askers - 1;
    if (cut->row_bands == 1 && answered > 0)
        answered--;
    const double backwards = table->optimizer.type ? (double)plan->accumulate : 0;
    double bytes = 0, ids = 0, bags = 0;
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        const sp_route route = sp_choose_route(plan, f, cut);
        const sp_flow flow =
            sp_expected_flow(plan, f, cut, route, share_at_most(plan, f, route, band, askers));
        const double partial = flow.column_bytes * (double)columns;
        bytes += (askers - 1) * flow.list_bytes + answered * partial + askers * PER_LOOKUP;
        bytes += table->weighted ? askers * flow.ids * sizeof(float) : 0; /* their gradients */
        bytes += sp_is_dynamic(table) ? askers * (flow.ids * PER_KEY + PER_LIST) : 0;
        bytes += backwards * askers * (flow.list_bytes + partial);
        bytes += (double)(plan->accumulate + (plan->accumulate > 0)) * askers * PER_KEPT_LOOKUP;
        /* As a relay it receives its host's partials for its share of the other hosts' ranks. */
        if (route == SP_ROUTE_MASKED && cut->hosts < cut->row_bands)
            bytes += (plan->world_size - plan->local_size) * partial;
        /* Ragged bags pass that length well before their mean does. */
        if (plan->device == SHARDPLAN_CUDA && plan->pooling_factors[f] > GPU_SPAN_IDS / 2.0)
            bytes += askers * ceil(flow.ids / GPU_SPAN_IDS) * 2 * ((double)columns + 3) *
                     sizeof(float) * (table->pooling == SHARDPLAN_POOL_MAX ? 2 : 1);
        ids += askers * flow.ids;
        bags += askers * flow.bags;
    }
    if (backwards > 0) /* their update has buffers of its own */
        bytes += row_update_bytes(plan, table, cut, (double)rows, (double)columns, backwards * ids,
                                  backwards * bags) +
                 (cut->replicated ? (double)rows : backwards * ids / GPU_SPAN_IDS) * sizeof(float);
    sp_memory memory = sp_storage_memory(table->dtype, table->optimizer.type, rows, columns);
    memory.buffers = with_headroom(
        bytes + row_update_bytes(plan, table, cut, (double)rows, (double)columns, ids, bags));
    if (sp_can_change(table))
        memory.buffers = sp_add(memory.buffers, sp_mark_bytes(rows));
    if (sp_is_dynamic(table))
        memory.buffers =
            sp_add(memory.buffers, sp_whole_bytes(store_bytes(table, cut, rows, columns, ids)));
    return memory;
}

/* On the distinct route: the ids, their rows, and the sums of their gradients. */
static double home_bytes(const shardplan_plan *plan, const sp_table *table, size_t feature,
                         double distinct)
{
    const double ids = (double)plan->batch_size * plan->pooling_factors[feature];
    const double width = (double)table->columns;
    const double bags = table->pooling == SHARDPLAN_POOL_NONE ? ids : (double)plan->batch_size;
    const sp_cut uncut = {.row_bands = 1, .column_bands = 1};
    return 2 * PER_FEATURE + ids * (PER_DEDUPED_ID + (table->weighted ? 4 : 0)) +
           distinct * (sp_mean_row_bytes(sp_value_dtype(table->dtype), width) +
                       (table->optimizer.type ? width * sizeof(float) : 0)) +
           row_update_bytes(plan, table, &uncut, distinct, width, ids, bags) -
           (table->optimizer.type || table->max_norm > 0 ? ids * PER_SORTED_ID : 0);
}

int64_t sp_asking_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut)
{
    const double bands = (double)cut->row_bands, batch = (double)plan->batch_size;
    const bool pools_in_place = cut->replicated || (plan->world_size == 1 && cut->row_bands == 1);
    const double receivers = cut->replicated && sp_copies_hear_all(table)
                                 ? plan->world_size
                                 : bands * (double)cut->column_bands;
    /* A GPU bucketizes by sorting. */
    const double per_bucketized_id =
        PER_PICK + (plan->device == SHARDPLAN_CUDA ? PER_SORTED_ID : 0);
    double bytes = 0;
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        const sp_route route = sp_choose_route(plan, f, cut);
        const double distinct = batch * plan->pooling_factors[f] * plan->distinct_parts[f];
        const double margin =
            route == SP_ROUTE_DISTINCT ? DISTINCT_MARGIN * sampling_margin(distinct) : 1;
        const sp_flow flow = sp_expected_flow(plan, f, cut, route, margin / bands);
        if (route == SP_ROUTE_DISTINCT)
            bytes += home_bytes(plan, table, f, margin * distinct);
        bytes += PER_FEATURE + batch * sizeof(uint32_t) + receivers * (flow.list_bytes + PER_LIST);
        double partials = bands;
        if (route != SP_ROUTE_MASKED)
            bytes += bands * flow.ids * per_bucketized_id;
        else /* one from each other host, and at worst all from the rank's own */
            partials = (double)(cut->hosts - 1 + sp_divide_up(cut->row_bands, cut->hosts));
        if (table->weighted) /* each cell's gradients of them, and where each id went */
            bytes += bands * ((double)cut->column_bands + 1) * flow.ids * sizeof(float);
        if (!pools_in_place)
            bytes += partials * flow.column_bytes * (double)table->columns;
        if (table->pooling == SHARDPLAN_POOL_MEAN)
            bytes += batch * sizeof(float);
        if (table->pooling == SHARDPLAN_POOL_MAX && table->optimizer.type != SHARDPLAN_NO_OPTIMIZER)
            bytes += batch * (double)table->columns * sizeof(uint32_t);
    }
    return with_headroom(bytes);
}

void sp_tables_memory(const shardplan_plan *plan, sp_memory *ranks)
{
    sp_memory everywhere = {0};
    for (int rank = 0; rank < plan->world_size; rank++)
        ranks[rank] = (sp_memory){.buffers = (plan->accumulate > 0 ? 2 : 1) *
                                             (PER_STEP + PER_RANK * (int64_t)plan->world_size)};
    for (size_t t = 0; t < plan->table_count; t++) {
        const sp_table *table = &plan->tables[t];
        if (!table->grid.ranks)
            continue;
        const sp_cut cut = sp_cut_of(plan, &table->grid);
        everywhere.buffers = sp_add(everywhere.buffers, sp_asking_bytes(plan, table, &cut));
        const int64_t shards = cut.replicated ? 1 : sp_grid_shard_count(&table->grid);
        for (int64_t i = 0; i < shards; i++) {
            const sp_shard shard = sp_grid_shard(&table->grid, i);
            const sp_band band = sp_band_at(table, shard.rows);
            sp_memory_add(cut.replicated ? &everywhere : &ranks[shard.rank],
                          sp_shard_memory(plan, table, &cut, &band, shard.columns.size));
        }
    }
    for (int rank = 0; rank < plan->world_size; rank++)
        sp_memory_add(&ranks[rank], everywhere);
}
