/* Device memory for callers that have no allocator of their own. */
#include "runtime/runtime.h"

/* The device frees by size, so each block keeps its own in front of it. */
enum { HEADER_BYTES = 256 };

static shardplan_status transfer(shardplan_runtime *runtime, bool up, void *to, const void *from,
                                 size_t bytes, shardplan_error **error)
{
    const sp_device_ops *ops = runtime->device->ops;
    if (bytes == 0)
        return SHARDPLAN_OK;
    if (!to || !from)
        return sp_fail(error, SHARDPLAN_INVALID, "a copy of %zu bytes was given NULL", bytes);
    const char *place = sp_foreign_memory(runtime->device, up ? to : from, &(sp_known_memory){0});
    if (place)
        return sp_fail(error, SHARDPLAN_INVALID, SP_FOREIGN_MEMORY, "a copy's device array", place);
    ops->begin(runtime->queue, NULL);
    (up ? ops->upload : ops->download)(runtime->queue, to, from, bytes);
    return sp_runtime_note(runtime, ops->end(runtime->queue, error));
}

shardplan_status shardplan_runtime_upload(shardplan_runtime *runtime, void *device,
                                          const void *host, size_t bytes, shardplan_error **error)
{
    const shardplan_status status = sp_runtime_check(runtime, __func__, error);
    return status == SHARDPLAN_OK ? transfer(runtime, true, device, host, bytes, error) : status;
}

shardplan_status shardplan_runtime_download(shardplan_runtime *runtime, void *host,
                                            const void *device, size_t bytes,
                                            shardplan_error **error)
{
    const shardplan_status status = sp_runtime_check(runtime, __func__, error);
    return status == SHARDPLAN_OK ? transfer(runtime, false, host, device, bytes, error) : status;
}

shardplan_status shardplan_runtime_alloc(shardplan_runtime *runtime, size_t bytes, void **out,
                                         shardplan_error **error)
{
    *out = NULL;
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_device *device = runtime->device;
    const size_t total = bytes + HEADER_BYTES;
    char *block = bytes < PTRDIFF_MAX / 2 ? device->ops->alloc(device, total) : NULL;
    if (!block)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "rank %d is out of memory: it could not allocate %zu bytes on the device",
                       runtime->rank, bytes);
    status = transfer(runtime, true, block, &total, sizeof total, error);
    if (status == SHARDPLAN_OK)
        *out = block + HEADER_BYTES;
    else
        device->ops->free(device, block, total);
    return status;
}

void shardplan_runtime_free(shardplan_runtime *runtime, void *memory)
{
    if (!runtime || !memory)
        return;
    char *block = (char *)memory - HEADER_BYTES;
    size_t total = 0;
    (void)transfer(runtime, false, &total, block, sizeof total, NULL);
    runtime->device->ops->free(runtime->device, block, total);
}
