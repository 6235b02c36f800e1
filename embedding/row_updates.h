/* Changing each named row once: what max_norm and the optimizers have in common.
 *
 * A rule that needs the whole row takes two passes under column cuts. The cells of a band see the
 * same ids, so between the passes each sends the others one number per row, and all sum those in
 * column order. */
#ifndef SP_EMBEDDING_ROW_UPDATES_H
#define SP_EMBEDDING_ROW_UPDATES_H

#include "embedding/context.h"

typedef struct {
    sp_context *step;
    sp_row_update *jobs;
    const sp_cell **cells; /* beside the jobs: the layout's, which a dynamic table changes */
    sp_lookup *lookups;    /* the caller's */
    size_t count, lookup_count;
    sp_copies sends;
    sp_reductions sums;
    sp_all_to_all row_sums;
    size_t *band_bytes; /* scratch: one per held band of a table */
} sp_row_updates;

/* With room for a job on each cell of the tables that `takes_part` picks. */
void sp_row_updates_init(sp_row_updates *updates, sp_context *step, sp_arena *host,
                         bool (*takes_part)(const sp_table *table));
void sp_clear_row_updates(sp_row_updates *updates);
/* Until it runs, the job of a dynamic cell has as many rows as that may get. */
void sp_add_row_update(sp_row_updates *updates, const sp_table_layout *table,
                       const sp_local_cell *cell, sp_row_update job);
size_t sp_listed_ids(const sp_row_updates *updates, const sp_row_update *update);
/* For the last jobs, one for each of the table's cells. */
void sp_lay_out_row_sums(sp_row_updates *updates, const sp_table_layout *table, bool is_max);
size_t sp_row_update_workspace(const sp_row_updates *updates, shardplan_error **error);
shardplan_status sp_run_row_updates(const sp_row_updates *updates, sp_stage stage,
                                    shardplan_error **error);

#endif
