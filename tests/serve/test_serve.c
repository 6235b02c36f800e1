/* Served models and files of changes, against the runtime that saved them. */
#include "serve/model.h"
#include "tests/serve/rig.h"
#include "tests/support/allocations.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static shardplan_error *error;
static const shardplan_checkpoint_options changes_only = {.size = sizeof changes_only,
                                                          .changes_only = true};

static void assert_serves_as(const shardplan_model *model, shardplan_runtime *runtime,
                             uint64_t seed)
{
    const results served = serve(model, seed), wanted = look_up(runtime, seed);
    assert_true(are_close(&served, &wanted));
}

static void changes_keep_every_copy_equal_to_a_whole_save(void **state)
{
    (void)state;
    static const char *const dtypes[] = {"fp32", "int8", "int4"};
    for (size_t d = 0; d < SP_COUNT(dtypes); d++) {
        shardplan_runtime *trainer = make_runtime(NULL, d), *follower = make_runtime(NULL, 9);
        shardplan_runtime *copy = make_runtime(dtypes[d], 9), *fresh = make_runtime(dtypes[d], 9);
        train(trainer, 100);
        save(trainer, "base");
        load(follower, "base");
        load(copy, "base");
        save(copy, "copy");
        shardplan_model *model = open_model(d == 0 ? "base" : "copy");
        for (uint64_t round = 0; round < 6; round++) {
            for (uint64_t step = 0; step < round % 3; step++)
                train(trainer, 10 * round + step);
            if (round == 4) /* which changes rows under max_norm */
                (void)look_up(trainer, 77);
            save_changes(trainer, "changes");
            load(follower, "changes");
            load(copy, "changes");
            apply(model, "changes");
            assert_int_equal(remove("changes"), 0);
            if (round % 2 == 0)
                continue;
            save(trainer, "whole");
            save(follower, "followed");
            assert_same_files("whole", "followed");
            load(fresh, "whole");
            assert_serves_as(model, fresh, round);
            if (d > 0)
                assert_serves_as(model, copy, round + 1);
        }
        shardplan_model_close(model);
        shardplan_runtime *all[] = {trainer, follower, copy, fresh};
        for (size_t i = 0; i < SP_COUNT(all); i++)
            shardplan_runtime_destroy(all[i]);
    }
}

static void a_whole_save_in_between_is_a_base_too(void **state)
{
    (void)state;
    shardplan_runtime *trainer = make_runtime(NULL, 0);
    save(trainer, "base");
    train(trainer, 1);
    save_changes(trainer, "first");
    save(trainer, "whole");
    train(trainer, 2);
    save_changes(trainer, "second");
    train(trainer, 3);
    save(trainer, "later");
    save_changes(trainer, "third");
    shardplan_model *chained = open_model("base"), *direct = open_model("whole");
    apply(chained, "first");
    apply(chained, "second");
    apply(direct, "second");
    const results one = serve(chained, 5), other = serve(direct, 5);
    assert_memory_equal(&one, &other, sizeof one);
    assert_fails(shardplan_model_apply(direct, "third", &error), &error, SHARDPLAN_INVALID,
                 "third does not follow");
    shardplan_model_close(chained);
    shardplan_model_close(direct);
    shardplan_runtime_destroy(trainer);
}

/* Leaves the files base, first and second. */
static shardplan_runtime *train_twice(uint64_t seed)
{
    shardplan_runtime *trainer = make_runtime(NULL, seed);
    train(trainer, 0);
    save(trainer, "base");
    train(trainer, 1);
    save_changes(trainer, "first");
    train(trainer, 2);
    save_changes(trainer, "second");
    return trainer;
}

static void a_wrong_file_leaves_the_model_as_it_was(void **state)
{
    (void)state;
    shardplan_runtime_destroy(train_twice(1));
    assert_int_equal(rename("first", "foreign"), 0);
    shardplan_runtime_destroy(train_twice(0));
    shardplan_model *model = open_model("base");
    const results before = serve(model, 1);
    static const char *const wrong[][2] = {{"second", "does not follow"},
                                           {"foreign", "does not follow"},
                                           {"base", "holds no changes"}};
    for (size_t i = 0; i < SP_COUNT(wrong); i++)
        assert_fails(shardplan_model_apply(model, wrong[i][0], &error), &error, SHARDPLAN_INVALID,
                     wrong[i][1]);
    size_t bytes;
    char *data = read_file("first", &bytes);
    write_file("damaged", data, bytes - 1);
    assert_int_not_equal(shardplan_model_apply(model, "damaged", NULL), SHARDPLAN_OK);
    for (size_t at = 0; at < bytes; at += 7) {
        data[at] ^= 1;
        write_file("damaged", data, bytes);
        data[at] ^= 1;
        if (shardplan_model_apply(model, "damaged", NULL) == SHARDPLAN_OK)
            fail_msg("damage at byte %zu passed: %.40s", at, data + at - SP_MIN(at, 20));
    }
    free(data);
    const results after = serve(model, 1);
    assert_memory_equal(&before, &after, sizeof before);
    apply(model, "first");
    assert_fails(shardplan_model_apply(model, "first", &error), &error, SHARDPLAN_INVALID,
                 "already been applied");
    apply(model, "second");
    shardplan_model_close(model);
    assert_fails(shardplan_model_open("first", NULL, &model, &error), &error, SHARDPLAN_INVALID,
                 "holds only changes");
}

static void changes_need_their_base(void **state)
{
    (void)state;
    shardplan_runtime *trainer = train_twice(0), *other = make_runtime(NULL, 0);
    assert_fails(shardplan_checkpoint_save(other, "new", &changes_only, &error), &error,
                 SHARDPLAN_INVALID, "needs a base");
    assert_fails(shardplan_checkpoint_save(trainer, "base", &changes_only, &error), &error,
                 SHARDPLAN_INVALID, "holds whole tensors");
    assert_fails(shardplan_checkpoint_load(other, "first", NULL, &error), &error, SHARDPLAN_INVALID,
                 "lacks their base");
    load(other, "base");
    train(other, 5);
    assert_fails(shardplan_checkpoint_load(other, "first", NULL, &error), &error, SHARDPLAN_INVALID,
                 "has been trained since");
    assert_ok(shardplan_runtime_set_step_count(trainer, 1, 0, &error), &error);
    assert_fails(shardplan_checkpoint_save(trainer, "new", &changes_only, &error), &error,
                 SHARDPLAN_INVALID, "table \"t1\" has not been loaded");
    shardplan_runtime_destroy(trainer);
    shardplan_runtime_destroy(other);
}

static void any_features_are_served_and_a_bad_request_fails_alone(void **state)
{
    (void)state;
    shardplan_runtime_destroy(train_twice(0));
    shardplan_model *model = open_model("base");
    const results all = serve(model, 1), zeros = {0};
    bags in = draw_bags(1);
    results out = {0};
    request r;
    make_request(&r, &in, &out);
    size_t features[] = {5, 6};
    assert_int_equal(shardplan_model_find_feature(model, "t5"), 5);
    assert_int_equal(shardplan_model_find_feature(model, "t9"), -1);
    r.inputs.features += 5, r.outputs.features += 5;
    r.inputs.count = r.outputs.count = 2;
#define REFUSED(place, value, text)                                                                \
    do {                                                                                           \
        const __typeof__(place) before = (place);                                                  \
        (place) = (value);                                                                         \
        assert_fails(shardplan_model_lookup(model, features, &r.inputs, &r.outputs, &error),       \
                     &error, SHARDPLAN_INVALID, text);                                             \
        assert_memory_equal(&out, &zeros, sizeof out);                                             \
        (place) = before;                                                                          \
    } while (0)
    REFUSED(in.ids[6][0], ROWS, "feature \"t6\": ids[0], in bag");
    REFUSED(in.offsets[6][BAGS], INT64_MAX, "offsets[12]");
    REFUSED(in.offsets[6][0], -1, "offsets[0] is -1");
    REFUSED(features[1], FEATURES, "features[1] is 8, but the model has 8");
    REFUSED(r.outputs.count, 1, "2 inputs and 1 outputs");
    REFUSED(r.features[5].weights, in.weights[0], "its pooling is none");
    REFUSED(r.matrices[6].data, NULL, "its output is NULL");
    REFUSED(r.matrices[6].data, out.values[5], "overlaps");
    REFUSED(r.matrices[6].dtype, SHARDPLAN_INT8, "has dtype 3");
    assert_ok(shardplan_model_lookup(model, features, &r.inputs, &r.outputs, &error), &error);
    assert_memory_equal(out.values[5], all.values[5], 2 * sizeof out.values[5]);
    shardplan_model_close(model);
}

static void damage_to_a_base_is_found_on_request(void **state)
{
    (void)state;
    shardplan_runtime_destroy(train_twice(0));
    shardplan_model *model = open_model("base");
    const sp_tensor_entry *tensor = model->tables[0].origins[SP_WEIGHTS].tensor;
    size_t bytes;
    char *data = read_file("base", &bytes);
    data[tensor->file->data_start + tensor->begin] ^= 1;
    write_file("base", data, bytes);
    free(data);
    shardplan_model_close(model);
    shardplan_model_close(open_model("base"));
    const shardplan_model_options options = {.size = sizeof options, .verify = true};
    assert_fails(shardplan_model_open("base", &options, &model, &error), &error, SHARDPLAN_IO_ERROR,
                 "\"t0.weight\" does not match its checksum");
}

static void a_fork_does_not_wait_for_its_parents_threads(void **state)
{
    (void)state;
    if (sp_testing_cuda())
        skip();
    shardplan_runtime_destroy(train_twice(0));
    shardplan_model *model = open_model("base");
    model->turns->readers[0].sides[model->side]++;
    for (int is_applying = 0, outcome; is_applying < 2; is_applying++) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            _exit(shardplan_model_apply(model, "first", NULL));
        }
        assert_int_equal(waitpid(child, &outcome, 0), child);
        assert_true(WIFEXITED(outcome));
        assert_int_equal(WEXITSTATUS(outcome), is_applying ? SHARDPLAN_INVALID : SHARDPLAN_OK);
        (void)pthread_mutex_trylock(&model->turns->applying);
        model->is_half_applied = true;
    }
    shardplan_model_close(model);
}

static size_t held_by(const shardplan_model *model)
{
    size_t held = 0;
    for (const sp_served_table *t = model->tables; t < model->tables + FEATURES; t++)
        held += t->next_row + t->vacant_capacity + t->indexes[0].mask + t->indexes[1].mask;
    return held;
}

static void memory_stays_flat_over_a_thousand_files(void **state)
{
    (void)state;
    if (sp_testing_cuda())
        skip();
    shardplan_runtime *trainer = make_runtime(NULL, 0);
    save(trainer, "base");
    shardplan_model *model = open_model("base");
    size_t early = 0;
    for (int round = 0; round < 1000; round++) {
        train(trainer, (uint64_t)round % 4);
        save_changes(trainer, "changes");
        apply(model, "changes");
        assert_int_equal(remove("changes"), 0);
        early = round == 20 ? held_by(model) : early;
    }
    assert_int_equal(held_by(model), early);
    assert_serves_as(model, trainer, 1);
    shardplan_model_close(model);
    shardplan_runtime_destroy(trainer);
}

/* Makes the call until it passes, with each of its allocations failing in turn. */
#define UNTIL_IT_PASSES(call)                                                                      \
    for (long n = 0;; n++) {                                                                       \
        sp_fail_allocation(n);                                                                     \
        const shardplan_status status = (call);                                                    \
        const bool failed = sp_allocation_failed();                                                \
        if (status == SHARDPLAN_OK)                                                                \
            break;                                                                                 \
        assert_true(failed);                                                                       \
        assert_int_equal(status, SHARDPLAN_OUT_OF_MEMORY);                                         \
    }

static void each_allocation_may_fail(void **state)
{
    (void)state;
    if (sp_testing_cuda())
        skip();
    shardplan_runtime *trainer = train_twice(0);
    train(trainer, 3);
    UNTIL_IT_PASSES(shardplan_checkpoint_save(trainer, "third", &changes_only, NULL))
    shardplan_model *model = NULL;
    UNTIL_IT_PASSES(shardplan_model_open("base", NULL, &model, NULL))
    UNTIL_IT_PASSES(shardplan_model_apply(model, "first", NULL))
    apply(model, "second");
    apply(model, "third");
    const bags in = draw_bags(4);
    results out = {0};
    request r;
    make_request(&r, &in, &out);
    UNTIL_IT_PASSES(shardplan_model_lookup(model, NULL, &r.inputs, &r.outputs, NULL))
    const results wanted = look_up(trainer, 4);
    assert_true(are_close(&out, &wanted));
    shardplan_model_close(model);

    shardplan_weights *weights;
    assert_ok(shardplan_weights_open((const char *[]){"base", "first", "second", "third"}, 4,
                                     &weights, &error),
              &error);
    shardplan_status status = SHARDPLAN_INVALID;
    for (long n = 0; status != SHARDPLAN_OK; n++) {
        sp_fail_allocation(n);
        status = shardplan_checkpoint_load_weights(trainer, weights, NULL, NULL);
        assert_true(sp_allocation_failed() || status == SHARDPLAN_OK);
    }
    out = look_up(trainer, 4);
    assert_true(are_close(&out, &wanted));
    shardplan_weights_close(weights);
    shardplan_runtime_destroy(trainer);
}

/* The stored files are the trainer's after one step, its changes in a second, and each as int4. */
static void stored_files_open_whole(void **state)
{
    (void)state;
    if (sp_testing_cuda())
        skip();
    char paths[4][SHARDPLAN_PATH_BYTES];
    static const char *const names[] = {"base", "changes-1", "int4", "int4-changed"};
    for (size_t i = 0; i < SP_COUNT(names); i++)
        (void)snprintf(paths[i], sizeof paths[i], "%s/tests/serve/stored/%s.safetensors",
                       getenv("SOURCE_DIR"), names[i]);
    shardplan_runtime *trainer = make_runtime(NULL, 0), *copy = make_runtime("int4", 0);
    train(trainer, 0);
    train(trainer, 1);
    shardplan_model *model = open_model(paths[0]), *quantized = open_model(paths[2]);
    apply(model, paths[1]);
    apply(quantized, paths[1]);
    assert_serves_as(model, trainer, 2);
    load(copy, paths[3]);
    assert_serves_as(quantized, copy, 2);
    load(copy, paths[0]);
    load(copy, paths[1]);
    assert_serves_as(quantized, copy, 3);
    shardplan_model_close(model);
    shardplan_model_close(quantized);
    shardplan_runtime_destroy(trainer);
    shardplan_runtime_destroy(copy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SP_TEST_IN_FOLDER(changes_keep_every_copy_equal_to_a_whole_save),
        SP_TEST_IN_FOLDER(a_whole_save_in_between_is_a_base_too),
        SP_TEST_IN_FOLDER(a_wrong_file_leaves_the_model_as_it_was),
        SP_TEST_IN_FOLDER(changes_need_their_base),
        SP_TEST_IN_FOLDER(any_features_are_served_and_a_bad_request_fails_alone),
        SP_TEST_IN_FOLDER(damage_to_a_base_is_found_on_request),
        SP_TEST_IN_FOLDER(a_fork_does_not_wait_for_its_parents_threads),
        SP_TEST_IN_FOLDER(memory_stays_flat_over_a_thousand_files),
        SP_TEST_IN_FOLDER(each_allocation_may_fail),
        SP_TEST_IN_FOLDER(stored_files_open_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
