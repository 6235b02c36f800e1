#include "base/text.h"
#include "tests/checkpoint/rig.h"
#include "tests/support/allocations.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static shardplan_error *error;

static const shardplan_checkpoint_options weights_only = {.size = sizeof weights_only,
                                                          .weights_only = true};

static const struct {
    const char *directive, *layer;
    int model_ranks;
} cuts[] = {
    {"{'type':'table_wise','rank':3}", "data_parallel", 1},
    {"'data_parallel'", "column_wise", 4},
    {"{'type':'row_wise','ranks':[2,0,2,1],'sizes':[1,0,17,3]}", "row_wise", 4},
    {"'column_wise'", "row_wise", 2},
    {"{'type':'column_wise','ranks':[3,1,0,3,3],'sizes':[0,1,0,3,1]}", "column_wise", 2},
    {"{'type':'grid','host_indexes':[1,0,1]}", "row_wise", 4},
};

/* Every optimizer and storage type, and dense layers. version1.safetensors holds its marks. */
static shardplan_runtime *create_model(size_t cut)
{
    const bool alone = sp_test_size() == 1;
    const char *alone_directive = cut % 2 ? "{'type':'column_wise','ranks':[0,0]}" : "'row_wise'";
    const char *directive = alone ? alone_directive : cuts[cut].directive;
    const int model = alone ? 1 : cuts[cut].model_ranks;
#define TABLE "'num_embeddings':21,'embedding_dim':5,'sharding':%s"
    return create_runtime(
        "'optimizer':{'type':'adam'},'tables':[{'name':'adam'," TABLE "},"
        "{'name':'each','dtype':'fp16','optimizer':{'type':'adagrad'}," TABLE "},"
        "{'name':'rows','dtype':'bf16','optimizer':{'type':'rowwise_adagrad'}," TABLE "},"
        "{'name':'plain','optimizer':{'type':'sgd'}," TABLE "}],"
        "'dense':{'mesh':[%d,%d],'in_features':5,'layers':[{'name':'norm','op':'layer_norm'},"
        "{'name':'up','op':'linear','out_features':3,'sharding':'%s'}]}",
        directive, directive, directive, directive, sp_test_size() / model, model, cuts[cut].layer);
}

static shardplan_runtime *create_table(const char *name, int rows, const char *optimizer)
{
    return create_runtime("'optimizer':%s,'tables':[{'name':'%s','num_embeddings':%d,"
                          "'embedding_dim':4,'init':{'min':-1,'max':1},'sharding':'column_wise'}]",
                          optimizer, name, rows);
}

static void save_marked(shardplan_runtime *runtime, const shardplan_checkpoint_options *options)
{
    mark(runtime);
    assert_ok(shardplan_checkpoint_save(runtime, "saved", options, &error), &error);
}

static void version_1_loads_under_every_plan_and_every_plan_saves_the_same_bytes(void **state)
{
    char fixture[PATH_MAX];
    uint64_t first = 0;
    (void)state;
    snprintf(fixture, sizeof fixture, "%s/tests/checkpoint/version1.safetensors",
             getenv("SOURCE_DIR"));
    for (size_t cut = 0; cut < SP_COUNT(cuts); cut++) {
        shardplan_runtime *runtime = create_model(cut);
        assert_ok(shardplan_checkpoint_load(runtime, fixture, NULL, &error), &error);
        assert_marked(runtime, MARKED);
        assert_ok(shardplan_checkpoint_save(runtime, "saved", NULL, &error), &error);
        assert_int_equal(hash_file("saved", false), hash_file(fixture, false));
        first = cut ? first : hash_file("saved", true);
        assert_int_equal(hash_file("saved", true), first);
        shardplan_runtime_destroy(runtime);
    }
}

/* benchmarks/checkpoint.c times them. */
static void twenty_thousand_column_bands_are_saved_and_loaded(void **state)
{
    enum { BANDS = 20000 };
    sp_text ranks = {0};
    (void)state;
    for (int band = 0; band < BANDS; band++)
        sp_text_printf(&ranks, "%s%d", band ? "," : "", band % sp_test_size());
#define WIDE "'tables':[{'name':'wide','num_embeddings':3,'embedding_dim':%d,'sharding':"
    shardplan_runtime *banded =
        create_runtime(WIDE "{'type':'column_wise','ranks':[%s]}}]", BANDS, ranks.data);
    shardplan_runtime *whole = create_runtime(WIDE "'row_wise'}]", BANDS);
    save_marked(whole, NULL);
    const uint64_t want = hash_file("saved", true);
    assert_ok(shardplan_checkpoint_load(banded, "saved", NULL, &error), &error);
    assert_marked(banded, MARKED);
    assert_ok(shardplan_checkpoint_save(banded, "new", NULL, &error), &error);
    assert_int_equal(hash_file("new", true), want);
    shardplan_runtime_destroy(banded);
    shardplan_runtime_destroy(whole);
    free(ranks.data);
}

static void staging_shrinks_to_what_the_memory_limit_leaves(void **state)
{
    (void)state;
    for (size_t cut = 0; cut < SP_COUNT(cuts); cut++) {
        shardplan_runtime *from = create_model(cut), *to = create_model(SP_COUNT(cuts) - 1 - cut);
        const int64_t held = from->budget.held;
        from->budget.limit = held + 100 + 20 * sp_test_rank();
        to->budget.limit = to->budget.held + 200 - 30 * sp_test_rank();
        save_marked(from, NULL);
        assert_int_equal(from->budget.held, held);
        assert_ok(shardplan_checkpoint_load(to, "saved", NULL, &error), &error);
        assert_marked(to, MARKED);
        shardplan_runtime_destroy(from);
        shardplan_runtime_destroy(to);
    }
    shardplan_runtime *full = create_model(3);
    full->budget.limit = sp_test_rank() == sp_test_size() / 2 ? full->budget.held : INT64_MAX;
    assert_fails(shardplan_checkpoint_save(full, "new", NULL, &error), &error,
                 SHARDPLAN_OUT_OF_MEMORY, "staging a checkpoint");
    assert_int_equal(access("new", F_OK), -1);
    shardplan_runtime_destroy(full);
}

static void weights_alone_start_the_state_afresh(void **state)
{
    shardplan_runtime *runtime = create_model(3);
    (void)state;
    for (int on_save = 0; on_save < 2; on_save++) {
        save_marked(runtime, on_save ? &weights_only : NULL);
        assert_ok(
            shardplan_checkpoint_load(runtime, "saved", on_save ? NULL : &weights_only, &error),
            &error);
        assert_marked(runtime, MARKED_WEIGHTS_AND_FRESH_STATE);
    }
    shardplan_runtime_destroy(runtime);
}

static void a_file_for_another_plan_changes_nothing(void **state)
{
    static const struct {
        const char *name;
        int rows;
        const char *optimizer, *says;
    } cases[] = {
        {"user", 8, "{'type':'adagrad'}", "\"user.weight\" is missing"},
        {"item", 9, "{'type':'adagrad'}", "\"item.weight\" has shape [8, 4]; expected [9, 4]"},
        {"item", 8, "{'type':'adam'}", "table \"item\" has the optimizer adam in the plan"},
        {"item", 8, "{'type':'rowwise_adagrad'}", "the state of \"adagrad\""},
        {"item", 8, "{'type':'sgd'}", "the state of \"adagrad\""},
    };
    (void)state;
    shardplan_runtime *runtime = create_table("item", 8, "{'type':'adagrad'}");
    assert_ok(shardplan_checkpoint_save(runtime, "saved", NULL, &error), &error);
    shardplan_runtime_destroy(runtime);
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        runtime = create_table(cases[c].name, cases[c].rows, cases[c].optimizer);
        mark(runtime);
        assert_fails(shardplan_checkpoint_load(runtime, "saved", NULL, &error), &error,
                     SHARDPLAN_INVALID, cases[c].says);
        assert_marked(runtime, MARKED);
        shardplan_runtime_destroy(runtime);
    }
}

static void a_plan_without_an_optimizer_ignores_the_state(void **state)
{
    shardplan_runtime *from = create_table("item", 8, "{'type':'adam'}");
    shardplan_runtime *to = create_table("item", 8, "null");
    (void)state;
    save_marked(from, NULL);
    assert_ok(shardplan_checkpoint_load(to, "saved", NULL, &error), &error);
    assert_marked(to, MARKED);
    shardplan_runtime_destroy(from);
    shardplan_runtime_destroy(to);
}

static void a_rank_that_cannot_read_stops_all_before_a_weight_changes(void **state)
{
    shardplan_runtime *runtime = create_model(2);
    const char *path = sp_test_rank() == sp_test_size() - 1 ? "gone" : "saved";
    (void)state;
    assert_ok(shardplan_checkpoint_save(runtime, "saved", NULL, &error), &error);
    mark(runtime);
    assert_fails(shardplan_checkpoint_load(runtime, path, NULL, &error), &error, SHARDPLAN_IO_ERROR,
                 "gone: cannot read");
    assert_marked(runtime, MARKED);
    shardplan_runtime_destroy(runtime);
}

static void the_callers_metadata_comes_back(void **state)
{
    const char *keys[] = {"epoch"}, *values[] = {"dr\xc3\xa9i"};
    const shardplan_checkpoint_options options = {.size = sizeof options,
                                                  .metadata_keys = keys,
                                                  .metadata_values = values,
                                                  .metadata_count = 1};
    shardplan_runtime *runtime = create_model(0);
    shardplan_tensors *file;
    (void)state;
    save_marked(runtime, &options);
    assert_ok(shardplan_tensors_open("saved", &file, &error), &error);
    assert_string_equal(shardplan_tensors_metadata(file, "epoch"), values[0]);
    assert_string_equal(shardplan_tensors_metadata(file, "shardplan.format_version"), "1");
    assert_string_equal(shardplan_tensors_metadata(file, "shardplan.optimizer.up.bias"), "adam");
    shardplan_tensors_close(file);
    values[0] = "\xff";
    assert_fails(shardplan_checkpoint_save(runtime, "saved", &options, &error), &error,
                 SHARDPLAN_INVALID, "not UTF-8");
    keys[0] = "shardplan.mine";
    assert_fails(shardplan_checkpoint_save(runtime, "saved", &options, &error), &error,
                 SHARDPLAN_INVALID, "reserved");
    shardplan_runtime_destroy(runtime);
}

static void a_save_over_a_loaded_file_keeps_its_other_tensors(void **state)
{
    const shardplan_checkpoint_options keeping = {.size = sizeof keeping,
                                                  .keep_other_tensors = true};
    shardplan_runtime *whole = create_model(0);
    (void)state;
    for (int way = 0; way < 3; way++) {
        shardplan_runtime *part =
            create_runtime("'optimizer':{'type':'adam'},'tables':[{'name':'adam',"
                           "'num_embeddings':21,'embedding_dim':5}]");
        save_marked(whole, NULL);
        if (way == 0)
            assert_ok(shardplan_checkpoint_load(part, "./saved", NULL, &error), &error);
        for (int again = 0; again < 2; again++)
            save_marked(part, way == 1 ? &keeping : NULL);
        assert_fails(shardplan_checkpoint_load(whole, "saved", NULL, &error), &error,
                     way < 2 ? SHARDPLAN_OK : SHARDPLAN_INVALID, way < 2 ? "" : "is missing");
        assert_marked(whole, MARKED);
        shardplan_runtime_destroy(part);
    }
    shardplan_runtime_destroy(whole);
}

static void a_warm_start_forgets_what_the_runtime_had_learned(void **state)
{
    shardplan_error *warnings = NULL;
    const shardplan_checkpoint_options warm = {
        .size = sizeof warm, .warnings = &warnings, .warm_start = true};
    shardplan_runtime *runtime = create_table("item", 3, "{'type':'adagrad'}");
    (void)state;
    assert_ok(shardplan_checkpoint_save(runtime, "short", NULL, &error), &error);
    shardplan_runtime_destroy(runtime);
    runtime = create_table("item", 8, "{'type':'adam'}");
    assert_ok(shardplan_checkpoint_save(runtime, "fresh", NULL, &error), &error);
    mark(runtime);
    assert_ok(shardplan_checkpoint_load(runtime, "short", &warm, &error), &error);
    assert_ok(shardplan_checkpoint_save(runtime, "warm", NULL, &error), &error);
    assert_int_equal(hash_file("warm", true), hash_file("fresh", true));
    assert_int_equal(shardplan_error_count(warnings), 2);
    assert_string_equal(shardplan_error_fault(warnings, 0),
                        "table \"item\" has 8 rows: the first 3 come from short, and the rest from "
                        "the seed");
    shardplan_error_destroy(warnings);
    shardplan_runtime_destroy(runtime);
}

static void a_file_that_is_replaced_while_ranks_open_it_changes_nothing(void **state)
{
    shardplan_runtime *runtime = create_model(2);
    const char *path = "saved";
    shardplan_weights *weights = NULL;
    (void)state;
    if (sp_test_size() > 1) {
        assert_ok(shardplan_checkpoint_save(runtime, path, NULL, &error), &error);
        if (sp_test_rank() == 1)
            assert_ok(shardplan_weights_open(&path, 1, &weights, &error), &error);
        save_marked(runtime, NULL);
        if (sp_test_rank() != 1)
            assert_ok(shardplan_weights_open(&path, 1, &weights, &error), &error);
        assert_fails(shardplan_checkpoint_load_weights(runtime, weights, NULL, &error), &error,
                     SHARDPLAN_INVALID, "ranks 0 and 1 read different versions");
        assert_marked(runtime, MARKED);
    }
    shardplan_weights_close(weights);
    shardplan_runtime_destroy(runtime);
}

/* A save, a load, and a save over the file that was loaded. */
static void a_failed_allocation_on_one_rank_fails_all(void **state)
{
    shardplan_runtime *runtime = create_table("item", 8, "{'type':'adagrad'}");
    (void)state;
    mark(runtime);
    for (int call = 0; call < 3; call++) {
        for (long n = 0;; n++) {
            if (sp_test_rank() == (call < 2 ? sp_test_size() - 1 : 0))
                sp_fail_allocation(n);
            const shardplan_status status =
                (call == 1 ? shardplan_checkpoint_load
                           : shardplan_checkpoint_save)(runtime, "saved", NULL, &error);
            if (!sp_on_any_rank(sp_allocation_failed())) {
                assert_ok(status, &error);
                break;
            }
            assert_fails(status, &error, SHARDPLAN_OUT_OF_MEMORY, "out of memory");
            assert_int_equal(access("saved", F_OK) == 0, call > 0);
        }
        assert_marked(runtime, MARKED);
    }
    shardplan_runtime_destroy(runtime);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_IN_SHARED_FOLDER(version_1_loads_under_every_plan_and_every_plan_saves_the_same_bytes),
        TEST_IN_SHARED_FOLDER(twenty_thousand_column_bands_are_saved_and_loaded),
        TEST_IN_SHARED_FOLDER(staging_shrinks_to_what_the_memory_limit_leaves),
        TEST_IN_SHARED_FOLDER(weights_alone_start_the_state_afresh),
        TEST_IN_SHARED_FOLDER(a_file_for_another_plan_changes_nothing),
        TEST_IN_SHARED_FOLDER(a_plan_without_an_optimizer_ignores_the_state),
        TEST_IN_SHARED_FOLDER(a_rank_that_cannot_read_stops_all_before_a_weight_changes),
        TEST_IN_SHARED_FOLDER(the_callers_metadata_comes_back),
        TEST_IN_SHARED_FOLDER(a_save_over_a_loaded_file_keeps_its_other_tensors),
        TEST_IN_SHARED_FOLDER(a_warm_start_forgets_what_the_runtime_had_learned),
        TEST_IN_SHARED_FOLDER(a_file_that_is_replaced_while_ranks_open_it_changes_nothing),
        TEST_IN_SHARED_FOLDER(a_failed_allocation_on_one_rank_fails_all),
    };
    return SP_RUN_ON_RANKS(tests, 1, 4);
}
