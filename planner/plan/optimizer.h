/* What each type of optimizer takes and keeps. Its rule belongs to the devices. */
#ifndef SP_PLANNER_PLAN_OPTIMIZER_H
#define SP_PLANNER_PLAN_OPTIMIZER_H

#include "base/common.h"

#include <shardplan/types.h>

SP_BEGIN_C

/* Groups of the keys in sp_optimizer_keys[] that only some types take. */
enum { SP_TAKES_EPS = 1, SP_TAKES_BETAS = 2, SP_TAKES_ACCUMULATOR = 4 };

enum { SP_MAX_STATES = 2 };

/* An fp32 array beside the weights. */
typedef struct {
    const char *name; /* in a checkpoint */
    bool per_row;     /* else per element; each cell of a row band has an equal copy */
} sp_state_array;

typedef struct {
    const char *name;
    unsigned keys;
    sp_state_array state[SP_MAX_STATES]; /* up to one without a name */
    bool needs_whole_rows; /* the cells of a row band must sum the squares of its gradient */
    bool needs_step_count;
    shardplan_optimizer_type for_layers; /* stands in on dense layers; 0: itself */
    shardplan_optimizer_type leaner;     /* suggested where memory is short; 0: none */
} sp_optimizer_kind;

/* By type. That of SHARDPLAN_NO_OPTIMIZER is all zeros. */
extern const sp_optimizer_kind sp_optimizer_kinds[];
extern const int sp_optimizer_kind_count;

static inline int sp_state_count(shardplan_optimizer_type type)
{
    int count = 0;
    while (count < SP_MAX_STATES && sp_optimizer_kinds[type].state[count].name)
        count++;
    return count;
}

/* The floats that one state array has for a row of a shard; 0 past the type's last array. */
static inline int64_t sp_state_width(shardplan_optimizer_type type, int array, int64_t columns)
{
    const sp_state_array *state = &sp_optimizer_kinds[type].state[array];
    return state->per_row ? 1 : state->name ? columns : 0;
}

/* The bytes of all of a type's state. */
typedef struct {
    int64_t per_element, per_row;
} sp_state_bytes;

static inline sp_state_bytes sp_state_bytes_of(shardplan_optimizer_type type)
{
    sp_state_bytes bytes = {0, 0};
    for (int array = 0; array < SP_MAX_STATES; array++) {
        const sp_state_array *state = &sp_optimizer_kinds[type].state[array];
        if (state->per_row)
            bytes.per_row += sizeof(float);
        else if (state->name)
            bytes.per_element += sizeof(float);
    }
    return bytes;
}

SP_END_C
#endif
