/* Deferred backwards: what they refuse, what they hold, and the weights that a backward needs. */
#include "tests/step/trial.h"
#include "tests/support/allocations.h"

#include <math.h>

static shardplan_error *error;
static const shardplan_call deferred = {.size = sizeof deferred, .deferred = true};

static bool is_last_rank(void)
{
    return sp_test_rank() == sp_test_size() - 1;
}

static shardplan_status backward(pass *p, const shardplan_call *call)
{
    return shardplan_backward(p->step, &p->s.gradients, call, &error);
}

static void assert_harmless(pass *p, shardplan_status status, const char *text)
{
    assert_refused(status, &error, SHARDPLAN_INVALID, text);
    trial_assert_unchanged(p->t);
}

static void go_forward(pass *p, uint64_t seed)
{
    pass_draw_exactly(p, seed, 4, 2);
    pass_route(p, true);
    pass_forward(p);
}

static design weighted_design(void)
{
    design d = design_varied();
    d.tables[0].weighted = d.tables[4].weighted = true;
    return d;
}

static void a_weights_grad_needs_the_rows_of_its_forward(void **state)
{
    (void)state;
    const design d = weighted_design();
    trial t;
    pass first, second;
    trial_start(&t, &d, 1);
    pass_start(&first, &t);
    pass_start(&second, &t);
    go_forward(&first, 1);
    go_forward(&second, 2);
    pass_backward(&first);
    assert_harmless(&second, backward(&second, NULL), "an update or a load has changed");
    for (size_t f = 0; f < second.s.gradients.count; f++) {
        second.s.gradient_list[f].weights_grad = NULL;
        second.s.places[f].wants_weights_grad = false;
    }
    pass_backward(&second);

    go_forward(&first, 3);
    assert_ok(shardplan_runtime_set_step_count(t.runtime, 4, t.update.steps[4] = 7, &error),
              &error);
    assert_harmless(&first, backward(&first, &deferred), "table \"t4\"");

    t.defers = true; /* which is the cure; the later forward's max_norm does no harm */
    go_forward(&first, 4);
    go_forward(&second, 5);
    pass_backward(&first);
    pass_backward(&second);
    trial_update(&t, 1, 0);
    pass_end(&first);
    pass_end(&second);
    trial_end(&t);
}

static void misuse_keeps_both_weights_and_gradients(void **state)
{
    pass *p = *state;
    trial *t = p->t;
    trial_update(t, 1, 1); /* of nothing */
    trial_check_norm(t);
    go_forward(p, 1);
    shardplan_call call = {.size = sizeof call, .max_grad_norm = 1};
    assert_harmless(p, backward(p, &call), "call.deferred");
    if (sp_test_size() > 1)
        assert_harmless(p, backward(p, is_last_rank() ? &deferred : NULL), "differ");
    t->defers = true;
    pass_backward(p);
    go_forward(p, 2);
    assert_harmless(p, backward(p, NULL), "the gradient that is kept");
    call.max_grad_norm = is_last_rank() ? -1 : 1;
    assert_harmless(p, shardplan_runtime_update(t->runtime, &call, &error), "max_grad_norm is -1");
    call = (shardplan_call){.size = sizeof call, .gradient_scale = NAN};
    assert_harmless(p, shardplan_runtime_update(t->runtime, &call, &error), "gradient_scale");
    assert_harmless(p, shardplan_runtime_gradient_norm(t->runtime, NULL, NULL, &error), "NULL");
    assert_harmless(p, shardplan_runtime_set_step_count(t->runtime, 7, 0, &error), "table is 7");
    assert_harmless(p, shardplan_runtime_set_step_count(t->runtime, 0, -1, &error), "is -1");
    trial_update(t, 1, 0);
    t->defers = false;
}

static void ranks_that_differ_are_refused(void **state)
{
    pass *p = *state;
    if (sp_test_size() == 1)
        return;
    pass_draw_exactly(p, 1, 4, 2);
    p->s.input_list[3].absent = is_last_rank();
    assert_harmless(p, shardplan_route(p->step, &p->s.inputs, NULL, &error), "absent");
    go_forward(p, 1);
    p->s.gradient_list[3].dtype = is_last_rank() ? SHARDPLAN_BF16 : SHARDPLAN_FP32;
    assert_harmless(p, backward(p, NULL), "dtypes");
    p->s.output_list[3].dtype = p->s.gradient_list[3].dtype;
    assert_harmless(p, shardplan_forward(p->step, &p->s.outputs, NULL, &error), "same dtype");
    p->t->defers = true;
    pass_run(p, 2);
    if (is_last_rank())
        trial_drop(p->t);
    assert_harmless(p, shardplan_runtime_update(p->t->runtime, NULL, &error), "kept gradients");
    trial_drop(p->t);
    p->t->defers = false;
}

static void an_overflow_on_one_rank_shows_on_all(void **state)
{
    pass *p = *state;
    for (size_t f = 0; f < design_feature_count(&p->t->d); f++) {
        pass_draw_exactly(p, f, 4, 2);
        feature_batch *feature = &p->batches[sp_test_size() - 1].features[f];
        feature->ids[0] = feature->ids[1] = 0; /* no table's padding */
        feature->gradient[0] = f % 2 ? INFINITY : NAN;
        pass_restage(p, f);
        pass_route(p, true);
        pass_forward(p);
        assert_ok(backward(p, &deferred), &error);
        double norm = 0;
        assert_ok(shardplan_runtime_gradient_norm(p->t->runtime, NULL, &norm, &error), &error);
        assert_false(isfinite(norm));
        const shardplan_call clip = {.size = sizeof clip, .max_grad_norm = 1};
        assert_harmless(p, shardplan_runtime_update(p->t->runtime, &clip, &error), "norm");
        trial_drop(p->t);
    }
}

static void each_failed_allocation_may_be_tried_again(void **state)
{
    (void)state;
    const design d = design_varied();
    long failures = 0;
    for (bool reached = true; reached; failures++) {
        trial t;
        pass p;
        trial_start(&t, &d, 1);
        pass_start(&p, &t);
        t.defers = true;
        go_forward(&p, 1);
        if (is_last_rank())
            sp_fail_allocation(failures);
        const shardplan_status kept = backward(&p, &deferred);
        const shardplan_status status =
            kept ? kept : shardplan_runtime_update(t.runtime, NULL, &error);
        reached = sp_on_any_rank(sp_allocation_failed());
        if (status != SHARDPLAN_OK) {
            assert_refused(status, &error, SHARDPLAN_OUT_OF_MEMORY, "memory");
            (kept ? pass_backward : pass_check_backward)(&p);
            trial_update(&t, 1, 0);
        }
        pass_end(&p);
        trial_end(&t);
    }
    assert_true(failures > 4);
}

static void train_unchecked(pass *p)
{
    const shardplan_call clip = {.size = sizeof clip, .max_grad_norm = 1};
    for (int64_t i = 0; i < p->t->d.accumulate; i++) {
        assert_ok(shardplan_route(p->step, &p->s.inputs, &training_call, &error), &error);
        assert_ok(shardplan_forward(p->step, &p->s.outputs, NULL, &error), &error);
        assert_ok(backward(p, &deferred), &error);
    }
    assert_ok(shardplan_runtime_update(p->t->runtime, &clip, &error), &error);
}

static void the_stated_memory_holds_them_and_is_then_reused(void **state)
{
    (void)state;
    static const int64_t batches[] = {1, 1000};
    for (size_t c = 0; c < 2 * SP_COUNT(batches); c++) {
        design d = weighted_design();
        d.bags = batches[c / 2];
        d.accumulate = c % 2 ? 4 : 1;
        for (size_t i = 0; i < d.table_count; i++) {
            d.tables[i].pooling_factor = 3;
            d.tables[i].padding = -1;
        }
        d.memory_per_rank = design_stated_memory(&d);
        trial t;
        pass p;
        trial_start(&t, &d, 1);
        pass_start(&p, &t);
        pass_draw_exactly(&p, 1, d.bags, 3);
        train_unchecked(&p);
        const long allocations = sp_allocation_count();
        train_unchecked(&p);
        assert_int_equal(sp_allocation_count(), allocations);
        pass_end(&p);
        trial_end(&t);
    }
}

static void their_memory_does_not_follow_a_sharded_tables_size(void **state)
{
    (void)state;
    int64_t held[2];
    for (int c = 0; c < 2; c++) {
        design d = {.bags = 50, .accumulate = 2, .table_count = 1};
        d.tables[0] = (table_design){.rows = c ? 200000 : 2000,
                                     .dim = 4,
                                     .sharding = SHARDPLAN_COLUMN_WISE,
                                     .optimizer = SHARDPLAN_ROWWISE_ADAM,
                                     .padding = -1};
        trial t;
        pass p;
        trial_start(&t, &d, 1);
        pass_start(&p, &t);
        pass_draw_exactly(&p, 1, d.bags, 2);
        held[c] = -trial_memory(&t);
        train_unchecked(&p);
        held[c] += trial_memory(&t);
        pass_end(&p);
        trial_end(&t);
    }
    assert_in_range(held[1], 1, 2 * held[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_weights_grad_needs_the_rows_of_its_forward),
        VARIED_TEST(misuse_keeps_both_weights_and_gradients),
        VARIED_TEST(ranks_that_differ_are_refused),
        VARIED_TEST(an_overflow_on_one_rank_shows_on_all),
        cmocka_unit_test(each_failed_allocation_may_be_tried_again),
        cmocka_unit_test(the_stated_memory_holds_them_and_is_then_reused),
        cmocka_unit_test(their_memory_does_not_follow_a_sharded_tables_size),
    };
    return SP_RUN_ON_RANKS(tests, 1, 4);
}
