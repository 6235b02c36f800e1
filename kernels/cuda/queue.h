/* A queue on the caller's streams: its first failure and its waits. */
#ifndef SP_KERNELS_CUDA_QUEUE_H
#define SP_KERNELS_CUDA_QUEUE_H

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/staging.h"

SP_BEGIN_C

/* A kernel writes it while it is not set, and the host reads it without waiting. */
typedef struct {
    uint64_t is_set, job;
    int64_t place, value;
} sp_late_fault;

struct sp_cuda_queue {
    sp_queue base;
    sp_cuda_queue *next;
    CUcontext callers_context; /* between begin and end */
    cudaStream_t detour;       /* in place of cudaStreamPerThread */
    cudaEvent_t done;
    bool behind; /* work was queued since `done` was recorded */
    bool busy;   /* work was queued since the last wait */

    sp_staging staging;
    sp_late_fault *late;  /* pinned; NULL until it is needed */
    int sorted_side;      /* of the workspace's sorter, from a first pass to its second */
    void *blas_workspace; /* NULL unless dense layers run here */

    shardplan_status status;
    char failure[256];
};

static inline bool sp_cuda_ok(const sp_queue *queue)
{
    return ((const sp_cuda_queue *)queue)->status == SHARDPLAN_OK;
}

static inline cudaStream_t sp_cuda_stream(const sp_queue *queue)
{
    return (cudaStream_t)queue->stream;
}

/* Keeps the first failure. */
void sp_cuda_fail(sp_queue *base, shardplan_status status, const char *format, ...) SP_PRINTF(3, 4);
shardplan_status sp_cuda_report(const sp_queue *base, shardplan_error **error);
/* Follows every call that puts work on the queue's stream, with its outcome. */
void sp_cuda_queued(sp_queue *base, cudaError_t code, const char *what);

/* Waits for the queue's work, also after a failure. */
void sp_cuda_settle(sp_cuda_queue *queue);
/* The same for every queue, each of which keeps any failure. */
void sp_gpu_settle(sp_gpu *gpu);

/* Freeing waits for every queue, as it does for the device's memory. */
void *sp_gpu_pinned_alloc(sp_device *device, size_t bytes);
void sp_gpu_pinned_free(sp_device *device, void *memory);
/* Queues a copy between any two of device and pinned memory. */
void sp_cuda_transfer(sp_queue *queue, void *to, const void *from, size_t bytes);

/* Pinned room for all the arrays of one call, or NULL if the queue has failed. Where the staging is
 * used up it waits, so the room of an earlier call must not be needed any more. */
char *sp_cuda_stage(sp_queue *base, size_t bytes);
/* Gives the device's copy of that room's first `bytes`, which kernels must not change. */
const char *sp_cuda_send(sp_queue *base, size_t bytes);
/* The workspace, or NULL if the queue has failed or the workspace is smaller than that. */
void *sp_cuda_workspace(sp_queue *queue, size_t bytes);

sp_late_fault *sp_cuda_late_fault(sp_queue *base);

SP_END_C
#endif
