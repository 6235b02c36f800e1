/* What the queues and kernels of one GPU share. */
#ifndef SP_KERNELS_CUDA_GPU_H
#define SP_KERNELS_CUDA_GPU_H

#include "kernels/device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

SP_BEGIN_C

typedef struct sp_cuda_queue sp_cuda_queue;
typedef struct sp_cuda_watch sp_cuda_watch;

/* Something that puts work on the GPU which ends only if a peer answers. */
struct sp_cuda_watch {
    sp_cuda_watch *next;
    /* Why a wait that has lasted this long should end, or NULL. */
    const char *(*trouble)(sp_cuda_watch *watch, double seconds);
    /* Ends the work of all the GPU's watches for good, since one's may stand behind another's. */
    void (*abort_all)(sp_cuda_watch *watch);
};

typedef struct {
    sp_device base;
    sp_device_ops ops;
    int number;
    bool tf32;
    size_t memory_bytes;
    /* The driver's: the CUDA runtime cannot go back to having no context, nor tell how far an
     * allocation reaches. */
    __typeof__(cuCtxGetCurrent) *get_context;
    __typeof__(cuCtxSetCurrent) *set_context;
    __typeof__(cuPointerGetAttributes) *describe_pointer;
    sp_cuda_queue *queues;
    sp_cuda_watch *watches;
    struct sp_cublas *blas; /* NULL until dense layers need it */
} sp_gpu;

/* Makes the GPU the thread's current one, and gives what sp_gpu_leave() puts back. */
static inline CUcontext sp_gpu_enter(const sp_gpu *gpu)
{
    /* Both worked at creation. If the GPU has failed since, so does the caller's next call. */
    CUcontext before = NULL;
    (void)gpu->get_context(&before);
    (void)cudaSetDevice(gpu->number);
    return before;
}

static inline void sp_gpu_leave(const sp_gpu *gpu, CUcontext before)
{
    /* Not cudaSetDevice: for a thread that had no GPU, it would take memory on GPU 0. */
    (void)gpu->set_context(before);
}

cudaError_t sp_find_in_driver(const char *name, void **function);

/* Each sets its part of the table. */
void sp_use_cuda_queues(sp_device_ops *ops);
void sp_use_cuda_resize(sp_device_ops *ops);
void sp_use_cuda_dedupe(sp_device_ops *ops);
void sp_use_cuda_map(sp_device_ops *ops);
void sp_use_cuda_arrays(sp_device_ops *ops);
void sp_use_cuda_check_ids(sp_device_ops *ops);
void sp_use_cuda_bucketize(sp_device_ops *ops);
void sp_use_cuda_pool(sp_device_ops *ops);
void sp_use_cuda_weight_gradients(sp_device_ops *ops);
void sp_use_cuda_merge(sp_device_ops *ops);
void sp_use_cuda_update(sp_device_ops *ops);
void sp_use_cuda_dense_update(sp_device_ops *ops);

SP_END_C
#endif
