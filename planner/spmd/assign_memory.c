/* Gives each value memory from its making to its last use, and then hands that to a later one. */
#include "planner/spmd/moves.h"

/* A bounded list of holes keeps this linear; the smallest is forgotten for a larger one. */
enum { MAX_HOLES = 32, ALIGNMENT = 64 };

typedef struct {
    sp_range holes[MAX_HOLES]; /* size 0: none */
    int64_t end;
} heap;

static int64_t aligned(int64_t floats)
{
    return sp_multiply(sp_divide_up(floats, ALIGNMENT), ALIGNMENT);
}

static int64_t take(heap *from, int64_t floats)
{
    sp_range *best = NULL;
    for (sp_range *hole = from->holes; hole < from->holes + MAX_HOLES; hole++) {
        if (hole->size >= floats && (!best || hole->size < best->size))
            best = hole;
    }
    const int64_t offset = best ? best->offset : from->end;
    if (best)
        *best = (sp_range){sp_add(offset, floats), best->size - floats};
    else
        from->end = sp_add(offset, floats);
    return offset;
}

static void give_back(heap *to, sp_range range)
{
    sp_range *smallest = to->holes;
    for (sp_range *hole = to->holes; hole < to->holes + MAX_HOLES; hole++) {
        if (sp_add(hole->offset, hole->size) == range.offset ||
            sp_add(range.offset, range.size) == hole->offset) {
            range = (sp_range){SP_MIN(hole->offset, range.offset), sp_add(hole->size, range.size)};
            hole->size = 0;
        }
        if (hole->size < smallest->size)
            smallest = hole;
    }
    if (range.size > smallest->size)
        *smallest = range;
}

static int64_t scratch_floats(const sp_schedule *schedule)
{
    int64_t most = 0, joined = 0;
    for (size_t i = 0; i < schedule->count; i++) {
        const sp_instruction *at = &schedule->instructions[i];
        if (sp_is_exchange(at->action))
            most = SP_MAX(most, sp_add(sp_staged_floats(schedule, at, SP_SENDING),
                                       sp_staged_floats(schedule, at, SP_RECEIVING)));
        if (sp_is_joined(schedule, at))
            joined += sp_largest_piece(schedule, at->out);
        most = SP_MAX(most, joined);
        if (!at->joins_next)
            joined = 0;
    }
    return most;
}

void sp_assign_memory(sp_schedule *schedule)
{
    sp_trace(schedule);
    sp_value *values = schedule->values;
    heap memory = {0};
    for (size_t i = 0; i < schedule->count; i++) {
        const sp_instruction *at = &schedule->instructions[i];
        if (at->out && !at->in_place && values[at->out].slot == SP_OWN)
            values[at->out].offset = take(&memory, aligned(sp_largest_piece(schedule, at->out)));
        for (int k = 0; k < SP_MAX_OPERANDS && at->in[k]; k++) {
            const int root = values[at->in[k]].root;
            if (values[root].slot != SP_OWN || values[root].last_use != i)
                continue;
            give_back(&memory,
                      (sp_range){values[root].offset, aligned(sp_largest_piece(schedule, root))});
            values[root].last_use = SIZE_MAX; /* it may be two of the operands */
        }
    }
    schedule->scratch_offset = memory.end;
    /* Never 0, so that even an empty piece has an address. */
    schedule->floats = SP_MAX(sp_add(memory.end, scratch_floats(schedule)), 1);
}
