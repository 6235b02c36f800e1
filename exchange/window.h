/* A step's memory that it shares with each neighbour on its host, so that a message is written once
 * and read in place. Both know each size, so they speak only when the memory must grow. */
#ifndef SP_EXCHANGE_WINDOW_H
#define SP_EXCHANGE_WINDOW_H

#include "base/arena.h"
#include "exchange/transport.h"

typedef struct {
    sp_arena to, from; /* this rank's messages to the neighbour, and the neighbour's to it */
    sp_span own, theirs;
    /* The most that it has read of theirs. The budget counts that too: it is resident here, and the
     * rank would need as much without sharing. */
    int64_t borrowed_bytes;
    sp_shared_address told, heard;
    bool tells, hears;
    char signal;
} sp_window_side;

typedef struct {
    shardplan_comm *comm;
    int first_rank, count;
    sp_window_side *sides; /* [count] */
} sp_window;

/* Takes the window's own arrays from `host`. `transport` may be NULL. */
void sp_window_init(sp_window *window, sp_arena *host, const sp_transport *transport);
/* After a failure, all ranks must do so before they place it again. */
void sp_window_release(sp_window *window, sp_budget *budget);

/* The side of a rank that shares the window with this one, or NULL. */
static inline sp_window_side *sp_window_side_of(const sp_window *window, int rank)
{
    const int index = rank - window->first_rank;
    return index >= 0 && index < window->count && sp_comm_shares_memory(window->comm, rank)
               ? &window->sides[index]
               : NULL;
}

/* Empties the sides' arenas, to measure with them. */
void sp_window_measure(sp_window *window);
/* Makes room for what was measured, and bases the arenas there. Collective among the neighbours,
 * but a failure is not: agree before using the neighbours' memory. */
shardplan_status sp_window_place(sp_window *window, sp_budget *budget, shardplan_error **error);

/* Tells each neighbour with a span in `send` that it is written, and waits for those in `receive`.
 * Both are indexed by rank. An agreement does as much. */
shardplan_status sp_window_hand_over(sp_window *window, const sp_span *send, const sp_span *receive,
                                     shardplan_error **error);

#endif
