/* Memory that grows. A small array is copied. A large one reserves addresses for the most that it
 * can become, and maps more memory behind its end. */
#include "base/arithmetic.h"
#include "base/library.h"
#include "kernels/cuda/queue.h"

enum { LEAST_MAPPED_BYTES = 4 << 20 };

#define DRIVER_FUNCTIONS(each)                                                                     \
    each(cuMemGetAllocationGranularity) each(cuMemAddressReserve) each(cuMemAddressFree)           \
        each(cuMemCreate) each(cuMemRelease) each(cuMemMap) each(cuMemUnmap) each(cuMemSetAccess)

typedef struct {
    DRIVER_FUNCTIONS(SP_FUNCTION_POINTER)
    CUmemAllocationProp kind;
    size_t unit, reserved;
} mapper;

static bool open_mapper(const sp_gpu *gpu, size_t most_bytes, mapper *m)
{
    *m = (mapper){.kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                           .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->number}}};
    bool ok = true;
#define FIND(name) ok = ok && sp_find_in_driver(#name, (void **)&m->name) == cudaSuccess;
    DRIVER_FUNCTIONS(FIND)
    if (!ok || m->cuMemGetAllocationGranularity(&m->unit, &m->kind,
                                                CU_MEM_ALLOC_GRANULARITY_MINIMUM) != CUDA_SUCCESS)
        return false;
    m->reserved = sp_round_up(SP_MIN(most_bytes, gpu->memory_bytes), m->unit);
    return true;
}

static bool extend(const mapper *m, CUdeviceptr start, size_t bytes, size_t new_bytes)
{
    const size_t end = sp_round_up(bytes, m->unit), more = sp_round_up(new_bytes, m->unit) - end;
    const CUmemAccessDesc access = {m->kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    if (more == 0)
        return true;
    if (end + more > m->reserved || m->cuMemCreate(&handle, more, &m->kind, 0) != CUDA_SUCCESS)
        return false;
    const bool is_mapped = m->cuMemMap(start + end, more, 0, handle, 0) == CUDA_SUCCESS;
    (void)m->cuMemRelease(handle); /* the mapping keeps it */
    if (is_mapped && m->cuMemSetAccess(start + end, more, &access, 1) == CUDA_SUCCESS)
        return true;
    if (is_mapped)
        (void)m->cuMemUnmap(start + end, more);
    return false;
}

static void *map_anew(const mapper *m, size_t bytes)
{
    CUdeviceptr start;
    if (m->cuMemAddressReserve(&start, m->reserved, 0, 0, 0) != CUDA_SUCCESS)
        return NULL;
    if (extend(m, start, 0, bytes))
        return (void *)(uintptr_t)start; /* NOLINT(performance-no-int-to-ptr) */
    (void)m->cuMemAddressFree(start, m->reserved);
    return NULL;
}

static void *resize_on(sp_queue *queue, void *memory, size_t bytes, size_t new_bytes,
                       size_t most_bytes)
{
    sp_device *device = queue->device;
    mapper m = {0};
    if ((bytes >= LEAST_MAPPED_BYTES || new_bytes >= LEAST_MAPPED_BYTES) &&
        !open_mapper((sp_gpu *)device, most_bytes, &m))
        return NULL;
    if (bytes >= LEAST_MAPPED_BYTES && new_bytes > 0)
        return extend(&m, (uintptr_t)memory, bytes, new_bytes) ? memory : NULL;
    sp_gpu_settle((sp_gpu *)device);
    if (bytes >= LEAST_MAPPED_BYTES) {
        (void)m.cuMemUnmap((uintptr_t)memory, sp_round_up(bytes, m.unit));
        (void)m.cuMemAddressFree((uintptr_t)memory, m.reserved);
        return NULL;
    }
    void *moved = NULL;
    if (new_bytes > 0) {
        moved = new_bytes < LEAST_MAPPED_BYTES ? device->ops->alloc(device, new_bytes)
                                               : map_anew(&m, new_bytes);
        if (!moved)
            return NULL;
        sp_cuda_transfer(queue, moved, memory, bytes);
    }
    device->ops->free(device, memory, bytes);
    return moved;
}

static void *resize(sp_queue *queue, void *memory, size_t bytes, size_t new_bytes,
                    size_t most_bytes)
{
    CUcontext before = sp_gpu_enter((sp_gpu *)queue->device);
    void *resized = resize_on(queue, memory, bytes, new_bytes, most_bytes);
    sp_gpu_leave((sp_gpu *)queue->device, before);
    return resized;
}

void sp_use_cuda_resize(sp_device_ops *ops)
{
    ops->resize = resize;
}
