/* The unsharded operator in double precision, written from the manual's rules and sharing no code
 * with the library. Each function fails the test where `got` or `after` disagrees with it. */
#ifndef SP_TESTS_STEP_MODEL_H
#define SP_TESTS_STEP_MODEL_H

#include "tests/step/snapshot.h"

typedef struct {
    double rates[MOST_TABLES];
    double gradient_scale;
    int64_t steps[MOST_TABLES]; /* so far */
    /* Of the backwards since the last update; NULL where a table took no part in any. */
    double *sums[MOST_TABLES];
    bool *named[MOST_TABLES];
} model_update;

/* `batches` has every rank's. */
void model_check_renorm(const design *d, const batch *batches, const snapshot *before,
                        const snapshot *after);
void model_check_output(const design *d, const batch *mine, size_t feature, const snapshot *tables,
                        const float *got, int64_t stride);
void model_check_weights_grad(const design *d, const batch *mine, size_t feature,
                              const snapshot *tables, const float *got);
/* `looked_up` is what the forward saw, which decides the winners of max. */
void model_add_backward(const design *d, const batch *batches, const snapshot *looked_up,
                        model_update *update);
double model_norm(const design *d, const model_update *update);
/* Both end with no gradients left. */
void model_check_update(const design *d, model_update *update, double scale, const snapshot *before,
                        const snapshot *after);
void model_drop(model_update *update);

#endif
