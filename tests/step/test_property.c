/* The plan never changes the answer: random tables, plans and batches equal the unsharded model.
 * TEST_SEED is the first seed, and TEST_CASES the number of cases on each number of ranks. */
#include "base/random.h"
#include "planner/plan/route.h"
#include "tests/step/trial.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_CASES = 48, FEWEST_CASES = 6 /* as emulated */, STEPS = 3 };

static uint64_t setting(const char *name, uint64_t otherwise)
{
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : otherwise;
}

static uint64_t first_seed(void)
{
    return setting("TEST_SEED", 1000 * (uint64_t)sp_test_size());
}

static void change_rates(trial *t, sp_dice *dice)
{
    static const double rates[] = {0, 0.01, 0.1, 0.5}, scales[] = {1, 1, 1, 0.25, -1.5, 0};
    const int64_t table = sp_draw_between(dice, -1, (int64_t)t->d.table_count - 1);
    const double rate = SP_DRAW_FROM(dice, rates);
    if (!t->d.tables[SP_MAX(table, 0)].optimizer)
        return;
    char name[24];
    (void)snprintf(name, sizeof name, "t%" PRId64, table);
    shardplan_error *error = NULL;
    assert_ok(
        shardplan_runtime_set_learning_rate(t->runtime, table < 0 ? NULL : name, rate, &error),
        &error);
    for (int64_t i = 0; i < MOST_TABLES; i++) {
        if (table < 0 || i == table)
            t->update.rates[i] = rate;
    }
    t->update.gradient_scale = SP_DRAW_FROM(dice, scales);
}

/* Keeps some backwards, and now and then drops them again. */
static void accumulate(pass *p, sp_dice *dice)
{
    static const double scales[] = {1, 1, -0.5}, limits[] = {0, 0.5, 1e6};
    trial *t = p->t;
    t->defers = true;
    for (int64_t left = sp_draw_between(dice, 1, 3); left > 0; left--) {
        pass_run(p, sp_draw(dice));
        change_rates(t, dice);
        if (sp_one_in(dice, 8))
            trial_drop(t);
    }
    if (sp_one_in(dice, 2))
        trial_check_norm(t);
    const double scale = SP_DRAW_FROM(dice, scales);
    trial_update(t, scale, SP_DRAW_FROM(dice, limits));
    t->defers = false;
}

static uint64_t run_case(const design *d, int threads)
{
    trial t;
    pass p;
    trial_start(&t, d, threads);
    pass_start(&p, &t);
    sp_dice dice = {.seed = d->seed + 1};
    for (int step = 0; step < STEPS; step++) {
        if (design_trains(d) && sp_one_in(&dice, 3))
            accumulate(&p, &dice);
        else
            pass_run(&p, sp_draw(&dice));
        change_rates(&t, &dice);
    }
    pass_draw(&p, sp_draw(&dice));
    pass_route(&p, false);
    pass_forward(&p);
    pass_end(&p);
    trial_end(&t);
    return t.bits;
}

static void steps_equal_the_model_with_the_same_bits_at_1_and_3_threads(void **state)
{
    (void)state;
    uint64_t own_bits = 0, *all_bits = SP_TEST_NEW(uint64_t, sp_test_size());
    for (uint64_t i = 0; i < setting("TEST_CASES", DEFAULT_CASES); i++) {
        const design d = design_draw(first_seed() + i);
        const uint64_t bits = run_case(&d, 1);
        if (d.seed % 2 == 1 && run_case(&d, 3) != bits)
            fail_msg("seed %" PRIu64 ": 3 threads give other bits than 1", d.seed);
        own_bits = sp_hash(own_bits, &bits, sizeof bits);
    }
    assert_int_equal(
        shardplan_comm_all_gather(sp_test_comm(), &own_bits, all_bits, sizeof own_bits, NULL), 0);
    print_message("Bits %016" PRIx64 "\n",
                  sp_hash(0, all_bits, (size_t)sp_test_size() * sizeof own_bits));
    free(all_bits);
}

static void first_weights_do_not_depend_on_the_plan(void **state)
{
    (void)state;
    for (uint64_t i = 0; i < setting("TEST_CASES", DEFAULT_CASES); i += 8) {
        const design d = design_draw(first_seed() + i);
        trial t;
        trial_start(&t, &d, 1);
        const shardplan_options options = {.size = sizeof options, .seed = d.seed, .threads = 1};
        shardplan_plan *plan = design_plan(&d, 1);
        shardplan_runtime *alone;
        shardplan_error *error = NULL;
        assert_ok(shardplan_runtime_create(plan, NULL, &options, &alone, &error), &error);
        const snapshot whole = snapshot_take(&d, alone, NULL);
        assert_same_snapshots(&t.tables, &whole);
        free(whole.values);
        shardplan_runtime_destroy(alone);
        shardplan_plan_destroy(plan);
        trial_end(&t);
    }
}

/* Keeps the first test from going blind when the choice of route changes. */
static void the_cases_take_every_route_and_the_sum_within_a_host(void **state)
{
    (void)state;
    int bucketized = 0, masked = 0, distinct = 0, within_a_host = 0;
    for (uint64_t i = 0; i < DEFAULT_CASES; i++) {
        const design d = design_draw(1000 * (uint64_t)sp_test_size() + i);
        shardplan_plan *plan = design_plan(&d, sp_test_size());
        for (size_t f = 0; f < plan->feature_count; f++) {
            const sp_cut cut = sp_cut_of(plan, &plan->tables[plan->feature_tables[f]].grid);
            const sp_route route = sp_choose_route(plan, f, &cut);
            const bool masks = cut.row_bands > 1 && route == SP_ROUTE_MASKED;
            bucketized += route == SP_ROUTE_BUCKETIZED;
            distinct += route == SP_ROUTE_DISTINCT && i < FEWEST_CASES;
            masked += masks;
            within_a_host += masks && cut.hosts < cut.row_bands && plan->local_size == 2;
        }
        shardplan_plan_destroy(plan);
    }
    assert_true(bucketized > 0 && masked > 0);
    assert_true(sp_test_size() == 1 || distinct > 0);
    assert_true(sp_test_size() != 4 || within_a_host > 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_equal_the_model_with_the_same_bits_at_1_and_3_threads),
        cmocka_unit_test(first_weights_do_not_depend_on_the_plan),
        cmocka_unit_test(the_cases_take_every_route_and_the_sum_within_a_host),
    };
    return SP_RUN_ON_RANKS(tests, 1, 2, 3, 4);
}
