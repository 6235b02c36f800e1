/* A store's rows in order: the oldest first for eviction and expiry, or by key for a file.
 *
 * One scan of the map ranks a 48th of its rows, and lasts until those are dropped or named again.
 * So over time, dropping costs by the rows dropped. */
#ifndef SP_RUNTIME_STORE_ORDER_H
#define SP_RUNTIME_STORE_ORDER_H

#include "runtime/store.h"

/* Gives how many of the oldest rows, that are neither spared nor victims, start at *rows: some, if
 * there are any, and about `wanted` where it can. */
size_t sp_oldest_rows(sp_store *store, sp_queue *queue, size_t wanted, const sp_ranked_row **rows);
/* Of those. */
void sp_choose_victims(sp_store *store, size_t count);
/* Ends a run of those two calls. Without `keeps`, stamps may have been put back, and no victim
 * stays.
 */
void sp_end_choosing(sp_store *store, bool keeps);

/* After an update. */
void sp_expire_rows(sp_store *store, sp_queue *queue);

/* Lists the slots of all rows by rising key, until the store next changes. */
void sp_order_by_key(sp_store *store, sp_queue *queue);

static inline const uint32_t *sp_slots_by_key(const sp_store *store)
{
    return store->vacant + store->vacant_count;
}

#endif
