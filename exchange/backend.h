/* A device, and transports that suit it. */
#ifndef SP_EXCHANGE_BACKEND_H
#define SP_EXCHANGE_BACKEND_H

#include "exchange/agree.h"
#include "exchange/transport.h"

#include <stdlib.h>

enum { SP_MAX_THREADS = 4096 };

typedef struct sp_backend sp_backend;

/* Each kind of backend starts its own struct with this one. */
struct sp_backend {
    sp_device *device;
    /* A transport among the ranks of `comm`, which is the backend's or split from it. Collective
     * there. `comm` must outlive it. Each `local_size` ranks may share memory. */
    shardplan_status (*connect)(sp_backend *backend, shardplan_comm *comm, int local_size,
                                sp_transport **out, shardplan_error **error);
};

/* With its device. Also takes NULL, and a backend that has no device yet. */
static inline void sp_backend_destroy(sp_backend *backend)
{
    if (backend && backend->device)
        backend->device->ops->destroy(backend->device);
    free(backend);
}

/* Both are collective, and fail on all ranks or none. `options` is whole, never NULL. */
shardplan_status sp_cpu_backend_create(shardplan_comm *comm, const shardplan_options *options,
                                       sp_backend **out, shardplan_error **error);
shardplan_status sp_cuda_backend_create(shardplan_comm *comm, const shardplan_options *options,
                                        sp_backend **out, shardplan_error **error);

#endif
