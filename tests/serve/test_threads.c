/* Lookups from several threads while files are applied. CI also runs it under ThreadSanitizer. */
#include "tests/serve/rig.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { FILES = 60, READERS = 3, APPLIERS = 2, SEED = 1 };

static shardplan_model *model;
static results versions[FILES + 1];
static atomic_int lookups, failures, taken;

typedef struct {
    char text[16];
} name;

static name name_of(int file)
{
    name out;
    (void)snprintf(out.text, sizeof out.text, "changes-%d", file);
    return out;
}

/* Each result is that of some version, and of none before the last that it saw. */
static void *read_on(void *unused)
{
    const bags in = draw_bags(SEED);
    for (int version = 0; version < FILES && !failures; lookups++) {
        results out = {0};
        request r;
        make_request(&r, &in, &out);
        failures +=
            shardplan_model_lookup(model, NULL, &r.inputs, &r.outputs, NULL) != SHARDPLAN_OK;
        while (version <= FILES && !are_close(&out, &versions[version]))
            version++;
        failures += version > FILES;
    }
    return unused;
}

/* All try every file, and one succeeds. */
static void *apply_all(void *unused)
{
    for (int file = 1; file <= FILES && !failures; file++) {
        for (const int seen = lookups; lookups < seen + READERS && taken < FILES && !failures;)
            sched_yield();
        taken += shardplan_model_apply(model, name_of(file).text, NULL) == SHARDPLAN_OK;
        failures += taken < file - APPLIERS;
    }
    return unused;
}

static void a_lookup_sees_all_of_a_file_or_none(void **state)
{
    (void)state;
    shardplan_runtime *trainer = make_runtime(NULL, 0);
    save(trainer, "base");
    shardplan_model *alone = open_model("base");
    versions[0] = serve(alone, SEED);
    for (int file = 1; file <= FILES; file++) {
        train(trainer, (uint64_t)file % 7);
        save_changes(trainer, name_of(file).text);
        apply(alone, name_of(file).text);
        versions[file] = serve(alone, SEED);
        assert_false(are_close(&versions[file], &versions[file - 1]));
    }
    shardplan_model_close(alone);
    shardplan_runtime_destroy(trainer);

    model = open_model("base");
    pthread_t threads[READERS + APPLIERS];
    for (int i = 0; i < READERS + APPLIERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, i < READERS ? read_on : apply_all, NULL),
                         0);
    for (int i = READERS + APPLIERS - 1; i >= 0; i--) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        failures += i == READERS && taken != FILES;
    }
    assert_int_equal(failures, 0);
    shardplan_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {SP_TEST_IN_FOLDER(a_lookup_sees_all_of_a_file_or_none)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
