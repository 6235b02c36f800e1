/* What a rank shows the other ranks of its machine: a ring of bytes to each, and why it may never
 * write again. Only its owner writes to a board, but for each ring's count of bytes read. */
#ifndef SP_EXCHANGE_BOARD_H
#define SP_EXCHANGE_BOARD_H

#include "exchange/shared_memory.h"

typedef struct sp_board sp_board;
typedef struct sp_ring sp_ring;

/* A rank's end of the two rings between it and a neighbour. */
typedef struct {
    shardplan_span board; /* the neighbour's; empty where they share no memory */
    sp_ring *out, *in;
    size_t ring_bytes;
    int process;
} sp_neighbour;

size_t sp_board_bytes(int ranks);
/* `own` and `other` are the two ranks' places among the machine's `ranks`. */
void sp_neighbour_connect(sp_neighbour *neighbour, sp_board *own_board, int own, int other,
                          int ranks);
/* Moves what it can without waiting, takes that off the spans, and tells whether there was any. */
bool sp_neighbour_move(const sp_neighbour *neighbour, shardplan_span *send,
                       shardplan_span *receive);

/* `board` may be NULL. Objects have numbers from 1 on. */
void sp_board_note_destroyed(sp_board *board, uint64_t object);
void sp_board_note_failure(sp_board *board);
/* NULL, or why the neighbour will not come to a call on either of these objects. */
const char *sp_neighbour_absence(const sp_neighbour *neighbour, const uint64_t objects[2]);

#endif
