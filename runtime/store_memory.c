#include "runtime/store_memory.h"

#include "base/alloc.h"
#include "planner/plan/memory.h"
#include "runtime/shards.h"

#include <stdio.h>

typedef struct {
    sp_store *store;
    sp_queue *queue;
    char what[160];
    shardplan_status status;
    shardplan_error **error;
} resizing;

static void resize(resizing *r, sp_buffer *buffer, size_t bytes, size_t most_bytes)
{
    sp_budget *budget = &r->store->runtime->budget;
    const int64_t more = (int64_t)bytes - (int64_t)buffer->bytes;
    if (r->status != SHARDPLAN_OK || (more <= 0 && (bytes > 0 || !buffer->data)) ||
        (r->status = sp_budget_charge(budget, more, r->what, r->error)) != SHARDPLAN_OK)
        return;
    void *data =
        budget->device->ops->resize(r->queue, buffer->data, buffer->bytes, bytes, most_bytes);
    if (data || bytes == 0) {
        *buffer = (sp_buffer){data, bytes};
    } else {
        sp_budget_refund(budget, more);
        r->status = sp_out_of_memory(r->error, r->what);
    }
}

static bool resize_on_host(void *array, size_t bytes)
{
    void *moved = bytes > 0 ? realloc(*(void **)array, bytes) : NULL;
    if (bytes == 0)
        free(*(void **)array);
    if (moved || bytes == 0)
        *(void **)array = moved;
    return moved || bytes == 0;
}

/* Vacant slots and lost keys are not counted: they are touched only as far as rows have gone. */
static void resize_host_arrays(resizing *r, uint32_t capacity, size_t piece_bytes)
{
    sp_store *store = r->store;
    const size_t ranked = capacity ? 2 * sp_ranked_rows(capacity) * sizeof(sp_ranked_row) : 0;
    const int64_t more = (int64_t)(ranked + piece_bytes) - store->host_bytes;
    if (r->status != SHARDPLAN_OK ||
        (r->status = sp_budget_charge(&store->runtime->budget, more, r->what, r->error)))
        return;
    store->host_bytes += more;
    if (!resize_on_host((void *)&store->oldest.rows, ranked) ||
        !resize_on_host((void *)&store->host_piece, piece_bytes) ||
        !resize_on_host((void *)&store->vacant, capacity * sizeof *store->vacant) ||
        !resize_on_host((void *)&store->lost_keys,
                        sp_table_trains(store->layout->table) ? capacity * sizeof(uint64_t) : 0))
        r->status = sp_out_of_memory(r->error, r->what);
}

static void resize_marks(resizing *r, uint32_t capacity, uint32_t most)
{
    sp_buffer *marks = &r->store->marks;
    const size_t before = marks->bytes;
    resize(r, marks, (size_t)sp_mark_bytes(capacity), (size_t)sp_mark_bytes(most));
    if (marks->bytes > before)
        r->queue->device->ops->copy(
            r->queue,
            &(sp_copy){.to = (char *)marks->data + before, .bytes = marks->bytes - before}, 1);
}

shardplan_status sp_resize_store(sp_store *store, sp_queue *queue, uint32_t capacity,
                                 shardplan_error **error)
{
    const sp_table *table = store->layout->table;
    const uint32_t most = (uint32_t)SP_MIN(table->rows + 1, SP_MAX_IDS);
    resizing r = {store, queue, .error = error};
    (void)snprintf(r.what, sizeof r.what, "the rows of table \"%.128s\"", table->name);
    size_t widest = 0;
    SP_EACH_SHARD (shard, store) {
        for (int array = 0; array <= SP_MAX_STATES; array++) {
            const size_t row_bytes = sp_array_row_bytes(store->runtime, shard, array);
            resize(&r, &shard->arrays[array], capacity * row_bytes, most * row_bytes);
            widest = SP_MAX(widest, row_bytes);
        }
        shard->weights = shard->arrays[0].data;
        for (int s = 0; s < SP_MAX_STATES; s++)
            shard->state[s] = shard->arrays[1 + s].data;
    }
    resize(&r, &store->entries, capacity * sizeof(sp_entry), most * sizeof(sp_entry));
    resize(&r, &store->heads, sp_buckets_for(capacity) * sizeof(uint32_t),
           sp_buckets_for(most) * sizeof(uint32_t));
    if (sp_can_change(table))
        resize_marks(&r, capacity, most);
    const size_t per_row = sizeof(sp_entry) + sizeof(uint32_t), least = widest + 8;
    const size_t piece = capacity ? SP_MAX(sp_piece_rows(capacity) * per_row, least) : 0;
    resize(&r, &store->piece, piece, SP_MAX(sp_piece_rows(most) * per_row, least));
    resize_host_arrays(&r, capacity, capacity ? sp_piece_rows(capacity) * per_row : 0);
    store->map.entries = store->entries.data;
    store->map.heads = store->heads.data;
    store->capacity = r.status == SHARDPLAN_OK ? capacity : store->capacity;
    sp_publish_cells(store);
    return r.status;
}

void sp_publish_cells(sp_store *store)
{
    const shardplan_runtime *runtime = store->runtime;
    const sp_stored_shard *first = &runtime->shards[runtime->states[store->table].first_shard];
    store->map.changed = sp_has_base(runtime, store->table) ? store->marks.data : NULL;
    uint32_t *changed = store->map.changed; /* for one shard, or threads would race for its words */
    SP_EACH_SHARD (shard, store) {
        sp_cell *cell = &store->layout->cells[shard - first].cell;
        *cell = sp_shard_cell(runtime, shard, 0, store->map.slots);
        cell->changed = changed;
        changed = NULL;
    }
}
