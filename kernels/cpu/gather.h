/* The inner loop of a lookup: sums of rows, in registers, behind a prefetch. */
#ifndef SP_KERNELS_CPU_GATHER_H
#define SP_KERNELS_CPU_GATHER_H

#include "kernels/cpu/isa.h"

/* Bags whose ids all take part, and are rows of the cell. */
typedef struct {
    const sp_cell *cell;
    sp_range columns;              /* of the cell; `out` starts with the first */
    const uint32_t *ids, *offsets; /* offsets index ids and weights; NULL: bag b is id b */
    const float *weights, *scales; /* or NULL */
    float *out;
    int64_t stride;
    uint32_t first_bag, end_bag;
    bool resumes; /* add to what `out` holds */
    bool streams; /* write past the cache */
} sp_gather;

void SP_ISA(sp_sum_bags)(const sp_gather *gather);

#endif
