/* Adds and drops a store's rows. Every rank of a band sees the same keys in the same order, and so
 * picks the same slots. Nothing here is collective, and calls that take a queue may wait for it. */
#ifndef SP_RUNTIME_STORE_H
#define SP_RUNTIME_STORE_H

#include "runtime/store_state.h"

/* Needs the layout. */
shardplan_status sp_stores_create(shardplan_runtime *runtime, shardplan_error **error);
void sp_stores_destroy(shardplan_runtime *runtime);

/* Makes room for so many rows. A failure changes no row. */
shardplan_status sp_store_reserve(sp_store *store, sp_queue *queue, int64_t rows,
                                  shardplan_error **error);
/* The rest needs that room. This gives new keys, in device memory, their first values. */
void sp_store_add(sp_store *store, sp_queue *queue, const uint64_t *keys, uint32_t count);
void sp_store_drop_victims(sp_store *store, sp_queue *queue);

void sp_store_clear(sp_store *store, sp_queue *queue);
/* The next two are for loading, and take host arrays. This drops the rows that the keys have. */
void sp_store_remove(sp_store *store, sp_queue *queue, const uint64_t *keys, uint32_t count);
/* Gives the keys slots, with their first state and no weights yet: after a clearing, the next ones.
 * `slots` may be NULL. Gives the index of a key that is repeated, or `count`. */
uint32_t sp_store_restore(sp_store *store, sp_queue *queue, const uint64_t *keys,
                          const int64_t *stamps, uint32_t count, int64_t *slots);
/* Downloads some rows of the entries, or of a shard's array. */
void sp_store_read(sp_store *store, sp_queue *queue, const void *array, size_t row_bytes,
                   const uint32_t *slots, size_t count, void *out);
/* Their ids, or their last steps. */
void sp_store_read_ids(sp_store *store, sp_queue *queue, bool last_steps, const uint32_t *slots,
                       size_t count, int64_t *out);

#endif
