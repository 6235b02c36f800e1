/* What the CUDA module gives the runtime library. */
#ifndef SP_EXCHANGE_CUDA_MODULE_H
#define SP_EXCHANGE_CUDA_MODULE_H

#include "exchange/nccl_transport.h"

typedef struct {
    const char *version; /* the library's must be the same, as they share inner interfaces */

    /* At least 1, or a failure that says why there is none. */
    shardplan_status (*count_gpus)(int *count, shardplan_error **error);
    shardplan_status (*device_create)(int gpu, bool tf32, sp_device **out, uint64_t *bus_id,
                                      shardplan_error **error);

    /* Page-locked host memory; NULL on failure. */
    void *(*pinned_alloc)(sp_device *device, size_t bytes);
    void (*pinned_free)(sp_device *device, void *memory);
    /* Queues a copy between any two of device and pinned memory. */
    void (*transfer)(sp_queue *queue, void *to, const void *from, size_t bytes);

    /* Both are NULL in a module that was built without NCCL. */
    shardplan_status (*nccl_create)(sp_device *device, sp_nccl_group *group, sp_transport **out,
                                    shardplan_error **error);
    shardplan_status (*nccl_connect)(sp_transport *transport, const sp_nccl_group *group,
                                     shardplan_error **error);
} sp_cuda_module;

/* The module's one exported symbol. */
extern const sp_cuda_module shardplan_cuda_module_v1;

#endif
