/* The rewrites. Each looks at one instruction and at the one that made its operand. */
#include "planner/spmd/moves.h"

#include <string.h>

enum {
    /* Up to here a message's latency outweighs copying it into a shared one and out again. */
    SMALL_FLOATS = 1 << 14,
    /* How far an all-reduce looks ahead for a partner. */
    JOIN_WINDOW = 64
};

/* NULL unless an instruction of this kind made the value. */
static sp_instruction *made_by(const sp_schedule *schedule, int value, sp_action action)
{
    const size_t producer = schedule->values[value].producer;
    if (producer == SIZE_MAX || schedule->instructions[producer].action != action)
        return NULL;
    return &schedule->instructions[producer];
}

/* The same for the operand of `at`, if nothing else uses that. */
static sp_instruction *feeding_only(const sp_schedule *schedule, const sp_instruction *at,
                                    sp_action action)
{
    sp_instruction *before = made_by(schedule, at->in[0], action);
    if (!before || before->backward != at->backward || schedule->values[before->out].uses > 1)
        return NULL;
    return before;
}

/* Drops a slice that undoes an all-gather, and the reverse; folds a view of a view. */
static void cancel(sp_schedule *schedule, sp_instruction *at)
{
    for (int k = 0; k < SP_MAX_OPERANDS; k++)
        at->in[k] = schedule->values[at->in[k]].same_as;
    if (at->action != SP_SLICE && at->action != SP_ALL_GATHER && at->action != SP_VIEW)
        return;
    sp_action inverse = SP_VIEW;
    if (at->action != SP_VIEW)
        inverse = at->action == SP_SLICE ? SP_ALL_GATHER : SP_SLICE;
    const sp_instruction *before = made_by(schedule, at->in[0], inverse);
    const int source = before ? before->in[0] : at->in[0];
    if (at->action == SP_VIEW)
        at->in[0] = source;
    if (sp_same_layout(sp_tensor_of(schedule, source), sp_tensor_of(schedule, at->out)))
        schedule->values[at->out].same_as = source;
}

/* An all-gather, then a slice of another dimension, is an all-to-all. */
static void fuse_all_to_all(sp_schedule *schedule, sp_instruction *at)
{
    const sp_instruction *gather = feeding_only(schedule, at, SP_ALL_GATHER);
    if (at->action != SP_SLICE || !gather || gather->axes != at->axes)
        return;
    at->action = SP_ALL_TO_ALL;
    at->in[0] = gather->in[0];
}

/* An all-reduce, then a slice, is a reduce-scatter, and an all-reduce over any other axes. */
static void fuse_reduce_scatter(sp_schedule *schedule, sp_instruction *at)
{
    sp_instruction *reduce = feeding_only(schedule, at, SP_ALL_REDUCE);
    if (at->action != SP_SLICE || !reduce || reduce->is_max || !(reduce->axes & at->axes))
        return;
    const unsigned others = reduce->axes & ~at->axes;
    if (!others) {
        at->action = SP_REDUCE_SCATTER;
        at->in[0] = reduce->in[0];
        return;
    }
    const int axis = sp_axis_of(at);
    shardplan_dtensor *between = &schedule->values[reduce->out].tensor;
    *between = *sp_tensor_of(schedule, reduce->in[0]);
    between->placements[axis] = sp_tensor_of(schedule, at->out)->placements[axis];
    reduce->action = SP_REDUCE_SCATTER;
    reduce->axes = at->axes;
    at->action = SP_ALL_REDUCE;
    at->axes = others;
}

/* With the view after it, the barrier has a whole buffer and nothing to copy. */
static void move_view_past_barrier(sp_schedule *schedule, sp_instruction *at)
{
    sp_instruction *view = feeding_only(schedule, at, SP_VIEW);
    if (at->action != SP_BARRIER || !view)
        return;
    schedule->values[view->out].tensor = *sp_tensor_of(schedule, view->in[0]);
    view->action = SP_BARRIER;
    at->action = SP_VIEW;
    at->in_place = true;
}

/* Whether a value's memory is the schedule's, and is not needed by a later call. */
static bool is_passing(const sp_schedule *schedule, int value, const sp_instruction *at)
{
    const sp_value *root = &schedule->values[schedule->values[value].root];
    return root->slot == SP_OWN && schedule->instructions[root->last_use].backward == at->backward;
}

static bool is_usable(int slot, unsigned usable)
{
    return slot != SP_OWN && usable >> slot & 1;
}

/* A slice that is one run of memory is a view. */
static void slice_in_place(sp_schedule *schedule, sp_instruction *at)
{
    if (at->action == SP_SLICE && sp_is_contiguous(schedule, at, SP_SENDING))
        at->in_place = true;
}

static void read_from_caller(sp_schedule *schedule, unsigned usable)
{
    for (size_t i = 0; i < schedule->count; i++) {
        sp_instruction *at = &schedule->instructions[i];
        const int slot = schedule->values[at->in[0]].slot;
        if (at->action == SP_COPY && is_usable(slot, usable) && is_passing(schedule, at->out, at)) {
            schedule->values[at->out].slot = slot;
            at->action = SP_NOTHING;
        }
    }
    sp_trace(schedule);
}

static void reduce_in_place(sp_schedule *schedule, sp_instruction *at)
{
    const sp_value *terms = &schedule->values[at->in[0]];
    if (at->action == SP_ALL_REDUCE && terms->root == at->in[0] && terms->slot == SP_OWN &&
        terms->uses == 1)
        at->in_place = true;
}

/* Only a slice starts later than the memory that it lies in. A shorter view is fine: the call that
 * makes one asks for room for the whole. */
static bool starts_its_memory(const sp_schedule *schedule, int value)
{
    while (schedule->values[value].root != value) {
        if (made_by(schedule, value, SP_SLICE))
            return false;
        value = schedule->instructions[schedule->values[value].producer].in[0];
    }
    return true;
}

static void write_to_caller(sp_schedule *schedule, unsigned usable)
{
    for (size_t i = 0; i < schedule->count; i++) {
        sp_instruction *at = &schedule->instructions[i];
        const int slot = schedule->values[at->out].slot, result = at->in[0];
        if (at->action != SP_COPY || !is_usable(slot, usable) ||
            !is_passing(schedule, result, at) || !starts_its_memory(schedule, result))
            continue;
        schedule->values[schedule->values[result].root].slot = slot;
        schedule->values[result].slot = slot;
        at->action = SP_NOTHING;
    }
    sp_trace(schedule);
}

static bool is_small_all_reduce(const sp_schedule *schedule, const sp_instruction *at)
{
    return at->action == SP_ALL_REDUCE && sp_largest_piece(schedule, at->out) <= SMALL_FLOATS;
}

/* Among the all-reduces that follow, pulls up the next that can share this one's message. An
 * operand made before the whole run cannot depend on any of them. */
static void join_partner(sp_schedule *schedule, size_t run_start, size_t index)
{
    sp_instruction *at = &schedule->instructions[index];
    const size_t window = SP_MIN(schedule->count - index, (size_t)JOIN_WINDOW);
    for (size_t ahead = 1; ahead < window && at[ahead].action == SP_ALL_REDUCE; ahead++) {
        const sp_instruction other = at[ahead];
        const size_t producer = schedule->values[other.in[0]].producer;
        if (!is_small_all_reduce(schedule, &other) || other.axes != at->axes ||
            other.is_max != at->is_max || other.backward != at->backward ||
            (producer >= run_start && producer != SIZE_MAX))
            continue;
        memmove(at + 2, at + 1, (ahead - 1) * sizeof *at);
        at[1] = other;
        at->joins_next = true;
        return;
    }
}

static void join_all_reduces(sp_schedule *schedule)
{
    size_t run_start = 0;
    for (size_t i = 0; i < schedule->count; i++) {
        if (schedule->instructions[i].action != SP_ALL_REDUCE)
            run_start = i + 1;
        else if (is_small_all_reduce(schedule, &schedule->instructions[i]))
            join_partner(schedule, run_start, i);
    }
    sp_trace(schedule);
}

static void rewrite(sp_schedule *schedule, void (*rule)(sp_schedule *, sp_instruction *))
{
    for (size_t i = 0; i < schedule->count; i++)
        rule(schedule, &schedule->instructions[i]);
    sp_trace(schedule);
}

void sp_simplify(sp_schedule *schedule, unsigned usable)
{
    sp_trace(schedule);
    rewrite(schedule, cancel);
    rewrite(schedule, fuse_all_to_all);
    rewrite(schedule, fuse_reduce_scatter);
    rewrite(schedule, move_view_past_barrier);
    rewrite(schedule, cancel);
    rewrite(schedule, slice_in_place);
    join_all_reduces(schedule);
    /* `usable` differs between ranks, so no collective may change from here on. */
    read_from_caller(schedule, usable);
    rewrite(schedule, reduce_in_place);
    write_to_caller(schedule, usable);
}
