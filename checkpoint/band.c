#include "checkpoint/band.h"

#include "base/alloc.h"
#include "runtime/store.h"

typedef struct {
    sp_bands *bands;
    void (*visit)(const sp_file_band *band, void *context);
    void *context;
    size_t index;
    const sp_checkpoint_tensor *tensor;
    const sp_grid *grid;
    int64_t columns;                            /* of the parameter */
    const sp_stored_shard *shards, *shards_end; /* this rank's, of the parameter, by index */
} walk;

bool sp_bands_create(sp_bands *bands, const shardplan_runtime *runtime,
                     const sp_checkpoint_contents *contents, bool saving)
{
    int64_t most_cells = 1;
    for (size_t p = 0; p < runtime->parameter_count; p++)
        most_cells = SP_MAX(most_cells, runtime->parameters[p].grid.column_bands);
    *bands = (sp_bands){.runtime = runtime,
                        .contents = contents,
                        .saving = saving,
                        .cells = SP_NEW(sp_band_cell, most_cells),
                        .members = SP_NEW(int, most_cells),
                        .cells_on_rank = SP_NEW(int64_t, runtime->plan->world_size)};
    return bands->cells && bands->members && bands->cells_on_rank;
}

void sp_bands_destroy(sp_bands *bands)
{
    free(bands->cells);
    free(bands->members);
    free(bands->cells_on_rank);
}

static char *data_of(const sp_stored_shard *shard, sp_part part)
{
    if (part >= SP_IDS)
        return shard->store->entries.data;
    return part == SP_WEIGHTS ? shard->weights : (char *)shard->state[part - SP_STATE];
}

/* With one number per row, each cell has the whole row. */
static bool is_shared(const walk *at)
{
    return at->tensor->axes == 2 && at->shards->columns.size < at->columns;
}

static const sp_shard_selection *selection_of(const walk *at, const sp_stored_shard *shard)
{
    const sp_selection *selection = at->bands->contents->selection;
    const size_t index = (size_t)(shard - at->bands->runtime->shards);
    return selection && index < selection->shard_count && (shard->store || selection->changes_only)
               ? &selection->shards[index]
               : NULL;
}

static void visit_moving_rows(const walk *at, sp_file_band *band)
{
    for (const sp_band_cell *cell = band->cells; cell < band->cells + band->cell_count; cell++) {
        const sp_shard_selection *own = cell->selected;
        band->is_selected |= own != NULL;
        if (own)
            band->rows = own->rows ? (sp_range){own->before.changed, own->own.changed}
                                   : (sp_range){own->before.held, own->own.held};
    }
    band->rows.size = SP_MIN(band->rows.size, at->tensor->rows - band->rows.offset);
    if (band->rows.size > 0)
        at->visit(band, at->context);
}

static void visit_own_shard(const walk *at, const sp_stored_shard *shard)
{
    const bool first_copy = shard->index < at->grid->row_bands * at->grid->column_bands;
    const bool is_repeat = !first_copy || shard->columns.offset > 0;
    if (at->bands->saving && is_repeat)
        return;
    const int64_t width = at->tensor->axes == 2 ? shard->columns.size : 1;
    const sp_band_cell cell = {.rank = at->bands->runtime->rank,
                               .bytes = at->tensor->part >= SP_IDS
                                            ? (int64_t)sizeof(int64_t)
                                            : sp_row_bytes(at->tensor->dtype, width),
                               .data = data_of(shard, at->tensor->part),
                               .store = shard->store,
                               .selected = selection_of(at, shard)};
    sp_file_band band = {.tensor = at->index,
                         .is_repeat = is_repeat,
                         .rows = shard->rows,
                         .row_bytes = cell.bytes,
                         .cell_count = 1,
                         .cells = &cell,
                         .widest_cell = cell.bytes,
                         .member_count = 1,
                         .members = &cell.rank};
    visit_moving_rows(at, &band);
}

static int by_index(const void *index, const void *shard)
{
    const int64_t wanted = *(const int64_t *)index, found = ((const sp_stored_shard *)shard)->index;
    return (wanted > found) - (wanted < found);
}

static int by_turn(const void *a, const void *b)
{
    const sp_band_cell *left = a, *right = b;
    if (left->turn != right->turn)
        return left->turn < right->turn ? -1 : 1;
    return (left->start > right->start) - (left->start < right->start);
}

static void add_cell(const walk *at, sp_file_band *band, int64_t index)
{
    sp_bands *bands = at->bands;
    const sp_shard shard = sp_grid_shard(at->grid, index);
    if (shard.rows.size == 0 || shard.columns.size == 0)
        return;
    sp_band_cell *cell = &bands->cells[band->cell_count++];
    *cell = (sp_band_cell){.rank = shard.rank,
                           .turn = bands->cells_on_rank[shard.rank]++,
                           .columns = shard.columns,
                           .start = band->cells_bytes,
                           .bytes = sp_row_bytes(at->tensor->dtype, shard.columns.size)};
    band->rows = shard.rows;
    band->cells_bytes += cell->bytes;
    band->widest_cell = SP_MAX(band->widest_cell, cell->bytes);
    if (cell->turn == 0)
        bands->members[band->member_count++] = cell->rank;
    if (cell->rank != bands->runtime->rank)
        return;
    if (cell->turn == 0)
        band->own_place = band->member_count - 1;
    const sp_stored_shard *own =
        bsearch(&index, at->shards, (size_t)(at->shards_end - at->shards), sizeof *own, by_index);
    cell->data = data_of(own, at->tensor->part);
    cell->store = own->store;
    cell->selected = selection_of(at, own);
}

static void visit_shared_band(const walk *at, int64_t copy, int64_t row_band)
{
    const sp_grid *grid = at->grid;
    sp_file_band band = {.tensor = at->index,
                         .is_repeat = copy > 0,
                         .dtype = at->tensor->dtype,
                         .width = at->columns,
                         .row_bytes = sp_row_bytes(at->tensor->dtype, at->columns),
                         .cells = at->bands->cells,
                         .own_place = -1,
                         .members = at->bands->members};
    for (int64_t column = 0; column < grid->column_bands; column++)
        add_cell(at, &band, (copy * grid->column_bands + column) * grid->row_bands + row_band);
    for (int member = 0; member < band.member_count; member++)
        at->bands->cells_on_rank[band.members[member]] = 0;
    if (band.own_place < 0)
        return;
    qsort(at->bands->cells, band.cell_count, sizeof *band.cells, by_turn);
    visit_moving_rows(at, &band);
}

static void visit_tensor(walk *at, bool shared)
{
    const shardplan_runtime *runtime = at->bands->runtime;
    at->tensor = &at->bands->contents->tensors[at->index];
    const sp_parameter_state *state = &runtime->states[at->tensor->parameter];
    /* A dynamic table's rows may come in any order, and so are not loaded by bands. */
    if (at->tensor->rows == 0 || state->shard_count == 0 ||
        (!at->bands->saving && runtime->shards[state->first_shard].store))
        return;
    /* The ids of changed rows are already on the host. */
    if (at->tensor->part >= SP_IDS && at->bands->contents->selection->changes_only)
        return;
    at->grid = &runtime->parameters[at->tensor->parameter].grid;
    at->columns = runtime->parameters[at->tensor->parameter].columns;
    at->shards = &runtime->shards[state->first_shard];
    at->shards_end = at->shards + state->shard_count;
    if (is_shared(at) != shared)
        return;
    if (!shared) {
        for (const sp_stored_shard *shard = at->shards; shard < at->shards_end; shard++)
            visit_own_shard(at, shard);
        return;
    }
    for (int copy = 0; copy < (at->bands->saving ? 1 : at->grid->copies); copy++) {
        for (int64_t row_band = 0; row_band < at->grid->row_bands; row_band++)
            visit_shared_band(at, copy, row_band);
    }
}

void sp_visit_bands(sp_bands *bands, void (*visit)(const sp_file_band *band, void *context),
                    void *context)
{
    walk at = {.bands = bands, .visit = visit, .context = context};
    /* Shared bands go first, so that no rank waits while a peer does work of its own. */
    for (at.index = 0; at.index < bands->contents->count; at.index++)
        visit_tensor(&at, true);
    for (at.index = 0; at.index < bands->contents->count; at.index++)
        visit_tensor(&at, false);
}
