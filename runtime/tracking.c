#include "runtime/tracking.h"

#include "planner/plan/memory.h"
#include "runtime/shards.h"
#include "runtime/store_memory.h"

enum { PIECE_WORDS = 4096 };

static void publish_marks(shardplan_runtime *runtime, size_t table)
{
    const sp_parameter_state *state = &runtime->states[table];
    sp_local_cell *cell = runtime->layout->tables[table].cells;
    for (size_t s = state->first_shard; s < state->first_shard + state->shard_count; s++) {
        const sp_stored_shard *shard = &runtime->shards[s];
        if (shard->store)
            sp_publish_cells(shard->store);
        for (int64_t row = 0; !shard->store && row < shard->rows.size; row += cell++->cell.rows)
            cell->cell = sp_shard_cell(runtime, shard, row, cell->cell.rows);
    }
}

static sp_buffer marks_of(const sp_stored_shard *shard)
{
    if (shard->store)
        return shard->store->marks;
    return (sp_buffer){shard->changed,
                       shard->changed ? (size_t)sp_mark_bytes(shard->rows.size) : 0};
}

void sp_start_tracking(shardplan_runtime *runtime, size_t table, sp_base base)
{
    sp_parameter_state *state = &runtime->states[table];
    state->base = base;
    state->base.changed_at = state->changed_at;
    for (size_t s = state->first_shard; s < state->first_shard + state->shard_count; s++) {
        sp_store *store = runtime->shards[s].store;
        const sp_buffer marks = marks_of(&runtime->shards[s]);
        if (marks.bytes > 0)
            runtime->device->ops->copy(runtime->queue,
                                       &(sp_copy){.to = marks.data, .bytes = marks.bytes}, 1);
        if (store) {
            store->lost_count = 0;
            store->base_births = store->births;
        }
    }
    publish_marks(runtime, table);
}

void sp_stop_tracking(shardplan_runtime *runtime, size_t table)
{
    runtime->states[table].base = (sp_base){0};
    publish_marks(runtime, table);
}

int64_t sp_changed_rows(shardplan_runtime *runtime, const sp_stored_shard *shard, int64_t *rows)
{
    const sp_buffer marks = marks_of(shard);
    const size_t words = marks.bytes / sizeof(uint32_t);
    uint32_t piece[PIECE_WORDS];
    int64_t count = 0;
    for (size_t first = 0; first < words; first += PIECE_WORDS) {
        const size_t run = SP_MIN(words - first, (size_t)PIECE_WORDS);
        memset(piece, 0, run * sizeof *piece); /* for a device that has failed */
        runtime->device->ops->download(runtime->queue, piece, (uint32_t *)marks.data + first,
                                       run * sizeof *piece);
        for (size_t w = 0; w < run; w++) {
            for (uint32_t bits = piece[w]; bits != 0; bits &= bits - 1, count++) {
                if (rows)
                    rows[count] = (int64_t)(first + w) * 32 + __builtin_ctz(bits);
            }
        }
    }
    return count;
}

void sp_move_rows(sp_queue *queue, sp_buffer piece, void *array, size_t row_bytes,
                  const int64_t *rows, size_t count, void *host, bool unpacks)
{
    const sp_device_ops *ops = queue->device->ops;
    uint32_t places[PIECE_WORDS];
    const size_t most = SP_MIN(piece.bytes / (row_bytes + sizeof *places), (size_t)PIECE_WORDS);
    for (size_t done = 0, run; done < count; done += run) {
        const int64_t first = rows[done] / SP_MAX_BAND_ROWS * SP_MAX_BAND_ROWS;
        for (run = 0; run < SP_MIN(most, count - done) &&
                      (uint64_t)(rows[done + run] - first) < SP_MAX_BAND_ROWS;
             run++)
            places[run] = (uint32_t)(rows[done + run] - first);
        char *own = (char *)host + done * row_bytes;
        void *packed = (uint32_t *)piece.data + most;
        ops->upload(queue, piece.data, places, run * sizeof *places);
        if (unpacks)
            ops->upload(queue, packed, own, run * row_bytes);
        ops->pack_rows(queue, packed, (char *)array + (size_t)first * row_bytes, row_bytes,
                       piece.data, (uint32_t)run, unpacks);
        if (!unpacks)
            ops->download(queue, own, packed, run * row_bytes);
    }
}
