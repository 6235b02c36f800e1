/* A band moves in rounds. Each of its members takes a run of the round's rows, and trades with the
 * others between that run's whole rows, which it reads or writes, and its own cells' columns. */
#include "checkpoint/transfer.h"

#include "base/alloc.h"
#include "exchange/agree.h"
#include "runtime/store_order.h"
#include "runtime/tracking.h"

enum { MOST_STAGING_BYTES = 16 << 20, PIECE_BYTES = 256 << 10 };

typedef struct {
    const sp_file_band *band;
    sp_range rows; /* within the band */
    sp_range run;  /* this rank's, within those */
    char *whole;   /* the run as it lies in the file */
    char *pieces;  /* the run, cell after cell */
    char *mirror;  /* a cell's rows of the round, where the host may not touch the device's */
} band_round;

static int64_t staging_per_row(const sp_transfer *t, const sp_file_band *band)
{
    const int64_t regrouping = band->cell_count > 1 ? band->row_bytes + band->cells_bytes : 0;
    const bool mirrored = band->is_selected || !t->runtime->device->ops->host_memory;
    return regrouping + (mirrored ? band->member_count * band->widest_cell : 0);
}

static int64_t longest_run(const sp_transfer *t, const sp_file_band *band)
{
    const int64_t per_row = staging_per_row(t, band);
    const int64_t fitting = per_row ? t->budget / per_row : MOST_STAGING_BYTES / band->row_bytes;
    return SP_MIN(SP_MAX(fitting, 1), sp_divide_up(band->rows.size, band->member_count));
}

static void measure_band(const sp_file_band *band, void *context)
{
    sp_transfer *t = context;
    t->staging_bytes = SP_MAX(t->staging_bytes, longest_run(t, band) * staging_per_row(t, band));
    if (band->is_selected && t->bands.contents->selection->changes_only)
        t->piece.bytes = SP_MAX(t->piece.bytes, PIECE_BYTES + (size_t)band->widest_cell);
    t->total += band->rows.size * band->row_bytes;
}

/* After a failure the rounds go on without the file, as the peers count on them. */
static void access_file(sp_transfer *t, const band_round *round, void *rows)
{
    const sp_file_band *band = round->band;
    const int64_t first = band->rows.offset + round->rows.offset + round->run.offset;
    if (t->status == SHARDPLAN_OK && round->run.size > 0)
        t->status =
            t->access(t->context, band, (sp_range){first, round->run.size}, rows, &t->faults);
}

static char *gather_cell(const sp_transfer *t, const band_round *round, const sp_band_cell *cell)
{
    const sp_part part = t->bands.contents->tensors[round->band->tensor].part;
    const size_t count = (size_t)round->rows.size;
    if (cell->selected->rows) {
        sp_move_rows(t->runtime->queue, t->piece, cell->data, (size_t)cell->bytes,
                     cell->selected->rows + round->rows.offset, count, round->mirror, false);
        return round->mirror;
    }
    const uint32_t *slots = sp_slots_by_key(cell->store) + round->rows.offset;
    if (part >= SP_IDS)
        sp_store_read_ids(cell->store, t->runtime->queue, part == SP_LAST_STEPS, slots, count,
                          (int64_t *)round->mirror);
    else
        sp_store_read(cell->store, t->runtime->queue, cell->data, (size_t)cell->bytes, slots, count,
                      round->mirror);
    return round->mirror;
}

/* The round's rows of one of this rank's cells, in host memory, until close_cell(). */
static char *open_cell(const sp_transfer *t, const band_round *round, const sp_band_cell *cell)
{
    const sp_device_ops *ops = t->runtime->device->ops;
    if (cell->selected)
        return gather_cell(t, round, cell);
    char *rows = cell->data + round->rows.offset * cell->bytes;
    if (ops->host_memory)
        return rows;
    if (t->bands.saving)
        ops->download(t->runtime->queue, round->mirror, rows,
                      (size_t)(round->rows.size * cell->bytes));
    return round->mirror;
}

static void close_cell(const sp_transfer *t, const band_round *round, const sp_band_cell *cell)
{
    const sp_device_ops *ops = t->runtime->device->ops;
    if (!ops->host_memory && !t->bands.saving)
        ops->upload(t->runtime->queue, cell->data + round->rows.offset * cell->bytes, round->mirror,
                    (size_t)(round->rows.size * cell->bytes));
}

static char *piece_of(const band_round *round, const sp_band_cell *cell)
{
    return round->pieces + round->run.size * cell->start;
}

static void regroup(const band_round *round, bool into_whole_rows)
{
    const sp_file_band *band = round->band;
    for (int64_t row = 0; row < round->run.size; row++) {
        for (const sp_band_cell *cell = band->cells; cell < band->cells + band->cell_count;
             cell++) {
            char *whole = round->whole + row * band->row_bytes;
            char *piece = piece_of(round, cell) + row * cell->bytes;
            if (into_whole_rows)
                sp_join_row(band->dtype, whole, band->width, cell->columns, piece);
            else
                sp_cut_row(band->dtype, whole, band->width, cell->columns, piece);
        }
    }
}

/* A rank has at most one cell in a turn, so its rows travel without being packed. Takes the turn's
 * first cell, and gives the next turn's. */
static const sp_band_cell *exchange_turn(sp_transfer *t, const band_round *round,
                                         const sp_band_cell *first)
{
    const sp_file_band *band = round->band;
    const sp_band_cell *own = NULL, *cell = first;
    for (; cell < band->cells + band->cell_count && cell->turn == first->turn; cell++) {
        t->run_spans[cell->rank] =
            (sp_span){piece_of(round, cell), (size_t)(round->run.size * cell->bytes)};
        own = cell->data ? cell : own;
    }
    char *rows = own ? open_cell(t, round, own) : NULL;
    for (int member = 0; own && member < band->member_count; member++) {
        const sp_range run = sp_chunk(round->rows.size, band->member_count, member);
        t->cell_spans[band->members[member]] =
            (sp_span){rows + run.offset * own->bytes, (size_t)(run.size * own->bytes)};
    }
    if (t->status != SHARDPLAN_TRANSPORT_ERROR) {
        const shardplan_status status =
            sp_comm_all_to_all(t->runtime->comm, t->bands.saving ? t->cell_spans : t->run_spans,
                               t->bands.saving ? t->run_spans : t->cell_spans, &t->faults);
        t->status = status == SHARDPLAN_OK ? t->status : status;
    }
    if (own)
        close_cell(t, round, own);
    for (int member = 0; member < band->member_count; member++)
        t->cell_spans[band->members[member]] = t->run_spans[band->members[member]] = (sp_span){0};
    return cell;
}

static void move_round(sp_transfer *t, band_round *round)
{
    const sp_file_band *band = round->band;
    if (band->cell_count == 1) {
        access_file(t, round, open_cell(t, round, band->cells));
        close_cell(t, round, band->cells);
        return;
    }
    round->whole = t->staging;
    round->pieces = round->whole + round->run.size * band->row_bytes;
    round->mirror = round->pieces + round->run.size * band->cells_bytes;
    if (!t->bands.saving) {
        access_file(t, round, round->whole);
        regroup(round, false);
    }
    for (const sp_band_cell *cell = band->cells; cell < band->cells + band->cell_count;)
        cell = exchange_turn(t, round, cell);
    if (t->bands.saving) {
        regroup(round, true);
        access_file(t, round, round->whole);
    }
}

static void move_band(const sp_file_band *band, void *context)
{
    sp_transfer *t = context;
    const int64_t most_rows = longest_run(t, band) * band->member_count;
    for (int64_t row = 0; row < band->rows.size; row += most_rows) {
        const int64_t rows = SP_MIN(most_rows, band->rows.size - row);
        band_round round = {.band = band,
                            .rows = {row, rows},
                            .run = sp_chunk(rows, band->member_count, band->own_place),
                            .mirror = t->staging};
        move_round(t, &round);
        t->done += rows * band->row_bytes;
        sp_runtime_progress(t->runtime, t->bands.saving ? "saving" : "loading", t->done, t->total);
    }
}

static shardplan_status agree(sp_transfer *t, shardplan_error **error)
{
    const sp_intent intent = {.call = "a checkpoint's transfer"};
    shardplan_error *faults = t->faults;
    t->faults = NULL;
    return sp_comm_agree(t->runtime->comm, &intent, t->status, faults, error);
}

/* The budget is the least that memory_per_rank leaves on any rank that stages. Collective. */
static shardplan_status settle_staging(sp_transfer *t)
{
    const sp_budget *budget = &t->runtime->budget;
    const int64_t room = SP_MIN(budget->limit - budget->held, MOST_STAGING_BYTES);
    sp_visit_bands(&t->bands, measure_band, t);
    uint64_t shortfall = t->staging_bytes > 0 ? (uint64_t)(MOST_STAGING_BYTES - room) : 0;
    const shardplan_status status = sp_comm_maximum(t->runtime->comm, &shortfall, &t->faults);
    t->budget = MOST_STAGING_BYTES - (int64_t)shortfall;
    t->total = 0;
    sp_visit_bands(&t->bands, measure_band, t);
    return status;
}

static shardplan_status allocate_staging(sp_transfer *t)
{
    static const char what[] = "staging a checkpoint";
    shardplan_status status = settle_staging(t);
    if (status == SHARDPLAN_OK)
        status = sp_budget_charge(&t->runtime->budget, t->staging_bytes, what, &t->faults);
    if (status != SHARDPLAN_OK)
        return status;
    t->is_charged = true;
    t->staging = SP_NEW(char, t->staging_bytes);
    if (t->piece.bytes > 0)
        t->piece.data = t->runtime->device->ops->alloc(t->runtime->device, t->piece.bytes);
    return t->staging && (t->piece.data || t->piece.bytes == 0)
               ? SHARDPLAN_OK
               : sp_out_of_memory(&t->faults, what);
}

shardplan_status sp_transfer_create(sp_transfer *t, shardplan_runtime *runtime,
                                    const sp_checkpoint_contents *contents, bool saving,
                                    shardplan_error **error)
{
    *t = (sp_transfer){.runtime = runtime,
                       .cell_spans = SP_NEW(sp_span, runtime->plan->world_size),
                       .run_spans = SP_NEW(sp_span, runtime->plan->world_size)};
    if (!sp_bands_create(&t->bands, runtime, contents, saving) || !t->cell_spans || !t->run_spans)
        t->status = sp_out_of_memory(&t->faults, "a checkpoint's layout");
    const shardplan_status status = agree(t, error);
    if (status != SHARDPLAN_OK)
        return status;
    t->status = allocate_staging(t);
    return agree(t, error);
}

shardplan_status sp_transfer_run(sp_transfer *t, sp_row_access *access, void *context,
                                 shardplan_error **error)
{
    const sp_device_ops *ops = t->runtime->device->ops;
    t->access = access;
    t->context = context;
    ops->begin(t->runtime->queue, NULL);
    const bool saves_all = t->bands.saving && !t->bands.contents->selection->changes_only;
    for (size_t s = 0; saves_all && s < t->runtime->store_count; s++)
        sp_order_by_key(&t->runtime->stores[s], t->runtime->queue);
    sp_visit_bands(&t->bands, move_band, t);
    const shardplan_status ended = ops->end(t->runtime->queue, &t->faults);
    t->status = ended == SHARDPLAN_OK ? t->status : ended;
    return agree(t, error);
}

void sp_transfer_destroy(sp_transfer *t)
{
    if (t->is_charged)
        sp_budget_refund(&t->runtime->budget, t->staging_bytes);
    if (t->piece.data)
        t->runtime->device->ops->free(t->runtime->device, t->piece.data, t->piece.bytes);
    sp_bands_destroy(&t->bands);
    free(t->staging);
    free(t->cell_spans);
    free(t->run_spans);
}
