/* A dynamic table's map from keys to slots, and what the kernels are asked to do with it.
 *
 * Buckets are chains, and grow by linear hashing: one more bucket splits one chain, so the map
 * never rehashes as a whole, and dropping leaves no tombstone. Slot 0 ends a chain. It is also the
 * row of zeros, which an id without a row reads. */
#ifndef SP_KERNELS_MAP_H
#define SP_KERNELS_MAP_H

#include "base/common.h"

#define SP_VACANT INT64_MAX

typedef struct {
    uint64_t key;
    int64_t stamp; /* when it was last named, or SP_VACANT */
    uint32_t next;
    uint32_t birth; /* the number of the insertion that made it */
} sp_entry;

typedef struct {
    sp_entry *entries; /* [slots] */
    uint32_t *heads;   /* [buckets] */
    uint32_t slots, buckets;
    uint32_t mask;     /* the least 2^n - 1 that covers the buckets */
    uint32_t *changed; /* NULL; or a bit for each slot, set as it gets a row or another stamp */
} sp_map;

/* By the key's low bits, as its high ones have chosen the band. */
SP_SHARED_INLINE uint32_t sp_bucket_of(const sp_map *map, uint64_t key)
{
    const uint32_t bucket = (uint32_t)key & map->mask;
    return bucket & (bucket < map->buckets ? map->mask : map->mask >> 1);
}

/* Puts the entries of a chain that no bucket holds into their buckets, but for the vacant ones. */
SP_SHARED_INLINE void sp_relink(const sp_map *map, uint32_t slot)
{
    for (uint32_t next; slot != 0; slot = next) {
        sp_entry *entry = &map->entries[slot];
        next = entry->next;
        if (entry->stamp == SP_VACANT)
            continue;
        uint32_t *head = &map->heads[sp_bucket_of(map, entry->key)];
        entry->next = *head;
        *head = slot;
    }
}

/* For a bucket in the upper half of the mask, which the map has just gained. */
SP_SHARED_INLINE void sp_split_into(const sp_map *map, uint32_t bucket)
{
    uint32_t *source = &map->heads[bucket & map->mask >> 1];
    const uint32_t chain = *source;
    *source = map->heads[bucket] = 0;
    sp_relink(map, chain);
}

typedef enum {
    SP_LOOK,    /* writes each key's slot: 0 if it has none, and UINT32_MAX for padding */
    SP_TOUCH,   /* also stamps the rows, and logs their old stamps, or the key if there is no row */
    SP_UNTOUCH, /* puts the logged stamps back */
    SP_RESOLVE, /* as SP_LOOK, for the keys whose slot is 0 */
    SP_VERIFY   /* only counts as missing the slots that have lost their row since `old_birth` */
} sp_find_mode;

typedef struct {
    uint32_t missing; /* keys, with their repeats */
    uint32_t stamped; /* rows that had another stamp */
    uint32_t fresh;   /* left for the caller */
} sp_tally;

typedef struct {
    sp_map map;
    sp_find_mode mode;
    const uint64_t *keys; /* [count], as are the next two */
    uint32_t *slots;
    int64_t *log;
    uint32_t count;
    bool has_padding;
    uint64_t padding;
    int64_t stamp;
    uint32_t old_birth, last_birth;
    sp_tally *tally; /* added to by SP_TOUCH and SP_VERIFY; jobs may share one, and a map */
} sp_find;

SP_SHARED_INLINE bool sp_has_lost_its_row(const sp_find *job, uint32_t index)
{
    const uint32_t slot = job->slots[index];
    if (slot >= job->map.slots)
        return slot != UINT32_MAX;
    const sp_entry *entry = &job->map.entries[slot];
    return entry->stamp == SP_VACANT || entry->key != job->keys[index] ||
           entry->birth - job->old_birth - 1 < job->last_birth - job->old_birth;
}

/* Gives keys that the map lacks a vacant slot each. */
typedef struct {
    sp_map map;
    const uint64_t *keys;  /* [count], as are the next two */
    const int64_t *stamps; /* NULL: all get `stamp` */
    const uint32_t *slots;
    uint32_t count, birth;
    int64_t stamp;
} sp_insert;

#endif
