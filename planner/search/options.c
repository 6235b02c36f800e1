/* The ways to cut each auto table that are worth trying. */
#include "planner/search/state.h"

#include "base/alloc.h"
#include "planner/plan/memory.h"

#include <math.h>

enum {
    MAX_OPTIONS = 256,
    /* Among many tables, one is cut only a few times finer than it must be. */
    SHARDS_FOR_BALANCE = 1 << 18,
    FINER_THAN_TIME = 4,
    FINER_THAN_MEMORY = 64,
};

typedef struct {
    const sp_model *model;
    const sp_table *table;
    sp_option options[MAX_OPTIONS];
    size_t count;
} option_list;

double sp_cut_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut)
{
    const double common = plan->world_size * sp_common_bytes(plan, table, cut);
    if (cut->replicated)
        return common;
    const double cells = (double)(cut->row_bands * cut->column_bands);
    const sp_band band = sp_band_of_rows(table, table->rows / cut->row_bands);
    const sp_memory least =
        sp_shard_memory(plan, table, cut, &band, table->columns / cut->column_bands);
    return common + SP_MAX(cells * (double)sp_memory_total(least),
                           cells * (double)least.buffers + sp_table_bytes(table));
}

double sp_smallest_piece(const shardplan_plan *plan, const sp_table *table, shardplan_sharding type,
                         double *count)
{
    const int local = plan->local_size;
    int64_t rows = table->rows, columns = table->columns;
    if (type == SHARDPLAN_ROW_WISE)
        rows = 1;
    if (type == SHARDPLAN_TABLE_ROW_WISE || type == SHARDPLAN_GRID)
        rows = sp_divide_up(rows, local);
    if (type == SHARDPLAN_COLUMN_WISE || type == SHARDPLAN_GRID)
        columns = 1;
    if (type == SHARDPLAN_TABLE_COLUMN_WISE)
        columns = sp_divide_up(columns, local);
    *count =
        floor((double)table->rows / (double)rows) * floor((double)table->columns / (double)columns);
    const sp_memory piece = sp_storage_memory(table->dtype, table->optimizer.type, rows, columns);
    /* Columns on one rank share their row-wise state. */
    const int64_t shared =
        columns == 1 ? rows * sp_state_bytes_of(table->optimizer.type).per_row : 0;
    return (double)(sp_memory_total(piece) - shared);
}

/* 1 to 8, then 12, 16, 24, 32 and so on, and `most` itself. */
static int64_t next_count(int64_t count, int64_t most)
{
    const bool is_power = (count & (count - 1)) == 0;
    const int64_t next = count < SP_EVERY_COUNT ? count + 1 : count + count / (is_power ? 2 : 3);
    return count < most ? SP_MIN(next, most) : most + 1;
}

static int64_t filled_chunks(int64_t size, int64_t pieces)
{
    return sp_divide_up(size, sp_divide_up(size, pieces));
}

static sp_shape expected_shape(const shardplan_plan *plan, const sp_option *option,
                               int64_t row_bands, int64_t column_bands)
{
    /* Ranks taken from anywhere tend to lie on different hosts. */
    const int64_t all_hosts = plan->world_size / plan->local_size;
    const int64_t hosts = option->hosts ? SP_MIN(option->hosts, all_hosts) : all_hosts;
    const bool replicated = option->type == SHARDPLAN_DATA_PARALLEL && plan->world_size > 1;
    return (sp_shape){
        .cut = {.replicated = replicated,
                .row_bands = row_bands,
                .column_bands = column_bands,
                .hosts = option->type == SHARDPLAN_GRID ? 1 : SP_MIN(hosts, row_bands)},
        .column_hosts = SP_MIN(hosts, column_bands)};
}

sp_option sp_price_option(const sp_model *model, const sp_table *table, shardplan_sharding type,
                          int64_t hosts, int64_t ranks)
{
    const shardplan_plan *plan = model->plan;
    sp_option option = {type, (int)hosts, (int)ranks, .shards = SP_MAX(hosts, 1) * ranks};
    int64_t row_bands = 1, column_bands = 1;
    if (type == SHARDPLAN_ROW_WISE)
        row_bands = option.shards;
    else if (type == SHARDPLAN_COLUMN_WISE)
        column_bands = option.shards;
    else if (type == SHARDPLAN_TABLE_COLUMN_WISE)
        column_bands = filled_chunks(table->columns, ranks);
    else if (type == SHARDPLAN_TABLE_ROW_WISE || type == SHARDPLAN_GRID)
        row_bands = filled_chunks(table->rows, ranks);
    if (type == SHARDPLAN_GRID)
        column_bands = hosts;
    option.shape = expected_shape(plan, &option, row_bands, column_bands);

    const sp_cost common = sp_common_cost(model, table, &option.shape);
    option.extras = common.extras;
    option.seconds = sp_cost_seconds(&common);
    option.common_bytes = sp_common_bytes(plan, table, &option.shape.cut);
    option.bytes = sp_cut_bytes(plan, table, &option.shape.cut);
    if (!option.shape.cut.replicated) {
        const double cells = (double)(row_bands * column_bands);
        const sp_band mean = sp_typical_band(table, 1 / (double)row_bands);
        const sp_band first = sp_band_of_rows(table, sp_divide_up(table->rows, row_bands));
        const sp_cost cost = sp_shard_cost(model, table, &option.shape, &mean,
                                           (double)table->columns / (double)column_bands);
        option.cell = sp_price_cell(model, table, &option.shape, &first,
                                    sp_divide_up(table->columns, column_bands));
        option.seconds += cells * sp_cost_seconds(&cost) / plan->world_size;
    }
    return option;
}

static void offer(option_list *list, shardplan_sharding type, int64_t hosts, int64_t ranks)
{
    if (sp_allows(list->table, type))
        list->options[list->count++] =
            sp_price_option(list->model, list->table, type, hosts, ranks);
}

/* Cuts one way into at most `most` pieces: on any ranks, within one host, or over whole hosts. */
static void offer_cuts(option_list *list, shardplan_sharding type, int64_t most)
{
    const shardplan_plan *plan = list->model->plan;
    const int64_t local = plan->local_size;
    const int64_t least = sp_allows(list->table, SHARDPLAN_TABLE_WISE) ? 2 : 1;
    for (int64_t pieces = least; pieces <= most; pieces = next_count(pieces, most))
        offer(list, type, 0, pieces);
    if (local == plan->world_size || local == 1)
        return;
    const int64_t within = SP_MIN(most, local), hosts = SP_MIN(most, plan->world_size - 1) / local;
    for (int64_t pieces = 2; pieces <= within; pieces = next_count(pieces, within))
        offer(list, type, 1, pieces);
    for (int64_t count = 2; count <= hosts; count = next_count(count, hosts))
        offer(list, type, count, local);
}

/* In the order in which equals are preferred. */
static void offer_all(option_list *list, int64_t most_pieces)
{
    const shardplan_plan *plan = list->model->plan;
    const sp_table *table = list->table;
    const int64_t local = plan->local_size, most = SP_MIN(most_pieces, plan->world_size);
    list->count = 0;
    offer(list, SHARDPLAN_TABLE_WISE, 0, 1);
    offer(list, SHARDPLAN_DATA_PARALLEL, 0, plan->world_size);
    offer(list, SHARDPLAN_TABLE_ROW_WISE, 1, local);
    offer(list, SHARDPLAN_TABLE_COLUMN_WISE, 1, local);
    offer_cuts(list, SHARDPLAN_ROW_WISE, SP_MIN(most, table->rows));
    offer_cuts(list, SHARDPLAN_COLUMN_WISE, SP_MIN(most, table->columns));
    /* Naming hosts more than once is a grid's only way to be uneven, and row cuts do that better.
     */
    const int64_t reach = sp_allows(table, SHARDPLAN_ROW_WISE) ? most : SP_MOST_HOST_REPEATS * most;
    const int64_t bands = SP_MIN(SP_MAX(reach / local, 1), table->columns);
    int64_t offered = sp_allows(table, SHARDPLAN_TABLE_ROW_WISE);
    for (int64_t count = 1; count <= bands; count = next_count(count, bands)) {
        if (filled_chunks(table->columns, count) > offered) {
            offered = filled_chunks(table->columns, count);
            offer(list, SHARDPLAN_GRID, offered, local);
        }
    }
}

/* An insertion sort, as it keeps the order of equals. */
static void sort_by_time(option_list *list)
{
    for (size_t i = 1; i < list->count; i++) {
        const sp_option option = list->options[i];
        size_t j = i;
        for (; j > 0 && list->options[j - 1].seconds > option.seconds; j--)
            list->options[j] = list->options[j - 1];
        list->options[j] = option;
    }
}

static void summarize(sp_item *item, option_list *list)
{
    sort_by_time(list);
    item->least_bytes = item->least_common_bytes = INFINITY;
    item->least_shards = INT64_MAX;
    for (const sp_option *option = list->options; option < list->options + list->count; option++) {
        item->least_bytes = SP_MIN(item->least_bytes, option->bytes);
        item->least_common_bytes = SP_MIN(item->least_common_bytes, option->common_bytes);
        item->least_shards = SP_MIN(item->least_shards, option->shards);
    }
}

/* The item's part of the work, if it is not replicated. */
static double shard_seconds(const option_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        if (!list->options[i].shape.cut.replicated)
            return list->options[i].seconds;
    }
    return 0;
}

/* A first look at every item's coarsest options, for the totals that tell how finely to cut. */
static void measure_items(sp_search *search, option_list *list)
{
    const int world_size = search->plan->world_size;
    const sp_balance pinned = sp_tally_balance(&search->tally);
    double bytes = 0, room = 0;
    search->least_seconds = pinned.step_seconds;
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
        search->least_seconds += pinned.mean[stage] - pinned.peak[stage];
    for (sp_item *item = search->items; item < search->items + search->count; item++) {
        list->table = item->table;
        offer_all(list, 1);
        summarize(item, list);
        search->least_seconds += list->options[0].seconds;
        bytes += item->least_bytes;
    }
    for (int rank = 0; rank < world_size; rank++)
        room += SP_MAX(sp_free_bytes(&search->tally, rank), 1);
    search->mean_room = (search->tally.has_limits ? room : bytes) / world_size;
    search->spare_bytes = SP_MAX(search->mean_room - bytes / world_size, 0);
}

bool sp_list_options(sp_search *search)
{
    option_list *list = SP_NEW(option_list, 1);
    if (!list)
        return false;
    list->model = search->tally.model;
    measure_items(search, list);
    const double world_size = search->plan->world_size;
    bool done = true;
    for (sp_item *item = search->items; done && item < search->items + search->count; item++) {
        list->table = item->table;
        offer_all(list, 1);
        const double by_time = world_size * shard_seconds(list) / search->least_seconds;
        const double by_memory = item->least_bytes / search->mean_room;
        const double pieces = SHARDS_FOR_BALANCE / (double)search->count +
                              FINER_THAN_TIME * by_time + FINER_THAN_MEMORY * by_memory;
        offer_all(list, (int64_t)SP_MIN(pieces, world_size));
        summarize(item, list);
        item->is_rigid = !sp_allows(item->table, SHARDPLAN_ROW_WISE) ||
                         (double)item->table->rows < FINER_THAN_MEMORY * by_memory;
        item->options = sp_duplicate(list->options, list->count, sizeof *item->options);
        item->option_count = list->count;
        done = item->options != NULL;
    }
    free(list);
    return done;
}
