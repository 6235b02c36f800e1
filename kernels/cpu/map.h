/* The kernels that wait for memory rather than compute, and so serve every instruction set. */
#ifndef SP_KERNELS_CPU_MAP_H
#define SP_KERNELS_CPU_MAP_H

#include "kernels/device.h"

void sp_use_map_kernels(sp_device_ops *ops);
void sp_use_dedupe_kernel(sp_device_ops *ops);

#endif
