/* A runtime on the test's ranks, with calls that hold each result against the model. All are
 * collective. */
#ifndef SP_TESTS_STEP_TRIAL_H
#define SP_TESTS_STEP_TRIAL_H

#include "tests/step/model.h"
#include "tests/step/staged.h"

typedef struct {
    design d;
    shardplan_plan *plan;
    shardplan_runtime *runtime;
    snapshot tables; /* as last checked */
    model_update update;
    bool defers;   /* backwards do */
    uint64_t bits; /* a hash of this rank's results so far */
} trial;

void trial_start(trial *t, const design *d, int threads);
void trial_end(trial *t);
/* Fails if a weight or any state has changed since it was last checked. */
void trial_assert_unchanged(trial *t);
/* Of the kept gradients. */
void trial_check_norm(trial *t);
void trial_update(trial *t, double gradient_scale, double max_grad_norm);
/* The check of the above, for a test that has made the call itself. `scale` includes clipping. */
void trial_check_update(trial *t, double scale);
void trial_drop(trial *t);
int64_t trial_memory(const trial *t);

/* A step with its batch. */
typedef struct {
    trial *t;
    shardplan_step *step;
    batch batches[MOST_RANKS];
    staged s;
    snapshot looked_up;
} pass;

void pass_start(pass *p, trial *t);
void pass_end(pass *p);

/* A new batch of about the design's bags, and on some ranks none. */
void pass_draw(pass *p, uint64_t seed);
/* A new batch of just so many bags on every rank; `length` is as for batch_draw(). */
void pass_draw_exactly(pass *p, uint64_t seed, int64_t bags, int64_t length);
/* Lays this rank's batch out again, after a test has changed it. */
void pass_restage(pass *p, uint64_t seed);

void pass_route(pass *p, bool training);
void pass_forward(pass *p);
void pass_backward(pass *p);
/* The checks of the two above, for a test that has made the call itself. */
void pass_check_forward(pass *p);
void pass_check_backward(pass *p);
/* Draws a batch and makes all the calls: with a backward, if the design has optimizers. */
void pass_run(pass *p, uint64_t seed);

extern const shardplan_call training_call;

/* Fails unless every rank has this status and the same message, which holds `text`. */
void assert_refused(shardplan_status got, shardplan_error **error, shardplan_status want,
                    const char *text);

/* A test whose state is a pass on design_varied(). Afterwards that pass must still train. */
#define VARIED_TEST(test) cmocka_unit_test_setup_teardown(test, start_varied, end_varied)
int start_varied(void **state);
int end_varied(void **state);

#endif
