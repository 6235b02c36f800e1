/* Whole tables with their optimizer state, gathered from the shards onto every rank. */
#ifndef SP_TESTS_STEP_SNAPSHOT_H
#define SP_TESTS_STEP_SNAPSHOT_H

#include "tests/step/design.h"

typedef enum { WEIGHTS, STATE, SECOND_STATE, ARRAY_KINDS } array_kind;

typedef struct {
    float *values; /* all arrays; release it with free() */
    size_t count;
    float *arrays[MOST_TABLES][ARRAY_KINDS]; /* [rows][array_width()] */
} snapshot;

/* 0 where the table has no such array. */
int64_t array_width(const table_design *table, array_kind kind);

/* All NaN, which marks an element that nothing has given yet. */
snapshot snapshot_blank(const design *d);
/* Fails unless some rank holds each element, and all its copies have the same bits. Collective. */
snapshot snapshot_take(const design *d, shardplan_runtime *runtime, shardplan_comm *comm);
void assert_same_snapshots(const snapshot *a, const snapshot *b);

#endif
