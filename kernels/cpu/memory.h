/* The CPU device's memory. */
#ifndef SP_KERNELS_CPU_MEMORY_H
#define SP_KERNELS_CPU_MEMORY_H

#include "kernels/device.h"

void sp_use_host_memory(sp_device_ops *ops);

#endif
