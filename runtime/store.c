#include "runtime/store.h"

#include "base/alloc.h"
#include "base/sized.h"
#include "runtime/shards.h"
#include "runtime/store_memory.h"

#include <inttypes.h>

static const sp_device_ops *ops_of(const sp_store *store)
{
    return store->runtime->device->ops;
}

void sp_store_clear(sp_store *store, sp_queue *queue)
{
    const sp_copy zeros[] = {{.to = store->map.entries, .bytes = sizeof(sp_entry)},
                             {.to = store->map.heads, .bytes = sizeof(uint32_t)}};
    ops_of(store)->copy(queue, zeros, SP_COUNT(zeros));
    store->map = (sp_map){store->map.entries, store->map.heads, .slots = 1, .buckets = 1};
    store->held = store->vacant_count = store->stamped = 0;
    store->oldest.first = store->oldest.count = 0;
    store->losses++;
    SP_EACH_SHARD (shard, store)
        sp_fill_slots(store->runtime, queue, shard, NULL, NULL, 1, SP_ZERO_WEIGHTS);
    sp_publish_cells(store);
}

static void list_stores(shardplan_runtime *runtime, size_t t)
{
    sp_table_layout *table = &runtime->layout->tables[t];
    table->stores = runtime->stores + runtime->store_count;
    for (uint32_t i = 0; i < table->held_band_count; i++)
        runtime->stores[runtime->store_count++] =
            (sp_store){runtime, t, table, table->held_bands[i],
                       .speaks = sp_speaker_of(table, table->held_bands[i]) == runtime->rank};
    for (uint32_t i = 0; i < table->cell_count; i++)
        runtime->shards[runtime->states[t].first_shard + i].store =
            &table->stores[table->cells[i].held_band];
}

shardplan_status sp_stores_create(shardplan_runtime *runtime, shardplan_error **error)
{
    const shardplan_plan *plan = runtime->plan;
    if (!runtime->layout->has_stores)
        return SHARDPLAN_OK;
    size_t count = 0;
    for (size_t t = 0; t < plan->table_count; t++)
        count += sp_is_dynamic(&plan->tables[t]) ? runtime->layout->tables[t].held_band_count : 0;
    if (!(runtime->stores = SP_NEW(sp_store, count)))
        return sp_out_of_memory(error, "dynamic tables");
    for (size_t t = 0; t < plan->table_count; t++) {
        if (sp_is_dynamic(&plan->tables[t]))
            list_stores(runtime, t);
    }
    shardplan_status status = SHARDPLAN_OK;
    runtime->device->ops->begin(runtime->queue, NULL);
    for (size_t i = 0; i < count && status == SHARDPLAN_OK; i++) {
        status = sp_resize_store(&runtime->stores[i], runtime->queue, 1, error);
        if (status == SHARDPLAN_OK)
            sp_store_clear(&runtime->stores[i], runtime->queue);
    }
    (void)runtime->device->ops->end(runtime->queue, NULL);
    return status == SHARDPLAN_OK ? runtime->device->ops->wait(runtime->queue, error) : status;
}

void sp_stores_destroy(shardplan_runtime *runtime)
{
    for (size_t i = 0; i < runtime->store_count; i++)
        (void)sp_resize_store(&runtime->stores[i], runtime->queue, 0, NULL);
    free(runtime->stores);
}

shardplan_status sp_store_reserve(sp_store *store, sp_queue *queue, int64_t rows,
                                  shardplan_error **error)
{
    const sp_table_layout *table = store->layout;
    if (rows < store->capacity)
        return SHARDPLAN_OK;
    if (rows >= SP_MAX_IDS)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "a shard of table \"%s\" would hold %" PRId64
                       " rows; allowed: up to %d; cut it into more",
                       table->table->name, rows, SP_MAX_IDS - 1);
    /* Room to spare ends at the band's share of a full table, which is what the plan counts. */
    const int64_t share = table->row_cuts[store->band + 1] - table->row_cuts[store->band];
    const int64_t roomy =
        rows <= share ? SP_MIN(rows + rows / 16 + 16, share) : rows + (int64_t)sqrt((double)rows);
    const int64_t most = SP_MIN(table->table->rows, SP_MAX_IDS - 1);
    return sp_resize_store(store, queue, (uint32_t)SP_MIN(roomy, most) + 1, error);
}

static void add_buckets(sp_store *store, sp_queue *queue)
{
    sp_map *map = &store->map;
    while (map->buckets < sp_buckets_for(map->slots)) {
        const uint32_t first = map->buckets;
        map->mask |= first > map->mask ? first : 0;
        map->buckets = SP_MIN(sp_buckets_for(map->slots) - 1, map->mask) + 1;
        ops_of(store)->split(queue, map, first);
    }
}

/* For up to a piece of keys. Their slots go to the piece's start. */
static void insert(sp_store *store, sp_queue *queue, sp_insert job, sp_filling how)
{
    uint32_t *slots = store->host_piece;
    for (uint32_t i = 0; i < job.count; i++)
        slots[i] =
            store->vacant_count > 0 ? store->vacant[--store->vacant_count] : store->map.slots++;
    ops_of(store)->upload(queue, store->piece.data, slots, job.count * sizeof *slots);
    add_buckets(store, queue);
    job.map = store->map;
    job.slots = store->piece.data;
    job.birth = ++store->births;
    ops_of(store)->insert(queue, &job);
    SP_EACH_SHARD (shard, store)
        sp_fill_slots(store->runtime, queue, shard, job.slots, job.keys, job.count, how);
    store->held += job.count;
    sp_publish_cells(store);
}

void sp_store_add(sp_store *store, sp_queue *queue, const uint64_t *keys, uint32_t count)
{
    const uint32_t most = sp_piece_rows(store->capacity) * (sizeof(sp_entry) / sizeof(uint32_t));
    sp_spare_rows(store, count);
    store->created += count;
    for (uint32_t done = 0; done < count; done += most)
        insert(store, queue,
               (sp_insert){
                   .keys = keys + done, .count = SP_MIN(most, count - done), .stamp = store->stamp},
               SP_SEED_WEIGHTS);
}

static void note_lost_keys(sp_store *store, sp_queue *queue, const uint32_t *slots, uint32_t count)
{
    sp_entry *entries = store->host_piece;
    sp_store_read(store, queue, store->map.entries, sizeof *entries, slots, count, entries);
    for (uint32_t i = 0; i < count && store->lost_count < store->capacity; i++) {
        if (entries[i].birth - store->base_births - 1 >= store->births - store->base_births)
            store->lost_keys[store->lost_count++] = entries[i].key;
    }
}

static void vacate_victims(sp_store *store, sp_queue *queue)
{
    const uint32_t most = sp_piece_rows(store->capacity);
    store->losses += store->victim_count > 0;
    store->held -= store->victim_count;
    while (store->victim_count > 0) {
        const uint32_t count = SP_MIN(most, store->victim_count);
        const uint32_t *slots = store->vacant + store->vacant_count;
        if (store->map.changed)
            note_lost_keys(store, queue, slots, count);
        ops_of(store)->upload(queue, store->piece.data, slots, count * sizeof *slots);
        ops_of(store)->vacate(queue, &store->map, store->piece.data, count);
        store->vacant_count += count;
        store->victim_count -= count;
    }
}

void sp_store_drop_victims(sp_store *store, sp_queue *queue)
{
    store->dropped += store->victim_count;
    vacate_victims(store, queue);
}

/* Where a piece of keys goes on the device, behind their slots. */
static uint64_t *upload_keys(sp_store *store, sp_queue *queue, const uint64_t *keys, uint32_t count)
{
    uint64_t *on_device = (uint64_t *)store->piece.data + sp_piece_rows(store->capacity) / 2;
    ops_of(store)->upload(queue, on_device, keys, count * sizeof *keys);
    return on_device;
}

/* Their slots lie in the host's piece, behind those of an insertion. */
static const uint32_t *find_slots(sp_store *store, sp_queue *queue, const uint64_t *keys,
                                  uint32_t count)
{
    const sp_find find = {
        .map = store->map, .keys = keys, .slots = store->piece.data, .count = count};
    uint32_t *slots = (uint32_t *)store->host_piece + count;
    memset(slots, 0, count * sizeof *slots); /* for a device that has failed */
    ops_of(store)->find(queue, &find, 1);
    ops_of(store)->download(queue, slots, find.slots, count * sizeof *slots);
    return slots;
}

void sp_store_remove(sp_store *store, sp_queue *queue, const uint64_t *keys, uint32_t count)
{
    const uint32_t most = sp_piece_rows(store->capacity);
    for (uint32_t done = 0; done < count; done += most) {
        const uint32_t run = SP_MIN(most, count - done);
        const uint32_t *slots =
            find_slots(store, queue, upload_keys(store, queue, keys + done, run), run);
        for (uint32_t i = 0; i < run; i++) {
            if (slots[i] != 0)
                store->vacant[store->vacant_count + store->victim_count++] = slots[i];
        }
        vacate_victims(store, queue);
    }
    store->oldest.first = store->oldest.count = 0;
}

uint32_t sp_store_restore(sp_store *store, sp_queue *queue, const uint64_t *keys,
                          const int64_t *stamps, uint32_t count, int64_t *slots)
{
    const uint32_t most = sp_piece_rows(store->capacity), *given = store->host_piece;
    for (uint32_t done = 0; done < count; done += most) {
        const uint32_t run = SP_MIN(most, count - done);
        uint64_t *on_device = upload_keys(store, queue, keys + done, run);
        ops_of(store)->upload(queue, on_device + most, stamps + done, run * sizeof *stamps);
        const uint32_t *found = find_slots(store, queue, on_device, run);
        for (uint32_t i = 0; i < run; i++) {
            if (found[i] != 0)
                return done + i;
        }
        insert(store, queue,
               (sp_insert){.keys = on_device, .stamps = (int64_t *)on_device + most, .count = run},
               SP_KEEP_WEIGHTS);
        found = find_slots(store, queue, on_device, run);
        for (uint32_t i = 0; i < run; i++) {
            if (found[i] != given[i])
                return done + i;
            if (slots)
                slots[done + i] = given[i];
        }
    }
    return count;
}

void sp_store_read(sp_store *store, sp_queue *queue, const void *array, size_t row_bytes,
                   const uint32_t *slots, size_t count, void *out)
{
    const size_t most = store->piece.bytes / (row_bytes + sizeof *slots);
    uint32_t *rows = store->piece.data;
    for (size_t done = 0; done < count; done += most) {
        const size_t run = SP_MIN(most, count - done);
        ops_of(store)->upload(queue, rows, slots + done, run * sizeof *slots);
        ops_of(store)->pack_rows(queue, rows + most, (void *)array, row_bytes, rows, (uint32_t)run,
                                 false);
        ops_of(store)->download(queue, (char *)out + done * row_bytes, rows + most,
                                run * row_bytes);
    }
}

void sp_store_read_ids(sp_store *store, sp_queue *queue, bool last_steps, const uint32_t *slots,
                       size_t count, int64_t *out)
{
    const size_t most = sp_piece_rows(store->capacity);
    sp_entry *entries = store->host_piece;
    for (size_t done = 0; done < count; done += most) {
        const size_t run = SP_MIN(most, count - done);
        sp_store_read(store, queue, store->map.entries, sizeof *entries, slots + done, run,
                      entries);
        for (size_t i = 0; i < run; i++)
            out[done + i] =
                last_steps ? sp_step_of(entries[i].stamp) : (int64_t)sp_unmix(entries[i].key);
    }
}

shardplan_status shardplan_runtime_row_counts(shardplan_runtime *runtime, size_t table,
                                              shardplan_row_counts *out, shardplan_error **error)
{
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_intent intent = {
        .call = __func__, .detail = table, .mismatch = "they must name the same table"};
    shardplan_error *local = NULL;
    if (table >= runtime->plan->table_count)
        status = sp_fail(&local, SHARDPLAN_INVALID, "%s: table is %zu, but the plan has %zu",
                         __func__, table, runtime->plan->table_count);
    else if (sp_write_sized(out, &(shardplan_row_counts){0}, sizeof *out) != SHARDPLAN_OK)
        status = sp_fail(&local, SHARDPLAN_INVALID, "%s: `out` is NULL, or has no size", __func__);
    status = sp_comm_agree(runtime->comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return sp_runtime_note(runtime, status);
    uint64_t sums[3] = {0};
    for (const sp_store *s = runtime->stores; s < runtime->stores + runtime->store_count; s++) {
        if (s->table == table && s->speaks) {
            sums[0] += s->held;
            sums[1] += (uint64_t)s->created;
            sums[2] += (uint64_t)s->dropped;
        }
    }
    status = sp_comm_add(runtime->comm, sums, SP_COUNT(sums), error);
    const sp_table *own = &runtime->plan->tables[table];
    const shardplan_row_counts counts = {.held = sp_is_dynamic(own) ? (int64_t)sums[0] : own->rows,
                                         .created = (int64_t)sums[1],
                                         .dropped = (int64_t)sums[2]};
    return status == SHARDPLAN_OK ? sp_write_sized(out, &counts, sizeof counts)
                                  : sp_runtime_note(runtime, status);
}
