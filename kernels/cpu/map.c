/* A search is a chain of cache misses, so many keys take each link of it together. */
#include "kernels/cpu/map.h"

#include "kernels/cpu/marks.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/tasks.h"

#include <string.h>

enum { GROUP = 1024, AHEAD = 16, BYTES_PER_KEY = 3 * SP_LINE_BYTES };

typedef struct {
    const sp_find *jobs;
    bool has_threads;
} find_call;

SP_INLINE void prefetch_entry(const sp_map *map, uint32_t slot)
{
    sp_prefetch_line(&map->entries[slot].key);
    sp_prefetch_line(&map->entries[slot].next);
}

/* Writes the slots of the `open` ones among a group's keys. */
static void search(const sp_map map, const uint64_t *keys, uint32_t *slots, uint16_t *open,
                   size_t count)
{
    for (size_t k = 0; k < count; k++)
        prefetch_entry(&map, slots[open[k]] = map.heads[slots[open[k]]]);
    while (count > 0) {
        size_t left = 0;
        for (size_t k = 0; k < count; k++) {
            const uint16_t i = open[k];
            const sp_entry *entry = &map.entries[slots[i]];
            const uint32_t goes_on = (entry->key != keys[i]) & (slots[i] != 0);
            slots[i] ^= (slots[i] ^ entry->next) & -goes_on;
            prefetch_entry(&map, slots[i]);
            open[left] = i;
            left += goes_on;
        }
        count = left;
    }
}

static void look_up(const sp_find *job, uint32_t first, uint32_t count)
{
    const sp_find j = *job; /* a copy, as the stores could alias it */
    const uint64_t *keys = j.keys + first;
    uint32_t *slots = j.slots + first;
    uint16_t open[GROUP] = {0};
    size_t opened = 0;
    for (uint32_t i = 0; i < count; i++) {
        sp_prefetch_list(keys + i);
        if (j.has_padding && keys[i] == j.padding) {
            slots[i] = SP_NONE;
        } else if (j.mode != SP_RESOLVE || slots[i] == 0) {
            sp_prefetch_line(&j.map.heads[slots[i] = sp_bucket_of(&j.map, keys[i])]);
            open[opened++] = (uint16_t)i;
        }
    }
    search(j.map, keys, slots, open, opened);
}

static void stamp(const sp_find *job, uint32_t first, uint32_t end, bool has_threads,
                  sp_tally *tally)
{
    const sp_find j = *job;
    for (uint32_t i = first; i < end; i++) {
        if (j.slots[i] == 0 || j.slots[i] == SP_NONE) {
            tally->missing += j.slots[i] == 0;
            j.log[i] = (int64_t)j.keys[i];
            continue;
        }
        int64_t *own = &j.map.entries[j.slots[i]].stamp;
        int64_t old = __atomic_load_n(own, __ATOMIC_RELAXED);
        if (!has_threads)
            *own = j.stamp;
        else if (old != j.stamp)
            old = __atomic_exchange_n(own, j.stamp, __ATOMIC_RELAXED);
        j.log[i] = old;
        tally->stamped += old != j.stamp;
    }
    for (uint32_t i = first; j.map.changed && i < end; i++) {
        if (j.slots[i] != 0 && j.slots[i] != SP_NONE && j.log[i] != j.stamp)
            sp_mark(j.map.changed, j.slots[i], has_threads);
    }
}

static void find_share(const void *context, size_t index, sp_share share)
{
    const find_call *call = context;
    const sp_find *job = &call->jobs[index];
    const sp_range range = sp_share_of(share, job->count);
    const uint32_t first = (uint32_t)range.offset, end = first + (uint32_t)range.size;
    sp_tally tally = {0};
    if (job->mode == SP_UNTOUCH) {
        for (uint32_t i = first; i < end; i++) {
            if (job->slots[i] != 0 && job->slots[i] != SP_NONE && job->log[i] != job->stamp)
                job->map.entries[job->slots[i]].stamp = job->log[i];
        }
    } else if (job->mode == SP_VERIFY) {
        for (uint32_t i = first; i < end; i++)
            tally.missing += sp_has_lost_its_row(job, i);
    } else {
        for (uint32_t i = first; i < end; i += GROUP) {
            look_up(job, i, SP_MIN(end - i, GROUP));
            if (job->mode == SP_TOUCH)
                stamp(job, i, SP_MIN(i + GROUP, end), call->has_threads, &tally);
        }
    }
    if (tally.missing > 0 || tally.stamped > 0) {
        __atomic_fetch_add(&job->tally->missing, tally.missing, __ATOMIC_RELAXED);
        __atomic_fetch_add(&job->tally->stamped, tally.stamped, __ATOMIC_RELAXED);
    }
}

static uint64_t find_bytes(const void *context, size_t index)
{
    return ((const find_call *)context)->jobs[index].count * (uint64_t)BYTES_PER_KEY;
}

static void find(sp_queue *queue, const sp_find *jobs, size_t count)
{
    const find_call call = {jobs, queue->device->threads > 1};
    sp_run_tasks(&(sp_tasks){&call, count, find_bytes, find_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

static void insert(sp_queue *queue, const sp_insert *job)
{
    (void)queue;
    const sp_map *map = &job->map;
    for (uint32_t i = 0; i < job->count; i++) {
        const uint32_t later = SP_MIN(i + AHEAD, job->count - 1);
        sp_prefetch_line(&map->heads[sp_bucket_of(map, job->keys[later])]);
        prefetch_entry(map, job->slots[later]);
        uint32_t *head = &map->heads[sp_bucket_of(map, job->keys[i])];
        map->entries[job->slots[i]] =
            (sp_entry){job->keys[i], job->stamps ? job->stamps[i] : job->stamp, *head, job->birth};
        *head = job->slots[i];
        if (map->changed)
            sp_mark(map->changed, job->slots[i], false);
    }
}

static void vacate(sp_queue *queue, const sp_map *map, uint32_t *slots, uint32_t count)
{
    (void)queue;
    for (uint32_t i = 0; i < count; i++) {
        sp_entry *entry = &map->entries[slots[i]];
        entry->stamp = SP_VACANT;
        sp_prefetch_line(&map->heads[slots[i] = sp_bucket_of(map, entry->key)]);
    }
    for (uint32_t i = 0; i < count; i++) {
        prefetch_entry(map, map->heads[slots[SP_MIN(i + AHEAD, count - 1)]]);
        const uint32_t chain = map->heads[slots[i]];
        map->heads[slots[i]] = 0;
        sp_relink(map, chain);
    }
}

static void split(sp_queue *queue, const sp_map *map, uint32_t first)
{
    (void)queue;
    for (uint32_t bucket = first; bucket < map->buckets; bucket++) {
        prefetch_entry(map, map->heads[SP_MIN(bucket + AHEAD, map->buckets - 1) & map->mask >> 1]);
        sp_split_into(map, bucket);
    }
}

static void pack_rows(sp_queue *queue, void *packed, void *array, size_t row_bytes,
                      const uint32_t *rows, uint32_t count, bool unpacks)
{
    (void)queue;
    for (uint32_t i = 0; i < count; i++) {
        char *there = (char *)packed + i * row_bytes, *row = (char *)array + rows[i] * row_bytes;
        sp_prefetch((char *)array + rows[SP_MIN(i + AHEAD, count - 1)] * row_bytes, row_bytes);
        memcpy(unpacks ? row : there, unpacks ? there : row, row_bytes);
    }
}

void sp_use_map_kernels(sp_device_ops *ops)
{
    ops->find = find;
    ops->insert = insert;
    ops->vacate = vacate;
    ops->split = split;
    ops->pack_rows = pack_rows;
}
