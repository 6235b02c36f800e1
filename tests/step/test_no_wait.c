/* Steps in which the host never waits for the GPU, and their capture in a graph. */
#include "tests/emulator/controls.h"
#include "tests/step/trial.h"

#include <shardplan/checkpoint.h>

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BAGS = 12, LENGTH = 3 };

static sp_emulator_controls *emulator;
static shardplan_error *error;

static design fixed_design(void)
{
    design d = {.seed = 3, .bags = BAGS, .table_count = 4};
    static const shardplan_sharding cuts[] = {SHARDPLAN_TABLE_WISE, SHARDPLAN_COLUMN_WISE,
                                              SHARDPLAN_ROW_WISE, SHARDPLAN_DATA_PARALLEL};
    for (size_t t = 0; t < d.table_count; t++)
        d.tables[t] = (table_design){.rows = 50,
                                     .dim = 8,
                                     .sharding = cuts[t],
                                     .pooling = t % 2 ? SHARDPLAN_POOL_MEAN : SHARDPLAN_POOL_SUM,
                                     .optimizer = t % 2 ? SHARDPLAN_ROWWISE_ADAGRAD : SHARDPLAN_SGD,
                                     .pooling_factor = 2,
                                     .padding = t == 1 ? 7 : -1,
                                     .fixed = true};
    /* Its ids are not sorted by owner, since there is one. */
    d.tables[2].sharding = sp_test_size() > 1 ? SHARDPLAN_TABLE_COLUMN_WISE : SHARDPLAN_TABLE_WISE;
    d.tables[2].ids = SHARDPLAN_IDS_HASHED;
    return d;
}

static void start(trial *t, pass *p, const design *d)
{
    trial_start(t, d, 1);
    pass_start(p, t);
    pass_draw_exactly(p, 1, BAGS, LENGTH);
}

static void end(pass *p)
{
    trial *t = p->t;
    pass_end(p);
    trial_end(t);
}

static shardplan_call on(void *stream)
{
    return (shardplan_call){
        .size = sizeof(shardplan_call), .stream = stream, .training = true, .no_wait = true};
}

static void train(pass *p, void *stream)
{
    const shardplan_call call = on(stream);
    assert_ok(shardplan_route(p->step, &p->s.inputs, &call, &error), &error);
    assert_ok(shardplan_forward(p->step, &p->s.outputs, &call, &error), &error);
    assert_ok(shardplan_backward(p->step, &p->s.gradients, &call, &error), &error);
}

static shardplan_status wait_for(pass *p, void *stream)
{
    const shardplan_call call = on(stream);
    return shardplan_step_wait(p->step, &call, &error);
}

static void run_checked(pass *p, uint64_t seed)
{
    const shardplan_call call = on(NULL);
    pass_draw_exactly(p, seed, BAGS, LENGTH);
    assert_ok(shardplan_route(p->step, &p->s.inputs, &call, &error), &error);
    pass_forward(p);
    pass_backward(p);
    assert_ok(wait_for(p, NULL), &error);
}

static void a_steady_step_equals_the_model_and_never_waits(void **state)
{
    (void)state;
    const design d = fixed_design();
    trial t;
    pass p;
    start(&t, &p, &d);
    for (uint64_t seed = 1; seed < 4; seed++)
        run_checked(&p, seed);
    const long waits = emulator->waits;
    for (int step = 0; step < 3; step++)
        train(&p, NULL);
    assert_int_equal(emulator->waits, waits);
    assert_ok(wait_for(&p, NULL), &error);
    end(&p);
}

static void a_bad_id_changes_no_row_on_any_rank_and_is_reported_later(void **state)
{
    (void)state;
    const design d = fixed_design();
    trial t;
    pass p;
    start(&t, &p, &d);
    p.batches[sp_test_size() - 1].features[0].ids[4] = 50;
    pass_restage(&p, 1);
    train(&p, NULL);
    assert_refused(wait_for(&p, NULL), &error, SHARDPLAN_INVALID, "ids[4] was 50");
    const snapshot now = snapshot_take(&d, t.runtime, sp_test_comm());
    assert_same_snapshots(&now, &t.tables);
    free(now.values);
    for (size_t i = 0; i < d.table_count; i++)
        t.update.steps[i]++; /* the host had counted it */
    run_checked(&p, 2);
    end(&p);
}

static void ragged_bags_are_refused(void **state)
{
    (void)state;
    const design d = fixed_design();
    const shardplan_call call = on(NULL);
    trial t;
    pass p;
    start(&t, &p, &d);
    pass_draw_exactly(&p, 1, BAGS, 0);
    assert_refused(shardplan_route(p.step, &p.s.inputs, &call, &error), &error, SHARDPLAN_INVALID,
                   "allowed with no_wait: bag_length");
    end(&p);
}

static snapshot after_four_steps(bool by_graph)
{
    const design d = fixed_design();
    void *stream = emulator->create_stream();
    trial t;
    pass p;
    start(&t, &p, &d);
    train(&p, stream);
    assert_ok(wait_for(&p, stream), &error);
    if (by_graph) {
        emulator->capture(stream);
        train(&p, stream);
        emulator->capture(NULL);
        assert_refused(shardplan_route(p.step, &p.s.inputs, NULL, &error), &error,
                       SHARDPLAN_INVALID, "create another step");
    }
    for (int step = 0; step < 3; step++) {
        if (by_graph)
            emulator->replay(stream);
        else
            train(&p, stream);
    }
    assert_ok(wait_for(&p, stream), &error);
    const snapshot tables = snapshot_take(&d, t.runtime, sp_test_comm());
    end(&p);
    return tables;
}

static void replays_of_a_graph_train_as_calls_do(void **state)
{
    (void)state;
    const snapshot called = after_four_steps(false), replayed = after_four_steps(true);
    assert_same_snapshots(&called, &replayed);
    free(called.values);
    free(replayed.values);
}

static void a_graph_from_before_a_save_marks_the_rows_that_it_changes(void **state)
{
    (void)state;
    const design d = fixed_design();
    const shardplan_checkpoint_options changes = {.size = sizeof changes, .changes_only = true};
    void *stream = emulator->create_stream();
    char paths[2][64];
    int owners[MOST_RANKS], own = getpid();
    assert_ok(shardplan_comm_all_gather(sp_test_comm(), &own, owners, sizeof own, &error), &error);
    for (int i = 0; i < 2; i++)
        (void)snprintf(paths[i], sizeof paths[i], "replayed-%d-%d.safetensors", owners[0], i);
    trial t;
    pass p;
    start(&t, &p, &d);
    train(&p, stream);
    assert_ok(wait_for(&p, stream), &error);
    emulator->capture(stream);
    train(&p, stream);
    emulator->capture(NULL);
    assert_ok(shardplan_checkpoint_save(t.runtime, paths[0], NULL, &error), &error);
    emulator->replay(stream);
    assert_ok(wait_for(&p, stream), &error);
    const snapshot trained = snapshot_take(&d, t.runtime, sp_test_comm());
    assert_ok(shardplan_checkpoint_save(t.runtime, paths[1], &changes, &error), &error);
    for (int i = 0; i < 2; i++) {
        assert_ok(shardplan_checkpoint_load(t.runtime, paths[i], NULL, &error), &error);
        assert_true(own != owners[0] || unlink(paths[i]) == 0);
    }
    const snapshot loaded = snapshot_take(&d, t.runtime, sp_test_comm());
    assert_same_snapshots(&trained, &loaded);
    free(trained.values);
    free(loaded.values);
    end(&p);
}

static void what_a_replay_would_get_wrong_is_not_captured(void **state)
{
    (void)state;
    design d = fixed_design();
    d.tables[0].optimizer = SHARDPLAN_ADAM;
    void *stream = emulator->create_stream();
    const shardplan_call call = on(stream);
    trial t;
    pass p;
    start(&t, &p, &d);
    const char *obstacles[] = {"first run it on a batch of this size", "go by the step count"};
    for (size_t i = 0; i < SP_COUNT(obstacles); i++) {
        emulator->capture(stream);
        const shardplan_status status = shardplan_route(p.step, &p.s.inputs, &call, &error);
        emulator->capture(NULL);
        assert_refused(status, &error, SHARDPLAN_INVALID, obstacles[i]);
        train(&p, stream);
        assert_ok(wait_for(&p, stream), &error);
    }
    end(&p);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_steady_step_equals_the_model_and_never_waits),
        cmocka_unit_test(a_bad_id_changes_no_row_on_any_rank_and_is_reported_later),
        cmocka_unit_test(ragged_bags_are_refused),
        cmocka_unit_test(replays_of_a_graph_train_as_calls_do),
        cmocka_unit_test(a_graph_from_before_a_save_marks_the_rows_that_it_changes),
        cmocka_unit_test(what_a_replay_would_get_wrong_is_not_captured),
    };
    emulator = sp_find_emulator();
    return setenv("TEST_DEVICE", "cuda", 1) == 0 ? SP_RUN_ON_RANKS(tests, 1, 2) : EXIT_FAILURE;
}
