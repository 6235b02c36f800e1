#include "runtime/layout.h"

#include "base/alloc.h"
#include "base/arena.h"
#include "runtime/shards.h"

/* A dynamic table's ids travel whole. */
static int64_t longest_band(const sp_table *table)
{
    return sp_is_dynamic(table) ? table->rows : SP_MAX_BAND_ROWS;
}

/* Counts the bands that are left once empty ones are dropped and long ones cut. */
static uint32_t count_bands(const int64_t *cuts, int64_t bands, int64_t longest)
{
    int64_t count = 0;
    for (int64_t band = 0; band < bands; band++)
        count += sp_divide_up(cuts[band + 1] - cuts[band], longest);
    return (uint32_t)count;
}

static void write_cuts(const int64_t *cuts, int64_t bands, int64_t longest, int64_t *out)
{
    for (int64_t band = 0; band < bands; band++) {
        for (int64_t start = cuts[band]; start < cuts[band + 1]; start += longest)
            *out++ = start;
    }
    *out = cuts[bands];
}

static void size_table(const shardplan_runtime *runtime, size_t index, sp_table_layout *out)
{
    const sp_table *table = &runtime->plan->tables[index];
    const sp_parameter_state *state = &runtime->states[index];
    const int ranks = runtime->plan->world_size;
    const bool replicated = table->grid.copies > 1;
    const bool hears_all = !replicated || sp_copies_hear_all(table);
    const int64_t longest = longest_band(table);
    *out = (sp_table_layout){
        .table = table,
        .replicated = replicated,
        .bands = count_bands(table->grid.row_cuts, table->grid.row_bands, longest),
        .columns = count_bands(table->grid.column_cuts, table->grid.column_bands, table->columns),
        .first_asker = replicated ? runtime->rank : 0,
        .askers = replicated ? 1 : ranks,
        .first_sender = hears_all ? 0 : runtime->rank,
        .senders = hears_all ? ranks : 1};
    for (size_t s = state->first_shard; s < state->first_shard + state->shard_count; s++)
        out->cell_count += (uint32_t)sp_divide_up(runtime->shards[s].rows.size, longest);
}

/* Only the first receiver set's `ranks` is set, to the room for all of them. */
static void take_arrays(sp_table_layout *table, sp_arena *arena)
{
    const size_t cells = (size_t)table->bands * table->columns;
    const size_t listed = table->replicated ? (size_t)table->senders : 2 * cells;
    table->row_cuts = sp_arena_take(arena, (table->bands + 1) * sizeof(int64_t), 8);
    table->column_cuts = sp_arena_take(arena, (table->columns + 1) * sizeof(int64_t), 8);
    table->owners = sp_arena_take(arena, cells * sizeof(sp_owner), 8);
    table->receivers = sp_arena_take(arena, (table->bands + 1) * sizeof(sp_rank_set), 8);
    table->cells = sp_arena_take(arena, table->cell_count * sizeof(sp_local_cell), 8);
    table->held_bands = sp_arena_take(arena, table->cell_count * sizeof(uint32_t), 8);
    int *ranks = sp_arena_take(arena, listed * sizeof(int), 8);
    if (table->receivers)
        table->receivers[0].ranks = ranks;
}

static void find_owners(const shardplan_runtime *runtime, size_t index, sp_table_layout *out)
{
    const sp_grid *grid = &out->table->grid;
    size_t stored = runtime->states[index].first_shard;
    sp_local_cell *cell = out->cells;
    sp_owner *owner = out->owners;
    uint32_t band = 0, column = 0;
    const int64_t longest = longest_band(out->table);
    for (int64_t i = 0; i < grid->row_bands * grid->column_bands; i++) {
        const sp_shard shard = sp_grid_shard(grid, i);
        const int rank = out->replicated ? runtime->rank : shard.rank;
        if (shard.rows.size == 0 || shard.columns.size == 0)
            continue;
        for (int64_t first = 0; first < shard.rows.size; first += longest) {
            const sp_range rows = {shard.rows.offset + first,
                                   SP_MIN(longest, shard.rows.size - first)};
            if (rank == runtime->rank)
                *cell++ = (sp_local_cell){
                    .cell = sp_shard_cell(runtime, &runtime->shards[stored], first, rows.size),
                    .band = band,
                    .column = column,
                    .padding = sp_row_within(sp_padding_row(out->table), rows)};
            (owner++)->rank = rank;
            if (++band == out->bands) {
                band = 0;
                column++;
            }
        }
        stored += rank == runtime->rank;
    }
}

/* `tally` has a zero for each rank, before and after. */
static void count_neighbours(sp_table_layout *table, int local_size, int *tally)
{
    for (uint32_t column = 0; column < table->columns; column++) {
        sp_owner *owners = &table->owners[(size_t)column * table->bands];
        for (uint32_t band = 0; band < table->bands; band++)
            owners[band].neighbour_index = tally[owners[band].rank / local_size]++;
        for (uint32_t band = 0; band < table->bands; band++)
            owners[band].neighbours = tally[owners[band].rank / local_size];
        for (uint32_t band = 0; band < table->bands; band++)
            tally[owners[band].rank / local_size] = 0;
    }
}

static void collect_ranks(const sp_table_layout *table, sp_range bands, sp_rank_set *set,
                          int *tally)
{
    for (uint32_t column = 0; column < table->columns; column++) {
        for (int64_t band = bands.offset; band < bands.offset + bands.size; band++) {
            const int rank = sp_owner_of(table, (uint32_t)band, column)->rank;
            if (tally[rank]++ == 0)
                set->ranks[set->count++] = rank;
        }
    }
    for (int i = 0; i < set->count; i++)
        tally[set->ranks[i]] = 0;
}

static void find_receivers(sp_table_layout *table, int *tally)
{
    int *ranks = table->receivers[0].ranks;
    for (int i = 0; table->replicated && i < table->senders; i++)
        ranks[i] = table->first_sender + i;
    for (uint32_t band = 0; band <= table->bands; band++) {
        sp_rank_set *set = &table->receivers[band];
        *set = (sp_rank_set){.ranks = ranks, .count = table->replicated ? table->senders : 0};
        if (table->replicated)
            continue;
        collect_ranks(table, band < table->bands ? (sp_range){band, 1} : (sp_range){0, band}, set,
                      tally);
        ranks += set->count;
    }
}

static int compare_bands(const void *a, const void *b)
{
    const uint32_t left = *(const uint32_t *)a, right = *(const uint32_t *)b;
    return (left > right) - (left < right);
}

static void find_held_bands(sp_table_layout *table)
{
    uint32_t *held = table->held_bands;
    for (uint32_t i = 0; i < table->cell_count; i++)
        held[i] = table->cells[i].band;
    qsort(held, table->cell_count, sizeof *held, compare_bands);
    for (uint32_t i = 0; i < table->cell_count; i++) {
        if (i == 0 || held[i] != held[table->held_band_count - 1])
            held[table->held_band_count++] = held[i];
    }
    for (sp_local_cell *cell = table->cells; cell < table->cells + table->cell_count; cell++) {
        const uint32_t *found =
            bsearch(&cell->band, held, table->held_band_count, sizeof *held, compare_bands);
        cell->held_band = (uint32_t)(found - held);
    }
}

static void lay_out_features(const shardplan_plan *plan, sp_layout *layout, sp_table_layout *table)
{
    const sp_cut cut = sp_cut_of(plan, &table->table->grid);
    const size_t first = table->table->first_feature, count = table->table->feature_count;
    for (size_t f = first; f < first + count; f++) {
        const sp_route route = sp_choose_route(plan, f, &cut);
        const bool bucketized = route != SP_ROUTE_MASKED, distinct = route == SP_ROUTE_DISTINCT;
        sp_feature_layout *feature = &layout->features[f];
        *feature = (sp_feature_layout){
            .table = table,
            .bucketized = bucketized,
            .distinct = distinct,
            .job = distinct ? layout->jobs++ : f,
            .pooling = distinct ? SHARDPLAN_POOL_NONE : table->table->pooling,
            .lists = bucketized ? table->bands : 1,
            .first_list = (uint32_t)layout->lists,
            .inboxes = bucketized ? table->held_band_count : table->cell_count > 0,
            .first_received = layout->received_lists};
        layout->lists += feature->lists;
        layout->received_lists += feature->inboxes * (size_t)table->senders;
    }
    table->first_lookup = layout->lookups;
    layout->lookups += table->cell_count * count * (size_t)table->askers;
    layout->renorms |= table->table->max_norm > 0;
    layout->trains |= sp_table_trains(table->table) || table->table->frozen;
    layout->has_stores |= sp_is_dynamic(table->table);
    layout->admits |= sp_is_dynamic(table->table) && sp_table_trains(table->table);
    layout->narrows |= !sp_table_trains(table->table) || table->table->dtype != SHARDPLAN_FP32;
}

static bool may_bucketize(const sp_table_layout *table)
{
    return table->bands > 1 || table->table->id_profile;
}

static shardplan_status upload_cuts(shardplan_runtime *runtime, sp_layout *layout,
                                    shardplan_error **error)
{
    const sp_table_layout *end = layout->tables + runtime->plan->table_count;
    size_t count = 0;
    for (const sp_table_layout *table = layout->tables; table < end; table++)
        count += may_bucketize(table) ? table->bands + 1 : 0;
    shardplan_status status =
        sp_buffer_create(&runtime->budget, &layout->device_cuts, (int64_t)(count * sizeof(int64_t)),
                         "row cuts", error);
    int64_t *next = layout->device_cuts.data;
    for (sp_table_layout *table = layout->tables; table < end && status == SHARDPLAN_OK; table++) {
        if (!may_bucketize(table))
            continue;
        table->device_row_cuts = next;
        status = shardplan_runtime_upload(runtime, next, table->row_cuts,
                                          (table->bands + 1) * sizeof *next, error);
        next += table->bands + 1;
    }
    return status;
}

static shardplan_status allocate(shardplan_runtime *runtime, sp_layout *layout,
                                 shardplan_error **error)
{
    const shardplan_plan *plan = runtime->plan;
    layout->tables = SP_NEW(sp_table_layout, plan->table_count);
    layout->features = SP_NEW(sp_feature_layout, plan->feature_count);
    if (!layout->tables || !layout->features)
        return sp_out_of_memory(error, "the layout of the tables");
    sp_arena arena = {0};
    for (size_t t = 0; t < plan->table_count; t++) {
        size_table(runtime, t, &layout->tables[t]);
        take_arrays(&layout->tables[t], &arena);
    }
    const shardplan_status status =
        sp_budget_charge(&runtime->budget, (int64_t)arena.used, "the layout of the tables", error);
    if (status != SHARDPLAN_OK)
        return status;
    layout->charged_bytes = (int64_t)arena.used;
    layout->memory = sp_alloc(arena.used, 1);
    return layout->memory ? SHARDPLAN_OK : sp_out_of_memory(error, "the layout of the tables");
}

shardplan_status sp_layout_create(shardplan_runtime *runtime, sp_layout **out,
                                  shardplan_error **error)
{
    const shardplan_plan *plan = runtime->plan;
    sp_layout *layout = SP_NEW(sp_layout, 1);
    int *tally = SP_NEW(int, plan->world_size);
    shardplan_status status = layout && tally ? allocate(runtime, layout, error)
                                              : sp_out_of_memory(error, "the layout of the tables");
    if (status != SHARDPLAN_OK)
        goto done;

    sp_arena arena = {.base = layout->memory};
    layout->jobs = plan->feature_count;
    for (size_t t = 0; t < plan->table_count; t++) {
        sp_table_layout *table = &layout->tables[t];
        const sp_grid *grid = &table->table->grid;
        take_arrays(table, &arena);
        write_cuts(grid->row_cuts, grid->row_bands, longest_band(table->table), table->row_cuts);
        write_cuts(grid->column_cuts, grid->column_bands, table->table->columns,
                   table->column_cuts);
        find_owners(runtime, t, table);
        count_neighbours(table, plan->local_size, tally);
        find_receivers(table, tally);
        find_held_bands(table);
        lay_out_features(plan, layout, table);
    }
    status = upload_cuts(runtime, layout, error);
done:
    free(tally);
    if (status == SHARDPLAN_OK)
        *out = layout;
    else
        sp_layout_destroy(runtime, layout);
    return status;
}

void sp_layout_destroy(shardplan_runtime *runtime, sp_layout *layout)
{
    if (!layout)
        return;
    sp_buffer_release(&runtime->budget, &layout->device_cuts);
    sp_budget_refund(&runtime->budget, layout->charged_bytes);
    free(layout->memory);
    free(layout->features);
    free(layout->tables);
    free(layout);
}
