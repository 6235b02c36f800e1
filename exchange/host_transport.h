/* For a device with host memory: the communicator itself, and shared memory where it can be had. */
#ifndef SP_EXCHANGE_HOST_TRANSPORT_H
#define SP_EXCHANGE_HOST_TRANSPORT_H

#include "exchange/transport.h"

/* As a backend's connect(). */
shardplan_status sp_host_transport_create(shardplan_comm *comm, int local_size, sp_transport **out,
                                          shardplan_error **error);

#endif
