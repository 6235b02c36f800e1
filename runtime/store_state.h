/* A row band of a dynamic table on this rank: which key has which slot, in all the band's shards
 * here. The map lies on the device; the host keeps the vacant slots. */
#ifndef SP_RUNTIME_STORE_STATE_H
#define SP_RUNTIME_STORE_STATE_H

#include "runtime/layout.h"

typedef struct {
    int64_t stamp;
    uint64_t key;
    uint32_t slot;
} sp_ranked_row;

/* The lowest rows in some order, as they were when they were ranked. */
typedef struct {
    sp_ranked_row *rows;
    size_t first, count;
    size_t checked; /* so many, from the first, are known to be unchanged */
    int64_t step;   /* to come, when they were ranked */
} sp_ranking;

typedef struct sp_store {
    shardplan_runtime *runtime;
    size_t table;
    sp_table_layout *layout;
    uint32_t band;
    bool speaks; /* for the band, as one of its ranks does */

    sp_map map;
    uint32_t capacity; /* in slots */
    uint32_t held;
    uint32_t *vacant; /* [capacity]: the slots below map.slots without a row; then the victims */
    uint32_t vacant_count, victim_count;
    uint32_t births; /* counts insertions */
    uint64_t losses; /* counts the times that rows went */
    int64_t created, dropped;
    int64_t stamp;    /* the last that rows were given */
    uint32_t stamped; /* rows that have it */
    sp_ranking oldest;
    sp_ranked_row last_victim;
    int64_t incoming; /* rows, while it is loaded */
    /* Of a table that trains: the base's rows that have been dropped since. */
    uint64_t *lost_keys; /* [capacity] */
    uint32_t lost_count, base_births;

    sp_buffer entries, heads, marks;
    /* Rows move between host and device through these. */
    sp_buffer piece;
    void *host_piece;
    int64_t host_bytes;
} sp_store;

/* A stamp is a row's last step, above a number that tells whether an update is yet to name it. */
enum { SP_EPOCH_BITS = 24 };

static inline int64_t sp_step_of(int64_t stamp)
{
    return stamp >> SP_EPOCH_BITS;
}

static inline int64_t sp_stamp_of(int64_t step)
{
    return step * (INT64_C(1) << SP_EPOCH_BITS);
}

/* Of the rows that the coming update names, which eviction spares. */
static inline int64_t sp_coming_stamp(const sp_store *store)
{
    const sp_parameter_state *state = &store->runtime->states[store->table];
    return sp_stamp_of(state->steps + 1) + 1 + state->epoch % ((1U << SP_EPOCH_BITS) - 1);
}

static inline uint32_t sp_spared_rows(const sp_store *store)
{
    return store->stamp == sp_coming_stamp(store) ? store->stamped : 0;
}

static inline void sp_spare_rows(sp_store *store, uint32_t more)
{
    store->stamped = sp_spared_rows(store) + more;
    store->stamp = sp_coming_stamp(store);
}

/* Goes through the store's shards, which `shard` then points to. */
#define SP_EACH_SHARD(shard, of_store)                                                             \
    for (sp_stored_shard * (shard) = sp_next_shard(of_store, NULL); (shard);                       \
         (shard) = sp_next_shard(of_store, shard))

static inline sp_stored_shard *sp_next_shard(const sp_store *store, sp_stored_shard *shard)
{
    const sp_parameter_state *state = &store->runtime->states[store->table];
    sp_stored_shard *first = &store->runtime->shards[state->first_shard];
    for (shard = shard ? shard + 1 : first; shard < first + state->shard_count; shard++) {
        if (shard->store == store)
            return shard;
    }
    return NULL;
}

/* How many entries go through the piece at a time. */
static inline uint32_t sp_piece_rows(uint32_t slots)
{
    return SP_MIN(SP_MAX(slots / 64 * 2, 64), 4096);
}

/* A ranking has twice this room. So a scan of the map reads up to 48 entries per row ranked. */
static inline size_t sp_ranked_rows(uint32_t slots)
{
    return SP_MAX(slots / 48, 64);
}

#endif
