#include "checkpoint/dynamic.h"

#include "base/alloc.h"
#include "base/row_format.h"
#include "runtime/optimizer.h"
#include "runtime/shards.h"
#include "runtime/store.h"

#include <inttypes.h>
#include <string.h>

enum { PIECE_ROWS = 4096, PIECE_BYTES = 1 << 20 };

typedef struct {
    shardplan_runtime *runtime;
    sp_match *match;
    sp_tensor_sums *sums; /* NULL while surveying */
    shardplan_error **error;
    /* The table in hand, and a piece of it. */
    size_t index, first_tensor, ids_tensor;
    const sp_table_layout *table;
    sp_range rows;
    bool is_summed_here;
    int64_t ids[PIECE_ROWS], last_steps[PIECE_ROWS];
    uint32_t bands[PIECE_ROWS];
    /* Those of its rows that go to one store. */
    uint32_t places[PIECE_ROWS], count;
    uint64_t keys[PIECE_ROWS];
    int64_t stamps[PIECE_ROWS];
    char *whole, *packed;
} reader;

/* A row may go to several ranks, so each piece is summed by the one that speaks for its first. */
static shardplan_status read_piece(reader *in, size_t tensor, shardplan_tensor_type as, void *out,
                                   uint64_t *sum)
{
    *sum = 0;
    return sp_read_rows(&in->match->origins[tensor], in->rows, as, out, sum, in->error);
}

static void add_sum(const reader *in, size_t tensor, uint64_t sum)
{
    if (in->sums && in->is_summed_here)
        sp_add_reading(&in->sums[tensor], sum, in->rows, false);
}

static shardplan_status read_ids(reader *in)
{
    const sp_origin *origins = &in->match->origins[in->ids_tensor];
    const bool is_unsigned = origins[0].tensor->type == SHARDPLAN_TENSOR_U64;
    uint64_t sums[2] = {0};
    shardplan_status status =
        read_piece(in, in->ids_tensor, is_unsigned ? SHARDPLAN_TENSOR_U64 : SHARDPLAN_TENSOR_I64,
                   in->ids, &sums[0]);
    memset(in->last_steps, 0, sizeof in->last_steps);
    if (status == SHARDPLAN_OK && origins[1].tensor)
        status = read_piece(in, in->ids_tensor + 1, SHARDPLAN_TENSOR_I64, in->last_steps, &sums[1]);
    if (status != SHARDPLAN_OK)
        return status;
    for (int64_t i = 0; i < in->rows.size; i++)
        in->bands[i] = sp_band_with(in->table, shardplan_slot(in->ids[i], in->table->table->rows));
    in->is_summed_here = sp_speaker_of(in->table, in->bands[0]) == in->runtime->rank;
    add_sum(in, in->ids_tensor, sums[0]);
    add_sum(in, in->ids_tensor + 1, sums[1]);
    return SHARDPLAN_OK;
}

static void pick_rows(reader *in, const sp_store *store)
{
    const int64_t lowering = in->match->steps[in->index] < 0 ? in->match->latest[in->index] : 0;
    in->count = 0;
    for (uint32_t i = 0; i < in->rows.size; i++) {
        if (in->bands[i] != store->band)
            continue;
        in->keys[in->count] = sp_mix((uint64_t)in->ids[i]);
        in->stamps[in->count] = sp_stamp_of(in->last_steps[i] - lowering);
        in->places[in->count++] = i;
    }
}

/* Counts each store's rows in its incoming. */
static shardplan_status survey_piece(reader *in)
{
    const int64_t most = sp_most_steps(&in->runtime->parameters[in->index]);
    int64_t *latest = &in->match->latest[in->index];
    for (int64_t i = 0; i < in->rows.size; i++) {
        const sp_tensor_entry *tensor = in->match->origins[in->ids_tensor + 1].tensor;
        if (in->last_steps[i] < -most || in->last_steps[i] > most)
            return sp_fail(in->error, SHARDPLAN_INVALID,
                           "%s: tensor \"%s\" holds %" PRId64 " at [%" PRId64
                           "]; allowed: -%" PRId64 " to %" PRId64,
                           tensor->file->path, tensor->name, in->last_steps[i], in->rows.offset + i,
                           most, most);
        *latest = in->rows.offset + i == 0 ? in->last_steps[i] : SP_MAX(*latest, in->last_steps[i]);
        for (uint32_t s = 0; s < in->table->held_band_count; s++)
            in->table->stores[s].incoming += in->bands[i] == in->table->stores[s].band;
    }
    return SHARDPLAN_OK;
}

/* The picked rows are the store's last. */
static void upload_rows(reader *in, const sp_checkpoint_tensor *tensor, const sp_store *store)
{
    const bool is_matrix = tensor->axes == 2;
    const int array = (int)tensor->part - SP_WEIGHTS;
    const int64_t width = is_matrix ? in->table->table->columns : 1;
    SP_EACH_SHARD (shard, store) {
        const size_t bytes = sp_array_row_bytes(in->runtime, shard, array);
        for (size_t i = 0; i < in->count; i++)
            sp_cut_row(tensor->dtype,
                       in->whole + in->places[i] * sp_row_bytes(tensor->dtype, width), width,
                       is_matrix ? shard->columns : (sp_range){0, 1}, in->packed + i * bytes);
        in->runtime->device->ops->upload(in->runtime->queue,
                                         (char *)shard->arrays[array].data +
                                             (store->map.slots - in->count) * bytes,
                                         in->packed, in->count * bytes);
    }
}

static shardplan_status load_piece(reader *in)
{
    sp_store *stores = in->table->stores, *end = stores + in->table->held_band_count;
    bool has_own_rows = false;
    for (sp_store *store = stores; store < end; store++) {
        pick_rows(in, store);
        has_own_rows |= in->count > 0;
        if (store->held + in->count >= store->capacity) /* the file has changed since the survey */
            return sp_fail(in->error, SHARDPLAN_IO_ERROR, "%s changed while it was read",
                           in->match->origins[in->ids_tensor].tensor->file->path);
        const uint32_t repeated =
            sp_store_restore(store, in->runtime->queue, in->keys, in->stamps, in->count, NULL);
        const sp_tensor_entry *ids = in->match->origins[in->ids_tensor].tensor;
        if (repeated < in->count)
            return sp_fail(in->error, SHARDPLAN_IO_ERROR, SP_REPEATED_ID, ids->file->path,
                           ids->name, in->ids[in->places[repeated]], in->table->table->name);
    }
    for (size_t i = in->first_tensor; has_own_rows && i < in->ids_tensor; i++) {
        const sp_checkpoint_tensor *tensor = &in->match->contents.tensors[i];
        uint64_t sum;
        if (!in->match->origins[i].tensor || tensor->part == SP_STEP_COUNT)
            continue;
        if (read_piece(in, i, tensor->type, in->whole, &sum) != SHARDPLAN_OK)
            return SHARDPLAN_IO_ERROR;
        add_sum(in, i, sum);
        for (const sp_store *store = stores; store < end; store++) {
            pick_rows(in, store);
            upload_rows(in, tensor, store);
        }
    }
    return SHARDPLAN_OK;
}

static shardplan_status read_table(reader *in, int64_t most_rows)
{
    sp_queue *queue = in->runtime->queue;
    sp_store *stores = in->table->stores, *end = stores + in->table->held_band_count;
    const int64_t rows = in->match->contents.tensors[in->first_tensor].rows;
    shardplan_status status = SHARDPLAN_OK;
    for (sp_store *store = stores; store < end; store++) {
        store->incoming = 0;
        if (in->sums)
            sp_store_clear(store, queue);
    }
    for (int64_t row = 0; status == SHARDPLAN_OK && row < rows; row += most_rows) {
        in->rows = (sp_range){row, SP_MIN(most_rows, rows - row)};
        status = read_ids(in);
        if (status == SHARDPLAN_OK)
            status = in->sums ? load_piece(in) : survey_piece(in);
        sp_runtime_progress(in->runtime, in->sums ? "loading" : "reading ids", row + in->rows.size,
                            rows);
    }
    for (sp_store *store = stores; !in->sums && status == SHARDPLAN_OK && store < end; store++)
        status = sp_store_reserve(store, queue, store->incoming, in->error);
    return status;
}

static shardplan_status read_tables(shardplan_runtime *runtime, sp_match *match,
                                    sp_tensor_sums *sums, shardplan_error **error)
{
    shardplan_status status = SHARDPLAN_OK;
    runtime->device->ops->begin(runtime->queue, NULL);
    for (size_t t = 0; status == SHARDPLAN_OK && t < runtime->plan->table_count; t++) {
        const sp_table_layout *table = &runtime->layout->tables[t];
        if (!table->stores || table->held_band_count == 0 || match->stays[t])
            continue;
        const int64_t row_bytes = table->table->columns * (int64_t)sizeof(float) + 8;
        const int64_t most_rows = SP_MIN(sp_divide_up(PIECE_BYTES, row_bytes), PIECE_ROWS);
        reader *in = sp_alloc(sizeof *in + (size_t)(2 * most_rows * row_bytes), 1);
        if (!in) {
            status = sp_out_of_memory(error, "loading a dynamic table");
            break;
        }
        in->runtime = runtime, in->match = match, in->sums = sums, in->error = error;
        in->index = t, in->table = table;
        in->first_tensor = match->contents.first[t],
        in->ids_tensor = match->contents.first[t + 1] - 2;
        in->whole = (char *)(in + 1), in->packed = in->whole + most_rows * row_bytes;
        status = read_table(in, most_rows);
        free(in);
    }
    (void)runtime->device->ops->end(runtime->queue, NULL);
    return status == SHARDPLAN_OK ? runtime->device->ops->wait(runtime->queue, error) : status;
}

shardplan_status sp_prepare_dynamic_tables(shardplan_runtime *runtime, sp_match *match,
                                           shardplan_error **error)
{
    for (size_t t = 0; t < runtime->plan->table_count; t++) {
        if (runtime->states[t].is_kept && sp_is_dynamic(&runtime->plan->tables[t]))
            return sp_fail(error, SHARDPLAN_INVALID, SP_KEPT_OF_DYNAMIC,
                           runtime->plan->tables[t].name);
    }
    return read_tables(runtime, match, NULL, error);
}

shardplan_status sp_load_dynamic_tables(shardplan_runtime *runtime, sp_match *match,
                                        sp_tensor_sums *sums, shardplan_error **error)
{
    return read_tables(runtime, match, sums, error);
}
