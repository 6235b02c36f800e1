/* Reports, differences and fitted profiles, through the public API. */
#include "tests/support/allocations.h"
#include "tests/support/folder.h"
#include "tests/support/testing.h"

#include <shardplan/explain.h>

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A table of 1000 x 8 with row-wise state, 36 bytes a row, beside an auto one. */
static shardplan_builder *builder_of(const char *hardware, const char *sharding)
{
    char text[512];
    shardplan_builder *builder;
    (void)snprintf(
        text, sizeof text,
        "{\"version\": 1, \"topology\": {\"world_size\": 4, \"local_size\": 2, \"hardware\": "
        "\"%s\"},"
        "\"batch_size\": 100, \"optimizer\": {\"type\": \"rowwise_adagrad\"}, \"tables\": ["
        "{\"name\": \"a\", \"num_embeddings\": 1000, \"embedding_dim\": 8, \"sharding\": %s},"
        "{\"name\": \"b\", \"num_embeddings\": 3, \"embedding_dim\": 4,"
        " \"sharding\": {\"type\": \"auto\", \"allow\": [\"data_parallel\"]}}]}",
        hardware, sharding);
    assert_int_equal(
        shardplan_builder_from_json(text, strlen(text), "not/a/folder", &builder, NULL),
        SHARDPLAN_OK);
    return builder;
}

static shardplan_plan *plan_of(const char *hardware, const char *sharding)
{
    shardplan_builder *builder = builder_of(hardware, sharding);
    shardplan_plan *plan;
    shardplan_error *error = NULL;
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    shardplan_builder_destroy(builder);
    return plan;
}

static shardplan_report *report_of(const char *hardware, const char *sharding)
{
    shardplan_plan *plan = plan_of(hardware, sharding);
    shardplan_report *report;
    shardplan_error *error = NULL;
    assert_ok(shardplan_report_create(plan, &report, &error), &error);
    shardplan_plan_destroy(plan);
    return report;
}

#define ON_RANK_1 "{\"type\": \"table_wise\", \"rank\": 1}"

static void a_report_counts_bytes_and_adds_up(void **state)
{
    (void)state;
    shardplan_report *report = report_of("cpu", ON_RANK_1);
    shardplan_summary summary = {.size = sizeof summary};
    shardplan_load load = {.size = sizeof load};
    shardplan_stage_cost stage = {.size = sizeof stage};
    assert_int_equal(shardplan_report_summary(report, &summary), SHARDPLAN_OK);
    double ms = 0;
    for (size_t i = 0; shardplan_report_stage(report, i, &stage) == SHARDPLAN_OK; i++) {
        ms += stage.predicted_ms;
        if (strcmp(stage.name, "pool") == 0)
            assert_int_equal(stage.slowest_rank, 1);
    }
    assert_true(fabs(ms - summary.predicted_ms) < 1e-9);
    assert_true(summary.lower_bound_ms > 0 && summary.lower_bound_ms < summary.predicted_ms);

    /* Each asker sends 100 ids, gets 100 rows and sends their gradients. */
    assert_int_equal(shardplan_report_table(report, 0, &load), SHARDPLAN_OK);
    assert_int_equal(load.host_bytes, 100 * (4 + 32 + 32));
    assert_int_equal(load.network_bytes, 2 * 100 * (4 + 32 + 32));
    assert_int_equal(load.gathered_bytes, 4 * 100 * 32);
    assert_null(load.reason);
    assert_int_equal(shardplan_report_table(report, 1, &load), SHARDPLAN_OK);
    assert_non_null(strstr(load.reason, "whole, it is not allowed"));
    assert_int_equal(shardplan_report_rank(report, 1, &load), SHARDPLAN_OK);
    assert_int_equal(load.shards, 2);
    assert_int_equal(shardplan_report_rank(report, 4, &load), SHARDPLAN_INVALID);
    assert_int_equal(shardplan_report_table(report, 2, &load), SHARDPLAN_INVALID);
    assert_null(shardplan_report_warning(report, summary.warning_count));
    shardplan_report_destroy(report);
}

static void a_difference_counts_what_ranks_lack(void **state)
{
    static const struct {
        const char *before, *after;
        int64_t bytes;
        size_t changes;
    } cases[] = {
        {ON_RANK_1, "{\"type\": \"row_wise\", \"ranks\": [1, 1]}", 0, 0},
        {ON_RANK_1, "{\"type\": \"table_wise\", \"rank\": 2}", 36000, 1},
        {ON_RANK_1, "\"row_wise\"", 750 * 36, 1},
        {ON_RANK_1, "\"data_parallel\"", 3 * 36000, 1},
        {"\"data_parallel\"", ON_RANK_1, 0, 1},
        {"\"row_wise\"", "\"column_wise\"", 4 * 750 * (8 + 4), 1},
        {"\"column_wise\"", "\"row_wise\"", 1000 * 6 * 4, 1},
        {"{\"type\": \"grid\", \"host_indexes\": [0, 1, 0]}", ON_RANK_1, 500 * 36 + 500 * 3 * 4, 1},
        {"{\"type\": \"row_wise\", \"ranks\": [1, 0, 1, 2]}",
         "{\"type\": \"column_wise\", \"ranks\": [1, 3]}", (500 + 1000) * (16 + 4), 1},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        shardplan_plan *before = plan_of("cpu", cases[c].before),
                       *after = plan_of("cpu", cases[c].after);
        shardplan_diff *diff;
        shardplan_diff_totals totals = {.size = sizeof totals};
        shardplan_change change = {.size = sizeof change};
        assert_int_equal(shardplan_diff_create(before, after, &diff, NULL), SHARDPLAN_OK);
        shardplan_plan_destroy(before);
        shardplan_plan_destroy(after);
        assert_int_equal(shardplan_diff_summary(diff, &totals), SHARDPLAN_OK);
        if (totals.moved_bytes != cases[c].bytes || totals.change_count != cases[c].changes)
            fail_msg("%s to %s moves %d bytes", cases[c].before, cases[c].after,
                     (int)totals.moved_bytes);
        if (shardplan_diff_change(diff, 0, &change) == SHARDPLAN_OK)
            assert_string_equal(change.table, "a");
        assert_null(shardplan_diff_warning(diff, 0));
        shardplan_diff_destroy(diff);
    }
}

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static double predicted_ms(const shardplan_report *report)
{
    shardplan_summary summary = {.size = sizeof summary};
    assert_int_equal(shardplan_report_summary(report, &summary), SHARDPLAN_OK);
    return summary.predicted_ms;
}

static shardplan_report *fitted_report(const shardplan_timing *timings, size_t count)
{
    char *text;
    shardplan_error *error = NULL;
    assert_ok(shardplan_fit_hardware(timings, count, sizeof *timings, &text, &error), &error);
    write_file("fitted.json", text);
    shardplan_text_destroy(text);
    return report_of("fitted.json", "\"row_wise\"");
}

static void a_fitted_profile_gives_back_its_timings(void **state)
{
    (void)state;
    write_file("slow.json", "{\"version\": 1, \"network_gb_per_s\": 0.05, \"sort_id_ns\": 500}");
    shardplan_plan *plan = plan_of("cpu", "\"row_wise\"");
    shardplan_report *truth = report_of("slow.json", "\"row_wise\"");
    shardplan_timing timings[16];
    shardplan_stage_cost stage = {.size = sizeof stage};
    size_t count = 0;
    for (; shardplan_report_stage(truth, count, &stage) == SHARDPLAN_OK; count++)
        timings[count] = (shardplan_timing){plan, stage.name, stage.predicted_ms / 1e3};
    shardplan_report *fitted = fitted_report(timings, count);
    assert_true(fabs(predicted_ms(fitted) / predicted_ms(truth) - 1) < 0.15);

    char *text;
    shardplan_error *error = NULL;
    timings[1].stage = "rest";
    assert_fails(shardplan_fit_hardware(timings, count, sizeof *timings, &text, &error), &error,
                 SHARDPLAN_INVALID, "timings[1] has stage \"rest\"");
    shardplan_report_destroy(truth);
    shardplan_report_destroy(fitted);
    shardplan_plan_destroy(plan);
}

/* Each plan is timed at 0.7 or 1.4 times the truth. */
static void noise_does_not_bias_a_fit(void **state)
{
    (void)state;
    shardplan_plan *plans[] = {plan_of("cpu", "\"row_wise\""), plan_of("cpu", "\"row_wise\"")};
    shardplan_report *truth = report_of("cpu", "\"row_wise\"");
    shardplan_timing timings[32];
    shardplan_stage_cost stage = {.size = sizeof stage};
    size_t count = 0;
    for (size_t s = 0; shardplan_report_stage(truth, s, &stage) == SHARDPLAN_OK; s++) {
        timings[count++] = (shardplan_timing){plans[0], stage.name, 0.7e-3 * stage.predicted_ms};
        timings[count++] = (shardplan_timing){plans[1], stage.name, 1.4e-3 * stage.predicted_ms};
    }
    shardplan_report *fitted = fitted_report(timings, count);
    assert_true(fabs(predicted_ms(fitted) / predicted_ms(truth) - 1) < 0.1);
    shardplan_report_destroy(truth);
    shardplan_report_destroy(fitted);
    shardplan_plan_destroy(plans[0]);
    shardplan_plan_destroy(plans[1]);
}

static double stage_ms(const char *figures, const char *sharding, const char *name)
{
    char profile[128];
    (void)snprintf(profile, sizeof profile, "{\"version\": 1, %s}", figures);
    write_file("machine.json", profile);
    shardplan_report *report = report_of("machine.json", sharding);
    shardplan_stage_cost stage = {.size = sizeof stage, .name = ""};
    for (size_t s = 0; strcmp(stage.name, name) != 0; s++)
        assert_int_equal(shardplan_report_stage(report, s, &stage), SHARDPLAN_OK);
    shardplan_report_destroy(report);
    return stage.predicted_ms;
}

static void pieces_shorter_than_a_line_cost_a_line(void **state)
{
    (void)state;
    /* Cut by columns, the rows of "a" are 8 bytes; those of "b" are 16. */
    static const char *const stages[] = {"pool", "combine", "update"};
    for (size_t s = 0; s < SP_COUNT(stages); s++) {
        const double exact = stage_ms("\"line_bytes\": 1", "\"column_wise\"", stages[s]);
        assert_true(stage_ms("\"line_bytes\": 8", "\"column_wise\"", stages[s]) == exact);
        assert_true(stage_ms("\"line_bytes\": 16", "\"column_wise\"", stages[s]) > exact);
    }
}

static void a_step_in_the_cache_costs_the_warm_factor(void **state)
{
    (void)state;
    assert_true(stage_ms("\"warm_factor\": 0.5", ON_RANK_1, "update") <
                stage_ms("\"warm_factor\": 1", ON_RANK_1, "update"));
    assert_true(stage_ms("\"warm_factor\": 0.5, \"cache_bytes\": 64", ON_RANK_1, "update") ==
                stage_ms("\"warm_factor\": 1, \"cache_bytes\": 64", ON_RANK_1, "update"));

    write_file("hot.json", "{\"version\": 1, \"warm_factor\": 2}");
    shardplan_builder *builder = builder_of("hot.json", ON_RANK_1);
    shardplan_plan *plan;
    shardplan_error *error = NULL;
    assert_fails(shardplan_construct_plan(builder, &plan, &error), &error, SHARDPLAN_INVALID,
                 "warm_factor is 2; allowed: 1e-06 to 1");
    shardplan_builder_destroy(builder);
}

static shardplan_status use_everything(const shardplan_builder *builder)
{
    shardplan_plan *plan = NULL;
    shardplan_report *report = NULL;
    shardplan_diff *diff = NULL;
    char *texts[4] = {0};
    shardplan_status status = shardplan_construct_plan(builder, &plan, NULL);
    if (status == SHARDPLAN_OK)
        status = shardplan_report_create(plan, &report, NULL);
    for (int format = 0; status == SHARDPLAN_OK && format <= SHARDPLAN_FORMAT_SVG; format++)
        status = shardplan_report_render(report, format, &texts[format], NULL);
    if (status == SHARDPLAN_OK)
        status = shardplan_diff_create(plan, plan, &diff, NULL);
    if (status == SHARDPLAN_OK)
        status = shardplan_diff_render(diff, SHARDPLAN_FORMAT_JSON, &texts[3], NULL);
    for (size_t i = 0; i < SP_COUNT(texts); i++)
        shardplan_text_destroy(texts[i]);
    shardplan_diff_destroy(diff);
    shardplan_report_destroy(report);
    shardplan_plan_destroy(plan);
    return status;
}

static void fail_each_allocation(const shardplan_builder *builder)
{
    for (long n = 0;; n++) {
        sp_fail_allocation(n);
        const shardplan_status status = use_everything(builder);
        const bool failed = sp_allocation_failed();
        assert_int_equal(status, failed ? SHARDPLAN_OUT_OF_MEMORY : SHARDPLAN_OK);
        if (!failed)
            break;
    }
}

static void each_allocation_may_fail(void **state)
{
    (void)state;
    shardplan_builder *builder =
        builder_of("cpu", "{\"type\": \"auto\", \"allow\": [\"row_wise\"]}");
    shardplan_plan *previous = plan_of("cpu", "{\"type\": \"table_row_wise\", \"host_index\": 1}");
    shardplan_builder_set_previous(builder, previous);
    shardplan_plan_destroy(previous);
    fail_each_allocation(builder);
    shardplan_builder_set_previous(builder, NULL);
    const shardplan_topology too_small = {sizeof too_small, .memory_per_rank = (int64_t[]){4096},
                                          .memory_count = 1};
    shardplan_builder_set_topology(builder, &too_small);
    shardplan_builder_allow_overflow(builder);
    fail_each_allocation(builder);
    shardplan_builder_destroy(builder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_report_counts_bytes_and_adds_up),
        cmocka_unit_test(a_difference_counts_what_ranks_lack),
        SP_TEST_IN_FOLDER(a_fitted_profile_gives_back_its_timings),
        SP_TEST_IN_FOLDER(noise_does_not_bias_a_fit),
        SP_TEST_IN_FOLDER(pieces_shorter_than_a_line_cost_a_line),
        SP_TEST_IN_FOLDER(a_step_in_the_cache_costs_the_warm_factor),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
