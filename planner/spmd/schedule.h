/* A schedule: a flat list of local operations, views and collectives, the same for every rank. Each
 * instruction makes one value, a distributed tensor that nothing changes afterwards. Values are
 * known by number, and 0 is none. */
#ifndef SP_PLANNER_SPMD_SCHEDULE_H
#define SP_PLANNER_SPMD_SCHEDULE_H

#include "planner/spmd/formulas.h"
#include "planner/spmd/placement.h"

/* Memory that is not the schedule's own. The layers' parameter p is SP_PARAMETERS + p. */
typedef enum {
    SP_OWN,
    SP_INPUT,
    SP_WEIGHT,
    SP_BIAS,
    SP_OUTPUT,
    SP_INPUT_GRAD,
    SP_WEIGHT_GRAD,
    SP_BIAS_GRAD,
    SP_OUTPUT_GRAD,
    SP_PARAMETERS
} sp_slot;

typedef struct {
    shardplan_dtensor tensor;
    int slot;
    int64_t offset; /* of its own memory, in floats; set by sp_assign_memory() */

    /* Set by sp_trace(). */
    size_t producer, last_use; /* instructions; the producer of a given value is SIZE_MAX */
    int uses;
    int root;    /* the value whose memory it lies in, and whose last_use covers it */
    int same_as; /* for the simplifier */
} sp_value;

typedef enum {
    SP_NOTHING,
    SP_GEMM,      /* in[0] times in[1], plus the bias in[2]; leading dimensions are rows */
    SP_MAP,       /* a formula, element by element */
    SP_FOLD,      /* a formula, summed over the middle dimensions, times the constant */
    SP_UPDATE,    /* the optimizer's step on the parameter in[0], from the gradient in[1] */
    SP_COPY,      /* from or to the caller, whose rows may have a stride */
    SP_VIEW,      /* a tensor that is not split, or its first elements, in another shape */
    SP_BARRIER,   /* hands on a whole buffer, and so copies a view */
    SP_SLICE,     /* the rank's own chunk */
    SP_KEEP_ONCE, /* makes terms of a sum: the tensor on the first rank, zeros on the others */
    SP_ALL_REDUCE,
    SP_ALL_GATHER,
    SP_REDUCE_SCATTER,
    SP_ALL_TO_ALL
} sp_action;

typedef struct {
    sp_action action;
    int out, in[SP_MAX_OPERANDS];
    unsigned axes; /* of the mesh, a bit each; only an all-reduce has several */

    /* Maps and folds. The middle is dimensions first to last - 1 of in[0]. Another operand has the
     * same dimensions, or 1 for each of the middle, or the middle alone. */
    sp_formula formula;
    int first, last;
    float constant;

    bool is_max;       /* a fold or all-reduce takes the maximum, not the sum */
    bool transpose[2]; /* a GEMM's factors */
    bool in_place;     /* the result lies in the memory of in[0] */
    bool joins_next;   /* this all-reduce and the next are one message */
    bool backward;     /* it runs in a later call than those that are not */
    size_t layer;      /* from 1, for printing; 0 for none */
} sp_instruction;

/* Start from {0}. Its arrays are reused by the next lowering. */
typedef struct {
    sp_position mesh; /* at the origin */
    sp_value *values;
    sp_instruction *instructions;
    struct sp_node *nodes; /* what lowering remembers of each layer */
    size_t value_count, count, value_capacity, capacity, node_capacity;

    bool backward; /* these two mark the instructions that are added */
    size_t layer;

    int64_t scratch_offset, floats; /* set by sp_assign_memory() */
} sp_schedule;

/* Both are false when out of memory. After either, one operator can be lowered without a check. */
bool sp_schedule_start(sp_schedule *schedule, const sp_position *mesh);
bool sp_schedule_make_room(sp_schedule *schedule);
void sp_schedule_destroy(sp_schedule *schedule);

static inline const shardplan_dtensor *sp_tensor_of(const sp_schedule *schedule, int value)
{
    return &schedule->values[value].tensor;
}

/* In elements, over all ranks. */
static inline int64_t sp_largest_piece(const sp_schedule *schedule, int value)
{
    return sp_piece_elements(sp_tensor_of(schedule, value), &schedule->mesh);
}

static inline int sp_axis_of(const sp_instruction *instruction)
{
    return __builtin_ctz(instruction->axes);
}

/* Along a mesh axis of one rank, every placement becomes replicated. */
shardplan_dtensor sp_on_mesh(const sp_schedule *schedule, const shardplan_dtensor *tensor);
int sp_add_value(sp_schedule *schedule, const shardplan_dtensor *tensor, int slot);
/* Adds an instruction and returns its result: a new value like `tensor`, unless that is NULL. */
int sp_emit(sp_schedule *schedule, sp_instruction instruction, const shardplan_dtensor *tensor);

/* Drops the instructions that lead neither to the caller nor to an update, and finds where each
 * value is made and used. */
void sp_trace(sp_schedule *schedule);

/* Rewrites the schedule to move fewer bytes. `usable` has a bit for each of the caller's slots that
 * is packed and overlaps no other, so that instructions may read or write it directly. */
void sp_simplify(sp_schedule *schedule, unsigned usable);

/* Lays out the values in one array of schedule->floats, which suits every rank. */
void sp_assign_memory(sp_schedule *schedule);

#endif
