/* Which rows a save writes, and where each band's go: of a dynamic table those that it holds, and
 * in a file of changes those that have changed. */
#ifndef SP_CHECKPOINT_SELECTION_H
#define SP_CHECKPOINT_SELECTION_H

#include "runtime/runtime.h"

typedef struct {
    int64_t held, changed, dropped;
} sp_row_tally;

typedef struct {
    sp_row_tally own, before; /* in its band, and in the bands before that */
    bool speaks;              /* for its band */
    /* For changes: [own.changed] in the file's order. The first are within the shard, or slots. */
    int64_t *rows, *ids, *last_steps;
} sp_shard_selection;

typedef struct {
    bool changes_only;
    size_t shard_count;
    sp_shard_selection *shards; /* beside the runtime's, for tables */
    sp_row_tally *tables;
} sp_selection;

/* Collective. Whatever the outcome, end with sp_selection_destroy(), which also takes {0}. */
shardplan_status sp_select_rows(sp_selection *selection, shardplan_runtime *runtime,
                                bool changes_only, const char *call, shardplan_error **error);
void sp_selection_destroy(sp_selection *selection);

#endif
