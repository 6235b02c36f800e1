/* Misuse and bad input are errors on every rank. No weight changes, and the step goes on working.
 */
#include "embedding/overlap.h"
#include "tests/step/trial.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { BAGS = 4, LENGTH = 2 };

static shardplan_error *error;

static bool is_last_rank(void)
{
    return sp_test_rank() == sp_test_size() - 1;
}

static shardplan_status route(pass *p)
{
    return shardplan_route(p->step, &p->s.inputs, &training_call, &error);
}

static shardplan_status forward(pass *p)
{
    return shardplan_forward(p->step, &p->s.outputs, NULL, &error);
}

static shardplan_status backward(pass *p)
{
    return shardplan_backward(p->step, &p->s.gradients, NULL, &error);
}

static void assert_harmless(pass *p, shardplan_status status, const char *text)
{
    assert_refused(status, &error, SHARDPLAN_INVALID, text);
    trial_assert_unchanged(p->t);
}

static void go_forward(pass *p, uint64_t seed, bool training)
{
    pass_draw_exactly(p, seed, BAGS, LENGTH);
    pass_route(p, training);
    pass_forward(p);
}

static void calls_out_of_turn_are_refused(void **state)
{
    pass *p = *state;
    pass_draw_exactly(p, 1, BAGS, LENGTH);
    assert_int_equal(shardplan_step_output_rows(p->step, 0), -1);
    assert_harmless(p, forward(p), "route");
    assert_harmless(p, backward(p), "forward");
    pass_route(p, true);
    assert_harmless(p, backward(p), "forward");
    pass_forward(p);
    pass_backward(p);
    assert_harmless(p, backward(p), "forward");
    go_forward(p, 2, false);
    assert_harmless(p, backward(p), "training");
}

static void a_backward_needs_an_optimizer(void **state)
{
    (void)state;
    design d = design_varied();
    for (size_t i = 0; i < d.table_count; i++)
        d.tables[i].optimizer = SHARDPLAN_NO_OPTIMIZER;
    trial t;
    pass p;
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    go_forward(&p, 2, true);
    assert_harmless(&p, backward(&p), "optimizer");
    pass_run(&p, 3);
    pass_end(&p);
    trial_end(&t);
}

/* A refused call may be made again, with better arguments. */
static void one_ranks_bad_matrices_are_refused(void **state)
{
    pass *p = *state;
    static const struct {
        bool missing;
        int64_t stride;
        shardplan_dtype dtype;
    } cases[] = {{.missing = true}, {.stride = 1}, {.stride = -64}, {.dtype = 9}};
    for (size_t c = 0; c < 2 * SP_COUNT(cases); c++) {
        const bool gradients = c % 2;
        pass_draw_exactly(p, c, BAGS, LENGTH);
        pass_route(p, true);
        if (gradients)
            pass_forward(p);
        shardplan_matrix *matrix = gradients ? &p->s.gradient_list[4] : &p->s.output_list[4];
        const shardplan_matrix good = *matrix;
        if (is_last_rank())
            *matrix = (shardplan_matrix){cases[c / 2].missing ? NULL : good.data,
                                         cases[c / 2].stride, NULL, cases[c / 2].dtype};
        assert_harmless(p, gradients ? backward(p) : forward(p), "f4");
        *matrix = good;
        (gradients ? pass_backward : pass_forward)(p);
    }
}

static void results_that_overlap_are_refused(void **state)
{
    pass *p = *state;
    pass_draw_exactly(p, 1, BAGS, LENGTH);
    pass_route(p, true);
    shardplan_matrix *outputs = p->s.output_list;
    const shardplan_matrix good[] = {outputs[0], outputs[1]};
    if (is_last_rank()) { /* side by side, but for the row_stride */
        outputs[0].row_stride = outputs[1].row_stride = 0;
        outputs[1].data = (float *)outputs[0].data + p->t->d.tables[0].dim;
    }
    assert_harmless(p, forward(p), "its output overlaps that of feature \"f0\"");
    memcpy(outputs, good, sizeof good);
    pass_forward(p);
}

static void overlaps_are_found_exactly(void **state)
{
    (void)state;
    enum { EXTENTS = 4, BYTES = 256 };
    sp_dice dice = {.seed = 1};
    int found = 0;
    for (int round = 0; round < 20000; round++) {
        sp_extent extents[EXTENTS];
        unsigned owners_of[BYTES] = {0};
        const int64_t usual_stride = sp_draw_between(&dice, 3, 24);
        for (size_t e = 0; e < EXTENTS; e++) {
            const int64_t stride =
                sp_one_in(&dice, 4) ? sp_draw_between(&dice, 3, 24) : usual_stride;
            const sp_extent drawn = {sp_draw_between(&dice, 0, round % 2 ? 24 : 99),
                                     sp_draw_between(&dice, 1, 3), stride,
                                     sp_draw_between(&dice, 1, 5), e};
            extents[e] = drawn;
            for (size_t i = 0; i < drawn.rows * drawn.width; i++)
                owners_of[drawn.start + i / drawn.width * drawn.stride + i % drawn.width] |= 1U
                                                                                             << e;
        }
        size_t pair[2] = {0};
        const bool overlaps = sp_find_overlap(extents, EXTENTS, pair);
        bool any = false, named = false;
        for (size_t i = 0; i < BYTES; i++) {
            any |= __builtin_popcount(owners_of[i]) > 1;
            named |= pair[0] != pair[1] && owners_of[i] >> pair[0] & owners_of[i] >> pair[1] & 1;
        }
        assert_true(overlaps == any && named == any);
        found += any;
    }
    assert_in_range(found, 2000, 18000);
}

static void too_few_features_are_refused(void **state)
{
    pass *p = *state;
    go_forward(p, 1, true);
    p->s.gradients.count -= is_last_rank();
    assert_harmless(p, backward(p), "8");
    pass_draw(p, 2);
    p->s.inputs.count -= is_last_rank();
    assert_harmless(p, route(p), "8");
    assert_harmless(p, shardplan_route(p->step, is_last_rank() ? NULL : &p->s.inputs, NULL, &error),
                    "");
}

static void a_bad_id_in_any_feature_is_named(void **state)
{
    pass *p = *state;
    const design *d = &p->t->d;
    for (size_t f = 0; f < design_feature_count(d); f++) {
        const int64_t id = f % 2 ? -7 : d->tables[design_table_of(d, f)].rows;
        pass_draw_exactly(p, f, BAGS, LENGTH);
        p->batches[f % sp_test_size()].features[f].ids[3] = id;
        pass_restage(p, f);
        const shardplan_status status = route(p);
        char text[24];
        (void)snprintf(text, sizeof text, " %d", (int)id);
        assert_non_null(strstr(shardplan_error_message(error), text));
        (void)snprintf(text, sizeof text, "f%zu", f);
        assert_harmless(p, status, text);
        /* The batch before it must not come back in its place. */
        assert_harmless(p, forward(p), "route");
        pass_run(p, f);
    }
}

static void bad_bounds_are_refused(void **state)
{
    pass *p = *state;
    static const int64_t offsets[] = {1, 1000000, -1000};
    for (size_t c = 0; c < 4 * SP_COUNT(offsets); c++) {
        pass_draw_exactly(p, c, BAGS, LENGTH);
        feature_batch *feature = &p->batches[sp_test_size() - 1].features[1];
        feature->length = 0;
        feature->offsets[BAGS - 1] = offsets[c % SP_COUNT(offsets)];
        pass_restage(p, c);
        assert_harmless(p, route(p), "f1");
    }
}

static void bad_input_fields_are_refused(void **state)
{
    pass *p = *state;
    pass_draw_exactly(p, 1, BAGS, LENGTH);
    shardplan_input *mean = &p->s.input_list[1];
    const shardplan_input good = *mean;
    const void *ids = good.ids;
    const shardplan_input cases[] = {
        {.ids = NULL, .id_count = BAGS},
        {.ids = ids, .id_count = -1},
        {.ids = ids, .id_count = BAGS - 1},
        {.ids = ids, .id_count = BAGS, .bag_length = -1},
        {.ids = ids, .id_count = BAGS, .bag_length = INT64_MAX},
        {.ids = ids, .id_count = BAGS, .offsets = ids, .lengths = ids},
        {.ids = ids, .id_count = BAGS, .id_type = 2},
        {.ids = ids, .id_count = BAGS, .id_type = good.id_type, .weights = ids},
    };
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        *mean = is_last_rank() ? cases[c] : good;
        assert_harmless(p, route(p), "f1");
    }
    *mean = good;
    p->s.inputs.bags = is_last_rank() ? -1 : BAGS;
    assert_harmless(p, route(p), "-1");
}

static void bad_rates_are_refused(void **state)
{
    pass *p = *state;
    shardplan_runtime *runtime = p->t->runtime;
    assert_harmless(p, shardplan_runtime_set_learning_rate(runtime, "t9", 1, &error), "t9");
    assert_harmless(p, shardplan_runtime_set_learning_rate(runtime, "t1", -1, &error), "-1");
    assert_harmless(p, shardplan_runtime_set_learning_rate(runtime, NULL, NAN, &error), "nan");
    go_forward(p, 1, true);
    const shardplan_call call = {.size = sizeof call, .gradient_scale = INFINITY};
    assert_harmless(p, shardplan_backward(p->step, &p->s.gradients, &call, &error),
                    "gradient_scale");
}

static void ranks_out_of_step_are_refused(void **state)
{
    pass *p = *state, other;
    if (sp_test_size() == 1)
        return;
    pass_start(&other, p->t);
    go_forward(p, 1, true);
    go_forward(&other, 2, true);
    assert_harmless(p, is_last_rank() ? backward(&other) : backward(p), "differ");
    const shardplan_call halved = {.size = sizeof halved, .gradient_scale = 0.5};
    assert_harmless(
        p, shardplan_backward(p->step, &p->s.gradients, is_last_rank() ? &halved : NULL, &error),
        "differ");
    assert_ok(shardplan_runtime_set_learning_rate(p->t->runtime, "t0", 1 + is_last_rank(), &error),
              &error);
    assert_harmless(p, backward(p), "differ");
    assert_ok(shardplan_runtime_set_learning_rate(p->t->runtime, "t0", DESIGN_RATE, &error),
              &error);
    pass_draw(&other, 3);
    assert_harmless(p, is_last_rank() ? route(&other) : backward(p), "shardplan_route");
    assert_harmless(p,
                    shardplan_route(other.step, &other.s.inputs,
                                    is_last_rank() ? &training_call : NULL, &error),
                    "differ");
    pass_draw(&other, 4);
    pass_route(&other, true);
    pass_draw(p, 5);
    assert_harmless(p, is_last_rank() ? route(p) : forward(&other), "shardplan_forward");
    pass_end(&other);
}

static void ranks_with_other_plans_or_seeds_are_refused(void **state)
{
    pass *p = *state;
    design d = p->t->d;
    d.tables[0].rows += is_last_rank();
    shardplan_plan *plan = design_plan(&d, sp_test_size());
    shardplan_plan *larger = design_plan(&p->t->d, sp_test_size() + 1);
    shardplan_runtime *runtime = p->t->runtime;
    assert_harmless(p, shardplan_runtime_create(larger, sp_test_comm(), NULL, &runtime, &error),
                    "world_size");
    assert_null(runtime);
    if (sp_test_size() > 1) {
        assert_harmless(p, shardplan_runtime_create(plan, sp_test_comm(), NULL, &runtime, &error),
                        "plan");
        const shardplan_options options = {.size = sizeof options, .seed = is_last_rank()};
        assert_harmless(
            p, shardplan_runtime_create(p->t->plan, sp_test_comm(), &options, &runtime, &error),
            "seed");
    }
    shardplan_plan_destroy(plan);
    shardplan_plan_destroy(larger);
}

/* The next batch is routed ahead, and an evaluation comes between a forward and its backward. */
static void steps_coexist(void **state)
{
    pass *current = *state, second, evaluation, *next = &second;
    pass_start(&second, current->t);
    pass_start(&evaluation, current->t);
    pass_draw(current, 1);
    pass_route(current, true);
    for (uint64_t i = 0; i < 4; i++) {
        pass_forward(current);
        pass_draw(next, 10 + i);
        pass_route(next, true);
        pass_draw_exactly(&evaluation, 20 + i, 30 * (int64_t)i, 0);
        pass_route(&evaluation, false);
        pass_forward(&evaluation);
        pass_backward(current);
        pass *finished = current;
        current = next;
        next = finished;
    }
    pass_end(&evaluation);
    pass_end(&second);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        VARIED_TEST(calls_out_of_turn_are_refused),
        cmocka_unit_test(a_backward_needs_an_optimizer),
        VARIED_TEST(one_ranks_bad_matrices_are_refused),
        VARIED_TEST(results_that_overlap_are_refused),
        cmocka_unit_test(overlaps_are_found_exactly),
        VARIED_TEST(too_few_features_are_refused),
        VARIED_TEST(a_bad_id_in_any_feature_is_named),
        VARIED_TEST(bad_bounds_are_refused),
        VARIED_TEST(bad_input_fields_are_refused),
        VARIED_TEST(bad_rates_are_refused),
        VARIED_TEST(ranks_out_of_step_are_refused),
        VARIED_TEST(ranks_with_other_plans_or_seeds_are_refused),
        VARIED_TEST(steps_coexist),
    };
    return SP_RUN_ON_RANKS(tests, 1, 4);
}
