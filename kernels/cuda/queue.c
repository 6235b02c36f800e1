#include "kernels/cuda/queue.h"

#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/text.h"

#include <sched.h>
#include <stdio.h>

/* Most of it is for what the blocks of check_ids find. */
enum { STAGING_SLACK = 48 << 10 };

static sp_gpu *gpu_of(const sp_cuda_queue *queue)
{
    return (sp_gpu *)queue->base.device;
}

void sp_cuda_fail(sp_queue *base, shardplan_status status, const char *format, ...)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    if (queue->status != SHARDPLAN_OK)
        return;
    queue->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(queue->failure, sizeof queue->failure, format, arguments);
    va_end(arguments);
}

shardplan_status sp_cuda_report(const sp_queue *base, shardplan_error **error)
{
    const sp_cuda_queue *queue = (const sp_cuda_queue *)base;
    if (queue->status == SHARDPLAN_OK)
        return SHARDPLAN_OK;
    return sp_fail(error, queue->status, "GPU %d: %s", gpu_of(queue)->number, queue->failure);
}

static void check(sp_cuda_queue *queue, cudaError_t code, const char *what)
{
    if (code != cudaSuccess)
        sp_cuda_fail(&queue->base, SHARDPLAN_DEVICE_ERROR, "%s failed (CUDA error %d: %s)%s", what,
                     (int)code, cudaGetErrorString(code),
                     code == cudaErrorNoKernelImageForDevice
                         ? "; name this GPU's architecture in configure's --with-cuda-arch"
                         : "");
}

void sp_cuda_queued(sp_queue *base, cudaError_t code, const char *what)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    if (!base->is_captured)
        queue->behind = queue->busy = true;
    check(queue, code, what);
}

static void record(sp_cuda_queue *queue)
{
    if (queue->behind)
        check(queue, cudaEventRecord(queue->done, sp_cuda_stream(&queue->base)),
              "using the stream");
    queue->behind = false;
}

static void ask_watches(sp_cuda_queue *queue, double seconds)
{
    for (sp_cuda_watch *watch = gpu_of(queue)->watches; watch; watch = watch->next) {
        const char *trouble = watch->trouble(watch, seconds);
        if (trouble) {
            sp_cuda_fail(&queue->base, SHARDPLAN_TRANSPORT_ERROR, "%s", trouble);
            watch->abort_all(watch);
            return;
        }
    }
}

void sp_cuda_settle(sp_cuda_queue *queue)
{
    if (queue->base.is_captured)
        sp_cuda_fail(&queue->base, SHARDPLAN_DEVICE_ERROR,
                     "a captured call had to wait, as with staged exchanges or a larger batch");
    if (!queue->busy)
        return;
    record(queue);
    /* While a peer can hold the work up, poll: cudaEventSynchronize might never return. */
    const double start = sp_seconds();
    cudaError_t code = cudaErrorNotReady;
    while (gpu_of(queue)->watches && (code = cudaEventQuery(queue->done)) == cudaErrorNotReady) {
        ask_watches(queue, sp_seconds() - start);
        sched_yield();
    }
    check(queue, code == cudaErrorNotReady ? cudaEventSynchronize(queue->done) : code,
          "queued work");
    queue->busy = false;
    if (sp_staging_is_half_full(&queue->staging))
        sp_staging_clear(&queue->staging);
}

void sp_gpu_settle(sp_gpu *gpu)
{
    for (sp_cuda_queue *queue = gpu->queues; queue; queue = queue->next)
        sp_cuda_settle(queue);
}

static void *allocate(sp_device *device, cudaError_t (*allocator)(void **, size_t), size_t bytes)
{
    void *memory = NULL;
    CUcontext before = sp_gpu_enter((sp_gpu *)device);
    const cudaError_t code = allocator(&memory, SP_MAX(bytes, 1));
    sp_gpu_leave((sp_gpu *)device, before);
    return code == cudaSuccess ? memory : NULL;
}

static void release(sp_device *device, cudaError_t (*deallocator)(void *), void *memory)
{
    if (!memory)
        return;
    CUcontext before = sp_gpu_enter((sp_gpu *)device);
    /* CUDA may wait here by itself, but promises nothing, and has no time-out for a silent peer. */
    sp_gpu_settle((sp_gpu *)device);
    (void)deallocator(memory);
    sp_gpu_leave((sp_gpu *)device, before);
}

static void *device_alloc(sp_device *device, size_t bytes)
{
    return allocate(device, cudaMalloc, bytes);
}

static void device_free(sp_device *device, void *memory, size_t bytes)
{
    (void)bytes;
    release(device, cudaFree, memory);
}

void *sp_gpu_pinned_alloc(sp_device *device, size_t bytes)
{
    return allocate(device, cudaMallocHost, bytes);
}

void sp_gpu_pinned_free(sp_device *device, void *memory)
{
    release(device, cudaFreeHost, memory);
}

void sp_cuda_transfer(sp_queue *queue, void *to, const void *from, size_t bytes)
{
    if (bytes > 0 && sp_cuda_ok(queue))
        sp_cuda_queued(queue,
                       cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, sp_cuda_stream(queue)),
                       "a copy");
}

static void release_staging(sp_device *device, const sp_staging *staging)
{
    sp_gpu_pinned_free(device, staging->host);
    device->ops->free(device, staging->device, staging->bytes);
}

static shardplan_status queue_reserve(sp_queue *base, size_t bytes, shardplan_error **error)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    sp_device *device = base->device;
    /* Beside the callers' arrays go a few words per job, and each array's padding. */
    bytes = 2 * (bytes + bytes / 4 + STAGING_SLACK);
    if (bytes <= queue->staging.bytes)
        return SHARDPLAN_OK;
    const sp_staging larger = {.host = sp_gpu_pinned_alloc(device, bytes),
                               .device = device->ops->alloc(device, bytes),
                               .bytes = bytes};
    if (!larger.host || !larger.device) {
        release_staging(device, &larger);
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY, "out of memory for %s of kernel arguments",
                       sp_format_bytes((int64_t)bytes).text);
    }
    release_staging(device, &queue->staging);
    queue->staging = larger;
    return SHARDPLAN_OK;
}

char *sp_cuda_stage(sp_queue *base, size_t bytes)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    sp_staging *staging = &queue->staging;
    if (bytes > staging->bytes - staging->used) {
        sp_cuda_settle(queue);
        sp_staging_clear(staging);
    }
    if (bytes > staging->bytes && queue_reserve(base, bytes, NULL) != SHARDPLAN_OK)
        sp_cuda_fail(base, SHARDPLAN_DEVICE_ERROR, "out of memory for a kernel's arguments");
    return sp_cuda_ok(base) ? staging->host + staging->used : NULL;
}

const char *sp_cuda_send(sp_queue *base, size_t bytes)
{
    sp_staging *staging = &((sp_cuda_queue *)base)->staging;
    bool is_new;
    const size_t offset = sp_staging_find(staging, bytes, &is_new);
    if (is_new)
        sp_cuda_transfer(base, staging->device + offset, staging->host + offset, bytes);
    return staging->device + offset;
}

void *sp_cuda_workspace(sp_queue *queue, size_t bytes)
{
    if (bytes > queue->workspace_bytes)
        sp_cuda_fail(queue, SHARDPLAN_DEVICE_ERROR,
                     "a kernel needs %zu bytes of workspace, not %zu", bytes,
                     queue->workspace_bytes);
    return sp_cuda_ok(queue) ? queue->workspace : NULL;
}

sp_late_fault *sp_cuda_late_fault(sp_queue *base)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    if (!queue->late && (queue->late = sp_gpu_pinned_alloc(base->device, sizeof *queue->late)))
        queue->late->is_set = 0;
    if (!queue->late)
        sp_cuda_fail(base, SHARDPLAN_DEVICE_ERROR, "out of pinned memory for a check's findings");
    return queue->late;
}

static bool take_late_fault(sp_queue *base, size_t *job, sp_checked_ids *fault)
{
    sp_late_fault *late = ((sp_cuda_queue *)base)->late;
    if (!late || !__atomic_load_n(&late->is_set, __ATOMIC_ACQUIRE))
        return false;
    *job = late->job;
    *fault = (sp_checked_ids){.fault = SP_BAD_ID, .place = late->place, .value = late->value};
    __atomic_store_n(&late->is_set, 0, __ATOMIC_RELEASE);
    return true;
}

static void queue_destroy(sp_queue *base)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    if (!queue)
        return;
    sp_gpu *gpu = gpu_of(queue);
    CUcontext before = sp_gpu_enter(gpu);
    sp_cuda_settle(queue);
    release_staging(base->device, &queue->staging);
    sp_gpu_pinned_free(base->device, queue->late);
    base->device->ops->free(base->device, queue->blas_workspace, 0);
    if (queue->detour)
        (void)cudaStreamDestroy(queue->detour);
    if (queue->done)
        (void)cudaEventDestroy(queue->done);
    sp_gpu_leave(gpu, before);
    sp_cuda_queue **link = &gpu->queues;
    while (*link != queue)
        link = &(*link)->next;
    *link = queue->next;
    free(queue);
}

static shardplan_status queue_create(sp_device *device, sp_queue **out, shardplan_error **error)
{
    sp_gpu *gpu = (sp_gpu *)device;
    sp_cuda_queue *queue = SP_NEW(sp_cuda_queue, 1);
    if (!queue)
        return sp_out_of_memory(error, "a queue");
    queue->base.device = device;
    queue->next = gpu->queues;
    gpu->queues = queue;
    CUcontext before = sp_gpu_enter(gpu);
    check(queue, cudaEventCreateWithFlags(&queue->done, cudaEventDisableTiming), "making an event");
    check(queue, cudaStreamCreateWithFlags(&queue->detour, cudaStreamNonBlocking),
          "making a stream");
    sp_gpu_leave(gpu, before);
    const shardplan_status status = sp_cuda_report(&queue->base, error);
    if (status == SHARDPLAN_OK)
        *out = &queue->base;
    else
        queue_destroy(&queue->base);
    return status;
}

/* Makes `stream` follow the queue's work so far, and goes on there. */
static void move_to(sp_cuda_queue *queue, cudaStream_t stream)
{
    record(queue);
    queue->base.stream = stream;
    if (queue->busy)
        check(queue, cudaStreamWaitEvent(stream, queue->done, 0), "using the stream");
}

static void begin(sp_queue *base, void *stream)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    queue->callers_context = sp_gpu_enter(gpu_of(queue));
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (stream)
        check(queue, cudaStreamIsCapturing(stream, &capture), "using the stream");
    base->is_captured = capture != cudaStreamCaptureStatusNone;
    if (base->is_captured) { /* a graph cannot follow an event from outside */
        base->stream = stream;
        return;
    }
    /* Also where the stream looks the same: the caller may have destroyed it and made another. */
    move_to(queue, stream);
    /* NCCL launches from a thread of its own, where this handle names another stream. */
    if (stream == cudaStreamPerThread && gpu_of(queue)->watches) {
        sp_cuda_queued(base, cudaSuccess, "the caller's work");
        move_to(queue, queue->detour);
    }
}

static shardplan_status end(sp_queue *base, shardplan_error **error)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    if (base->stream == queue->detour)
        move_to(queue, cudaStreamPerThread);
    record(queue);
    base->is_captured = false;
    sp_gpu_leave(gpu_of(queue), queue->callers_context);
    return sp_cuda_report(base, error);
}

/* Also called outside begin() and end(). */
static shardplan_status wait_for(sp_queue *base, shardplan_error **error)
{
    sp_cuda_queue *queue = (sp_cuda_queue *)base;
    CUcontext before = sp_gpu_enter(gpu_of(queue));
    sp_cuda_settle(queue);
    sp_gpu_leave(gpu_of(queue), before);
    return sp_cuda_report(base, error);
}

static shardplan_status drain(sp_queue *queue, shardplan_error **error)
{
    sp_cuda_queued(queue, cudaSuccess, "a wait");
    return wait_for(queue, error);
}

static void copy_now(sp_queue *queue, void *to, const void *from, size_t bytes)
{
    /* A copy with pageable memory may block until the stream reaches it, with no time-out. So wait
     * for the whole stream first, where another queue's exchange may stand. */
    if (((sp_gpu *)queue->device)->watches)
        (void)drain(queue, NULL);
    sp_cuda_transfer(queue, to, from, bytes);
    sp_cuda_settle((sp_cuda_queue *)queue);
}

void sp_use_cuda_queues(sp_device_ops *ops)
{
    ops->alloc = device_alloc;
    ops->free = device_free;
    ops->queue_create = queue_create;
    ops->queue_destroy = queue_destroy;
    ops->queue_reserve = queue_reserve;
    ops->begin = begin;
    ops->end = end;
    ops->wait = wait_for;
    ops->drain = drain;
    ops->upload = copy_now;
    ops->download = copy_now;
    ops->take_late_fault = take_late_fault;
}
