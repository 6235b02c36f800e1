/* Pooling by max: each column's largest value in a bag, and the position of the id that has it. */
#ifndef SP_KERNELS_CPU_MAXIMUM_H
#define SP_KERNELS_CPU_MAXIMUM_H

#include "kernels/cpu/isa.h"

void SP_ISA(sp_max_bags)(const sp_lookup *lookup, sp_range bags, sp_range columns);

#endif
