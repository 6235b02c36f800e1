/* The transport interface: device memory between ranks, in the order of a queue's work. */
#ifndef SP_EXCHANGE_TRANSPORT_H
#define SP_EXCHANGE_TRANSPORT_H

#include "exchange/collectives.h"
#include "kernels/budget.h"

typedef struct sp_transport sp_transport;

typedef struct {
    void (*destroy)(sp_transport *transport);
    /* Makes room for calls that send and receive up to these many bytes, so that they cannot fail
     * for lack of memory. Not collective. */
    shardplan_status (*reserve)(sp_transport *transport, size_t send_bytes, size_t receive_bytes,
                                shardplan_error **error);
    /* As sp_comm_all_to_all(). */
    shardplan_status (*all_to_all)(sp_transport *transport, sp_queue *queue, const sp_span *send,
                                   const sp_span *receive, shardplan_error **error);
    /* In place, in the order of the ranks, or in that which NCCL chooses. */
    shardplan_status (*all_reduce)(sp_transport *transport, sp_queue *queue, float *values,
                                   size_t count, sp_reduce_op op, shardplan_error **error);
} sp_transport_ops;

/* Each kind of transport starts its own struct with this one. */
struct sp_transport {
    const sp_transport_ops *ops;
    const char *name;
    const char *notice; /* for the user, once; or NULL */
    /* NULL, or its ranks, where some of the `local_size` on this host share the device's memory. */
    shardplan_comm *shares_among;
    int local_size;
    bool is_one_lane; /* an exchange waits for the earlier ones, also those of other queues */
};

/* The reserve() of a transport that stages nothing. */
static inline shardplan_status sp_reserve_nothing(sp_transport *transport, size_t send_bytes,
                                                  size_t receive_bytes, shardplan_error **error)
{
    (void)transport, (void)send_bytes, (void)receive_bytes, (void)error;
    return SHARDPLAN_OK;
}

/* The bytes of spans[first] to spans[first + count - 1], without those of rank `self`. */
static inline size_t sp_span_bytes(const sp_span *spans, int first, int count, int self)
{
    size_t bytes = 0;
    for (int rank = first; rank < first + count; rank++)
        bytes += rank == self ? 0 : spans[rank].bytes;
    return bytes;
}

#endif
