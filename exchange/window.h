/* Memory that the ranks of one host share, so that a message is written once and read in place.
 *
 * It is an anonymous file that neighbours open through /proc. Unlike an MPI window it grows on one
 * rank alone, fails with an error, ignores the size of /dev/shm and leaves nothing behind. */
#ifndef SP_EXCHANGE_WINDOW_H
#define SP_EXCHANGE_WINDOW_H

#include "base/arena.h"
#include "exchange/collectives.h"
#include "kernels/budget.h"

/* The ranks of this rank's host in the plan, if they can share memory; else *out is NULL.
 * Collective. */
shardplan_status sp_find_neighbours(shardplan_comm *comm, int local_size, shardplan_comm **out,
                                    shardplan_error **error);

/* Where a rank's memory is found, and where one neighbour's messages start in it. */
typedef struct {
    uint64_t process, file, inode, bytes, offset;
} sp_window_address;

typedef struct {
    sp_arena to, from; /* this rank's messages to the neighbour, and the neighbour's to it */
    char *mapping;
    sp_window_address mapped, told, heard;
    char signal;
} sp_window_side;

typedef struct {
    shardplan_comm *neighbours; /* NULL: nothing is shared */
    int first_rank, count, index;
    sp_window_side *sides; /* [count]; the rank's own holds its memory */
    /* The most that it has read of the neighbours' memory. The budget counts that too: it is
     * resident here, and the rank would need as much without sharing. */
    int64_t borrowed_bytes;
} sp_window;

/* Takes the window's own arrays from `host`. */
void sp_window_init(sp_window *window, sp_arena *host, shardplan_comm *neighbours, int rank);
void sp_window_release(sp_window *window, sp_budget *budget);

/* The side of a rank that shares the window with this one, or NULL. */
static inline sp_window_side *sp_window_side_of(const sp_window *window, int rank)
{
    const int index = rank - window->first_rank;
    return index >= 0 && index < window->count && index != window->index ? &window->sides[index]
                                                                         : NULL;
}

/* Empties the sides' arenas, to measure with them. */
void sp_window_measure(sp_window *window);
/* Makes room for what was measured, and bases the arenas there. Collective among the neighbours,
 * but a failure is not: agree before using the memory. */
shardplan_status sp_window_place(sp_window *window, sp_budget *budget, shardplan_error **error);

/* Tells each neighbour with a span in `send` that it is written, and waits for those in `receive`.
 * Both are indexed by rank. */
shardplan_status sp_window_hand_over(sp_window *window, const sp_span *send, const sp_span *receive,
                                     shardplan_error **error);

#endif
