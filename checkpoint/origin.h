/* Reads the rows of a file's tensor: summed for its checksum, scaled, and converted. */
#ifndef SP_CHECKPOINT_ORIGIN_H
#define SP_CHECKPOINT_ORIGIN_H

#include "checkpoint/checksum.h"

typedef struct {
    const sp_tensor_entry *tensor; /* NULL where no file has it */
    const char *checksum;          /* NULL: not to be tested */
    const sp_tensor_entry *scale;  /* or NULL */
    bool scales_rows, scales_columns;
} sp_origin;

/* Adds the rows' part of the checksum to *sum. With a NULL `out` it does only that. */
shardplan_status sp_read_rows(const sp_origin *origin, sp_range rows, shardplan_tensor_type as,
                              void *out, uint64_t *sum, shardplan_error **error);

/* For a small tensor, which one rank reads whole. A NULL checksum passes. */
shardplan_status sp_verify_alone(const sp_tensor_entry *tensor, const char *checksum,
                                 shardplan_error **error);

#endif
