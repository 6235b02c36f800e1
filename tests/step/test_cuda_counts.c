/* What a steady step of benchmarks/plans/dlrm.json asks of the GPU, on one rank. Its tables are
 * shrunk, which changes no count. */
#include "tests/emulator/controls.h"
#include "tests/support/testing.h"

#include <shardplan/runtime.h>

#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 26, WIDTH = 128, BAGS = 8, MOST_IDS = 4096, STEPS = 40 };

static sp_emulator_controls *emulator;
static shardplan_error *error;

/* Laid out as TorchRec's: one array of ids, one of bounds and one matrix for all features. */
typedef struct {
    shardplan_plan *plan;
    shardplan_runtime *runtime;
    shardplan_step *step;
    void *ids, *bounds, *matrix;
    shardplan_input inputs[FEATURES];
    shardplan_matrix matrices[FEATURES];
} job;

static void *device_array(const job *j, const void *host, size_t bytes)
{
    void *device;
    assert_ok(shardplan_runtime_alloc(j->runtime, bytes, &device, &error), &error);
    assert_ok(shardplan_runtime_upload(j->runtime, device, host, bytes, &error), &error);
    return device;
}

static void load_plan(job *j)
{
    char path[4096];
    shardplan_builder *builder;
    (void)snprintf(path, sizeof path, "%s/benchmarks/plans/dlrm.json", getenv("SOURCE_DIR"));
    assert_ok(shardplan_builder_from_file(path, &builder, &error), &error);
    shardplan_builder_limit_rows(builder, 50);
    shardplan_builder_set_topology(
        builder,
        &(shardplan_topology){.size = sizeof(shardplan_topology), .device = SHARDPLAN_CUDA});
    assert_ok(shardplan_construct_plan(builder, &j->plan, &error), &error);
    shardplan_builder_destroy(builder);
    assert_int_equal(shardplan_plan_feature_count(j->plan), FEATURES);
}

static void start(job *j, bool by_lengths)
{
    static int64_t ids[MOST_IDS], offsets[FEATURES * BAGS + 1], lengths[FEATURES * BAGS + 1];
    static const float zeros[BAGS][FEATURES * WIDTH];
    load_plan(j);
    assert_ok(shardplan_runtime_create(j->plan, NULL, NULL, &j->runtime, &error), &error);
    assert_ok(shardplan_step_create(j->runtime, &j->step, &error), &error);
    for (size_t bag = 0; bag < FEATURES * BAGS; bag++) {
        shardplan_feature feature = {.size = sizeof feature};
        (void)shardplan_plan_feature(j->plan, bag / BAGS, &feature);
        lengths[bag] = (int64_t)feature.pooling_factor;
        offsets[bag + 1] = offsets[bag] + lengths[bag];
    }
    for (size_t i = 0; i < MOST_IDS; i++)
        ids[i] = (int64_t)i % 3;
    j->ids = device_array(j, ids, sizeof ids);
    j->bounds = device_array(j, by_lengths ? lengths : offsets, sizeof offsets);
    j->matrix = device_array(j, zeros, sizeof zeros);
    for (size_t f = 0; f < FEATURES; f++) {
        const int64_t *bounds = (int64_t *)j->bounds + f * BAGS;
        const int64_t first = by_lengths ? offsets[f * BAGS] : 0;
        j->inputs[f] = (shardplan_input){.ids = (int64_t *)j->ids + first,
                                         .id_count = MOST_IDS - first,
                                         .offsets = by_lengths ? NULL : bounds,
                                         .lengths = by_lengths ? bounds : NULL};
        j->matrices[f] = (shardplan_matrix){.data = (float *)j->matrix + f * WIDTH,
                                            .row_stride = FEATURES * WIDTH};
    }
}

static void end(job *j)
{
    shardplan_step_destroy(j->step);
    shardplan_runtime_free(j->runtime, j->ids);
    shardplan_runtime_free(j->runtime, j->bounds);
    shardplan_runtime_free(j->runtime, j->matrix);
    shardplan_runtime_destroy(j->runtime);
    shardplan_plan_destroy(j->plan);
}

static void run(const job *j, bool training)
{
    const shardplan_call call = {.size = sizeof call, .training = training};
    const shardplan_inputs inputs = {.size = sizeof inputs,
                                     .bags = BAGS,
                                     .features = j->inputs,
                                     .count = FEATURES,
                                     .element_size = sizeof *j->inputs};
    const shardplan_matrices matrices = {sizeof matrices, j->matrices, FEATURES,
                                         sizeof *j->matrices};
    assert_ok(shardplan_route(j->step, &inputs, &call, &error), &error);
    assert_ok(shardplan_forward(j->step, &matrices, &call, &error), &error);
    if (training)
        assert_ok(shardplan_backward(j->step, &matrices, &call, &error), &error);
}

static void a_steady_step_is_a_few_launches_and_one_wait(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        bool by_lengths, training;
        long launches, pointer_queries;
    } cases[] = {
        {"forward by offsets", false, false, 2, 3},
        {"forward by lengths", true, false, 3, 3},
        {"training by offsets", false, true, 5, 4},
    };
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        job j;
        print_message("%s\n", cases[c].name);
        start(&j, cases[c].by_lengths);
        run(&j, cases[c].training);
        const sp_emulator_controls before = *emulator;
        for (int step = 0; step < STEPS; step++)
            run(&j, cases[c].training);
        assert_int_equal(emulator->launches - before.launches, STEPS * cases[c].launches);
        assert_int_equal(emulator->sorts - before.sorts, STEPS * cases[c].training);
        assert_int_equal(emulator->waits - before.waits, STEPS);
        assert_int_equal(emulator->pointer_queries - before.pointer_queries,
                         STEPS * cases[c].pointer_queries);
        assert_int_equal(emulator->uploads, before.uploads);
        assert_int_equal(emulator->other_copies, before.other_copies);
        end(&j);
    }
}

/* As when a caller's allocator takes turns between two blocks. */
static void only_a_new_descriptor_is_uploaded(void **state)
{
    (void)state;
    job j;
    start(&j, false);
    run(&j, false);
    const long uploads = emulator->uploads;
    for (int step = 0; step < STEPS; step++) {
        const shardplan_matrix first = j.matrices[0];
        j.matrices[0] = j.matrices[1];
        j.matrices[1] = first;
        run(&j, false);
    }
    assert_int_equal(emulator->uploads, uploads + 1);
    end(&j);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_steady_step_is_a_few_launches_and_one_wait),
        cmocka_unit_test(only_a_new_descriptor_is_uploaded),
    };
    emulator = sp_find_emulator();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
