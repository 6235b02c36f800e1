/* The buffers of all-to-alls. Each pair of ranks has a span, made of segments that sender and
 * receiver list in the same order, so neither needs to be told where one lies.
 *
 * Segments are listed twice: after measuring, which gives their sizes, and after placing, which
 * gives their addresses. A rank's segments to itself are never copied, nor are those in shared
 * memory. */
#ifndef SP_EXCHANGE_ALL_TO_ALL_H
#define SP_EXCHANGE_ALL_TO_ALL_H

#include "exchange/transport.h"
#include "exchange/window.h"

typedef struct sp_all_to_all {
    size_t alignment;
    sp_span *outgoing, *incoming; /* [ranks] */
    struct sp_all_to_all *next;
} sp_all_to_all;

/* Some buffers that are laid out together. */
typedef struct {
    sp_transport *transport; /* NULL for buffers that lie in host memory of their own */
    int rank, ranks;
    sp_all_to_all *first;
    sp_window window;
    sp_span *copied; /* scratch, [2 * ranks]: the spans of an exchange that are not shared */
} sp_exchanges;

/* Both take their own arrays from `host`. */
void sp_exchanges_init(sp_exchanges *all, sp_arena *host, sp_transport *transport, int rank,
                       int ranks);
void sp_exchanges_add(sp_exchanges *all, sp_arena *host, sp_all_to_all *buffer, size_t alignment);
void sp_exchanges_release(sp_exchanges *all, sp_budget *budget);

void sp_exchanges_measure(sp_exchanges *all);
/* Makes room for the measured segments in the transport, and counts in `memory` those that need
 * room there. Collective, but a failure is not. */
shardplan_status sp_exchanges_reserve(sp_exchanges *all, sp_arena *memory, sp_budget *budget,
                                      shardplan_error **error);
void sp_exchanges_place(sp_exchanges *all, sp_arena *memory);

/* Moves the two sides of a buffer, in either direction, but for what lies in the window: that must
 * be handed over. They may not be written again before the ranks next agree, which each does only
 * once it is done with reading. */
shardplan_status sp_exchanges_run(sp_exchanges *all, sp_transport *transport, sp_queue *queue,
                                  const sp_span *send, const sp_span *receive,
                                  shardplan_error **error);
/* Moves spans of any other device memory. */
shardplan_status sp_exchanges_copy(const sp_exchanges *all, sp_transport *transport,
                                   sp_queue *queue, const sp_span *send, const sp_span *receive,
                                   shardplan_error **error);

/* Lets the segments be listed anew, within the room that they have. */
static inline void sp_empty_spans(sp_all_to_all *buffer, int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        buffer->outgoing[rank].bytes = buffer->incoming[rank].bytes = 0;
}

static inline void *sp_span_append(sp_span *span, size_t bytes, size_t alignment)
{
    sp_arena arena = {span->data, span->bytes};
    void *segment = sp_arena_take(&arena, bytes, alignment);
    span->bytes = arena.used;
    return segment;
}

static inline void *sp_segment_to(sp_all_to_all *buffer, int rank, size_t bytes)
{
    return sp_span_append(&buffer->outgoing[rank], bytes, buffer->alignment);
}

static inline void *sp_segment_from(sp_all_to_all *buffer, int rank, size_t bytes)
{
    return sp_span_append(&buffer->incoming[rank], bytes, buffer->alignment);
}

#endif
