/* A file of changes: the rows that differ from a base, and which base that is.
 *
 * A table's version is a hash of its tensors' checksums, so equal tables have equal versions. After
 * changes it is a hash of the version that they follow, and of their own checksums. */
#ifndef SP_CHECKPOINT_CHANGES_H
#define SP_CHECKPOINT_CHANGES_H

#include "checkpoint/origin.h"

/* A checksum of the header but for the caller's metadata, so that no change can go missing. */
uint64_t sp_seal_of(const sp_metadata_entry *metadata, size_t count, const sp_tensor_entry *tensors,
                    size_t tensor_count);
shardplan_status sp_check_seal(const shardplan_tensors *file, shardplan_error **error);

/* `sums` has the checksum of each part, or 0. `before` is {0} for a whole table. */
sp_version sp_version_after(sp_version before, const uint64_t sums[SP_PARTS], bool has_state);
/* Of a whole table in a file. `sums` has the checksums that the file lacks; NULL reads them. */
shardplan_status sp_base_of(const sp_origin origins[SP_PARTS], const uint64_t *sums, sp_base *out,
                            shardplan_error **error);

typedef struct {
    char text[96];
} sp_base_text;
sp_base_text sp_format_follows(const sp_base *base, int64_t table_rows);
sp_base_text sp_format_made_from(const sp_base *base);
/* The lowering in that text, or 0. */
int64_t sp_lowering_in(const sp_origin *weights);

/* One table's part of such a file. */
typedef struct {
    const shardplan_tensors *file; /* NULL where that lacks the table */
    sp_base follows;
    sp_version result;
    const char *optimizer; /* NULL without state */
    int64_t steps;
    sp_origin origins[SP_PARTS];
    int64_t count, dropped_count;
    /* Row numbers, rising; of a dynamic table ids, by rising mix(id). */
    int64_t *ids, *last_steps, *dropped;
} sp_table_changes;

/* Reads and checks all but the rows. Whatever the outcome, end with sp_table_changes_destroy(). */
shardplan_status sp_read_table_changes(sp_table_changes *out, const shardplan_tensors *file,
                                       const sp_checkpoint_contents *contents, size_t table,
                                       shardplan_error **error);
void sp_table_changes_destroy(sp_table_changes *changes);

/* Fails unless they follow `base`; `with_state`, also its state. */
shardplan_status sp_check_order(const sp_table_changes *changes, const sp_base *base,
                                const char *table, bool with_state, shardplan_error **error);

#endif
