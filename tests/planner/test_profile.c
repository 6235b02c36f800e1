/* Id profiles against the ids themselves, and the plans that follow from them. */
#include "planner/plan/band.h"
#include "planner/profile/sample.h"
#include "tests/planner/rig.h"
#include "tests/support/allocations.h"
#include "tests/support/random.h"
#include "tests/support/testing.h"

#include <shardplan/explain.h>
#include <shardplan/profile.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 200003, DRAWS = 100000, BANDS = 8 };
#define EXPONENT 1.05

static shardplan_error *error;
static double zipf_below[ROWS + 1];
static int64_t ids[DRAWS];

static int sum_zipf(void **state)
{
    (void)state;
    for (int row = 0; row < ROWS; row++)
        zipf_below[row + 1] = zipf_below[row] + pow(row + 1, -EXPONENT);
    return 0;
}

static int64_t ranked(uint64_t bits)
{
    const double target = (double)(bits >> 11) * 0x1p-53 * zipf_below[ROWS];
    int64_t low = 0;
    for (int64_t count = ROWS; count > 1; count -= count / 2)
        low += zipf_below[low + count / 2] <= target ? count / 2 : 0;
    return low;
}

static int64_t reversed(uint64_t bits)
{
    return ROWS - 1 - ranked(bits);
}

static int64_t scattered(uint64_t bits)
{
    return (ranked(bits) + 1) * 123457 % ROWS;
}

static int64_t uniform(uint64_t bits)
{
    return (int64_t)(bits % ROWS);
}

static int64_t clustered(uint64_t bits)
{
    return (int64_t)(bits % 3 ? 70000 + (bits >> 8) % 500 : 150000 + (bits >> 8) % 30000);
}

static int64_t padded(uint64_t bits)
{
    return bits % 4 ? ROWS - 1 : uniform(bits >> 2);
}

static void draw(int64_t (*id_of)(uint64_t), uint64_t seed, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ids[i] = id_of(sp_random_at(sp_mix(seed + 1), i));
}

static shardplan_builder *one_table(int ranks, int64_t rows, const shardplan_id_profile *profile)
{
    shardplan_builder *builder = start_plan(ranks, ranks, SHARDPLAN_CPU, 2048, SHARDPLAN_SGD);
    const shardplan_table table = {sizeof table,         "t0", rows, 64, .pooling_factor = 40,
                                   .id_profile = profile};
    shardplan_builder_add_table(builder, &table);
    shardplan_auto(builder, "t0", 1, (shardplan_sharding[]){SHARDPLAN_ROW_WISE});
    return builder;
}

static shardplan_plan *finish(shardplan_builder *builder)
{
    shardplan_plan *plan = construct_plan(builder, "profiled", 0);
    shardplan_builder_destroy(builder);
    return plan;
}

static shardplan_status measure(const shardplan_plan *plan, int64_t (*id_of)(uint64_t), int batches,
                                int64_t count, shardplan_plan **out)
{
    shardplan_profiler *profiler;
    shardplan_builder *builder = NULL;
    shardplan_status status = shardplan_profiler_create(plan, &profiler, &error);
    for (int b = 0; b < batches && status == SHARDPLAN_OK; b++) {
        const shardplan_id_batch batch = {
            .size = sizeof batch, .ids = ids, .id_count = count, .bags = count / 40};
        draw(id_of, 1 + (uint64_t)b, (size_t)count);
        status = shardplan_profiler_add(profiler, &batch, &error);
    }
    if (status == SHARDPLAN_OK)
        status = shardplan_builder_from_profiler(profiler, &builder, &error);
    if (status == SHARDPLAN_OK)
        status = shardplan_construct_plan(builder, out, &error);
    shardplan_builder_destroy(builder);
    shardplan_profiler_destroy(profiler);
    return status;
}

/* Holds the planned bands, and the whole table, against fresh ids. */
static void check_bands(const char *name, const shardplan_plan *plan, int64_t (*id_of)(uint64_t))
{
    static bool seen[ROWS];
    const sp_table *table = plan->tables;
    for (int count = DRAWS / 25; count <= DRAWS; count *= 5) {
        draw(id_of, 0, (size_t)count);
        memset(seen, 0, sizeof seen);
        for (int64_t i = 0; i <= table->grid.row_bands; i++) {
            const bool is_whole = i == table->grid.row_bands;
            const sp_range rows =
                is_whole ? (sp_range){0, ROWS} : sp_grid_shard(&table->grid, i).rows;
            double hits = 0, distinct = 0;
            for (const int64_t *id = ids; id < ids + count; id++) {
                const bool is_hit = *id >= rows.offset && *id < rows.offset + rows.size;
                hits += is_hit;
                distinct += is_hit && seen[*id] == is_whole;
                seen[*id] = is_hit ? !is_whole : seen[*id];
            }
            const sp_band band = sp_band_at(table, rows);
            const double expected = sp_distinct_ids(table, &band, count);
            if (fabs(band.share * count - hits) > 0.05 * hits + 4 * sqrt(hits) + 1 ||
                fabs(expected - distinct) > 0.1 * distinct + 4 * sqrt(distinct))
                fail_msg("%s: of %d ids, band %d has %g and %g distinct; expected %g and %g", name,
                         count, (int)i, hits, distinct, band.share * count, expected);
        }
    }
}

static void a_measured_profile_foretells_other_ids(void **state)
{
    static const struct {
        const char *name;
        int64_t (*id_of)(uint64_t);
        int batches;
    } cases[] = {{"ranked", ranked, 1},          {"reversed", reversed, 2},
                 {"scattered", scattered, 1},    {"uniform", uniform, 1},
                 {"clustered", clustered, 1},    {"padded", padded, 1},
                 {"past the sample", ranked, 15}};
    (void)state;
    shardplan_plan *plain = finish(one_table(BANDS, ROWS, NULL)), *plan = NULL;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        assert_ok(measure(plain, cases[c].id_of, cases[c].batches, DRAWS, &plan), &error);
        check_bands(cases[c].name, plan, cases[c].id_of);
        shardplan_plan_destroy(plan);
    }
    shardplan_plan_destroy(plain);
}

static const shardplan_id_profile zipf = {sizeof zipf, .zipf = EXPONENT};

static void zipf_is_ranked_ids(void **state)
{
    (void)state;
    shardplan_plan *plan = finish(one_table(BANDS, ROWS, &zipf));
    check_bands("zipf", plan, ranked);
    for (int64_t row = 1; row < ROWS; row += 1 + row / 3)
        assert_true(fabs(sp_share_below(plan->tables->id_profile, row) -
                         zipf_below[row] / zipf_below[ROWS]) < 1e-4);
    shardplan_plan_destroy(plan);
}

static double busiest_over_mean(const shardplan_plan *plan)
{
    shardplan_report *report;
    shardplan_load load = {.size = sizeof load};
    double most = 0, sum = 0;
    assert_ok(shardplan_report_create(plan, &report, &error), &error);
    for (int rank = 0; shardplan_report_rank(report, rank, &load) == SHARDPLAN_OK; rank++) {
        most = fmax(most, load.gathered_bytes);
        sum += load.gathered_bytes;
    }
    shardplan_report_destroy(report);
    return most * plan->world_size / sum;
}

static void row_cuts_balance_ids_also_in_full_memory(void **state)
{
    static const int64_t middle[] = {0, 100000000, 100000000, 1, 40000000, 5000, 5000, 9};
    static const shardplan_id_profile hot_middle = {sizeof zipf, .group_count = 2,
                                                    .groups = middle};
    static const struct {
        int64_t rows;
        const shardplan_id_profile *profile;
        double spare; /* of the memory; 0 for no limit */
    } cases[] = {{40000, &zipf, 0},
                 {1000000, &zipf, 0},
                 {100000000, &zipf, 0.05},
                 {100000000, &hot_middle, 0.05}};
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        shardplan_builder *builder = one_table(BANDS, cases[c].rows, cases[c].profile);
        const int64_t limit = (int64_t)((double)cases[c].rows * 256 / BANDS * (1 + cases[c].spare));
        if (cases[c].spare > 0)
            limit_memory(builder, &limit, 1);
        shardplan_plan *plan = finish(builder);
        if (busiest_over_mean(plan) > 1.15)
            fail_msg("case %d: the busiest rank gathers %g times the mean", (int)c,
                     busiest_over_mean(plan));
        shardplan_plan_destroy(plan);
    }
}

static void a_shrunken_plan_keeps_its_bands_shares(void **state)
{
    (void)state;
    shardplan_plan *full = finish(one_table(BANDS, 100000000, &zipf));
    shardplan_builder *builder;
    assert_ok(shardplan_builder_from_plan(full, &builder, &error), &error);
    shardplan_builder_limit_rows(builder, 1000000);
    shardplan_plan *small = finish(builder);
    for (int64_t i = 0; i < full->tables->grid.row_bands; i++) {
        const sp_range before = sp_grid_shard(&full->tables->grid, i).rows;
        const sp_range after = sp_grid_shard(&small->tables->grid, i).rows;
        assert_int_equal(after.offset, shardplan_limited_row(before.offset, 100000000, 1000000));
        assert_true(fabs(sp_band_at(small->tables, after).share -
                         sp_band_at(full->tables, before).share) < 0.005);
    }
    shardplan_plan_destroy(full);
    shardplan_plan_destroy(small);
}

static void a_sample_counts_any_ids_in_bounded_memory(void **state)
{
    (void)state;
    for (uint64_t distinct = 10; distinct <= 1000000; distinct *= 10) {
        sp_id_sample sample = {.most = 500};
        for (uint64_t i = 0; i < 2 * distinct; i++)
            assert_true(sp_sample_ids(&sample, &(uint64_t){UINT64_MAX - (i / 2 << 40)}, 1));
        size_t count;
        sp_id_count *counts = sp_count_ids(&sample, &count);
        for (size_t i = 1; i < count; i++)
            assert_true(counts[i - 1].id < counts[i].id);
        assert_true(sample.capacity <= 500);
        assert_true(fabs((double)sp_estimate_distinct(&sample, count) / (double)distinct - 1) <
                    0.05);
        free(counts);
        sp_sample_destroy(&sample);
    }
}

static void a_refused_batch_counts_nothing(void **state)
{
    static const int64_t some[] = {0, 9, 10};
    static const struct {
        shardplan_id_batch batch;
        const char *words;
    } cases[] = {
        {{sizeof(shardplan_id_batch), 0, some, .id_count = 3},
         "feature \"t0\": ids[2] is 10; allowed: 0 to 9"},
        {{sizeof(shardplan_id_batch), 1, some, .id_count = 1}, "feature is 1, but the plan has 1"},
        {{sizeof(shardplan_id_batch), 0, NULL, .id_count = 1}, "with an array of that many ids"},
        {{sizeof(shardplan_id_batch), 0, some, .bags = -1}, "bags is -1"},
        {{0}, "the size is 0"},
    };
    shardplan_plan *plan = finish(one_table(1, 10, NULL));
    shardplan_profiler *profiler;
    char *text;
    (void)state;
    assert_ok(shardplan_profiler_create(plan, &profiler, &error), &error);
    shardplan_plan_destroy(plan);
    for (size_t c = 0; c < SP_COUNT(cases); c++)
        assert_fails(shardplan_profiler_add(profiler, &cases[c].batch, &error), &error,
                     SHARDPLAN_INVALID, cases[c].words);
    assert_ok(shardplan_profiler_to_json(profiler, &text, &error), &error);
    assert_true(strstr(text, "\"pooling_factor\": 40") && strstr(text, "\"auto\"") &&
                !strstr(text, "id_profile"));
    shardplan_text_destroy(text);
    shardplan_profiler_destroy(profiler);
}

static void each_allocation_may_fail(void **state)
{
    (void)state;
    shardplan_plan *plain = finish(one_table(1, ROWS, &zipf)), *want = NULL;
    assert_ok(measure(plain, padded, 1, 40, &want), &error);
    for (long n = 0, failed = true; failed; n++) {
        shardplan_plan *plan = NULL;
        sp_fail_allocation(n);
        const shardplan_status status = measure(plain, padded, 1, 40, &plan);
        failed = sp_allocation_failed();
        if (status == SHARDPLAN_OK)
            assert_int_equal(sp_plan_hash(plan), sp_plan_hash(want));
        else
            assert_fails(status, &error, SHARDPLAN_OUT_OF_MEMORY, "out of memory");
        shardplan_plan_destroy(plan);
    }
    assert_int_not_equal(sp_plan_hash(plain), sp_plan_hash(want));
    shardplan_plan_destroy(plain);
    shardplan_plan_destroy(want);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_measured_profile_foretells_other_ids),
        cmocka_unit_test(zipf_is_ranked_ids),
        cmocka_unit_test(row_cuts_balance_ids_also_in_full_memory),
        cmocka_unit_test(a_shrunken_plan_keeps_its_bands_shares),
        cmocka_unit_test(a_sample_counts_any_ids_in_bounded_memory),
        cmocka_unit_test(a_refused_batch_counts_nothing),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, sum_zipf, NULL);
}
