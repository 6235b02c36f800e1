/* The tables' gradients between deferred backwards and their update: copies of the lists that this
 * rank's cells pooled, and of their bags' gradients. */
#ifndef SP_EMBEDDING_KEPT_H
#define SP_EMBEDDING_KEPT_H

#include "embedding/update.h"

typedef struct {
    sp_buffer buffer;
    sp_lookup *lookups; /* as the step's, and empty where the table took no part */
} sp_kept_backward;

typedef struct sp_kept {
    sp_context context; /* of the update and the norm */
    sp_update update;
    sp_row_update *measures; /* the update's jobs, as the norm needs them */
    float *square_sums;
    size_t square_sum_count;

    sp_kept_backward *backwards;
    size_t count, capacity;
    size_t made;       /* backwards with memory, which later ones reuse */
    sp_lookup *merged; /* room for all of theirs, cell by cell */
    size_t merged_capacity;

    sp_copies copies; /* these three fill one backward */
    sp_merge *spreads;
    sp_bag_matrix *parts;
    size_t spread_count;
} sp_kept;

static inline size_t sp_kept_backwards(const shardplan_runtime *runtime)
{
    return runtime->kept ? runtime->kept->count : 0;
}

/* Makes runtime->kept, unless it is there. Nothing here is collective. */
shardplan_status sp_open_kept(shardplan_runtime *runtime, shardplan_error **error);
/* Both take a step's update: once its matrices are in place, and once they hold the gradients. */
shardplan_status sp_make_room_to_keep(const sp_update *update, shardplan_error **error);
void sp_keep(const sp_update *update, double gradient_scale);
/* Fills `merged`, and says which tables take part. */
void sp_merge_kept(sp_kept *kept);

#endif
