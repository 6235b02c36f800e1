#include "exchange/board.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

enum {
    LEAST_RING_BYTES = 16 << 10,
    MOST_RING_BYTES = 256 << 10,
    BOARD_BYTES = 1 << 20,
    PIECE_BYTES = 32 << 10, /* so that the reader copies beside the writer */
    REMEMBERED = 256        /* a wait on an object that went earlier ends in a time-out */
};

struct sp_ring {
    _Alignas(128) atomic_size_t written;
    _Alignas(128) atomic_size_t read;
    _Alignas(128) char data[];
};

struct sp_board {
    atomic_bool has_failed;
    size_t destroyed_count;
    _Atomic uint64_t destroyed[REMEMBERED];
    _Alignas(128) char rings[];
};

static size_t ring_bytes(int ranks)
{
    size_t bytes = MOST_RING_BYTES;
    while (bytes > LEAST_RING_BYTES && bytes * (size_t)(ranks - 1) > BOARD_BYTES)
        bytes /= 2;
    return bytes;
}

size_t sp_board_bytes(int ranks)
{
    return sizeof(sp_board) + (size_t)(ranks - 1) * (sizeof(sp_ring) + ring_bytes(ranks));
}

static sp_ring *ring_between(sp_board *board, int from, int to, size_t bytes)
{
    return (sp_ring *)(board->rings + (size_t)(to - (to > from)) * (sizeof(sp_ring) + bytes));
}

void sp_neighbour_connect(sp_neighbour *neighbour, sp_board *own_board, int own, int other,
                          int ranks)
{
    neighbour->ring_bytes = ring_bytes(ranks);
    neighbour->out = ring_between(own_board, own, other, neighbour->ring_bytes);
    neighbour->in = ring_between(neighbour->board.data, other, own, neighbour->ring_bytes);
}

static bool move(sp_ring *ring, size_t ring_bytes, shardplan_span *span, bool writes)
{
    if (span->bytes == 0)
        return false;
    atomic_size_t *own = writes ? &ring->written : &ring->read;
    const size_t done = atomic_load_explicit(own, memory_order_relaxed);
    const size_t other =
        atomic_load_explicit(writes ? &ring->read : &ring->written, memory_order_acquire);
    const size_t at = done & (ring_bytes - 1), ready = other + (writes ? ring_bytes : 0) - done;
    const size_t bytes =
        SP_MIN(SP_MIN(ready, span->bytes), SP_MIN(ring_bytes - at, (size_t)PIECE_BYTES));
    if (bytes == 0)
        return false;
    memcpy(writes ? ring->data + at : span->data, writes ? span->data : ring->data + at, bytes);
    atomic_store_explicit(own, done + bytes, memory_order_release);
    *span = (shardplan_span){(char *)span->data + bytes, span->bytes - bytes};
    return true;
}

bool sp_neighbour_move(const sp_neighbour *neighbour, shardplan_span *send, shardplan_span *receive)
{
    const bool sent = move(neighbour->out, neighbour->ring_bytes, send, true);
    return move(neighbour->in, neighbour->ring_bytes, receive, false) || sent;
}

void sp_board_note_destroyed(sp_board *board, uint64_t object)
{
    if (board && object)
        board->destroyed[board->destroyed_count++ % REMEMBERED] = object;
}

void sp_board_note_failure(sp_board *board)
{
    if (board)
        board->has_failed = true;
}

const char *sp_neighbour_absence(const sp_neighbour *neighbour, const uint64_t objects[2])
{
    sp_board *board = neighbour->board.data;
    for (size_t i = 0; i < REMEMBERED; i++) {
        const uint64_t gone = board->destroyed[i];
        if (gone && (gone == objects[0] || gone == objects[1]))
            return "has destroyed the object of this call";
    }
    if (board->has_failed)
        return "has given up on the communicator, or destroyed it";
    return kill(neighbour->process, 0) != 0 && errno == ESRCH ? "has ended" : NULL;
}
