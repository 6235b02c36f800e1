/* A plan's layers, through the public calls. */
#include "tests/dense/reference.h"
#include "tests/dense/rig.h"
#include "tests/support/allocations.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LAYERS = 5, PAD = 3 };
static const double learning_rate = 0.125;

static shardplan_builder *start_plan(int64_t in_features, int model)
{
    const shardplan_optimizer sgd = {
        .size = sizeof sgd, .type = SHARDPLAN_SGD, .learning_rate = learning_rate};
    shardplan_builder *builder = sp_rig_builder();
    shardplan_builder_set_optimizer(builder, &sgd);
    shardplan_builder_set_batch_size(builder, 8);
    shardplan_builder_set_dense(builder, in_features, sp_test_size() / model, model);
    return builder;
}

static shardplan_builder *draw_plan(sp_dice *dice)
{
    static const char *const names[MAX_LAYERS] = {"a", "b", "c", "d", "e"};
    static const shardplan_sharding shardings[] = {SHARDPLAN_DATA_PARALLEL, SHARDPLAN_ROW_WISE,
                                                   SHARDPLAN_COLUMN_WISE};
    int model = (int)sp_draw_between(dice, 1, sp_test_size());
    while (sp_test_size() % model != 0)
        model++;
    shardplan_builder *builder = start_plan(sp_draw_between(dice, 1, 9), model);
    for (int64_t l = sp_draw_between(dice, 0, MAX_LAYERS - 1); l >= 0; l--) {
        shardplan_layer layer = {.size = sizeof layer, .name = names[l]};
        if (sp_one_in(dice, 2))
            layer.op = sp_draw_between(dice, SHARDPLAN_RELU, SHARDPLAN_LOG_SOFTMAX);
        if (layer.op == SHARDPLAN_LINEAR) {
            layer.out_features = sp_draw_between(dice, 1, 9);
            layer.sharding = SP_DRAW_FROM(dice, shardings);
        }
        if (layer.op == SHARDPLAN_LINEAR || layer.op == SHARDPLAN_LAYER_NORM)
            layer.no_bias = sp_one_in(dice, 3);
        layer.eps = layer.op == SHARDPLAN_LAYER_NORM ? 0.1 : 0;
        shardplan_builder_add_layer(builder, &layer);
    }
    return builder;
}

/* The whole parameter, after checking that its copies are bit-equal. */
static double *read_parameter(sp_rig *rig, size_t index)
{
    const shardplan_runtime *runtime = rig->runtime;
    const sp_parameter *parameter = &runtime->parameters[index];
    const int64_t count = parameter->rows * parameter->columns;
    double *mine = sp_rig_zeros(rig, count), *all = sp_rig_zeros(rig, count * sp_test_size());
    for (int64_t i = 0; i < count; i++)
        mine[i] = NAN;
    if (runtime->states[index].shard_count > 0) {
        const sp_stored_shard *shard = &runtime->shards[runtime->states[index].first_shard];
        const int64_t width = shard->columns.size;
        const double *own = sp_rig_download(rig, shard->weights, shard->rows.size * width);
        for (int64_t row = 0; row < shard->rows.size; row++)
            memcpy(mine + (shard->rows.offset + row) * parameter->columns + shard->columns.offset,
                   own + row * width, (size_t)width * sizeof *own);
    }
    shardplan_error *error = NULL;
    assert_ok(
        shardplan_comm_all_gather(sp_test_comm(), mine, all, (size_t)count * sizeof *all, &error),
        &error);
    for (int64_t i = count; i < count * sp_test_size(); i++) {
        if (isnan(all[i % count]))
            all[i % count] = all[i];
        assert_true(isnan(all[i]) || all[i] == all[i % count]);
    }
    return all;
}

/* A step on the present weights, without the update. */
static void step_exactly(sp_rig *rig, int64_t samples, sp_exact *exact)
{
    const sp_dense *dense = &rig->runtime->plan->dense;
    size_t parameter = 0;
    for (size_t l = 0; l < dense->layer_count; l++) {
        const sp_layer *layer = &dense->layers[l];
        const int64_t in = layer->in_features, out = layer->out_features;
        const bool weighted = layer->op == SHARDPLAN_LINEAR || layer->op == SHARDPLAN_LAYER_NORM;
        sp_exact *op = &exact[l];
        *op =
            (sp_exact){(shardplan_operator_type)layer->op, samples, in, 1, out, .eps = layer->eps};
        op->x = l ? op[-1].y : sp_rig_draw(rig, samples * in, 0);
        op->dx = l ? op[-1].dy : sp_rig_zeros(rig, samples * in);
        op->weight = weighted ? read_parameter(rig, parameter++) : NULL;
        op->bias = weighted && layer->bias ? read_parameter(rig, parameter++) : NULL;
        op->y = sp_rig_zeros(rig, samples * out);
        op->dy = l + 1 < dense->layer_count ? sp_rig_zeros(rig, samples * out)
                                            : sp_rig_draw(rig, samples * out, 0);
        op->dweight = sp_rig_zeros(rig, in * out);
        op->dbias = sp_rig_zeros(rig, out);
        sp_exact_forward(op);
    }
    for (size_t l = dense->layer_count; l-- > 0;)
        sp_exact_backward(&exact[l]);
}

static void expect_update(sp_rig *rig, size_t *index, double *before, const double *gradient,
                          double scale)
{
    if (!before)
        return;
    const sp_parameter *parameter = &rig->runtime->parameters[*index];
    const int64_t count = parameter->rows * parameter->columns;
    for (int64_t i = 0; i < count; i++)
        before[i] -= learning_rate * scale * gradient[i];
    sp_expect_close(rig, parameter->role, read_parameter(rig, (*index)++), before, count, 2e-5);
}

/* This rank's rows of a whole matrix, at a stride. */
typedef struct {
    sp_range own;
    int64_t width, stride;
} rows;

static double *padded_rows(sp_rig *rig, rows of, const double *whole)
{
    double *padded = sp_rig_zeros(rig, of.own.size * of.stride);
    for (int64_t row = 0; whole && row < of.own.size; row++)
        memcpy(padded + row * of.stride, whole + (of.own.offset + row) * of.width,
               (size_t)of.width * sizeof *whole);
    return padded;
}

static float *upload_rows(sp_rig *rig, rows of, const double *whole)
{
    return sp_rig_upload(rig, padded_rows(rig, of, whole), of.own.size * of.stride);
}

static void expect_rows(sp_rig *rig, const char *what, rows of, const float *got,
                        const double *want)
{
    const int64_t count = of.own.size * of.stride;
    sp_expect_close(rig, what, sp_rig_download(rig, got, count), padded_rows(rig, of, want), count,
                    2e-5);
}

static void check_step(sp_rig *rig, shardplan_dense *dense, int64_t samples, bool input_grad)
{
    const size_t count = rig->runtime->plan->dense.layer_count;
    sp_exact exact[MAX_LAYERS] = {0}, *last = &exact[count - 1];
    step_exactly(rig, samples, exact);
    sp_range own;
    own.size = shardplan_dense_samples(dense, samples, &own.offset);
    const rows in = {own, exact->middle, exact->middle + (sp_one_in(&rig->dice, 2) ? PAD : 0)};
    const rows out = {own, last->width, last->width + (sp_one_in(&rig->dice, 2) ? PAD : 0)};
    const shardplan_call call = {
        .size = sizeof call, .training = !sp_one_in(&rig->dice, 4), .gradient_scale = 0.5};
    shardplan_dense_batch batch = {
        sizeof batch, samples,   upload_rows(rig, in, exact->x), upload_rows(rig, out, NULL),
        in.stride,    out.stride};
    shardplan_error *error = NULL;
    assert_ok(shardplan_dense_forward(dense, &batch, &call, &error), &error);
    expect_rows(rig, "output", out, batch.output, last->y);
    if (!call.training)
        return;

    /* The backward must not depend on the forward's matrices: it overwrites one. */
    batch.input = input_grad ? batch.input : NULL;
    batch.output = upload_rows(rig, out, last->dy);
    assert_ok(shardplan_dense_backward(dense, &batch, &call, &error), &error);
    if (input_grad)
        expect_rows(rig, "input_grad", in, batch.input, exact->dx);
    size_t parameter = 0;
    for (size_t l = 0; l < count; l++) {
        expect_update(rig, &parameter, exact[l].weight, exact[l].dweight, call.gradient_scale);
        expect_update(rig, &parameter, exact[l].bias, exact[l].dbias, call.gradient_scale);
    }
}

static double add_to(double *sum, const double *more, int64_t count)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        sum[i] += more[i];
        squares += sum[i] * sum[i];
    }
    return squares;
}

static void keep_gradients(sp_rig *rig, shardplan_dense *dense, int64_t samples,
                           const sp_exact *first, const sp_exact *last)
{
    sp_range own;
    own.size = shardplan_dense_samples(dense, samples, &own.offset);
    const rows in = {own, first->middle, first->middle}, out = {own, last->width, last->width};
    const shardplan_call call = {
        .size = sizeof call, .training = true, .gradient_scale = 0.5, .deferred = true};
    shardplan_dense_batch batch = {
        sizeof batch, samples, upload_rows(rig, in, first->x), upload_rows(rig, out, NULL), 0, 0};
    shardplan_error *error = NULL;
    assert_ok(shardplan_dense_forward(dense, &batch, &call, &error), &error);
    batch.input = NULL;
    batch.output = upload_rows(rig, out, last->dy);
    assert_ok(shardplan_dense_backward(dense, &batch, &call, &error), &error);
}

/* Of three backwards the first is dropped, and the others' sum is clipped to half its norm. */
static void check_accumulation(sp_rig *rig, shardplan_dense *dense)
{
    const size_t count = rig->runtime->plan->dense.layer_count;
    sp_exact exact[3][MAX_LAYERS] = {0};
    for (int i = 0; i < 3; i++) {
        const int64_t samples = sp_draw_between(&rig->dice, 0, 9);
        step_exactly(rig, samples, exact[i]);
        keep_gradients(rig, dense, samples, exact[i], &exact[i][count - 1]);
        if (i == 0)
            shardplan_runtime_drop_gradients(rig->runtime);
    }
    double squares = 0, norm;
    for (size_t l = 0; l < count; l++) {
        const sp_exact *sum = &exact[1][l];
        squares +=
            add_to(sum->dweight, exact[2][l].dweight, sum->weight ? sum->middle * sum->width : 0);
        squares += add_to(sum->dbias, exact[2][l].dbias, sum->bias ? sum->width : 0);
    }
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_gradient_norm(rig->runtime, NULL, &norm, &error), &error);
    sp_expect_close(rig, "norm", &norm, &(double){0.5 * sqrt(squares)}, 1, 2e-5);
    const shardplan_call call = {.size = sizeof call, .max_grad_norm = (norm + 1e-6) / 2};
    assert_ok(shardplan_runtime_update(rig->runtime, &call, &error), &error);
    size_t parameter = 0;
    for (size_t l = 0; l < count; l++) {
        expect_update(rig, &parameter, exact[1][l].weight, exact[1][l].dweight, 0.25);
        expect_update(rig, &parameter, exact[1][l].bias, exact[1][l].dbias, 0.25);
    }
}

static void any_layers_match_the_reference(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 60; seed++) {
        sp_rig rig = {.dice = {.seed = seed}};
        sp_rig_start(&rig, draw_plan(&rig.dice));
        const shardplan_dense_options options = {sizeof options, seed % 2, seed % 5 == 0};
        shardplan_dense *dense;
        shardplan_error *error = NULL;
        assert_ok(shardplan_dense_create(rig.runtime, &options, &dense, &error), &error);
        for (int step = 0; step < 3; step++) {
            check_step(&rig, dense, sp_draw_between(&rig.dice, 0, 9), !options.no_input_grad);
            sp_rig_clear(&rig);
        }
        if (seed % 3 == 0)
            check_accumulation(&rig, dense);
        shardplan_dense_destroy(dense);
        sp_rig_stop(&rig);
    }
}

/* Column-wise, relu, row-wise, with a batch at the plan's batch_size. */
typedef struct {
    sp_rig rig;
    shardplan_dense *dense;
    shardplan_dense_batch batch;
} mlp;

static const shardplan_call training = {.size = sizeof training, .training = true};

static int start_mlp(void **state)
{
    const shardplan_layer layers[] = {
        {sizeof *layers, "up", .sharding = SHARDPLAN_COLUMN_WISE, .out_features = 50},
        {sizeof *layers, .op = SHARDPLAN_RELU},
        {sizeof *layers, "down", .sharding = SHARDPLAN_ROW_WISE, .out_features = 6}};
    shardplan_builder *builder = start_plan(6, sp_test_size());
    for (size_t l = 0; l < SP_COUNT(layers); l++)
        shardplan_builder_add_layer(builder, &layers[l]);
    mlp *net = *state = SP_TEST_NEW(mlp, 1);
    sp_rig_start(&net->rig, builder);
    const int64_t samples = INT64_C(8) * sp_test_size();
    const double *values = sp_rig_draw(&net->rig, samples * 6, 0);
    net->batch = (shardplan_dense_batch){.size = sizeof net->batch,
                                         .samples = samples,
                                         .input = sp_rig_upload(&net->rig, values, samples * 6),
                                         .output = sp_rig_upload(&net->rig, values, samples * 6)};
    return (int)shardplan_dense_create(net->rig.runtime, NULL, &net->dense, NULL);
}

static int stop_mlp(void **state)
{
    mlp *net = *state;
    shardplan_dense_destroy(net->dense);
    sp_rig_stop(&net->rig);
    free(net);
    return 0;
}

static shardplan_status train(const mlp *net, shardplan_error **error)
{
    const shardplan_status status =
        shardplan_dense_forward(net->dense, &net->batch, &training, error);
    return status ? status : shardplan_dense_backward(net->dense, &net->batch, NULL, error);
}

static const sp_transport_ops *real_transport;
static int all_reduces;

static shardplan_status count_all_reduce(sp_transport *transport, sp_queue *queue, float *values,
                                         size_t count, sp_reduce_op op, shardplan_error **error)
{
    all_reduces++;
    return real_transport->all_reduce(transport, queue, values, count, op, error);
}

static void the_forward_has_exactly_one_collective(void **state)
{
    const mlp *net = *state;
    sp_transport *transport = net->rig.runtime->transport;
    real_transport = transport->ops;
    /* With no all_to_all, any other collective would crash. */
    const sp_transport_ops counting = {.reserve = real_transport->reserve,
                                       .all_reduce = count_all_reduce};
    shardplan_error *error = NULL;
    transport->ops = &counting;
    assert_ok(shardplan_dense_forward(net->dense, &net->batch, &training, &error), &error);
    transport->ops = real_transport;
    assert_int_equal(all_reduces, sp_test_size() > 1);
}

static void a_steady_step_allocates_nothing(void **state)
{
    mlp *net = *state;
    shardplan_error *error = NULL;
    assert_ok(train(net, &error), &error);
    const long before = sp_allocation_count();
    for (int step = 0; step < 3; step++, net->batch.samples--)
        assert_ok(train(net, &error), &error);
    assert_int_equal(sp_allocation_count(), before);
}

static void a_step_keeps_to_the_planned_memory(void **state)
{
    const mlp *net = *state;
    shardplan_runtime *runtime = net->rig.runtime;
    shardplan_memory planned = {.size = sizeof planned};
    shardplan_error *error = NULL;
    assert_ok(shardplan_plan_rank_memory(runtime->plan, runtime->rank, &planned), &error);
    runtime->budget.limit = runtime->budget.held + planned.buffer_bytes / 4;
    assert_fails(train(net, &error), &error, SHARDPLAN_OUT_OF_MEMORY, "memory_per_rank");
    runtime->budget.limit = runtime->budget.held + planned.buffer_bytes;
    assert_ok(train(net, &error), &error);
}

static void each_failed_allocation_fails_every_rank(void **state)
{
    mlp *net = *state;
    shardplan_error *error = NULL;
    for (long skipped = 0;; skipped++) {
        shardplan_dense_destroy(net->dense);
        if (sp_test_rank() == sp_test_size() - 1)
            sp_fail_allocation(skipped);
        shardplan_status status =
            shardplan_dense_create(net->rig.runtime, NULL, &net->dense, &error);
        if (status == SHARDPLAN_OK)
            status = train(net, &error);
        if (!sp_on_any_rank(sp_allocation_failed()))
            break;
        assert_fails(status, &error, SHARDPLAN_OUT_OF_MEMORY, "memory");
        if (net->dense)
            assert_ok(train(net, &error), &error);
    }
    assert_null(error);
}

#define assert_refused(call, text) assert_fails(call, &error, SHARDPLAN_INVALID, text)

static void bad_calls_fail_on_every_rank(void **state)
{
    const mlp *net = *state;
    const bool last = sp_test_rank() == sp_test_size() - 1;
    shardplan_error *error = NULL;
    shardplan_dense_batch bad = net->batch;
    bad.input = last ? NULL : bad.input;
    assert_refused(shardplan_dense_forward(net->dense, &bad, NULL, &error), "input is NULL");
    bad = net->batch;
    bad.output_stride = last ? 5 : 0;
    assert_refused(shardplan_dense_forward(net->dense, &bad, NULL, &error),
                   "output_stride is 5; allowed: 0, or at least 6");
    bad = net->batch;
    bad.input = last ? (float[1]){0} : bad.input;
    if (sp_testing_cuda())
        assert_refused(shardplan_dense_forward(net->dense, &bad, NULL, &error),
                       "input lies in host memory");
    bad = net->batch;
    bad.samples -= last;
    if (sp_test_size() > 1)
        assert_refused(shardplan_dense_forward(net->dense, &bad, NULL, &error), "differ");
    assert_refused(shardplan_dense_backward(net->dense, &net->batch, NULL, &error), "must follow");
    assert_ok(shardplan_dense_forward(net->dense, &net->batch, &training, &error), &error);
    assert_refused(shardplan_dense_backward(net->dense, &bad, NULL, &error), "but the forward had");
    assert_ok(shardplan_dense_backward(net->dense, &net->batch, NULL, &error), &error);
    assert_refused(shardplan_dense_backward(net->dense, &net->batch, NULL, &error), "only once");
}

static void a_backward_needs_the_weights_of_its_forward(void **state)
{
    mlp *net = *state;
    shardplan_dense *first = net->dense;
    shardplan_error *error = NULL;
    assert_ok(shardplan_dense_create(net->rig.runtime, NULL, &net->dense, &error), &error);
    assert_ok(shardplan_dense_forward(first, &net->batch, &training, &error), &error);
    assert_ok(train(net, &error), &error);
    shardplan_dense_batch gradients = net->batch;
    for (int i = 0; i < 2; i++, gradients.input = NULL) /* the first layer needs the second's */
        assert_refused(shardplan_dense_backward(first, &gradients, NULL, &error), "has changed");
    shardplan_dense_destroy(first);
}

#define mlp_test(test) cmocka_unit_test_setup_teardown(test, start_mlp, stop_mlp)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_layers_match_the_reference),
        mlp_test(the_forward_has_exactly_one_collective),
        mlp_test(a_steady_step_allocates_nothing),
        mlp_test(a_step_keeps_to_the_planned_memory),
        mlp_test(each_failed_allocation_fails_every_rank),
        mlp_test(bad_calls_fail_on_every_rank),
        mlp_test(a_backward_needs_the_weights_of_its_forward),
    };
    return SP_RUN_ON_RANKS(tests, 1, 3, 4);
}
