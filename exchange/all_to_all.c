#include "exchange/all_to_all.h"

/* Each rank's segments start on a cache line of their own. */
enum { SPAN_ALIGNMENT = 64 };

void sp_exchanges_init(sp_exchanges *all, sp_arena *host, sp_transport *transport, int rank,
                       int ranks)
{
    *all = (sp_exchanges){.transport = transport, .rank = rank, .ranks = ranks};
    sp_window_init(&all->window, host, transport);
    all->copied = SP_TAKE(host, sp_span, transport ? 2 * ranks : 0);
}

void sp_exchanges_add(sp_exchanges *all, sp_arena *host, sp_all_to_all *buffer, size_t alignment)
{
    *buffer = (sp_all_to_all){.alignment = alignment, .next = all->first};
    buffer->outgoing = SP_TAKE(host, sp_span, all->ranks);
    buffer->incoming = SP_TAKE(host, sp_span, all->ranks);
    all->first = buffer;
}

void sp_exchanges_release(sp_exchanges *all, sp_budget *budget)
{
    sp_window_release(&all->window, budget);
}

void sp_exchanges_measure(sp_exchanges *all)
{
    for (sp_all_to_all *buffer = all->first; buffer; buffer = buffer->next) {
        for (int rank = 0; rank < all->ranks; rank++)
            buffer->outgoing[rank] = buffer->incoming[rank] = (sp_span){0};
    }
}

/* From the window for a rank that shares it, and else from `memory`. */
static void take_spans(sp_exchanges *all, sp_all_to_all *buffer, sp_arena *memory, bool places)
{
    for (int rank = 0; rank < all->ranks; rank++) {
        sp_window_side *side = sp_window_side_of(&all->window, rank);
        void *to =
            sp_arena_take(side ? &side->to : memory, buffer->outgoing[rank].bytes, SPAN_ALIGNMENT);
        void *from = rank == all->rank
                         ? to
                         : sp_arena_take(side ? &side->from : memory, buffer->incoming[rank].bytes,
                                         SPAN_ALIGNMENT);
        if (places) {
            buffer->outgoing[rank] = (sp_span){.data = to};
            buffer->incoming[rank] = (sp_span){.data = from};
        }
    }
}

shardplan_status sp_exchanges_reserve(sp_exchanges *all, sp_arena *memory, sp_budget *budget,
                                      shardplan_error **error)
{
    size_t largest = 0;
    sp_window_measure(&all->window);
    for (sp_all_to_all *buffer = all->first; buffer; buffer = buffer->next) {
        largest = SP_MAX(largest, sp_span_bytes(buffer->outgoing, 0, all->ranks, all->rank));
        largest = SP_MAX(largest, sp_span_bytes(buffer->incoming, 0, all->ranks, all->rank));
        take_spans(all, buffer, memory, false);
    }
    const shardplan_status status = sp_window_place(&all->window, budget, error);
    if (status != SHARDPLAN_OK)
        return status;
    return all->transport->ops->reserve(all->transport, largest, largest, error);
}

void sp_exchanges_place(sp_exchanges *all, sp_arena *memory)
{
    for (sp_all_to_all *buffer = all->first; buffer; buffer = buffer->next)
        take_spans(all, buffer, memory, true);
}

shardplan_status sp_exchanges_copy(const sp_exchanges *all, sp_transport *transport,
                                   sp_queue *queue, const sp_span *send, const sp_span *receive,
                                   shardplan_error **error)
{
    if (sp_span_bytes(send, 0, all->ranks, all->rank) == 0 &&
        sp_span_bytes(receive, 0, all->ranks, all->rank) == 0)
        return SHARDPLAN_OK;
    return transport->ops->all_to_all(transport, queue, send, receive, error);
}

shardplan_status sp_exchanges_run(sp_exchanges *all, sp_transport *transport, sp_queue *queue,
                                  const sp_span *send, const sp_span *receive,
                                  shardplan_error **error)
{
    sp_span *copied_out = all->copied, *copied_in = copied_out + all->ranks;
    for (int rank = 0; rank < all->ranks; rank++) {
        const bool shared = sp_window_side_of(&all->window, rank) != NULL;
        copied_out[rank] = shared ? (sp_span){0} : send[rank];
        copied_in[rank] = shared ? (sp_span){0} : receive[rank];
    }
    return sp_exchanges_copy(all, transport, queue, copied_out, copied_in, error);
}
