/* Sorts the ids of each job by row, so that every row's gradient is summed once, in a fixed
 * order. */
#ifndef SP_KERNELS_CPU_SORT_H
#define SP_KERNELS_CPU_SORT_H

#include "kernels/cpu/tasks.h"
#include "kernels/device.h"

/* Sorted ids are cut into blocks of this many. Threads share out blocks; a row that fills whole
 * blocks is summed block by block, so it neither keeps one thread busy nor depends on their number.
 */
enum { SP_BLOCK_IDS = 1024 };

/* What an id adds to its row's gradient. The ids of a bag share one, unless weights or max set them
 * apart. */
typedef struct {
    const void *gradient;
    float scale;
    uint32_t lookup; /* among the job's */
} sp_term;

/* Beside a term, for max. */
typedef struct {
    uint32_t bag, position;
} sp_max_term;

static inline bool sp_has_term_per_id(const sp_lookup *lookup)
{
    return lookup->list.weights || lookup->is_max;
}

static inline uint32_t sp_term_count(const sp_lookup *lookup)
{
    return sp_has_term_per_id(lookup) ? lookup->list.count : lookup->list.bags;
}

/* A row in the high half, and a term's index in the low half. */
typedef uint64_t sp_sorted_id;

static inline uint32_t sp_row_of(sp_sorted_id id)
{
    return (uint32_t)(id >> 32);
}

/* One job's part of the workspace. */
typedef struct {
    sp_sorted_id *ids, *spare;
    sp_term *terms;
    sp_max_term *max_terms;   /* where any lookup is max */
    const sp_lookup *lookups; /* the job's */
    bool is_plain;            /* no lookup is max, and all gradients are fp32 */
    float *block_sums;        /* [blocks][width], set for the blocks that one row fills */
    uint32_t listed;          /* ids in the lookups */
    uint32_t count;           /* those that take part */
} sp_sorted_ids;

/* Roughly the bytes that updating the rows of `ids` ids touches. */
static inline uint64_t sp_update_bytes(const sp_row_update *job, uint64_t ids)
{
    return ids * (job->cell.width * sizeof(float) + 64);
}

/* The shares of a job together set its ids, terms and count, the same however many they are. */
void sp_sort_share(const sp_row_update *job, const sp_lookup *lookups, sp_sorted_ids *sorted,
                   sp_share share);

#endif
