/* Device memory between GPUs, on the queue's stream. Part of the CUDA module. */
#ifndef SP_EXCHANGE_NCCL_TRANSPORT_H
#define SP_EXCHANGE_NCCL_TRANSPORT_H

#include "exchange/transport.h"

/* A group of ranks, each with a GPU of its own. */
typedef struct {
    unsigned char id[128];
    int rank, size;
    double timeout_seconds;
    const char *(*progress)(void *context); /* as sp_comm_progress(), during each wait */
    void *context;
} sp_nccl_group;

/* Creating is not collective, and on rank 0 it makes the id; connecting is collective, with that
 * id.
 */
shardplan_status sp_nccl_create(sp_device *device, sp_nccl_group *group, sp_transport **out,
                                shardplan_error **error);
shardplan_status sp_nccl_connect(sp_transport *transport, const sp_nccl_group *group,
                                 shardplan_error **error);

#endif
