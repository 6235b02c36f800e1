#include "tests/serve/rig.h"

#include "tests/support/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

shardplan_plan *make_plan(const char *dtype)
{
    static const char *const keys[FEATURES] = {
        "\"padding_idx\": 3",
        "\"pooling\": \"mean\", \"ids\": \"hashed\", \"padding_idx\": 5",
        "\"pooling\": \"max\", \"ids\": \"dynamic\", \"expire_after\": 2",
        "\"pooling\": \"none\", \"ids\": \"dynamic\", \"padding_idx\": 7",
        "\"pooling\": \"mean\", \"ids\": \"dynamic\", \"sharding\": \"data_parallel\"",
        "\"pooling\": \"none\", \"padding_idx\": 9, \"sharding\": \"data_parallel\"",
        "\"sharding\": {\"type\": \"column_wise\", \"ranks\": [0, 0, 0]}",
        "\"pooling\": \"mean\""};
    const bool is_quantized = dtype && *dtype == 'i';
    sp_text text = {0};
    sp_text_printf(&text,
                   "{\"version\": 1, \"topology\": {\"world_size\": 1, \"device\": \"%s\"}, "
                   "\"optimizer\": %s, \"tables\": [",
                   sp_testing_cuda() ? "cuda" : "cpu",
                   dtype ? "null" : "{\"type\": \"rowwise_adam\", \"learning_rate\": 0.1}");
    for (int t = 0; t < FEATURES; t++)
        sp_text_printf(&text,
                       "%s{\"name\": \"t%d\", \"num_embeddings\": %d, \"embedding_dim\": %d, "
                       "\"dtype\": \"%s\", \"init\": {\"min\": -1, \"max\": 1}, %s%s}",
                       t ? "," : "", t, ROWS, WIDTH,
                       is_quantized ? dtype
                       : t == 6     ? "fp16"
                                    : "fp32",
                       keys[t], t == 7 && !is_quantized ? ", \"max_norm\": 1.5" : "");
    sp_put(&text, "]}");
    shardplan_error *error = NULL;
    shardplan_builder *builder;
    shardplan_plan *plan;
    assert_ok(shardplan_builder_from_json(text.data, text.length, "rig", &builder, &error), &error);
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    shardplan_builder_destroy(builder);
    free(text.data);
    return plan;
}

shardplan_runtime *make_runtime(const char *dtype, uint64_t seed)
{
    shardplan_plan *plan = make_plan(dtype);
    const shardplan_options options = {.size = sizeof options, .seed = seed, .threads = 1};
    shardplan_error *error = NULL;
    shardplan_runtime *runtime;
    assert_ok(shardplan_runtime_create(plan, NULL, &options, &runtime, &error), &error);
    shardplan_plan_destroy(plan);
    return runtime;
}

bags draw_bags(uint64_t seed)
{
    sp_dice dice = {seed, 0};
    bags out = {0};
    for (int f = 0; f < FEATURES; f++) {
        for (int bag = 0; bag < BAGS; bag++)
            out.offsets[f][bag + 1] = out.offsets[f][bag] + sp_draw_between(&dice, 0, 4);
        for (int i = 0; i < MOST_IDS; i++) {
            const bool is_raw = f >= 1 && f <= 4;
            out.ids[f][i] = sp_draw_between(&dice, is_raw ? -ROWS : 0, ROWS - 1);
            out.weights[f][i] = sp_draw_float(&dice, -1, 1);
        }
    }
    return out;
}

void make_request(request *out, const bags *in, results *values)
{
    for (int f = 0; f < FEATURES; f++) {
        out->features[f] = (shardplan_input){.ids = in->ids[f],
                                             .id_count = MOST_IDS,
                                             .offsets = in->offsets[f],
                                             .weights = f == 0 ? in->weights[f] : NULL};
        out->matrices[f] = (shardplan_matrix){.data = values->values[f]};
    }
    out->inputs = (shardplan_inputs){sizeof out->inputs,    BAGS, out->features, FEATURES,
                                     sizeof *out->features, 0};
    out->outputs =
        (shardplan_matrices){sizeof out->outputs, out->matrices, FEATURES, sizeof *out->matrices};
}

/* A step's outputs are its gradients. */
static results run_step(shardplan_runtime *runtime, uint64_t seed, bool trains)
{
    struct {
        bags in;
        results out;
    } host = {.in = draw_bags(seed)}, *there;
    const shardplan_call call = {.size = sizeof call, .training = trains};
    shardplan_error *error = NULL;
    shardplan_step *step;
    request r;
    assert_ok(shardplan_runtime_alloc(runtime, sizeof host, (void **)&there, &error), &error);
    assert_ok(shardplan_runtime_upload(runtime, there, &host, sizeof host, &error), &error);
    make_request(&r, &there->in, &there->out);
    assert_ok(shardplan_step_create(runtime, &step, &error), &error);
    assert_ok(shardplan_route(step, &r.inputs, &call, &error), &error);
    assert_ok(shardplan_forward(step, &r.outputs, &call, &error), &error);
    if (trains)
        assert_ok(shardplan_backward(step, &r.outputs, &call, &error), &error);
    assert_ok(shardplan_runtime_download(runtime, &host, there, sizeof host, &error), &error);
    shardplan_step_destroy(step);
    shardplan_runtime_free(runtime, there);
    return host.out;
}

void train(shardplan_runtime *runtime, uint64_t seed)
{
    (void)run_step(runtime, seed, true);
}

results look_up(shardplan_runtime *runtime, uint64_t seed)
{
    return run_step(runtime, seed, false);
}

results serve(const shardplan_model *model, uint64_t seed)
{
    const bags in = draw_bags(seed);
    results out = {0};
    request r;
    shardplan_error *error = NULL;
    make_request(&r, &in, &out);
    assert_ok(shardplan_model_lookup(model, NULL, &r.inputs, &r.outputs, &error), &error);
    return out;
}

bool are_close(const results *a, const results *b)
{
    for (size_t i = 0; i < sizeof *a / sizeof(float); i++) {
        if (!(fabsf(((const float *)a)[i] - ((const float *)b)[i]) < 1e-5F))
            return false;
    }
    return true;
}

void save(shardplan_runtime *runtime, const char *path)
{
    shardplan_error *error = NULL;
    assert_ok(shardplan_checkpoint_save(runtime, path, NULL, &error), &error);
}

void save_changes(shardplan_runtime *runtime, const char *path)
{
    const shardplan_checkpoint_options options = {.size = sizeof options, .changes_only = true};
    shardplan_error *error = NULL;
    assert_ok(shardplan_checkpoint_save(runtime, path, &options, &error), &error);
}

void load(shardplan_runtime *runtime, const char *path)
{
    shardplan_error *error = NULL;
    assert_ok(shardplan_checkpoint_load(runtime, path, NULL, &error), &error);
}

shardplan_model *open_model(const char *path)
{
    shardplan_error *error = NULL;
    shardplan_model *model;
    assert_ok(shardplan_model_open(path, NULL, &model, &error), &error);
    return model;
}

void apply(shardplan_model *model, const char *path)
{
    shardplan_error *error = NULL;
    assert_ok(shardplan_model_apply(model, path, &error), &error);
}

char *read_file(const char *path, size_t *bytes)
{
    enum { MOST_BYTES = 1 << 20 };
    char *data = SP_TEST_NEW(char, MOST_BYTES);
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    *bytes = fread(data, 1, MOST_BYTES, file);
    assert_int_equal(fclose(file), 0);
    return data;
}

void write_file(const char *path, const char *data, size_t bytes)
{
    (void)remove(path); /* a model may have it mapped */
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void assert_same_files(const char *first, const char *second)
{
    size_t sizes[2];
    char *data[] = {read_file(first, &sizes[0]), read_file(second, &sizes[1])};
    assert_int_equal(sizes[0], sizes[1]);
    assert_memory_equal(data[0], data[1], sizes[0]);
    free(data[0]);
    free(data[1]);
}
