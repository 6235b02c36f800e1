/* Moves weights and optimizer state between the shards and a file, in bounded runs of whole rows.
 */
#ifndef SP_CHECKPOINT_TRANSFER_H
#define SP_CHECKPOINT_TRANSFER_H

#include "checkpoint/band.h"
#include "exchange/comm.h"

/* Reads or writes rows of a band's tensor, in host memory and in the tensor's type.
 * Each row is written once, and read once for each copy of it. */
typedef shardplan_status sp_row_access(void *context, const sp_file_band *band, sp_range rows,
                                       void *data, shardplan_error **error);

typedef struct {
    shardplan_runtime *runtime;
    sp_bands bands;
    sp_row_access *access;
    void *context;
    int64_t budget; /* for staging; the same on all ranks */
    int64_t staging_bytes;
    bool is_charged;
    char *staging;
    sp_buffer piece;                 /* on the device, where changed rows are packed */
    sp_span *cell_spans, *run_spans; /* [world_size], empty between exchanges */
    int64_t done, total;
    shardplan_status status;
    shardplan_error *faults;
} sp_transfer;

/* Allocates all that it needs. Collective. Whatever the outcome, end with sp_transfer_destroy(),
 * which also takes {0}. */
shardplan_status sp_transfer_create(sp_transfer *t, shardplan_runtime *runtime,
                                    const sp_checkpoint_contents *contents, bool saving,
                                    shardplan_error **error);
/* Collective. */
shardplan_status sp_transfer_run(sp_transfer *t, sp_row_access *access, void *context,
                                 shardplan_error **error);
void sp_transfer_destroy(sp_transfer *t);

#endif
