/* A band moves in rounds. Each of its members takes a run of the round's rows, and trades with the
 * others between that run's whole rows, which it reads or writes, and its own cells' columns. */
#include "checkpoint/transfer.h"

#include "base/alloc.h"
#include "checkpoint/band.h"
#include "exchange/comm.h"

#include <string.h>

enum { MOST_STAGING_BYTES = 16 << 20 };

typedef struct {
    shardplan_runtime *runtime;
    const sp_checkpoint_contents *contents;
    shardplan_writer *writer;      /* when saving */
    const shardplan_tensors *file; /* when loading */
    int64_t budget;                /* for staging; the same on all ranks */
    int64_t staging_bytes;
    char *staging;
    sp_span *cell_spans, *run_spans; /* [world_size], empty between exchanges */
    int64_t done, total;
    shardplan_status status;
    shardplan_error *faults;
} transfer;

typedef struct {
    const sp_band *band;
    sp_range rows; /* within the band */
    sp_range run;  /* this rank's, within those */
    char *whole;   /* the run as it lies in the file */
    char *pieces;  /* the run, cell after cell */
    char *mirror;  /* a cell's rows of the round, where the host may not touch the device's */
} band_round;

static int64_t staging_per_row(const transfer *t, const sp_band *band)
{
    const int64_t regrouping = band->cell_count > 1 ? 2 * band->row_bytes : 0;
    const bool mirrored = !t->runtime->device->ops->host_memory;
    return regrouping + (mirrored ? band->member_count * band->widest_cell : 0);
}

static int64_t longest_run(const transfer *t, const sp_band *band)
{
    const int64_t per_row = staging_per_row(t, band);
    const int64_t fitting = per_row ? t->budget / per_row : MOST_STAGING_BYTES / band->row_bytes;
    return SP_MIN(SP_MAX(fitting, 1), sp_divide_up(band->rows.size, band->member_count));
}

static void measure_band(const sp_band *band, void *context)
{
    transfer *t = context;
    t->staging_bytes = SP_MAX(t->staging_bytes, longest_run(t, band) * staging_per_row(t, band));
    t->total += band->rows.size * band->row_bytes;
}

/* After a failure the rounds go on without the file, as the peers count on them. */
static void access_file(transfer *t, const band_round *round, void *rows)
{
    const sp_band *band = round->band;
    const sp_checkpoint_tensor *tensor = &t->contents->tensors[band->tensor];
    const int64_t first_row = band->rows.offset + round->rows.offset + round->run.offset;
    const int64_t first = first_row * band->row_elements;
    const int64_t count = round->run.size * band->row_elements;
    if (t->writer)
        shardplan_writer_write(t->writer, band->tensor, first, count, rows);
    else if (tensor->source < 0)
        memset(rows, 0, (size_t)(round->run.size * band->row_bytes));
    else if (t->status == SHARDPLAN_OK)
        t->status = shardplan_tensors_read(t->file, (size_t)tensor->source, first, count,
                                           tensor->type, rows, &t->faults);
}

/* The round's rows of one of this rank's cells, in host memory, until close_cell(). */
static char *open_cell(const transfer *t, const band_round *round, const sp_band_cell *cell)
{
    const sp_device_ops *ops = t->runtime->device->ops;
    char *rows = cell->data + round->rows.offset * cell->bytes;
    if (ops->host_memory)
        return rows;
    if (t->writer)
        ops->download(t->runtime->queue, round->mirror, rows,
                      (size_t)(round->rows.size * cell->bytes));
    return round->mirror;
}

static void close_cell(const transfer *t, const band_round *round, const sp_band_cell *cell)
{
    const sp_device_ops *ops = t->runtime->device->ops;
    if (!ops->host_memory && !t->writer)
        ops->upload(t->runtime->queue, cell->data + round->rows.offset * cell->bytes, round->mirror,
                    (size_t)(round->rows.size * cell->bytes));
}

static char *piece_of(const band_round *round, const sp_band_cell *cell)
{
    return round->pieces + round->run.size * cell->start;
}

static void regroup(const band_round *round, bool into_whole_rows)
{
    const sp_band *band = round->band;
    for (int64_t row = 0; row < round->run.size; row++) {
        for (const sp_band_cell *cell = band->cells; cell < band->cells + band->cell_count;
             cell++) {
            char *whole = round->whole + row * band->row_bytes + cell->start;
            char *piece = piece_of(round, cell) + row * cell->bytes;
            memcpy(into_whole_rows ? whole : piece, into_whole_rows ? piece : whole,
                   (size_t)cell->bytes);
        }
    }
}

/* A rank has at most one cell in a turn, so its rows travel without being packed. */
static void exchange_turn(transfer *t, const band_round *round, int64_t turn)
{
    const sp_band *band = round->band;
    const sp_band_cell *own = NULL;
    for (const sp_band_cell *cell = band->cells; cell < band->cells + band->cell_count; cell++) {
        if (cell->turn != turn)
            continue;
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
            sp_comm_all_to_all(t->runtime->comm, t->writer ? t->cell_spans : t->run_spans,
                               t->writer ? t->run_spans : t->cell_spans, &t->faults);
        t->status = status == SHARDPLAN_OK ? t->status : status;
    }
    if (own)
        close_cell(t, round, own);
    for (int member = 0; member < band->member_count; member++)
        t->cell_spans[band->members[member]] = t->run_spans[band->members[member]] = (sp_span){0};
}

static void move_round(transfer *t, band_round *round)
{
    const sp_band *band = round->band;
    if (band->cell_count == 1) {
        access_file(t, round, open_cell(t, round, band->cells));
        close_cell(t, round, band->cells);
        return;
    }
    round->whole = t->staging;
    round->pieces = round->whole + round->run.size * band->row_bytes;
    round->mirror = round->pieces + round->run.size * band->row_bytes;
    if (!t->writer) {
        access_file(t, round, round->whole);
        regroup(round, false);
    }
    for (int64_t turn = 0; turn < band->turns; turn++)
        exchange_turn(t, round, turn);
    if (t->writer) {
        regroup(round, true);
        access_file(t, round, round->whole);
    }
}

static void move_band(const sp_band *band, void *context)
{
    transfer *t = context;
    const int64_t most_rows = longest_run(t, band) * band->member_count;
    for (int64_t row = 0; row < band->rows.size; row += most_rows) {
        const int64_t rows = SP_MIN(most_rows, band->rows.size - row);
        band_round round = {.band = band,
                            .rows = {row, rows},
                            .run = sp_chunk(rows, band->member_count, band->own_place),
                            .mirror = t->staging};
        move_round(t, &round);
        t->done += rows * band->row_bytes;
        sp_runtime_progress(t->runtime, t->writer ? "saving" : "loading", t->done, t->total);
    }
}

static shardplan_status agree(transfer *t, shardplan_error **error)
{
    const sp_intent intent = {.call = "a checkpoint's transfer"};
    shardplan_error *faults = t->faults;
    t->faults = NULL;
    return sp_comm_agree(t->runtime->comm, &intent, t->status, faults, error);
}

/* The budget is the least that memory_per_rank leaves on any rank that stages. Collective. */
static shardplan_status settle_staging(transfer *t, sp_bands *bands)
{
    const sp_budget *budget = &t->runtime->budget;
    const int64_t room = SP_MIN(budget->limit - budget->held, MOST_STAGING_BYTES);
    sp_visit_bands(bands, measure_band, t);
    uint64_t shortfall = t->staging_bytes > 0 ? (uint64_t)(MOST_STAGING_BYTES - room) : 0;
    const shardplan_status status = sp_comm_maximum(t->runtime->comm, &shortfall, &t->faults);
    t->budget = MOST_STAGING_BYTES - (int64_t)shortfall;
    t->total = 0;
    sp_visit_bands(bands, measure_band, t);
    return status;
}

static shardplan_status stage_and_move(transfer *t, sp_bands *bands, shardplan_error **error)
{
    static const char what[] = "staging a checkpoint";
    shardplan_runtime *runtime = t->runtime;
    const sp_device_ops *ops = runtime->device->ops;
    t->status = settle_staging(t, bands);
    if (t->status == SHARDPLAN_OK)
        t->status = sp_budget_charge(&runtime->budget, t->staging_bytes, what, &t->faults);
    const bool charged = t->status == SHARDPLAN_OK;
    t->staging = charged ? SP_NEW(char, t->staging_bytes) : NULL;
    if (charged && !t->staging)
        t->status = sp_out_of_memory(&t->faults, what);
    shardplan_status status = agree(t, error);
    if (status == SHARDPLAN_OK) {
        ops->begin(runtime->queue, NULL);
        sp_visit_bands(bands, move_band, t);
        const shardplan_status ended = ops->end(runtime->queue, &t->faults);
        t->status = ended == SHARDPLAN_OK ? t->status : ended;
        status = agree(t, error);
    }
    free(t->staging);
    if (charged)
        sp_budget_refund(&runtime->budget, t->staging_bytes);
    return status;
}

static shardplan_status move_shards(transfer *t, shardplan_error **error)
{
    sp_bands bands;
    t->cell_spans = SP_NEW(sp_span, t->runtime->plan->world_size);
    t->run_spans = SP_NEW(sp_span, t->runtime->plan->world_size);
    if (!sp_bands_create(&bands, t->runtime, t->contents, t->writer != NULL) || !t->cell_spans ||
        !t->run_spans)
        t->status = sp_out_of_memory(&t->faults, "a checkpoint's layout");
    shardplan_status status = agree(t, error);
    if (status == SHARDPLAN_OK)
        status = stage_and_move(t, &bands, error);
    sp_bands_destroy(&bands);
    free(t->cell_spans);
    free(t->run_spans);
    return status;
}

shardplan_status sp_write_shards(shardplan_runtime *runtime, const sp_checkpoint_contents *contents,
                                 shardplan_writer *writer, shardplan_error **error)
{
    transfer t = {.runtime = runtime, .contents = contents, .writer = writer};
    return move_shards(&t, error);
}

shardplan_status sp_read_shards(shardplan_runtime *runtime, const sp_checkpoint_contents *contents,
                                const shardplan_tensors *file, shardplan_error **error)
{
    transfer t = {.runtime = runtime, .contents = contents, .file = file};
    return move_shards(&t, error);
}
