/* What is done to a row once it is found: an optimizer's rule, or max_norm. */
#ifndef SP_KERNELS_CPU_RULES_H
#define SP_KERNELS_CPU_RULES_H

#include "kernels/cpu/isa.h"

/* A rule has so many state arrays with a number per element, and then perhaps one with a number per
 * row. Without the former, it steps along the gradient itself. */
typedef struct {
    int element_states;
    bool has_row_state;
} sp_state_shape;

SP_INLINE sp_state_shape sp_state_shape_of(shardplan_optimizer_type type)
{
    switch (type) {
    case SHARDPLAN_NO_OPTIMIZER:
    case SHARDPLAN_SGD:
        return (sp_state_shape){0, false};
    case SHARDPLAN_ADAGRAD:
        return (sp_state_shape){1, false};
    case SHARDPLAN_ROWWISE_ADAGRAD:
        return (sp_state_shape){0, true};
    case SHARDPLAN_ADAM:
        return (sp_state_shape){2, false};
    case SHARDPLAN_ROWWISE_ADAM:
        return (sp_state_shape){1, true};
    }
    __builtin_unreachable();
}

typedef struct {
    const uint32_t *rows;
    size_t count;
    size_t known;           /* entries in `rows`: those past `count` are prefetched */
    const float *gradients; /* [count][stride], not yet scaled */
    size_t stride;
    const float
        *squares; /* [count]: each whole row's sum of g^2; NULL where the cell has all of it */
} sp_row_batch;

void SP_ISA(sp_apply_rule)(const sp_cell *cell, const sp_rule *rule, const sp_row_batch *batch);
/* Asks for a row and its state. */
void SP_ISA(sp_prefetch_row)(const sp_cell *cell, const sp_rule *rule, uint32_t row);
/* A row's rate, once its state has taken in `squares`, the whole row's sum of g^2. */
SP_INLINE float sp_rowwise_rate(shardplan_optimizer_type type, const sp_rule *rule, float *state,
                                float squares)
{
    const float mean = squares / (float)rule->row_width;
    *state += type == SHARDPLAN_ROWWISE_ADAM ? rule->decay2 * (mean - *state) : mean;
    return rule->rate / (sqrtf(*state) + rule->eps);
}

/* Of the rule's g. With no rule, of the gradient itself. */
float SP_ISA(sp_sum_of_squares)(const sp_cell *cell, const sp_rule *rule, uint32_t row,
                                const float *gradient);

/* A row's part in its norm: the sum of |w|^norm_type, or the largest |w|. */
float SP_ISA(sp_measure_row)(const sp_cell *cell, uint32_t row, float norm_type);
/* Scales the row down if `measure`, the whole row's, is past max_norm. */
void SP_ISA(sp_limit_row)(const sp_cell *cell, uint32_t row, float measure, float norm_type,
                          float max_norm);

#endif
