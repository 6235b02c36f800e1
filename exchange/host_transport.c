/* Host memory needs no staging, and a host queue's work is done when its call returns. */
#include "exchange/host_transport.h"

#include "base/alloc.h"
#include "exchange/agree.h"

#include <stdio.h>

typedef struct {
    sp_transport base;
    shardplan_comm *comm;
    char name[64];
} host_transport;

static void destroy(sp_transport *transport)
{
    free(transport);
}

static shardplan_status all_to_all(sp_transport *transport, sp_queue *queue, const sp_span *send,
                                   const sp_span *receive, shardplan_error **error)
{
    (void)queue;
    return sp_comm_all_to_all(((host_transport *)transport)->comm, send, receive, error);
}

static shardplan_status all_reduce(sp_transport *transport, sp_queue *queue, float *values,
                                   size_t count, sp_reduce_op op, shardplan_error **error)
{
    (void)queue;
    return sp_comm_all_reduce(((host_transport *)transport)->comm, values, count, op, error);
}

shardplan_status sp_host_transport_create(shardplan_comm *comm, int local_size, sp_transport **out,
                                          shardplan_error **error)
{
    static const sp_transport_ops ops = {.destroy = destroy,
                                         .reserve = sp_reserve_nothing,
                                         .all_to_all = all_to_all,
                                         .all_reduce = all_reduce};
    host_transport *transport = SP_NEW(host_transport, 1);
    shardplan_error *local = NULL;
    shardplan_status status = transport ? SHARDPLAN_OK : sp_out_of_memory(&local, "a transport");
    status =
        sp_comm_agree(comm, &(sp_intent){.call = "connecting the ranks"}, status, local, error);
    if (status == SHARDPLAN_OK && transport) {
        *transport = (host_transport){.base = {.ops = &ops, .name = transport->name}, .comm = comm};
        const int first = shardplan_comm_rank(comm) / local_size * local_size;
        transport->base.local_size = local_size;
        for (int rank = first; rank < first + local_size; rank++) {
            if (sp_comm_shares_memory(comm, rank))
                transport->base.shares_among = comm;
        }
        (void)snprintf(transport->name, sizeof transport->name, "%.50s%s",
                       comm ? comm->link->callbacks.name : "none",
                       transport->base.shares_among ? "+shared" : "");
    }
    if (status == SHARDPLAN_OK)
        *out = (sp_transport *)transport;
    else
        destroy((sp_transport *)transport);
    return status;
}
