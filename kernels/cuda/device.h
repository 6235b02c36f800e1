/* Opening a GPU as a device. */
#ifndef SP_KERNELS_CUDA_DEVICE_H
#define SP_KERNELS_CUDA_DEVICE_H

#include "kernels/device.h"

shardplan_status sp_gpu_count(int *count, shardplan_error **error);
shardplan_status sp_gpu_create(int number, bool tf32, sp_device **out, uint64_t *bus_id,
                               shardplan_error **error);

#endif
