/* Which rows have changed since a table was last loaded or saved. Kernels set a bit for each, on
 * the CPU only while the table has such a base. Nothing here is collective. */
#ifndef SP_RUNTIME_TRACKING_H
#define SP_RUNTIME_TRACKING_H

#include "runtime/runtime.h"

/* Takes the table as it is for the base. Between the begin and end of the runtime's queue. */
void sp_start_tracking(shardplan_runtime *runtime, size_t table, sp_base base);
void sp_stop_tracking(shardplan_runtime *runtime, size_t table);

/* Also between those. `rows` is NULL, or gets the shard's changed rows, rising: of a dynamic table
 * its slots, vacant ones too. Gives how many they are. */
int64_t sp_changed_rows(shardplan_runtime *runtime, const sp_stored_shard *shard, int64_t *rows);

/* Packs rows of an array on the device into `host`, or `unpacks` them. `piece` is device memory
 * for at least one row and 8 bytes. */
void sp_move_rows(sp_queue *queue, sp_buffer piece, void *array, size_t row_bytes,
                  const int64_t *rows, size_t count, void *host, bool unpacks);

#endif
