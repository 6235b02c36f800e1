/* Sizes past 32 bits, on the CPU. `make check-large` runs these; they need about 12 GiB. Rank 0
 * asks, and rank 1 holds the table. It starts at zero, so after one step of SGD at rate 1 each row
 * that was named holds minus its gradient. */
#include "base/half.h"
#include "tests/support/ranks.h"
#include "tests/support/weights.h"

#include <inttypes.h>
#include <stdlib.h>

enum { PROBES = 6 };

typedef struct {
    int64_t rows, dim, bags;
    int64_t probes[PROBES]; /* the bags name these rows in turn */
} large_case;

#define POWER(n) (INT64_C(1) << (n))

static float value_of(int64_t bag, int64_t column)
{
    return (float)(bag % PROBES * 8 + column % 7 + 1);
}

static shardplan_runtime *create_runtime(const large_case *c)
{
    const shardplan_topology topology = {.size = sizeof topology, .world_size = 2};
    const shardplan_optimizer sgd = {.size = sizeof sgd, .type = SHARDPLAN_SGD, .learning_rate = 1};
    const shardplan_table table = {.size = sizeof table,
                                   .name = "large",
                                   .num_embeddings = c->rows,
                                   .embedding_dim = c->dim,
                                   .dtype = SHARDPLAN_FP16,
                                   .optimizer = &sgd};
    const shardplan_options options = {.size = sizeof options, .skip_init = true};
    shardplan_error *error = NULL;
    shardplan_builder *builder;
    shardplan_plan *plan;
    shardplan_runtime *runtime;
    assert_ok(shardplan_builder_create(&builder, &error), &error);
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_add_table(builder, &table);
    shardplan_table_wise(builder, "large", 1);
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    assert_ok(shardplan_runtime_create(plan, sp_test_comm(), &options, &runtime, &error), &error);
    shardplan_builder_destroy(builder);
    shardplan_plan_destroy(plan);
    return runtime;
}

static void check_stored_rows(const large_case *c, const shardplan_runtime *runtime)
{
    shardplan_local_shard shard = {.size = sizeof shard};
    assert_int_equal(shardplan_runtime_shard(runtime, 0, &shard), SHARDPLAN_OK);
    for (int64_t i = 0; i < PROBES * c->dim; i++) {
        const int64_t at = c->probes[i / c->dim] * shard.row_stride + i % c->dim;
        assert_true(sp_load_weight(shard.weights, shard.dtype, at) ==
                    value_of(i / c->dim, i % c->dim));
    }
}

static void train_and_look_up(const large_case *c)
{
    const int64_t bags = sp_test_rank() == 0 ? c->bags : 0;
    int64_t *ids = SP_TEST_NEW(int64_t, bags);
    float *values = SP_TEST_NEW(float, bags * c->dim);
    for (int64_t bag = 0; bag < bags; bag++)
        ids[bag] = c->probes[bag % PROBES];
    const shardplan_input input = {.ids = ids, .id_count = bags};
    const shardplan_inputs inputs = {sizeof inputs, bags, &input, 1, sizeof input, 0};
    const shardplan_matrix matrix = {.data = values};
    const shardplan_matrices matrices = {sizeof matrices, &matrix, 1, sizeof matrix};
    const shardplan_call training = {.size = sizeof training, .training = true};
    shardplan_runtime *runtime = create_runtime(c);
    shardplan_error *error = NULL;
    shardplan_step *step;
    assert_ok(shardplan_step_create(runtime, &step, &error), &error);
    assert_ok(shardplan_route(step, &inputs, &training, &error), &error);
    assert_ok(shardplan_forward(step, &matrices, NULL, &error), &error);
    /* Only the last bags have a gradient, so it must cross the whole exchange. */
    for (int64_t i = SP_MAX(bags - PROBES, 0) * c->dim; i < bags * c->dim; i++)
        values[i] = -value_of(i / c->dim, i % c->dim);
    assert_ok(shardplan_backward(step, &matrices, NULL, &error), &error);
    assert_ok(shardplan_route(step, &inputs, NULL, &error), &error);
    assert_ok(shardplan_forward(step, &matrices, NULL, &error), &error);
    for (int64_t i = 0; i < bags * c->dim; i++) {
        if (values[i] != value_of(i / c->dim, i % c->dim))
            fail_msg("element %" PRId64 " of the output is %g", i, values[i]);
    }
    if (sp_test_rank() == 1)
        check_stored_rows(c, runtime);
    shardplan_step_destroy(step);
    shardplan_runtime_destroy(runtime);
    free(values);
    free(ids);
}

static void an_exchange_past_2_to_the_31_bytes(void **state)
{
    (void)state;
    train_and_look_up(&(large_case){PROBES, 1024, POWER(19) + 1000, {0, 1, 2, 3, 4, 5}});
}

static void a_table_past_2_to_the_32_elements(void **state)
{
    (void)state;
    train_and_look_up(&(large_case){
        POWER(26) + 9, 64, 100, {0, 8, POWER(25) - 1, POWER(25), POWER(26), POWER(26) + 8}});
}

static void a_table_past_2_to_the_32_rows(void **state)
{
    (void)state;
    train_and_look_up(
        &(large_case){POWER(32) + 9,
                      1,
                      100,
                      {8, POWER(31) - 1, POWER(31), POWER(32) - 1, POWER(32), POWER(32) + 8}});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_exchange_past_2_to_the_31_bytes),
        cmocka_unit_test(a_table_past_2_to_the_32_elements),
        cmocka_unit_test(a_table_past_2_to_the_32_rows),
    };
    return SP_RUN_ON_RANKS(tests, 2);
}
