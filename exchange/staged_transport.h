/* Device memory between ranks by way of pinned host memory, where NCCL cannot serve. */
#ifndef SP_EXCHANGE_STAGED_TRANSPORT_H
#define SP_EXCHANGE_STAGED_TRANSPORT_H

#include "exchange/cuda_module.h"

/* `comm` must outlive it. Not collective. A rank alone stages nothing and never waits. */
shardplan_status sp_staged_transport_create(const sp_cuda_module *module, sp_device *device,
                                            shardplan_comm *comm, sp_transport **out,
                                            shardplan_error **error);

#endif
