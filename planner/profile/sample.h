/* A stream of ids, of any 64 bits, in bounded memory: a uniform sample of its draws, and a sketch
 * of how many differ. */
#ifndef SP_PLANNER_PROFILE_SAMPLE_H
#define SP_PLANNER_PROFILE_SAMPLE_H

#include "base/common.h"

/* Set `most`, and zero the rest. */
typedef struct {
    size_t most; /* ids that it keeps, 1 or more */
    uint64_t *ids;
    size_t count, capacity;
    uint64_t seen;
    uint8_t *sketch; /* from when `seen` passes `most` */
} sp_id_sample;

/* False when out of memory, and then nothing is counted. */
bool sp_sample_ids(sp_id_sample *sample, const uint64_t *ids, size_t count);
void sp_sample_destroy(sp_id_sample *sample);

/* An id, and how often the sample has it. */
typedef struct {
    uint64_t id;
    int64_t draws;
} sp_id_count;

/* The sample's distinct ids in rising order, to free(); NULL when out of memory. */
sp_id_count *sp_count_ids(const sp_id_sample *sample, size_t *count);

/* How many of all ids differ, given how many of the sample's do. Past `most` it is an estimate,
 * with a deviation of 2%. */
int64_t sp_estimate_distinct(const sp_id_sample *sample, size_t sampled);

#endif
