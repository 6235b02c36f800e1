#include "checkpoint/patch.h"

#include "base/alloc.h"
#include "runtime/optimizer.h"
#include "runtime/shards.h"
#include "runtime/store.h"
#include "runtime/tracking.h"

enum { PIECE_ROWS = 1024, PIECE_BYTES = 256 << 10 };

typedef struct {
    shardplan_runtime *runtime;
    const sp_table_chain *chain;
    const sp_table_changes *changes;
    const sp_table *table;
    shardplan_error **error;
    int64_t most_rows; /* of a piece */
    sp_buffer piece;
    uint64_t keys[PIECE_ROWS];
    int64_t stamps[PIECE_ROWS], places[PIECE_ROWS];
    char *whole, *packed;
} patcher;

static int64_t first_from(const patcher *at, const int64_t *ids, int64_t count, int64_t row)
{
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if ((sp_is_dynamic(at->table) ? shardplan_slot(ids[middle], at->table->rows)
                                      : ids[middle]) < row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The ids are in the order of their rows, so those of a shard lie together. */
static sp_range own_run(const patcher *at, const int64_t *ids, int64_t count, sp_range rows)
{
    const int64_t first = first_from(at, ids, count, rows.offset);
    return (sp_range){first, first_from(at, ids, count, rows.offset + rows.size) - first};
}

/* To the shard's rows at->places. */
static shardplan_status write_piece(patcher *at, const sp_stored_shard *shard, sp_range run)
{
    const int arrays = 1 + (at->chain->takes_state ? sp_state_count(at->table->optimizer.type) : 0);
    for (int array = 0; array < arrays; array++) {
        const sp_origin *origin = &at->changes->origins[SP_WEIGHTS + array];
        const shardplan_dtype dtype = array == 0 ? at->table->dtype : SHARDPLAN_FP32;
        const bool is_matrix = origin->tensor->axes == 2;
        const int64_t width = is_matrix ? at->table->columns : 1;
        const size_t bytes = sp_array_row_bytes(at->runtime, shard, array);
        if (sp_read_rows(origin, run, sp_row_formats[dtype].file_type, at->whole, NULL, at->error))
            return SHARDPLAN_IO_ERROR;
        for (int64_t i = 0; i < run.size; i++)
            sp_cut_row(dtype, at->whole + i * sp_row_bytes(dtype, width), width,
                       is_matrix ? shard->columns : (sp_range){0, 1},
                       at->packed + (size_t)i * bytes);
        sp_move_rows(at->runtime->queue, at->piece,
                     array ? shard->state[array - 1] : shard->weights, bytes, at->places,
                     (size_t)run.size, at->packed, true);
    }
    return SHARDPLAN_OK;
}

static sp_range next_piece(const patcher *at, sp_range *left)
{
    const sp_range piece = {left->offset, SP_MIN(left->size, at->most_rows)};
    *left = (sp_range){left->offset + piece.size, left->size - piece.size};
    return piece;
}

static shardplan_status patch_shard(patcher *at, const sp_stored_shard *shard)
{
    shardplan_status status = SHARDPLAN_OK;
    sp_range left = own_run(at, at->changes->ids, at->changes->count, shard->rows);
    while (status == SHARDPLAN_OK && left.size > 0) {
        const sp_range run = next_piece(at, &left);
        for (int64_t i = 0; i < run.size; i++)
            at->places[i] = at->changes->ids[run.offset + i] - shard->rows.offset;
        status = write_piece(at, shard, run);
    }
    return status;
}

static void remove_rows(patcher *at, sp_store *store, const int64_t *ids, sp_range left)
{
    while (left.size > 0) {
        const sp_range run = next_piece(at, &left);
        for (int64_t i = 0; i < run.size; i++)
            at->keys[i] = sp_mix((uint64_t)ids[run.offset + i]);
        sp_store_remove(store, at->runtime->queue, at->keys, (uint32_t)run.size);
    }
}

/* A changed row goes too, and comes back as a new one. */
static shardplan_status patch_store(patcher *at, sp_store *store)
{
    const sp_table_changes *changes = at->changes;
    const sp_range rows = sp_next_shard(store, NULL)->rows;
    sp_range left = own_run(at, changes->ids, changes->count, rows);
    remove_rows(at, store, changes->dropped,
                own_run(at, changes->dropped, changes->dropped_count, rows));
    remove_rows(at, store, changes->ids, left);
    if (store->held + left.size > at->table->rows)
        return sp_fail(at->error, SHARDPLAN_IO_ERROR,
                       "%s gives table \"%s\" more rows than its num_embeddings",
                       changes->file->path, at->table->name);
    shardplan_status status =
        sp_store_reserve(store, at->runtime->queue, store->held + left.size, at->error);
    while (status == SHARDPLAN_OK && left.size > 0) {
        const sp_range run = next_piece(at, &left);
        for (int64_t i = 0; i < run.size; i++) {
            at->keys[i] = sp_mix((uint64_t)changes->ids[run.offset + i]);
            at->stamps[i] = sp_stamp_of(changes->last_steps[run.offset + i] - at->chain->lowering);
        }
        (void)sp_store_restore(store, at->runtime->queue, at->keys, at->stamps, (uint32_t)run.size,
                               at->places);
        SP_EACH_SHARD (shard, store)
            status = status == SHARDPLAN_OK ? write_piece(at, shard, run) : status;
    }
    return status;
}

static shardplan_status patch_table(patcher *at, size_t table)
{
    shardplan_runtime *runtime = at->runtime;
    const sp_parameter_state *state = &runtime->states[table];
    const sp_table_layout *layout = &runtime->layout->tables[table];
    shardplan_status status = SHARDPLAN_OK;
    for (uint32_t i = 0; layout->stores && status == SHARDPLAN_OK && i < layout->held_band_count;
         i++)
        status = patch_store(at, &layout->stores[i]);
    for (size_t i = 0; !layout->stores && status == SHARDPLAN_OK && i < state->shard_count; i++)
        status = patch_shard(at, &runtime->shards[state->first_shard + i]);
    sp_set_steps(runtime, table, at->chain->takes_state ? at->changes->steps : 0);
    return status == SHARDPLAN_OK ? sp_check_unchanged(at->changes->file, at->error) : status;
}

static shardplan_status follow_chain(shardplan_runtime *runtime, size_t index,
                                     const sp_table_chain *chain, shardplan_error **error)
{
    const sp_table *table = &runtime->plan->tables[index];
    const int64_t row_bytes = table->columns * (int64_t)sizeof(float) + 8;
    const int64_t most_rows = SP_MIN(sp_divide_up(PIECE_BYTES, row_bytes), PIECE_ROWS);
    const size_t bytes = (size_t)(most_rows * row_bytes);
    const sp_buffer piece = {runtime->device->ops->alloc(runtime->device, bytes + 8), bytes + 8};
    patcher *at = sp_alloc(sizeof *at + 2 * bytes, 1);
    shardplan_status status =
        at && piece.data ? SHARDPLAN_OK : sp_out_of_memory(error, "changed rows");
    for (size_t i = 0; status == SHARDPLAN_OK && i < chain->count; i++) {
        *at = (patcher){runtime,
                        chain,
                        &chain->links[i],
                        table,
                        error,
                        most_rows,
                        piece,
                        .whole = (char *)(at + 1),
                        .packed = (char *)(at + 1) + bytes};
        status = patch_table(at, index);
    }
    const shardplan_status waited = runtime->device->ops->wait(runtime->queue, error);
    if (piece.data)
        runtime->device->ops->free(runtime->device, piece.data, piece.bytes);
    free(at);
    return waited == SHARDPLAN_OK ? status : waited;
}

shardplan_status sp_patch_tables(shardplan_runtime *runtime, const sp_chain *chain,
                                 shardplan_error **error)
{
    shardplan_status status = SHARDPLAN_OK;
    runtime->device->ops->begin(runtime->queue, NULL);
    for (size_t t = 0; status == SHARDPLAN_OK && t < chain->table_count; t++) {
        if (chain->tables[t].count > 0)
            status = follow_chain(runtime, t, &chain->tables[t], error);
    }
    (void)runtime->device->ops->end(runtime->queue, NULL);
    return status;
}
