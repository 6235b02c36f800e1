/* A batch in the device's memory, laid out in one of the many ways that callers may choose. */
#ifndef SP_TESTS_STEP_STAGED_H
#define SP_TESTS_STEP_STAGED_H

#include "tests/step/design.h"

/* Every byte that no call may read or write has this value: a bad id, and a huge float. */
enum { STAGED_FILLER = 0xfb };

typedef struct {
    unsigned char *device, *host;
    size_t bytes;
} mirror;

typedef enum { IDS, BOUNDS, ID_WEIGHTS, OUTPUTS, GRADIENTS, WEIGHTS_GRADS, MIRRORS } mirror_kind;

/* It points into itself, so it must not move. */
typedef struct {
    shardplan_runtime *runtime;
    shardplan_inputs inputs;
    shardplan_matrices outputs, gradients;
    shardplan_input input_list[MOST_FEATURES];
    shardplan_matrix output_list[MOST_FEATURES], gradient_list[MOST_FEATURES];
    mirror mirrors[MIRRORS];
    struct {
        int64_t first_id, first_value, stride, rows, dim;
        bool wants_weights_grad;
    } places[MOST_FEATURES]; /* in floats of the mirrors; 16-bit values fill the start of their room
                              */
} staged;

void staged_create(staged *s, shardplan_runtime *runtime, const design *d, const batch *b,
                   uint64_t seed);
void staged_destroy(staged *s);

/* Puts filler over the inputs, as a caller that reuses them after route would. */
void staged_spoil_inputs(staged *s);
/* Downloads OUTPUTS or WEIGHTS_GRADS as floats, and fails unless just `written` floats lost their
 * filler. */
const float *staged_fetch(staged *s, mirror_kind kind, int64_t written);

#endif
