/* How a step treats the GPU: its waits, allocations, launches and streams. */
#include "tests/emulator/controls.h"
#include "tests/step/trial.h"

#include <stdlib.h>
#include <string.h>

static sp_emulator_controls *emulator;
static shardplan_error *error;

static shardplan_status route(pass *p, void *stream)
{
    const shardplan_call call = {.size = sizeof call, .stream = stream, .training = true};
    return shardplan_route(p->step, &p->s.inputs, &call, &error);
}

static void forward(pass *p, void *stream)
{
    const shardplan_call call = {.size = sizeof call, .stream = stream};
    assert_ok(shardplan_forward(p->step, &p->s.outputs, &call, &error), &error);
}

static void backward(pass *p, void *stream)
{
    const shardplan_call call = {.size = sizeof call, .stream = stream};
    assert_ok(shardplan_backward(p->step, &p->s.gradients, &call, &error), &error);
}

static void run_unchecked(pass *p, void *stream)
{
    assert_ok(route(p, stream), &error);
    forward(p, stream);
    backward(p, stream);
}

static void a_steady_step_waits_once_in_route_and_allocates_nothing(void **state)
{
    (void)state;
    const design d = design_varied();
    trial t;
    pass p;
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    pass_draw_exactly(&p, 1, 20, 0);
    void *stream = emulator->create_stream();
    run_unchecked(&p, stream);
    const sp_emulator_controls before = *emulator;
    for (int step = 1; step <= 10; step++) {
        assert_ok(route(&p, stream), &error);
        assert_int_equal(emulator->waits, before.waits + step);
        forward(&p, stream);
        backward(&p, stream);
        assert_int_equal(emulator->waits, before.waits + step);
    }
    assert_int_equal(emulator->allocations, before.allocations);
    assert_int_equal(emulator->default_stream_items, before.default_stream_items);
    assert_int_equal(emulator->current_gpu, -1);
    pass_end(&p);
    trial_end(&t);
}

static long launches_of_a_step(size_t tables)
{
    design d = design_varied();
    d.table_count = tables;
    for (size_t i = 0; i < tables; i++) {
        d.tables[i] = d.tables[0];
        d.tables[i].sharding = SHARDPLAN_ROW_WISE;
    }
    trial t;
    pass p;
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    pass_draw_exactly(&p, 1, 20, 3);
    const long before = emulator->launches;
    run_unchecked(&p, NULL);
    const long launches = emulator->launches - before;
    pass_end(&p);
    trial_end(&t);
    return launches;
}

static void launches_do_not_grow_with_the_tables(void **state)
{
    (void)state;
    assert_int_equal(launches_of_a_step(MOST_TABLES), launches_of_a_step(MOST_TABLES / 2));
}

/* The checks read on the default stream, which only the last call uses. */
static void each_call_may_have_its_own_stream(void **state)
{
    pass *p = *state;
    pass_draw(p, 1);
    assert_ok(route(p, emulator->create_stream()), &error);
    forward(p, emulator->create_stream());
    forward(p, NULL);
    pass_check_forward(p);
    pass_backward(p);
}

static void assert_host_memory_refused(shardplan_status status, const char *array)
{
    assert_non_null(strstr(shardplan_error_message(error), "feature \"f0\""));
    assert_non_null(strstr(shardplan_error_message(error), array));
    assert_refused(status, &error, SHARDPLAN_INVALID, "host memory");
}

/* On a GPU, a kernel that touched it would end the process's whole context. */
static void host_memory_is_refused(void **state)
{
    pass *p = *state;
    static int64_t zeros[1024];
    const bool is_last = sp_test_rank() == sp_test_size() - 1;
    pass_draw_exactly(p, 1, 4, 1);
    shardplan_input *input = &p->s.input_list[0];
    const shardplan_input good = *input;
    const void *ids = good.ids;
    const struct {
        const char *array;
        shardplan_input input;
    } cases[] = {
        {"ids", {.ids = zeros, .id_count = 4}},
        {"offsets", {.ids = ids, .id_count = 4, .offsets = zeros}},
        {"lengths", {.ids = ids, .id_count = 4, .lengths = zeros}},
        {"weights", {.ids = ids, .id_count = 4, .weights = (const float *)zeros}},
    };
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        *input = is_last ? cases[c].input : good;
        assert_host_memory_refused(route(p, NULL), cases[c].array);
    }
    *input = good;
    pass_route(p, true);
    for (int gradients = 0; gradients < 2; gradients++) {
        shardplan_matrix *matrix = gradients ? p->s.gradient_list : p->s.output_list;
        void *data = matrix->data;
        matrix->data = is_last ? zeros : data;
        assert_host_memory_refused(gradients
                                       ? shardplan_backward(p->step, &p->s.gradients, NULL, &error)
                                       : shardplan_forward(p->step, &p->s.outputs, NULL, &error),
                                   gradients ? "gradient" : "output");
        matrix->data = data;
        (gradients ? pass_backward : pass_forward)(p);
    }
}

static void a_route_survives_each_failed_allocation_on_the_gpu(void **state)
{
    pass *p = *state;
    pass_draw(p, 1);
    shardplan_status status = SHARDPLAN_OUT_OF_MEMORY;
    for (long n = 1; status != SHARDPLAN_OK; n++) {
        shardplan_step_destroy(p->step);
        assert_ok(shardplan_step_create(p->t->runtime, &p->step, &error), &error);
        if (sp_test_rank() == sp_test_size() - 1)
            emulator->failing_allocation = emulator->allocations + n;
        status = route(p, NULL);
        if (sp_on_any_rank(emulator->failing_allocation > 0 &&
                           emulator->allocations >= emulator->failing_allocation))
            assert_refused(status, &error, SHARDPLAN_OUT_OF_MEMORY, "memory");
        else
            assert_true(status == SHARDPLAN_OK && n > 1);
        emulator->failing_allocation = 0;
    }
    pass_forward(p);
}

static void a_plans_memory_covers_what_only_a_gpu_needs(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        int64_t bags, length, dim;
        shardplan_sharding sharding;
        shardplan_optimizer_type optimizer;
    } cases[] = {
        {"the sort that bucketizes", 4096, 1, 4, SHARDPLAN_ROW_WISE, SHARDPLAN_NO_OPTIMIZER},
        {"the spans of long bags", 2, 2000, 300, SHARDPLAN_TABLE_WISE, SHARDPLAN_NO_OPTIMIZER},
        {"the carries of wide rows", 8, 100, 2000, SHARDPLAN_TABLE_WISE, SHARDPLAN_SGD},
    };
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        design d = {.bags = cases[c].bags, .table_count = 1};
        d.tables[0] = (table_design){.rows = 100,
                                     .dim = cases[c].dim,
                                     .sharding = cases[c].sharding,
                                     .optimizer = cases[c].optimizer,
                                     .pooling_factor = (double)cases[c].length,
                                     .padding = -1};
        d.memory_per_rank = design_stated_memory(&d);
        print_message("%s\n", cases[c].name);
        trial t;
        pass p;
        trial_start(&t, &d, 1);
        pass_start(&p, &t);
        pass_draw_exactly(&p, 1, d.bags, cases[c].length);
        pass_route(&p, true);
        pass_forward(&p);
        pass_end(&p);
        trial_end(&t);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_steady_step_waits_once_in_route_and_allocates_nothing),
        cmocka_unit_test(launches_do_not_grow_with_the_tables),
        cmocka_unit_test(a_plans_memory_covers_what_only_a_gpu_needs),
        VARIED_TEST(each_call_may_have_its_own_stream),
        VARIED_TEST(host_memory_is_refused),
        VARIED_TEST(a_route_survives_each_failed_allocation_on_the_gpu),
    };
    emulator = sp_find_emulator();
    return setenv("TEST_DEVICE", "cuda", 1) == 0 ? SP_RUN_ON_RANKS(tests, 1, 4) : EXIT_FAILURE;
}
