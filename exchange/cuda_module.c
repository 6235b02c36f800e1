#include "exchange/cuda_module.h"

#include "kernels/cuda/device.h"
#include "kernels/cuda/queue.h"

const sp_cuda_module shardplan_cuda_module_v1 = {
    .version = PACKAGE_VERSION,
    .count_gpus = sp_gpu_count,
    .device_create = sp_gpu_create,
    .pinned_alloc = sp_gpu_pinned_alloc,
    .pinned_free = sp_gpu_pinned_free,
    .transfer = sp_cuda_transfer,
#ifdef SP_WITH_NCCL
    .nccl_create = sp_nccl_create,
    .nccl_connect = sp_nccl_connect,
#endif
};
