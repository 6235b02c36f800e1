/* The asker's side of the distinct route. The rows that come back are a small table of its own: it
 * pools its bags from that, and sums each row's gradient before that returns. */
#ifndef SP_EMBEDDING_DISTINCT_H
#define SP_EMBEDDING_DISTINCT_H

#include "embedding/outputs.h"

typedef struct {
    sp_context *step;
    sp_outputs *outputs;
    size_t count;
    size_t *features;
    sp_lookup *lookups;
    float **gradients;   /* NULL where none will come */
    sp_row_update *sums; /* for the others */
    size_t sum_count;
} sp_distinct;

void sp_distinct_init(sp_distinct *distinct, sp_outputs *outputs, sp_arena *host);
void sp_lay_out_distinct(sp_distinct *distinct);
size_t sp_distinct_workspace(const sp_distinct *distinct, shardplan_error **error);

/* Before the owners pool, and after they have delivered. */
void sp_expect_distinct_rows(sp_distinct *distinct);
void sp_pool_distinct_rows(sp_distinct *distinct);
/* Before the gradients are spread. */
void sp_sum_distinct_gradients(sp_distinct *distinct);
/* The gradients of per-id weights. */
void sp_weigh_distinct_rows(sp_distinct *distinct);

#endif
