#include "exchange/staged_transport.h"

#include "base/alloc.h"
#include "base/text.h"

typedef struct {
    sp_transport base;
    const sp_cuda_module *module;
    sp_device *device;
    shardplan_comm *comm;
    int rank, size;
    sp_span pinned;  /* idle between calls, which end with a wait */
    sp_span spans[]; /* [2 * size], in `pinned`: those to send, then those to receive */
} staged_transport;

static void release_pinned(staged_transport *staged)
{
    if (staged->pinned.data)
        staged->module->pinned_free(staged->device, staged->pinned.data);
    staged->pinned = (sp_span){0};
}

static void destroy(sp_transport *transport)
{
    release_pinned((staged_transport *)transport);
    free(transport);
}

static shardplan_status reserve(sp_transport *transport, size_t send_bytes, size_t receive_bytes,
                                shardplan_error **error)
{
    staged_transport *staged = (staged_transport *)transport;
    size_t bytes = send_bytes + receive_bytes;
    if (staged->size == 1 || bytes <= staged->pinned.bytes)
        return SHARDPLAN_OK;
    bytes += bytes / 8;
    /* The old buffer goes last, as other steps count on the room that they reserved. */
    void *larger = staged->module->pinned_alloc(staged->device, bytes);
    if (!larger)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "out of pinned host memory: staging an exchange needs %s",
                       sp_format_bytes((int64_t)bytes).text);
    release_pinned(staged);
    staged->pinned = (sp_span){larger, bytes};
    return SHARDPLAN_OK;
}

/* Gives each peer's span a place in pinned memory, from `offset` on. */
static void place(const staged_transport *staged, const sp_span *spans, size_t offset,
                  sp_span *places)
{
    for (int r = 0; r < staged->size; r++) {
        const size_t bytes = r == staged->rank ? 0 : spans[r].bytes;
        places[r] = (sp_span){bytes ? (char *)staged->pinned.data + offset : NULL, bytes};
        offset += bytes;
    }
}

static shardplan_status all_to_all(sp_transport *transport, sp_queue *queue, const sp_span *send,
                                   const sp_span *receive, shardplan_error **error)
{
    staged_transport *staged = (staged_transport *)transport;
    const int self = staged->rank;
    if (send[self].data != receive[self].data)
        staged->module->transfer(queue, receive[self].data, send[self].data, send[self].bytes);
    if (staged->size == 1)
        return SHARDPLAN_OK;

    const size_t send_bytes = sp_span_bytes(send, 0, staged->size, staged->rank);
    shardplan_status status = reserve(transport, send_bytes,
                                      sp_span_bytes(receive, 0, staged->size, staged->rank), error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_span *outgoing = staged->spans, *incoming = staged->spans + staged->size;
    place(staged, send, 0, outgoing);
    place(staged, receive, send_bytes, incoming);

    for (int r = 0; r < staged->size; r++)
        staged->module->transfer(queue, outgoing[r].data, send[r].data, outgoing[r].bytes);
    /* After a failure the peers still get their messages, and the second wait reports it. */
    (void)queue->device->ops->wait(queue, NULL);
    status = sp_comm_all_to_all(staged->comm, outgoing, incoming, error);
    if (status != SHARDPLAN_OK)
        return status;
    for (int r = 0; r < staged->size; r++)
        staged->module->transfer(queue, receive[r].data, incoming[r].data, incoming[r].bytes);
    return queue->device->ops->wait(queue, error);
}

static shardplan_status all_reduce(sp_transport *transport, sp_queue *queue, float *values,
                                   size_t count, sp_reduce_op op, shardplan_error **error)
{
    staged_transport *staged = (staged_transport *)transport;
    const size_t bytes = count * sizeof *values;
    shardplan_status status = reserve(transport, bytes, 0, error);
    if (status != SHARDPLAN_OK || staged->size == 1)
        return status;
    staged->module->transfer(queue, staged->pinned.data, values, bytes);
    (void)queue->device->ops->wait(queue, NULL);
    status = sp_comm_all_reduce(staged->comm, staged->pinned.data, count, op, error);
    if (status != SHARDPLAN_OK)
        return status;
    staged->module->transfer(queue, values, staged->pinned.data, bytes);
    return queue->device->ops->wait(queue, error);
}

shardplan_status sp_staged_transport_create(const sp_cuda_module *module, sp_device *device,
                                            shardplan_comm *comm, sp_transport **out,
                                            shardplan_error **error)
{
    static const sp_transport_ops ops = {
        .destroy = destroy, .reserve = reserve, .all_to_all = all_to_all, .all_reduce = all_reduce};
    const int size = shardplan_comm_size(comm);
    staged_transport *staged = sp_alloc(1, sizeof *staged + 2 * (size_t)size * sizeof(sp_span));
    if (!staged)
        return sp_out_of_memory(error, "a transport");
    staged->base = (sp_transport){.ops = &ops, .name = size > 1 ? "staged" : "none"};
    staged->module = module;
    staged->device = device;
    staged->comm = comm;
    staged->rank = shardplan_comm_rank(comm);
    staged->size = size;
    *out = &staged->base;
    return SHARDPLAN_OK;
}
