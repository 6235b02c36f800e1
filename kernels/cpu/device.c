/* The CPU device: work that is done when its call returns, and the choice of kernels. */
#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/text.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/dense.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/map.h"
#include "kernels/cpu/memory.h"
#include "kernels/reference/reference.h"

#include <string.h>

typedef struct {
    sp_device base;
    sp_device_ops ops;
} cpu_device;

static void destroy(sp_device *device)
{
    free(device);
}

static shardplan_status queue_create(sp_device *device, sp_queue **out, shardplan_error **error)
{
    *out = SP_NEW(sp_queue, 1);
    if (!*out)
        return sp_out_of_memory(error, "a queue");
    (*out)->device = device;
    return SHARDPLAN_OK;
}

static void queue_destroy(sp_queue *queue)
{
    free(queue);
}

static shardplan_status queue_reserve(sp_queue *queue, size_t bytes, shardplan_error **error)
{
    (void)queue, (void)bytes, (void)error;
    return SHARDPLAN_OK;
}

static void begin(sp_queue *queue, void *stream)
{
    (void)queue, (void)stream;
}

static shardplan_status already_done(sp_queue *queue, shardplan_error **error)
{
    (void)queue, (void)error;
    return SHARDPLAN_OK;
}

static void transfer(sp_queue *queue, void *to, const void *from, size_t bytes)
{
    (void)queue;
    if (bytes > 0)
        memcpy(to, from, bytes);
}

static size_t no_workspace(const sp_lookup *lookups, size_t count)
{
    (void)lookups, (void)count;
    return 0;
}

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*use)(sp_device_ops *ops);
} variant;

#ifdef __x86_64__
static bool has_avx2(void)
{
    /* Every processor with these two also has F16C. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

static bool always(void)
{
    return true;
}

/* Best first. */
static const variant variants[] = {
#ifdef __x86_64__
    {"avx512", has_avx512, sp_use_kernels_avx512},
    {"avx2", has_avx2, sp_use_kernels_avx2},
#endif
    {"portable", always, sp_use_kernels_portable},
    {"reference", always, sp_use_reference_kernels},
};

static const variant *choose_variant(const char *name, shardplan_error **error)
{
    for (const variant *v = variants; v < variants + SP_COUNT(variants); v++) {
        if (v->is_supported() && (!name || strcmp(name, v->name) == 0))
            return v;
    }
    sp_text allowed = {0};
    for (const variant *v = variants; v < variants + SP_COUNT(variants); v++) {
        if (v->is_supported())
            sp_text_printf(&allowed, "%s%s", allowed.length ? ", " : "", v->name);
    }
    sp_add_fault(error, SHARDPLAN_INVALID,
                 "SHARDPLAN_KERNELS is \"%s\"; allowed on this processor: %s", name,
                 allowed.failed ? "portable" : allowed.data);
    free(allowed.data);
    return NULL;
}

shardplan_status sp_cpu_device_create(const char *kernels, int threads, sp_device **out,
                                      shardplan_error **error)
{
    const variant *chosen = choose_variant(kernels, error);
    if (!chosen)
        return SHARDPLAN_INVALID;
    cpu_device *device = SP_NEW(cpu_device, 1);
    if (!device)
        return sp_out_of_memory(error, "a device");
    device->base = (sp_device){.ops = &device->ops, .name = chosen->name, .threads = threads};
    device->ops = (sp_device_ops){.destroy = destroy,
                                  .queue_create = queue_create,
                                  .queue_destroy = queue_destroy,
                                  .queue_reserve = queue_reserve,
                                  .begin = begin,
                                  .end = already_done,
                                  .wait = already_done,
                                  .drain = already_done,
                                  .upload = transfer,
                                  .download = transfer,
                                  .pool_workspace = no_workspace,
                                  .dense = sp_cpu_dense_ops};
    sp_use_host_memory(&device->ops);
    sp_use_map_kernels(&device->ops);
    sp_use_dedupe_kernel(&device->ops);
    chosen->use(&device->ops);
    *out = &device->base;
    return SHARDPLAN_OK;
}
