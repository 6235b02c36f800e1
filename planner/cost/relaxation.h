/* For the lower bound: a few cuts of each table, such that every real sharding of it is at least as
 * slow as one of them in every figure. */
#ifndef SP_PLANNER_COST_RELAXATION_H
#define SP_PLANNER_COST_RELAXATION_H

#include "planner/cost/cost.h"

/* The stages that shards load, joined where they rise and fall together. */
enum { SP_GROUP_IDS, SP_GROUP_ROWS, SP_GROUP_BAGS, SP_GROUPS };

/* In seconds. */
typedef struct {
    double common;             /* on every rank */
    double mean[SP_GROUPS];    /* of its shards, on the mean rank */
    double largest[SP_GROUPS]; /* on the rank that has the most of it */
    unsigned extras;
    bool ends_table;
} sp_relaxed_cut;

/* Table by table. free() `cuts`, also after a failure. */
typedef struct {
    sp_relaxed_cut *cuts;
    size_t count, capacity;
    bool failed; /* out of memory */
} sp_relaxation;

/* No rank may hold more than `most_bytes`. */
sp_relaxation sp_relax_tables(const sp_model *model, double most_bytes);

#endif
