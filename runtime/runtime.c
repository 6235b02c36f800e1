#include "runtime/runtime.h"

#include "base/sized.h"

shardplan_status shardplan_runtime_describe(const shardplan_runtime *runtime,
                                            shardplan_runtime_info *out)
{
    if (!runtime)
        return SHARDPLAN_INVALID;
    const shardplan_runtime_info info = {.kernels = runtime->device->name,
                                         .transport = runtime->transport->name,
                                         .notice = runtime->transport->notice,
                                         .threads = runtime->device->threads,
                                         .memory_bytes = runtime->budget.held,
                                         .peak_memory_bytes = runtime->budget.peak};
    return sp_write_sized(out, &info, sizeof info);
}

shardplan_status sp_runtime_check(const shardplan_runtime *runtime, const char *call,
                                  shardplan_error **error)
{
    if (!runtime)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the handle is NULL", call);
    if (runtime->is_destroyed)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: its runtime has been destroyed", call);
    if (runtime->broken != SHARDPLAN_OK)
        return sp_fail(error, runtime->broken,
                       "%s: an earlier call failed in the %s, so the runtime can only be destroyed",
                       call, runtime->broken == SHARDPLAN_DEVICE_ERROR ? "device" : "transport");
    return SHARDPLAN_OK;
}

shardplan_status sp_runtime_note(shardplan_runtime *runtime, shardplan_status status)
{
    if (status == SHARDPLAN_DEVICE_ERROR || status == SHARDPLAN_TRANSPORT_ERROR)
        runtime->broken = status;
    return status;
}

void sp_runtime_progress(const shardplan_runtime *runtime, const char *what, int64_t done,
                         int64_t total)
{
    if (runtime->options.progress)
        runtime->options.progress(runtime->options.progress_context, what, done, total);
}

shardplan_status sp_runtime_open_queue(shardplan_runtime *runtime, sp_queue_link *link,
                                       shardplan_error **error)
{
    const shardplan_status status =
        runtime->device->ops->queue_create(runtime->device, &link->queue, error);
    if (status != SHARDPLAN_OK) {
        link->queue = NULL;
        return status;
    }
    link->next = runtime->open;
    runtime->open = link;
    return SHARDPLAN_OK;
}

void sp_runtime_close_queue(shardplan_runtime *runtime, sp_queue_link *link)
{
    if (!link->queue)
        return;
    sp_queue_link **place = &runtime->open;
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    runtime->device->ops->queue_destroy(link->queue);
    link->queue = NULL;
}

shardplan_status sp_runtime_wait(shardplan_runtime *runtime, shardplan_error **error)
{
    shardplan_status status = runtime->device->ops->wait(runtime->queue, error);
    for (sp_queue_link *link = runtime->open; link && status == SHARDPLAN_OK; link = link->next)
        status = runtime->device->ops->wait(link->queue, error);
    return sp_runtime_note(runtime, status);
}
