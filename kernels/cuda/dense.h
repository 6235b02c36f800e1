#ifndef SP_KERNELS_CUDA_DENSE_H
#define SP_KERNELS_CUDA_DENSE_H

#include "kernels/cuda/gpu.h"
#include "kernels/dense.h"

SP_BEGIN_C

/* Loads cuBLAS on its first call for a device. */
shardplan_status sp_cuda_dense_ops(sp_queue *queue, const struct sp_dense_ops **out,
                                   shardplan_error **error);
/* Releases what that call made, if anything. */
void sp_cuda_dense_close(sp_gpu *gpu);

void sp_cuda_map(sp_queue *queue, const sp_sweep *job);
void sp_cuda_fold(sp_queue *queue, const sp_sweep *job);

SP_END_C
#endif
