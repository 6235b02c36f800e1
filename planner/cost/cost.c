#include "planner/cost/cost.h"

/* Small collectives by which the ranks agree, and learn the sizes of messages. */
enum { ROUTE_AGREEMENTS = 3 };
/* In a matrix of this many caches, half of the misses also miss in the page tables. */
enum { PAGE_TABLE_REACH = 32 };

/* What a shard meets in a step, over its table's features and all who ask. */
typedef struct {
    double lists, ids, hits, bags;
    double whole_ids, whole_bags; /* that were asked, had the rows not been cut */
    double summed_hits;           /* whose gradients come summed, and so are each read once */
} demand;

static bool is_trained(const sp_table *table)
{
    return table->optimizer.type != SHARDPLAN_NO_OPTIMIZER;
}

static double whole_row_bytes(const sp_table *table)
{
    return sp_mean_row_bytes(table->dtype, (double)table->columns);
}

/* A step whose rows and bags fit the cache finds them there from stage to stage. */
static double coldness_of(const sp_model *model)
{
    const shardplan_plan *plan = model->plan;
    double bytes = 0;
    for (size_t f = 0; f < plan->feature_count; f++) {
        const sp_table *table = &plan->tables[plan->feature_tables[f]];
        const double per_column = whole_row_bytes(table) / (double)table->columns;
        const double rows = plan->pooling_factors[f] * per_column;
        const double bags = (model->trains ? 3 : 2) * sizeof(float); /* partial, whole, gradient */
        bytes += (double)plan->batch_size * (double)table->columns * (rows + bags);
    }
    const double fill = SP_MIN(bytes / SP_MAX(model->hardware.cache_bytes, 1), 1);
    return SP_MAX(fill * fill, model->hardware.warm_factor);
}

sp_model sp_model_of(const shardplan_plan *plan, const sp_hardware *hardware)
{
    sp_model model = {.plan = plan, .hardware = *hardware};
    model.trains = plan->dense.layer_count > 0 && plan->optimizer.type != SHARDPLAN_NO_OPTIMIZER;
    for (size_t t = 0; t < plan->table_count; t++)
        model.trains |= is_trained(&plan->tables[t]);
    model.coldness = coldness_of(&model);
    model.hardware.seconds[SP_COPIED_BYTE] *= model.coldness;
    model.hardware.seconds[SP_UPDATED_BYTE] *= model.coldness;
    return model;
}

static sp_route route_of(const sp_model *model, size_t feature, const sp_shape *shape)
{
    return shape->has_route ? shape->route : sp_choose_route(model->plan, feature, &shape->cut);
}

/* A scattered piece of less than a line costs as much as the line. */
static double moved_bytes(const sp_hardware *hardware, double bytes)
{
    return SP_MAX(bytes, hardware->line_bytes);
}

static double walk_seconds(const sp_hardware *hardware, double whole_bytes)
{
    return hardware->seconds[SP_PAGE_WALK] * whole_bytes /
           (whole_bytes + PAGE_TABLE_REACH * hardware->cache_bytes);
}

/* The time of `hits` reads, `row_bytes` wide, of a matrix that is `whole_bytes` large. */
static double read_seconds(const sp_hardware *hardware, double hits, double misses,
                           double whole_bytes, double row_bytes)
{
    const double *unit = hardware->seconds;
    const double bytes = moved_bytes(hardware, row_bytes);
    return hits * (unit[SP_POOLED_ID] + bytes * unit[SP_CACHED_BYTE]) +
           misses * (unit[SP_GATHERED_ROW] + bytes * unit[SP_GATHERED_BYTE] +
                     walk_seconds(hardware, whole_bytes));
}

static void send(const sp_model *model, sp_cost_stage stage, double host_bytes,
                 double network_bytes, sp_cost *cost)
{
    const double *unit = model->hardware.seconds;
    cost->seconds[stage] += host_bytes * unit[SP_HOST_BYTE] + network_bytes * unit[SP_NETWORK_BYTE];
    cost->host_bytes += host_bytes;
    cost->network_bytes += network_bytes;
}

static void send_to_all(const sp_model *model, sp_cost_stage stage, double bytes, sp_cost *cost)
{
    const shardplan_plan *plan = model->plan;
    send(model, stage, (plan->local_size - 1) * bytes,
         (plan->world_size - plan->local_size) * bytes, cost);
}

/* `bands` of the shard's host sum their partial bags before these cross the network. */
static void return_bags(const sp_model *model, sp_cost_stage stage, double bytes, double bands,
                        sp_cost *cost)
{
    const shardplan_plan *plan = model->plan;
    const double far = (plan->world_size - plan->local_size) * bytes;
    const double near = (plan->local_size - 1) * bytes + far * (bands - 1) / bands;
    send(model, stage, near, far / bands, cost);
    if (bands > 1 && stage == SP_COST_SEND_BAGS)
        cost->seconds[SP_COST_SEND_BAGS] +=
            (far + far / bands) * model->hardware.seconds[SP_COPIED_BYTE];
}

/* Adds the lists and partial bags of a shard, and gives what is asked of it. */
static demand answer(const sp_model *model, const sp_table *table, const sp_shape *shape,
                     const sp_band *band, double columns, sp_cost *cost)
{
    const shardplan_plan *plan = model->plan;
    const sp_cut *cut = &shape->cut;
    const double askers = cut->replicated ? 1 : plan->world_size;
    demand asked = {.lists = askers * (double)table->feature_count};
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        const sp_route route = route_of(model, f, shape);
        const sp_flow flow =
            sp_expected_flow(plan, f, cut, route, sp_routed_share(plan, f, route, band));
        const double partial = flow.forward_column_bytes * columns;
        const double bands =
            route == SP_ROUTE_MASKED ? (double)cut->row_bands / (double)cut->hosts : 1;
        if (!cut->replicated || sp_copies_hear_all(table))
            send_to_all(model, SP_COST_SEND_IDS, flow.list_bytes, cost);
        if (!cut->replicated)
            return_bags(model, SP_COST_SEND_BAGS, partial, bands, cost);
        if (!cut->replicated && is_trained(table))
            return_bags(model, SP_COST_SEND_GRADIENTS, flow.column_bytes * columns, bands, cost);
        cost->seconds[SP_COST_POOL] += askers * partial * model->hardware.seconds[SP_COPIED_BYTE];
        asked.ids += askers * flow.ids;
        asked.hits += askers * flow.hits;
        asked.bags += askers * flow.bags;
        asked.summed_hits += route == SP_ROUTE_DISTINCT ? askers * flow.hits : 0;
        asked.whole_ids += askers * (double)plan->batch_size * plan->pooling_factors[f];
        asked.whole_bags += askers * (double)plan->batch_size *
                            (table->pooling == SHARDPLAN_POOL_NONE ? plan->pooling_factors[f] : 1);
    }
    return asked;
}

/* The ranks of a row band tell each other one number per row. */
static void sum_across_columns(const sp_model *model, const sp_shape *shape, sp_cost_stage stage,
                               double rows, sp_cost *cost)
{
    const double hosts = (double)shape->column_hosts;
    const double near = SP_MIN((double)shape->cut.column_bands / hosts, model->plan->local_size);
    const double bytes = rows * sizeof(float);
    send(model, stage, (near - 1) * bytes, (hosts - 1) * near * bytes, cost);
}

/* The time to find one of a table's rows, and to read and write `bytes` of it. */
static double rewrite_seconds(const sp_hardware *hardware, const sp_table *table, double bytes)
{
    const double whole_bytes = (double)table->rows * whole_row_bytes(table);
    return hardware->seconds[SP_UPDATED_ROW] + walk_seconds(hardware, whole_bytes) +
           moved_bytes(hardware, bytes) * hardware->seconds[SP_UPDATED_BYTE];
}

/* Rewrites each of the `named` rows once, with its state. */
static void rewrite_rows(const sp_model *model, const sp_table *table, double named, double columns,
                         sp_cost *cost)
{
    const sp_state_bytes state = sp_state_bytes_of(table->optimizer.type);
    const double bytes = sp_mean_row_bytes(table->dtype, columns) +
                         (columns * (double)state.per_element + (double)state.per_row);
    cost->seconds[SP_COST_UPDATE] += named * rewrite_seconds(&model->hardware, table, bytes);
    cost->updated_bytes += named * bytes;
}

sp_cost sp_shard_cost(const sp_model *model, const sp_table *table, const sp_shape *shape,
                      const sp_band *band, double columns)
{
    const sp_hardware *hardware = &model->hardware;
    const double *unit = hardware->seconds;
    const double rows = (double)table->rows, width = (double)table->columns;
    const double row_bytes = sp_mean_row_bytes(table->dtype, columns);
    const bool is_split = shape->cut.column_bands > 1;
    sp_cost cost = {0};
    const demand asked = answer(model, table, shape, band, columns, &cost);
    const sp_reads reads = sp_expected_reads(table, band, asked.whole_ids,
                                             hardware->cache_bytes / whole_row_bytes(table));
    const double misses = SP_MIN(reads.misses, asked.hits);
    cost.gathered_bytes = asked.hits * row_bytes;
    cost.seconds[SP_COST_POOL] +=
        asked.lists * unit[SP_LIST] + asked.bags * unit[SP_BAG] +
        (asked.ids - asked.hits) * unit[SP_POOLED_ID] +
        read_seconds(hardware, asked.hits, misses, rows * whole_row_bytes(table), row_bytes);
    if (sp_is_dynamic(table)) /* a bucket, and then an entry */
        cost.seconds[SP_COST_POOL] += 2 * read_seconds(hardware, asked.hits, misses, rows * 16, 16);

    /* Every copy of a replicated table changes the rows that any rank named. */
    const double copies = shape->cut.replicated ? model->plan->world_size : 1;
    const double named =
        copies > 1 ? sp_distinct_ids(table, band, copies * asked.whole_ids) : reads.distinct;
    const double row_sums = SP_MIN(asked.ids, (double)band->rows);
    if (table->max_norm > 0) {
        cost.seconds[SP_COST_POOL] += copies * asked.ids * unit[SP_SORTED_ID] +
                                      named * rewrite_seconds(hardware, table, row_bytes);
        if (is_split)
            sum_across_columns(model, shape, SP_COST_POOL, row_sums, &cost);
    }
    if (!is_trained(table))
        return cost;
    const bool two_passes = is_split && sp_optimizer_kinds[table->optimizer.type].needs_whole_rows;
    const double bags = SP_MAX(asked.whole_bags, 1);
    const sp_reads gradients =
        sp_uniform_reads(bags, asked.whole_ids, hardware->cache_bytes / (width * sizeof(float)));
    const double gradient_misses =
        SP_MIN(band->share * gradients.misses, asked.hits - asked.summed_hits) + asked.summed_hits;
    const double gradient_reads =
        model->coldness * read_seconds(hardware, asked.hits, gradient_misses,
                                       bags * width * sizeof(float), columns * sizeof(float));
    cost.seconds[SP_COST_UPDATE] = asked.lists * unit[SP_LIST] + asked.ids * unit[SP_SORTED_ID] +
                                   (two_passes ? 2 : 1) * gradient_reads;
    rewrite_rows(model, table, named, columns, &cost);
    if (two_passes)
        sum_across_columns(model, shape, SP_COST_UPDATE, row_sums, &cost);
    return cost;
}

/* The dense gradient is zeroed and filled, summed piece by piece, gathered again and scanned. */
static void all_reduce(const sp_model *model, const sp_table *table, sp_cost *cost)
{
    const double bytes = (double)table->rows * ((double)table->columns + 1) * sizeof(float);
    send_to_all(model, SP_COST_ALL_REDUCE, 2 * bytes / model->plan->world_size, cost);
    cost->seconds[SP_COST_ALL_REDUCE] += 4 * bytes * model->hardware.seconds[SP_COPIED_BYTE];
    cost->extras |= SP_ALL_REDUCES;
}

/* Adds the time to turn one feature's partial bags into its output. */
static void combine(const sp_model *model, const sp_table *table, const sp_cut *cut, sp_route route,
                    const sp_flow *flow, double bags, sp_cost *cost)
{
    const shardplan_plan *plan = model->plan;
    const sp_hardware *hardware = &model->hardware;
    const double *unit = hardware->seconds;
    const double at_home = (double)plan->local_size / plan->world_size;
    const double width = (double)table->columns, pieces = (double)cut->column_bands;
    double partials = (double)cut->row_bands;
    if (route == SP_ROUTE_MASKED)
        partials = at_home * partials + (1 - at_home) * (double)cut->hosts;
    const double reads = partials * (flow->forward_column_bytes * width * unit[SP_COPIED_BYTE] +
                                     flow->bags * pieces * unit[SP_BAG]);
    const double copies = bags * width * sizeof(float) * unit[SP_COPIED_BYTE];
    /* To write part of a line, memory must read it first. */
    const double rewrites = width * sizeof(float) < pieces * hardware->line_bytes
                                ? bags * pieces * hardware->line_bytes * unit[SP_UPDATED_BYTE]
                                : 0;
    /* An owner pools uncut rows straight into its own output. */
    const double own = cut->row_bands == 1 ? 1.0 / plan->world_size : 0;
    cost->seconds[SP_COST_POOL] += own * rewrites;
    cost->seconds[SP_COST_COMBINE] += (1 - own) * (reads + copies + rewrites);
}

/* On the distinct route, each id reads one of the rows that came back, or adds to its gradient. */
static double home_seconds(const sp_model *model, const sp_table *table, double ids, double bags,
                           double distinct)
{
    const sp_hardware *hardware = &model->hardware;
    const double row_bytes = (double)table->columns * sizeof(float);
    return read_seconds(hardware, ids, 0, distinct * row_bytes, row_bytes) +
           bags * hardware->seconds[SP_BAG] +
           (bags + distinct) * row_bytes * hardware->seconds[SP_COPIED_BYTE];
}

sp_cost sp_common_cost(const sp_model *model, const sp_table *table, const sp_shape *shape)
{
    const shardplan_plan *plan = model->plan;
    const double *unit = model->hardware.seconds;
    const sp_cut *cut = &shape->cut;
    const double bands = (double)cut->row_bands, shards = bands * (double)cut->column_bands;
    sp_cost cost = {0};
    double sorted_at_home = 0;
    if (cut->replicated) {
        const sp_band whole = sp_typical_band(table, 1);
        cost = sp_shard_cost(model, table, shape, &whole, (double)table->columns);
        if (is_trained(table))
            all_reduce(model, table, &cost);
    }
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        const sp_route route = route_of(model, f, shape);
        const sp_flow flow = sp_expected_flow(plan, f, cut, route, 1 / bands);
        const double ids = (double)plan->batch_size * plan->pooling_factors[f];
        const double bags = table->pooling == SHARDPLAN_POOL_NONE ? ids : (double)plan->batch_size;
        cost.seconds[SP_COST_ROUTE] +=
            ids * unit[SP_CHECKED_ID] +
            (route != SP_ROUTE_MASKED ? ids * unit[SP_BUCKETIZED_ID] : 0) +
            shards * (unit[SP_LIST] + flow.list_bytes * unit[SP_COPIED_BYTE]);
        const double distinct = ids * plan->distinct_parts[f];
        if (!cut->replicated)
            combine(model, table, cut, route, &flow, route == SP_ROUTE_DISTINCT ? distinct : bags,
                    &cost);
        if (route == SP_ROUTE_DISTINCT) {
            cost.seconds[SP_COST_ROUTE] +=
                distinct * (unit[SP_CHECKED_ID] + unit[SP_BUCKETIZED_ID]);
            cost.seconds[SP_COST_COMBINE] += home_seconds(model, table, ids, bags, distinct);
            sorted_at_home += ids;
        }
        if (route == SP_ROUTE_MASKED && cut->hosts < cut->row_bands &&
            plan->local_size < plan->world_size)
            cost.extras |= SP_RELAYS;
    }
    if (cut->column_bands > 1 && sp_needs_whole_rows(table))
        cost.extras |= SP_SUMS_ROWS;
    if (is_trained(table))
        cost.seconds[SP_COST_SPREAD] =
            cost.seconds[SP_COST_COMBINE] + sorted_at_home * unit[SP_SORTED_ID];
    return cost;
}

/* A collective takes one latency for each doubling of the ranks. */
double sp_latency_seconds(const double *unit, int ranks, int near)
{
    double seconds = 0;
    for (int reached = 1; reached < ranks; reached *= 2)
        seconds += unit[reached < near ? SP_HOST_LATENCY : SP_NETWORK_LATENCY];
    return seconds;
}

sp_cost sp_fixed_cost(const sp_model *model, unsigned extras)
{
    const double collective = sp_latency_seconds(model->hardware.seconds, model->plan->world_size,
                                                 model->plan->local_size);
    const double launch = model->hardware.seconds[SP_LAUNCH], round = launch + collective;
    const double relay = extras & SP_RELAYS ? round : 0;
    sp_cost cost = {.seconds[SP_COST_DENSE_FORWARD] = model->dense_seconds[0],
                    .seconds[SP_COST_DENSE_BACKWARD] = model->dense_seconds[1]};
    if (model->plan->table_count == 0)
        return cost;
    cost.seconds[SP_COST_ROUTE] = launch + ROUTE_AGREEMENTS * collective;
    cost.seconds[SP_COST_SEND_IDS] = collective;
    cost.seconds[SP_COST_POOL] = round;
    cost.seconds[SP_COST_SEND_BAGS] = collective + relay;
    cost.seconds[SP_COST_COMBINE] = launch;
    if (model->trains) {
        cost.seconds[SP_COST_SPREAD] = round;
        cost.seconds[SP_COST_SEND_GRADIENTS] = collective + relay;
        cost.seconds[SP_COST_UPDATE] = launch;
        cost.seconds[SP_COST_ALL_REDUCE] = extras & SP_ALL_REDUCES ? 2 * round : 0;
    }
    if (extras & SP_SUMS_ROWS)
        cost.seconds[model->trains ? SP_COST_UPDATE : SP_COST_POOL] += round;
    return cost;
}

void sp_cost_add(sp_cost *sum, const sp_cost *more, double times)
{
    for (int stage = 0; stage < SP_STAGES; stage++)
        sum->seconds[stage] += times * more->seconds[stage];
    sum->gathered_bytes += times * more->gathered_bytes;
    sum->updated_bytes += times * more->updated_bytes;
    sum->host_bytes += times * more->host_bytes;
    sum->network_bytes += times * more->network_bytes;
    sum->extras |= more->extras;
}

double sp_cost_seconds(const sp_cost *cost)
{
    double seconds = 0;
    for (int stage = 0; stage < SP_STAGES; stage++)
        seconds += cost->seconds[stage];
    return seconds;
}

const char *sp_cost_stage_name(sp_cost_stage stage)
{
    static const char *const names[SP_STAGES] = {
        [SP_COST_ROUTE] = "route",
        [SP_COST_SEND_IDS] = "exchange_ids",
        [SP_COST_POOL] = "pool",
        [SP_COST_SEND_BAGS] = "exchange_bags",
        [SP_COST_COMBINE] = "combine",
        [SP_COST_SPREAD] = "spread",
        [SP_COST_SEND_GRADIENTS] = "exchange_gradients",
        [SP_COST_UPDATE] = "update",
        [SP_COST_ALL_REDUCE] = "all_reduce",
        [SP_COST_DENSE_FORWARD] = "dense_forward",
        [SP_COST_DENSE_BACKWARD] = "dense_backward",
    };
    return names[stage];
}

size_t sp_list_stages(const sp_model *model, sp_cost_stage stages[SP_STAGES])
{
    static const sp_cost_stage order[SP_STAGES] = {
        SP_COST_ROUTE,          SP_COST_SEND_IDS,      SP_COST_POOL,           SP_COST_SEND_BAGS,
        SP_COST_COMBINE,        SP_COST_DENSE_FORWARD, SP_COST_DENSE_BACKWARD, SP_COST_SPREAD,
        SP_COST_SEND_GRADIENTS, SP_COST_UPDATE,        SP_COST_ALL_REDUCE,
    };
    size_t count = 0;
    for (size_t i = 0; i < SP_STAGES && (model->trains || order[i] != SP_COST_DENSE_BACKWARD);
         i++) {
        if (order[i] < SP_COST_DENSE_FORWARD || model->plan->dense.layer_count > 0)
            stages[count++] = order[i];
    }
    return count;
}
