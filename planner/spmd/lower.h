/* Lowering: from operators to a plain schedule. It is direct rather than clever, and leaves the
 * savings to sp_simplify(). Tensors must be valid, and suit their operator. */
#ifndef SP_PLANNER_SPMD_LOWER_H
#define SP_PLANNER_SPMD_LOWER_H

#include "planner/plan/plan.h"
#include "planner/spmd/schedule.h"

/* Each of these adds to a schedule that has room, and returns a value. */

/* The value in the target's placements, and in its shape, which has as many elements. */
int sp_reshard(sp_schedule *schedule, int value, const shardplan_dtensor *target);
/* Over the axes where the value is partial and the target is not. */
int sp_all_reduce(sp_schedule *schedule, int value, const shardplan_dtensor *target, bool is_max);
/* The tensor that the caller has in a slot. */
int sp_take(sp_schedule *schedule, sp_slot slot, const shardplan_dtensor *tensor);
/* Hands a value to the caller, who expects `tensor` in the slot. */
void sp_give(sp_schedule *schedule, int value, sp_slot slot, const shardplan_dtensor *tensor);

enum { SP_X, SP_W, SP_B, SP_NODE_INPUTS };

/* One use of an operator. */
typedef struct sp_node {
    shardplan_operator op;
    int inputs[SP_NODE_INPUTS]; /* x, weight and bias, or 0 */
    /* If set, ranks that hold the same samples each sum the weight's and bias's gradient over a
     * share of them. The result then comes from a collective, and is bit-equal on all. */
    bool shares_samples;

    /* Set by the forward. */
    int placed[SP_NODE_INPUTS]; /* the inputs as the rule wants them */
    int output, normalized, inverse_deviation;
    /* Set by the backward. */
    int gradients[SP_NODE_INPUTS];
} sp_node;

/* If a bias must wait for a sum, that is placed as `destination` is. */
int sp_lower_forward(sp_schedule *schedule, sp_node *node, const shardplan_dtensor *destination);
void sp_lower_backward(sp_schedule *schedule, sp_node *node, int output_gradient);

/* Each of these fills a started schedule with one whole call. */

/* tensors[SP_PARAMETERS] are by slot, with NULL for none. It is a backward if SP_OUTPUT_GRAD is
 * there. */
void sp_lower_operator(sp_schedule *schedule, const shardplan_operator *op,
                       const shardplan_dtensor *const *tensors);
/* From the pieces in SP_INPUT to SP_OUTPUT. */
void sp_lower_flat_gather(sp_schedule *schedule, int axis, const shardplan_dtensor *whole);

enum { SP_DATA_AXIS, SP_MODEL_AXIS };
/* All that layers can use directly: when the forward is lowered, the gradients are not known. */
enum { SP_FORWARD_SLOTS = 1 << SP_INPUT | 1 << SP_OUTPUT };

typedef struct {
    int64_t samples;
    bool split_samples, training;
    bool input_grad, updates; /* what the backward is for */
} sp_batch_form;

sp_position sp_layers_mesh(const sp_dense *dense);
/* A batch as it enters and leaves the layers. */
shardplan_dtensor sp_whole_rows(const sp_batch_form *form, int64_t width);
/* Starts the schedule itself. False when out of memory. */
bool sp_lower_layers(sp_schedule *schedule, const sp_dense *dense, const sp_batch_form *form);
/* A step at the plan's batch_size on every rank. */
sp_batch_form sp_planned_batch(const shardplan_plan *plan, bool split_samples);

#endif
