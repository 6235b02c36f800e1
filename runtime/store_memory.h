/* The memory of a store, which follows its rows. */
#ifndef SP_RUNTIME_STORE_MEMORY_H
#define SP_RUNTIME_STORE_MEMORY_H

#include "runtime/store_state.h"

static inline uint32_t sp_buckets_for(uint32_t slots)
{
    return slots + slots / 4;
}

/* To a larger capacity, or to none. After a failure some arrays have grown, and may have moved. */
shardplan_status sp_resize_store(sp_store *store, sp_queue *queue, uint32_t capacity,
                                 shardplan_error **error);
/* Brings the layout's cells up to date, which steps copy before each kernel. */
void sp_publish_cells(sp_store *store);

#endif
