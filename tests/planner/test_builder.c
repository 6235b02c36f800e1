/* Plans from C, and their queries. Plan files are tried through the command, in tests/tools/. */
#include "planner/plan/plan.h"
#include "tests/support/allocations.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The tables of version1.json. */
enum { COPIED, WHOLE, ROWS, TABLE_COUNT = 7 };

static shardplan_error *error;

static const char *fixture_path(void)
{
    static char path[4096];
    const char *root = getenv("SOURCE_DIR");
    snprintf(path, sizeof path, "%s/tests/planner/version1.json", root ? root : ".");
    return path;
}

static int load_fixture(void **state)
{
    return shardplan_plan_load(fixture_path(), (shardplan_plan **)state, NULL) != SHARDPLAN_OK;
}

static int destroy_fixture(void **state)
{
    shardplan_plan_destroy(*state);
    return 0;
}

static shardplan_builder *builder_from(const shardplan_plan *plan)
{
    shardplan_builder *builder;
    assert_ok(shardplan_builder_from_plan(plan, &builder, &error), &error);
    return builder;
}

static shardplan_plan *finish(shardplan_builder *builder)
{
    shardplan_plan *plan;
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    shardplan_builder_destroy(builder);
    return plan;
}

static void assert_text_has(const shardplan_plan *plan, const char *part)
{
    char *text;
    assert_ok(shardplan_plan_to_json(plan, false, &text, &error), &error);
    if (!strstr(text, part))
        fail_msg("no %s in %s", part, text);
    shardplan_text_destroy(text);
}

static void tables_come_back_with_defaults_filled_in(void **state)
{
    const shardplan_plan *plan = *state;
    shardplan_table table = {.size = sizeof table};
    assert_int_equal(shardplan_plan_table(plan, COPIED, &table), SHARDPLAN_OK);
    assert_string_equal(table.feature_names[0], "copied");
    assert_true(table.pooling_factor == 1 && table.norm_type == 2 && !table.has_padding_idx);
    assert_true(table.init_max == sqrt(1.0 / 5) && table.init_min == -table.init_max);
    assert_true(table.optimizer->type == SHARDPLAN_ADAM && table.optimizer->beta2 == 0.99);

    assert_int_equal(shardplan_plan_table(plan, WHOLE, &table), SHARDPLAN_OK);
    assert_true(table.dtype == SHARDPLAN_BF16 && table.pooling == SHARDPLAN_POOL_MAX);
    assert_true(table.has_padding_idx && table.padding_idx == 7);
    assert_true(table.max_norm == 1.5 && table.norm_type == INFINITY && table.init_min == -0.25);
    assert_true(table.optimizer->type == SHARDPLAN_SGD && table.optimizer->learning_rate == 0);
    assert_string_equal(table.description, "a \"note\"\nin two");

    shardplan_feature feature = {.size = sizeof feature};
    assert_int_equal(shardplan_plan_feature_count(plan), TABLE_COUNT + 1);
    assert_int_equal(shardplan_plan_feature(plan, 2, &feature), SHARDPLAN_OK);
    assert_true(feature.table == WHOLE && feature.pooling_factor == 0.5);
    assert_string_equal(feature.name, "bought");

    assert_int_equal(shardplan_plan_find_table(plan, "rows"), ROWS);
    assert_int_equal(shardplan_plan_find_table(plan, "Rows"), -1);
    assert_int_equal(shardplan_plan_find_table(plan, "norm"), -1);
    assert_int_equal(shardplan_plan_table(plan, TABLE_COUNT, &table), SHARDPLAN_INVALID);
    assert_int_equal(shardplan_plan_feature(plan, TABLE_COUNT + 1, &feature), SHARDPLAN_INVALID);
}

static void a_rank_lists_its_shards_and_memory(void **state)
{
    const shardplan_plan *plan = *state;
    shardplan_shard shards[4] = {0};
    assert_int_equal(shardplan_plan_rank_shards(plan, 2, shards, 3, sizeof *shards), 6);
    assert_true(shards[2].table == ROWS && shards[2].row_offset == 70 && shards[2].rows == 30);
    assert_int_equal(shards[3].size, 0);
    assert_int_equal(shardplan_plan_shard(plan, ROWS, 3, shards), SHARDPLAN_INVALID);

    shardplan_memory memory = {.size = sizeof memory};
    assert_int_equal(shardplan_plan_rank_memory(plan, 2, &memory), SHARDPLAN_OK);
    const int64_t tables = 5 * 3 + 100 * 2 + 7 * 1 + 4 * 5 + 4 * 3, layers = 4 * 6 + 2 * 8;
    assert_int_equal(memory.weight_bytes, (tables + layers) * sizeof(float));
    assert_int_equal(memory.state_bytes, 2 * memory.weight_bytes);
    assert_int_equal(memory.total_bytes, 3 * memory.weight_bytes + memory.buffer_bytes);
    assert_int_equal(memory.limit_bytes, 900000000);
    assert_int_equal(shardplan_plan_rank_memory(plan, 4, &memory), SHARDPLAN_INVALID);
}

/* Rebuilds version1.json through every call, without looking at a status. */
static void rebuild(const shardplan_plan *plan, shardplan_builder *builder)
{
    shardplan_topology topology = {.size = sizeof topology};
    shardplan_optimizer optimizer = {.size = sizeof optimizer};
    shardplan_table table = {.size = sizeof table};
    shardplan_layer layer = {.size = sizeof layer};
    int64_t in_features;
    int data, model;
    shardplan_plan_topology(plan, &topology);
    shardplan_plan_optimizer(plan, &optimizer);
    shardplan_plan_dense(plan, &in_features, &data, &model);
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_set_batch_size(builder, shardplan_plan_batch_size(plan));
    shardplan_builder_set_optimizer(builder, &optimizer);
    for (size_t t = 0; shardplan_plan_table(plan, t, &table) == SHARDPLAN_OK; t++)
        shardplan_builder_add_table(builder, &table);
    shardplan_builder_set_dense(builder, in_features, data, model);
    for (size_t l = 0; shardplan_plan_layer(plan, l, &layer) == SHARDPLAN_OK; l++)
        shardplan_builder_add_layer(builder, &layer);
    shardplan_auto(builder, "copied", 1, (shardplan_sharding[]){SHARDPLAN_DATA_PARALLEL});
    shardplan_data_parallel(builder, "whole");
    shardplan_table_wise(builder, "whole", 3);
    shardplan_row_wise(builder, "rows", 3, (int[]){2, 0, 2}, (int64_t[]){70, 0, 30});
    shardplan_column_wise(builder, "columns", 0, NULL, NULL);
    shardplan_table_row_wise(builder, "host rows", 1);
    shardplan_table_column_wise(builder, "host columns", 0);
    shardplan_grid(builder, "格子", 2, (int[]){1, 0});
}

static shardplan_status plan_from_c(const shardplan_plan *model, shardplan_plan **out)
{
    shardplan_builder *builder;
    shardplan_status status = shardplan_builder_create(&builder, &error);
    if (status != SHARDPLAN_OK)
        return status;
    rebuild(model, builder);
    status = shardplan_construct_plan(builder, out, &error);
    shardplan_builder_destroy(builder);
    return status;
}

static shardplan_status plan_from_file(const shardplan_plan *model, shardplan_plan **out)
{
    (void)model;
    return shardplan_plan_load(fixture_path(), out, &error);
}

static shardplan_status plan_from_text(const shardplan_plan *model, shardplan_plan **out)
{
    char *text;
    shardplan_builder *builder = NULL;
    shardplan_status status = shardplan_plan_to_json(model, true, &text, &error);
    if (status == SHARDPLAN_OK)
        status = shardplan_builder_from_json(text, strlen(text), "text", &builder, &error);
    if (status == SHARDPLAN_OK)
        status = shardplan_construct_plan(builder, out, &error);
    shardplan_builder_destroy(builder);
    shardplan_text_destroy(text);
    return status;
}

static shardplan_status plan_from_plan(const shardplan_plan *model, shardplan_plan **out)
{
    shardplan_builder *builder;
    shardplan_status status = shardplan_builder_from_plan(model, &builder, &error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_table_wise(builder, "whole", 3);
    shardplan_builder_limit_rows(builder, 100);
    status = shardplan_construct_plan(builder, out, &error);
    shardplan_builder_destroy(builder);
    return status;
}

/* A failure that jansson can do without may still give the plan. */
static void every_way_gives_the_same_plan_or_runs_out_of_memory(void **state)
{
    static shardplan_status (*const ways[])(const shardplan_plan *, shardplan_plan **) = {
        plan_from_c, plan_from_file, plan_from_text, plan_from_plan};
    for (size_t way = 0; way < SP_COUNT(ways); way++) {
        long refusals = 0;
        bool failed = true;
        for (long n = 0; failed; n++) {
            shardplan_plan *plan = NULL;
            sp_fail_allocation(n);
            const shardplan_status status = ways[way](*state, &plan);
            failed = sp_allocation_failed();
            if (failed && status != SHARDPLAN_OK) {
                assert_fails(status, &error, SHARDPLAN_OUT_OF_MEMORY, "out of memory");
                assert_null(plan);
                refusals++;
                continue;
            }
            assert_ok(status, &error);
            assert_int_equal(sp_plan_hash(plan), sp_plan_hash(*state));
            shardplan_plan_destroy(plan);
        }
        assert_true(refusals > 10);
    }
}

static void add_faults(shardplan_builder *builder)
{
    const shardplan_table table = {.size = sizeof table,
                                   .name = "caf\xe9",
                                   .num_embeddings = 3,
                                   .dtype = (shardplan_dtype)17,
                                   .max_norm = NAN};
    shardplan_row_wise(builder, "absent", 0, NULL, NULL);
    shardplan_builder_add_table(builder, &(shardplan_table){.name = "unsized"});
    shardplan_builder_add_table(builder, &table);
    shardplan_column_wise(builder, "columns", 2, (int[]){0, 4}, NULL);
    shardplan_grid(builder, "rows", 0, NULL);
}

static void faults_from_c_come_all_at_once(void **state)
{
    static const char *const faults[] = {
        "shardplan_row_wise: no table is named \"absent\"",
        "shardplan_table: the size is 0",
        "table \"rows\": tables[2].sharding.host_indexes is missing",
        "table \"columns\": tables[3].sharding.ranks[1] is 4; allowed: a whole number from 0 to 3",
        "tables[7].name is \"caf\\xe9\"; allowed: UTF-8",
        "tables[7].embedding_dim is 0",
        "tables[7].dtype is 17; allowed: fp32, fp16, bf16",
        "tables[7].max_norm is \"nan\"",
    };
    bool failed = true;
    for (long n = 0; failed; n++) {
        shardplan_builder *builder = builder_from(*state);
        shardplan_plan *plan;
        sp_fail_allocation(n);
        add_faults(builder);
        const shardplan_status status = shardplan_construct_plan(builder, &plan, &error);
        failed = sp_allocation_failed();
        assert_true(status != SHARDPLAN_OK && error && !plan);
        for (size_t i = 0; !failed && i < SP_COUNT(faults); i++) {
            if (shardplan_error_count(error) != SP_COUNT(faults) ||
                !strstr(shardplan_error_fault(error, i), faults[i]))
                fail_msg("fault %zu is not %s:\n%s", i, faults[i], shardplan_error_message(error));
        }
        assert_fails(status, &error, failed ? status : SHARDPLAN_INVALID, "");
        shardplan_builder_destroy(builder);
    }
}

static shardplan_plan *read_back(const shardplan_plan *plan)
{
    shardplan_plan *read;
    assert_ok(plan_from_text(plan, &read), &error);
    assert_int_equal(sp_plan_hash(read), sp_plan_hash(plan));
    return read;
}

static void training_controls_survive_a_file(void **state)
{
    const shardplan_optimizer adagrad = {.size = sizeof adagrad,
                                         .type = SHARDPLAN_ADAGRAD,
                                         .weight_decay = 0.5,
                                         .initial_accumulator_value = 0.25,
                                         .decoupled_weight_decay = true,
                                         .stochastic_rounding = true};
    shardplan_table table = {.size = sizeof table,
                             .name = "frozen",
                             .num_embeddings = 3,
                             .embedding_dim = 2,
                             .weighted = true,
                             .frozen = true};
    shardplan_builder *builder = builder_from(*state);
    shardplan_builder_set_optimizer(builder, &adagrad);
    shardplan_builder_set_accumulate(builder, 3);
    shardplan_builder_add_table(builder, &table);
    shardplan_plan *built = finish(builder), *plan = read_back(built);
    assert_true(shardplan_plan_accumulate(plan) == 3 && shardplan_plan_accumulate(*state) == 0);
    shardplan_plan_table(plan, TABLE_COUNT, &table);
    assert_true(table.frozen && table.weighted && !table.optimizer);
    shardplan_plan_table(plan, COPIED, &table);
    const shardplan_optimizer *read = table.optimizer;
    assert_true(!table.frozen && !table.weighted && read->weight_decay == 0.5);
    assert_true(read->initial_accumulator_value == 0.25 && read->decoupled_weight_decay &&
                read->stochastic_rounding);

    table.frozen = true;
    builder = builder_from(plan);
    shardplan_builder_add_table(builder, &table);
    shardplan_plan_destroy(built);
    assert_fails(shardplan_construct_plan(builder, &built, &error), &error, SHARDPLAN_INVALID,
                 "\"copied\" is frozen and has an optimizer");
    shardplan_builder_destroy(builder);
    shardplan_plan_destroy(plan);
}

static void raw_ids_survive_a_file_and_fewer_rows(void **state)
{
    static const int64_t paddings[] = {INT64_MIN, -1, 0, INT64_MAX};
    for (size_t i = 0; i < sizeof paddings / sizeof *paddings; i++) {
        shardplan_table table = {.size = sizeof table,
                                 .name = "raw",
                                 .num_embeddings = 50,
                                 .embedding_dim = 2,
                                 .ids = SHARDPLAN_IDS_DYNAMIC,
                                 .expire_after = 7,
                                 .padding_idx = paddings[i],
                                 .has_padding_idx = true};
        shardplan_builder *builder = builder_from(*state);
        shardplan_builder_add_table(builder, &table);
        shardplan_builder_limit_rows(builder, 8);
        shardplan_plan *built = finish(builder), *plan = read_back(built);
        table = (shardplan_table){.size = sizeof table};
        shardplan_plan_table(plan, TABLE_COUNT, &table);
        assert_true(table.ids == SHARDPLAN_IDS_DYNAMIC && table.expire_after == 7);
        assert_true(table.has_padding_idx && table.padding_idx == paddings[i]);
        assert_int_equal(table.num_embeddings, 8);
        shardplan_plan_destroy(built);
        shardplan_plan_destroy(plan);
    }
}

/* SplitMix64's first output from seed 0 is 0xe220a8397b1dcdaf. */
static void a_slot_is_the_top_of_the_mixed_id(void **state)
{
    const int64_t id = (int64_t)UINT64_C(0x9e3779b97f4a7c15);
    (void)state;
    assert_int_equal(shardplan_slot(id, INT64_C(1) << 48), 0xe220a8397b1d);
    assert_int_equal(shardplan_slot(id, 1000), 883);
    assert_int_equal(shardplan_slot(0, 1000), 0);
}

static void a_feature_of_several_tables_is_one_for_each(void **state)
{
    static const struct {
        size_t index;
        const char *name, *plain_name;
    } features[] = {{0, "copied@copied", "copied"}, {1, "clicked", "clicked"},
                    {2, "bought@whole", "bought"},  {8, "bought@wide", "bought"},
                    {9, "copied@wide", "copied"},   {10, "a@wide", "a@wide"}};
    shardplan_table table = {.size = sizeof table,
                             .name = "wide",
                             .num_embeddings = 3,
                             .embedding_dim = 1,
                             .feature_count = 3,
                             .feature_names = (const char *[]){"bought", "copied", "a@wide"}};
    shardplan_builder *builder = builder_from(*state);
    shardplan_builder_add_table(builder, &table);
    shardplan_plan *built = finish(builder), *plan = read_back(built);
    for (size_t i = 0; i < SP_COUNT(features); i++) {
        shardplan_feature feature = {.size = sizeof feature};
        assert_int_equal(shardplan_plan_feature(plan, features[i].index, &feature), SHARDPLAN_OK);
        assert_string_equal(feature.name, features[i].name);
        assert_string_equal(feature.plain_name, features[i].plain_name);
    }
    shardplan_plan_table(plan, TABLE_COUNT, &table);
    assert_string_equal(table.feature_names[0], "bought");
    shardplan_plan_destroy(built);
    shardplan_plan_destroy(plan);
}

static void a_plan_outlives_changes_to_its_builder(void **state)
{
    shardplan_builder *builder = builder_from(*state);
    shardplan_plan *first, *copy;
    shardplan_table_wise(builder, "whole", 1);
    assert_ok(shardplan_construct_plan(builder, &first, &error), &error);
    assert_ok(shardplan_plan_copy(first, &copy, &error), &error);
    shardplan_plan_destroy(first);
    shardplan_table_wise(builder, "whole", 2);
    shardplan_builder_set_topology(
        builder, &(shardplan_topology){.size = sizeof(shardplan_topology), .has_device = true});
    shardplan_plan *second = finish(builder);
    assert_text_has(*state, "\"rank\": 3, \"description\": \"the last\"");
    assert_text_has(copy, "\"rank\": 1, \"description\": \"the last\"");
    assert_text_has(copy, "\"device\": \"cuda\"");
    assert_text_has(second, "\"world_size\": 4, \"local_size\": 2, \"device\": \"cpu\"");
    assert_int_not_equal(sp_plan_hash(copy), sp_plan_hash(*state));
    shardplan_plan_destroy(copy);
    shardplan_plan_destroy(second);
}

static void fewer_rows_keep_the_shape_of_a_plan(void **state)
{
    shardplan_builder *builder = builder_from(*state);
    assert_int_equal(shardplan_builder_limit_rows(builder, 8), SHARDPLAN_OK);
    shardplan_plan *plan = finish(builder);
    assert_text_has(plan, "\"num_embeddings\": 8, \"embedding_dim\": 2, \"padding_idx\": 7");
    assert_text_has(plan, "\"ranks\": [2, 0, 2], \"sizes\": [5, 0, 3]");
    assert_text_has(plan, "\"padding_idx\": -2");
    assert_text_has(plan, "\"copied\", \"num_embeddings\": 5");
    shardplan_plan_destroy(plan);
}

static void memory_is_checked_to_the_byte_unless_overflow_is_allowed(void **state)
{
    int64_t limits[4];
    shardplan_memory memory = {.size = sizeof memory};
    for (int rank = 0; rank < 4; rank++) {
        shardplan_plan_rank_memory(*state, rank, &memory);
        limits[rank] = memory.total_bytes;
    }
    const shardplan_topology topology = {
        .size = sizeof topology, .memory_per_rank = limits, .memory_count = 4};
    shardplan_builder *builder = builder_from(*state);
    shardplan_plan *plan;
    shardplan_builder_set_topology(builder, &topology);
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    shardplan_plan_destroy(plan);
    limits[2]--;
    shardplan_builder_set_topology(builder, &topology);
    assert_fails(shardplan_construct_plan(builder, &plan, &error), &error, SHARDPLAN_DOES_NOT_FIT,
                 "rank 2 needs");

    const shardplan_table huge = {
        .size = sizeof huge, .name = "huge", .num_embeddings = 1 << 30, .embedding_dim = 8};
    shardplan_builder_add_table(builder, &huge);
    shardplan_builder_allow_overflow(builder);
    plan = finish(builder);
    assert_int_not_equal(shardplan_plan_sharding(plan, TABLE_COUNT), SHARDPLAN_AUTO);
    shardplan_plan_rank_memory(plan, 2, &memory);
    assert_int_equal(memory.limit_bytes, limits[2]);
    shardplan_plan_destroy(plan);
}

static void byte_counts_are_exact(void **state)
{
    static const struct {
        const char *text;
        int64_t bytes; /* 0: refused */
    } cases[] = {
        {"4096", 4096},
        {"80GiB", 80LL << 30},
        {" 1.5 gb", 1500000000},
        {"0.1KiB", 102},
        {"7 B", 7},
        {"4.35 TB", 4350000000000},
        {"7EiB", 7LL << 60},
        {"9223372036854775807", INT64_MAX},
        {"8EiB", 0},
        {"99999999999999999999999999999999999999999", 0},
        {"80G", 0},
        {"1.5", 0},
        {"1,5 GB", 0},
        {"-1", 0},
        {"0", 0},
        {"", 0},
        {"GB", 0},
        {"1 GB each", 0},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        int64_t bytes = 0;
        const shardplan_status status = shardplan_parse_bytes(cases[c].text, &bytes, NULL);
        if (bytes != cases[c].bytes || (status == SHARDPLAN_OK) != (bytes != 0))
            fail_msg("\"%s\" gives %lld", cases[c].text, (long long)bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tables_come_back_with_defaults_filled_in),
        cmocka_unit_test(a_rank_lists_its_shards_and_memory),
        cmocka_unit_test(every_way_gives_the_same_plan_or_runs_out_of_memory),
        cmocka_unit_test(faults_from_c_come_all_at_once),
        cmocka_unit_test(training_controls_survive_a_file),
        cmocka_unit_test(raw_ids_survive_a_file_and_fewer_rows),
        cmocka_unit_test(a_slot_is_the_top_of_the_mixed_id),
        cmocka_unit_test(a_feature_of_several_tables_is_one_for_each),
        cmocka_unit_test(a_plan_outlives_changes_to_its_builder),
        cmocka_unit_test(fewer_rows_keep_the_shape_of_a_plan),
        cmocka_unit_test(memory_is_checked_to_the_byte_unless_overflow_is_allowed),
        cmocka_unit_test(byte_counts_are_exact),
    };
    return cmocka_run_group_tests(tests, load_fixture, destroy_fixture);
}
