/* Reads the rows of a file's tensor: summed for its checksum, scaled, and converted. */
#ifndef SP_CHECKPOINT_ORIGIN_H
#define SP_CHECKPOINT_ORIGIN_H

#include "checkpoint/checksum.h"
#include "checkpoint/contents.h"

typedef struct {
    const sp_tensor_entry *tensor;    /* NULL where no file has it */
    const char *checksum, *made_from; /* as the metadata has them, or NULL */
    const sp_tensor_entry *scale;     /* or NULL */
    bool scales_rows, scales_columns;
    shardplan_dtype dtype; /* for weights: that of their table */
} sp_origin;

#define SP_OTHER_IDS                                                                               \
    "%s: tensor \"%s\" was saved with \"ids\": \"%.32s\", but %s \"%s\" has \"%s\", so ids would " \
    "name "                                                                                        \
    "other rows; use the file's kind"
#define SP_REPEATED_ID                                                                             \
    "%s: tensor \"%s\" has the id %" PRId64                                                        \
    " more than once; allowed in table \"%s\": one row for each id"

/* Unless it `verifies`, it takes no checksum. Test scratch->failed afterwards. */
sp_origin sp_origin_of(sp_text *scratch, const sp_tensor_entry *tensor, bool verifies);

static inline bool sp_quantizes(const sp_origin *origin)
{
    return origin->tensor && sp_is_quantized(origin->dtype) &&
           origin->tensor->type != SHARDPLAN_TENSOR_U8;
}

/* Adds the rows' part of the checksum to *sum, unless that is NULL.
 * With a NULL `out` it does only that. */
shardplan_status sp_read_rows(const sp_origin *origin, sp_range rows, shardplan_tensor_type as,
                              void *out, uint64_t *sum, shardplan_error **error);

/* Where it has a checksum, fails unless `sum` is that of so many `readings` of the whole tensor. */
shardplan_status sp_compare_checksum(const sp_origin *origin, uint64_t sum, uint64_t readings,
                                     shardplan_error **error);
/* For a tensor that one rank reads whole. */
shardplan_status sp_verify_alone(const sp_origin *origin, shardplan_error **error);
/* A step count, of up to `most`, which is 2^n - 1. */
shardplan_status sp_read_steps(const sp_origin *origin, int64_t most, int64_t *steps,
                               shardplan_error **error);

#endif
