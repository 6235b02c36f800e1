/* The search for a quick plan: against exhaustive search, and the lower bound. */
#include "planner/cost/bound.h"
#include "planner/cost/tally.h"
#include "tests/planner/rig.h"
#include "tests/support/random.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

enum { TINY_TABLES = 3, TINY_RANKS = 4, MOST_DIRECTIVES = 64 };

/* Every directive without sizes, on every set of ranks or hosts. */
static size_t price_every_directive(const sp_model *model, const sp_table *table, sp_placement *out)
{
    const shardplan_plan *plan = model->plan;
    const sp_shard_space space = {table->rows, table->columns, plan->world_size, plan->local_size};
    size_t count = 0;
    for (shardplan_sharding type = SHARDPLAN_DATA_PARALLEL; type <= SHARDPLAN_GRID; type++) {
        const bool by_host = type >= SHARDPLAN_TABLE_ROW_WISE;
        const bool takes_many =
            type == SHARDPLAN_ROW_WISE || type == SHARDPLAN_COLUMN_WISE || type == SHARDPLAN_GRID;
        const int places = type == SHARDPLAN_DATA_PARALLEL
                               ? 1
                               : plan->world_size / (by_host ? plan->local_size : 1);
        for (unsigned set = 1; set < 1U << places; set++) {
            int chosen[TINY_RANKS];
            sp_directive directive = {type, .places = chosen};
            for (int place = 0; place < places; place++) {
                if (set >> place & 1)
                    chosen[directive.count++] = place;
            }
            if (takes_many != (directive.count > 1))
                continue;
            sp_grid grid;
            assert_true(sp_shard_table(&directive, &space, &grid));
            assert_true(sp_price_grid(model, table, &grid, &out[count++]));
            sp_grid_destroy(&grid);
        }
    }
    return count;
}

static double quickest(sp_tally *tally, sp_placement choices[][MOST_DIRECTIVES], size_t count,
                       size_t table)
{
    if (table == TINY_TABLES)
        return sp_tally_balance(tally).step_seconds;
    double least = INFINITY;
    for (size_t i = 0; i < count; i++) {
        sp_tally_add(tally, &choices[table][i], 1);
        least = fmin(least, quickest(tally, choices, count, table + 1));
        sp_tally_add(tally, &choices[table][i], -1);
    }
    return least;
}

static double exhaustive_seconds(const sp_model *model)
{
    sp_placement choices[TINY_TABLES][MOST_DIRECTIVES] = {0};
    sp_rank_load ranks[TINY_RANKS] = {0};
    sp_tally tally = {.model = model, .ranks = ranks};
    size_t count = 0;
    for (size_t t = 0; t < TINY_TABLES; t++)
        count = price_every_directive(model, &model->plan->tables[t], choices[t]);
    const double seconds = quickest(&tally, choices, count, 0);
    for (size_t i = 0; i < TINY_TABLES * count; i++)
        free(choices[i / count][i % count].cells);
    return seconds;
}

static void tiny_plans_match_exhaustive_search_and_respect_the_bound(void **state)
{
    static const int topologies[][2] = {{2, 2}, {2, 1}, {3, 3}, {4, 2}, {4, 4}};
    static const int64_t rows[] = {10, 3000, 200000, 50000000}, widths[] = {16, 64, 128};
    static const double factors[] = {1, 1, 4, 60};
    (void)state;
    for (uint64_t seed = 0; seed < 40; seed++) {
        sp_dice dice = {.seed = seed};
        const int *ranks = SP_DRAW_FROM(&dice, topologies);
        shardplan_builder *builder = start_plan(ranks[0], ranks[1], seed % 2, 4096, seed % 5);
        for (size_t t = 0; t < TINY_TABLES; t++) {
            const int64_t height = SP_DRAW_FROM(&dice, rows), width = SP_DRAW_FROM(&dice, widths);
            add_table(builder, t, height, width, SP_DRAW_FROM(&dice, factors));
        }
        shardplan_plan *plan = construct_plan(builder, "tiny", seed);
        const sp_hardware hardware = sp_default_hardware(plan->device);
        const sp_model model = sp_model_of(plan, &hardware);
        sp_tally tally;
        assert_true(sp_tally_plan(&model, &tally));
        const double found = sp_tally_balance(&tally).step_seconds,
                     best = exhaustive_seconds(&model);
        double bound;
        assert_true(sp_lower_bound(&model, INFINITY, &bound));
        if (found > 1.02 * best || bound > fmin(found, best) * (1 + 1e-9))
            fail_msg("seed %d: found %g, exhaustive %g, bound %g", (int)seed, found, best, bound);
        free(tally.ranks);
        shardplan_plan_destroy(plan);
        shardplan_builder_destroy(builder);
    }
}

static double seconds_of(const shardplan_plan *plan, double *bound)
{
    const sp_hardware hardware = sp_default_hardware(plan->device);
    const sp_model model = sp_model_of(plan, &hardware);
    sp_tally tally;
    assert_true(sp_tally_plan(&model, &tally));
    const double seconds = sp_tally_balance(&tally).step_seconds;
    free(tally.ranks);
    assert_true(sp_lower_bound(&model, INFINITY, bound));
    return seconds;
}

/* Copies load no rank more than another, so a search that minds balance may favour them. */
static void copies_do_not_hide_a_quicker_cut(void **state)
{
    static const int64_t rows[] = {30000, 100000, 300000, 1000000, 10000000};
    (void)state;
    for (uint64_t seed = 0; seed < 8 * SP_COUNT(rows); seed++) {
        shardplan_builder *builder =
            start_plan(2, 1 + (seed & 1), seed >> 1 & 1, 8192, SHARDPLAN_ADAM);
        add_table(builder, 0, rows[seed / 8], seed & 4 ? 130 : 1, 100);
        shardplan_plan *found = construct_plan(builder, "auto", seed);
        shardplan_row_wise(builder, "t0", 0, NULL, NULL);
        shardplan_plan *cut = construct_plan(builder, "cut", seed);
        double bound;
        const double ratio = seconds_of(found, &bound) / seconds_of(cut, &bound);
        if (ratio > 1.02)
            fail_msg("seed %d: auto takes %g times as long as row_wise", (int)seed, ratio);
        shardplan_plan_destroy(found);
        shardplan_plan_destroy(cut);
        shardplan_builder_destroy(builder);
    }
}

static void a_host_that_a_grid_names_twice_counts_once(void **state)
{
    static const struct {
        size_t bands;
        int hosts[4];
        int64_t distinct;
    } cases[] = {{2, {0, 0}, 1}, {2, {0, 1}, 2}, {3, {2, 0, 2}, 2}, {4, {1, 1, 0, 0}, 2}};
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        shardplan_builder *builder =
            start_plan(6, 2, SHARDPLAN_CUDA, 4096, SHARDPLAN_ROWWISE_ADAGRAD);
        add_table(builder, 0, 1000000, 64, 20);
        shardplan_grid(builder, "t0", cases[c].bands, cases[c].hosts);
        shardplan_plan *plan = construct_plan(builder, "grid", c);
        const sp_hardware hardware = sp_default_hardware(plan->device);
        const sp_model model = sp_model_of(plan, &hardware);
        sp_placement placement = {0};
        assert_true(sp_price_grid(&model, plan->tables, &plan->tables->grid, &placement));
        assert_int_equal(placement.shape.column_hosts, cases[c].distinct);
        double bound;
        const double seconds = seconds_of(plan, &bound);
        assert_true(bound <= seconds);
        free(placement.cells);
        shardplan_plan_destroy(plan);
        shardplan_builder_destroy(builder);
    }
}

static void bound_holds_for_features_on_different_routes(void **state)
{
    (void)state;
    shardplan_builder *builder = start_plan(32, 8, SHARDPLAN_CUDA, 1024, SHARDPLAN_SGD);
    for (size_t t = 0; t < 4; t++) {
        const table_name named = name_of(t), other = name_of(t + 4);
        const shardplan_table table = {sizeof table,
                                       named.text,
                                       40000000,
                                       256,
                                       .feature_count = 2,
                                       .feature_names = (const char *[]){named.text, other.text},
                                       .pooling_factors = (double[]){1, 100}};
        shardplan_builder_add_table(builder, &table);
    }
    shardplan_plan *plan = construct_plan(builder, "two routes", 0);
    double bound;
    const double seconds = seconds_of(plan, &bound);
    assert_true(bound <= seconds);
    shardplan_plan_destroy(plan);
    shardplan_builder_destroy(builder);
}

static void add_random_table(shardplan_builder *builder, sp_dice *dice, size_t index)
{
    static const int64_t rows[] = {40, 3000, 200000, 50000000}, widths[] = {5, 16, 64, 128};
    static const double factors[] = {0.5, 1, 4, 60};
    const table_name names[] = {name_of(index), name_of(index + 8)};
    const double drawn[] = {SP_DRAW_FROM(dice, factors), SP_DRAW_FROM(dice, factors)};
    const shardplan_id_profile zipf = {sizeof zipf, .zipf = sp_draw_float(dice, 0.5F, 2)};
    shardplan_table table = {sizeof table, names[0].text, .pooling_factors = drawn,
                             .feature_names = (const char *[]){names[0].text, names[1].text}};
    table.num_embeddings = SP_DRAW_FROM(dice, rows);
    table.embedding_dim = SP_DRAW_FROM(dice, widths);
    table.feature_count = (size_t)sp_draw_between(dice, 1, 2);
    table.pooling = (shardplan_pooling)sp_draw_between(dice, 0, 3);
    table.max_norm = sp_one_in(dice, 5);
    table.id_profile = sp_one_in(dice, 2) ? &zipf : NULL;
    shardplan_builder_add_table(builder, &table);
}

/* The search's plans come nearest to the bound, with their uneven cuts. */
static void no_plan_beats_the_bound(void **state)
{
    static const int topologies[][2] = {{2, 1}, {3, 3}, {4, 2}, {8, 8}, {12, 4}};
    const char *seeds = getenv("TEST_SEEDS");
    (void)state;
    for (uint64_t seed = 0; seed < 15 * (seeds ? strtoul(seeds, NULL, 10) : 2); seed++) {
        sp_dice dice = {.seed = seed};
        const int *ranks = SP_DRAW_FROM(&dice, topologies);
        shardplan_builder *builder = start_plan(ranks[0], ranks[1], seed % 2, 4096, seed % 5);
        for (size_t t = 0; t <= seed % 3; t++)
            add_random_table(builder, &dice, t);
        shardplan_plan *plan = construct_plan(builder, "random", seed);
        double bound;
        const double seconds = seconds_of(plan, &bound);
        if (bound > seconds * (1 + 1e-9))
            fail_msg("seed %d: found %g, bound %g", (int)seed, seconds, bound);
        shardplan_plan_destroy(plan);
        shardplan_builder_destroy(builder);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tiny_plans_match_exhaustive_search_and_respect_the_bound),
        cmocka_unit_test(no_plan_beats_the_bound),
        cmocka_unit_test(copies_do_not_hide_a_quicker_cut),
        cmocka_unit_test(a_host_that_a_grid_names_twice_counts_once),
        cmocka_unit_test(bound_holds_for_features_on_different_routes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
