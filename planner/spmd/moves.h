/* Which bytes an instruction moves on a rank. The executor moves what these functions say. */
#ifndef SP_PLANNER_SPMD_MOVES_H
#define SP_PLANNER_SPMD_MOVES_H

#include "planner/spmd/schedule.h"

/* Rows at a stride within a rank's piece, all counted in floats. */
typedef struct {
    int64_t offset, rows, columns, stride;
} sp_block;

/* A slice or an exchange changes the placement along one mesh axis, so each of its two tensors
 * falls into one block per rank of that axis. */
typedef enum { SP_SENDING, SP_RECEIVING } sp_side;

/* What the rank sends to the peer at a coordinate, or receives from it. */
sp_block sp_peer_block(const sp_schedule *schedule, const sp_instruction *instruction, sp_side side,
                       const sp_position *position, int peer);
/* Whether each such block is one run of memory, on every rank. */
bool sp_is_contiguous(const sp_schedule *schedule, const sp_instruction *instruction, sp_side side);
/* The most floats that one side of an exchange stages; 0 where it uses the tensor itself. */
int64_t sp_staged_floats(const sp_schedule *schedule, const sp_instruction *instruction,
                         sp_side side);

static inline bool sp_is_exchange(sp_action action)
{
    return action == SP_ALL_GATHER || action == SP_REDUCE_SCATTER || action == SP_ALL_TO_ALL;
}

/* Whether an all-reduce shares its message with another. */
static inline bool sp_is_joined(const sp_schedule *schedule, const sp_instruction *instruction)
{
    return instruction->joins_next ||
           (instruction > schedule->instructions && instruction[-1].joins_next);
}

typedef struct {
    int64_t collectives;
    int64_t sent_bytes;   /* to other ranks; an all-reduce counts as a ring does */
    int64_t copied_bytes; /* within the rank, outside the collectives */
} sp_traffic;

/* Adds one instruction's. */
void sp_count_traffic(const sp_schedule *schedule, const sp_instruction *at,
                      const sp_position *position, sp_traffic *traffic);
/* Of the forward instructions, or of the backward ones. */
sp_traffic sp_schedule_traffic(const sp_schedule *schedule, const sp_position *position,
                               bool backward);

#endif
