/* The search: against exhaustive search, on known packings, and where nothing fits. */
#include "planner/memory.h"
#include "planner/search/bound.h"
#include "planner/search/search.h"
#include "planner/search/tally.h"
#include "tests/support/random.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TINY_TABLES = 3, TINY_RANKS = 4, MOST_DIRECTIVES = 64, MOST_RANKS = 32 };
#define GIB (INT64_C(1) << 30)

typedef struct {
    char text[16];
} name;

static name name_of(size_t table)
{
    name result;
    (void)snprintf(result.text, sizeof result.text, "t%d", (int)table);
    return result;
}

static shardplan_builder *start(int world_size, int local_size, shardplan_device device,
                                int64_t batch_size, shardplan_optimizer_type type)
{
    shardplan_builder *builder;
    assert_int_equal(shardplan_builder_create(&builder, NULL), SHARDPLAN_OK);
    const shardplan_topology topology = {sizeof topology, world_size, local_size, .device = device};
    const shardplan_optimizer optimizer = {sizeof optimizer, .type = type};
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_set_batch_size(builder, batch_size);
    shardplan_builder_set_optimizer(builder, type ? &optimizer : NULL);
    return builder;
}

static void add(shardplan_builder *builder, size_t index, int64_t rows, int64_t columns,
                double factor)
{
    const name named = name_of(index);
    const shardplan_table table = {sizeof table, named.text, rows, columns,
                                   .pooling_factor = factor};
    shardplan_builder_add_table(builder, &table);
}

static void limit(shardplan_builder *builder, const int64_t *bytes, size_t count)
{
    const shardplan_topology topology = {sizeof topology, .memory_per_rank = bytes,
                                         .memory_count = count};
    shardplan_builder_set_topology(builder, &topology);
}

static shardplan_plan *construct(const shardplan_builder *builder, const char *what, uint64_t seed)
{
    shardplan_plan *plan;
    shardplan_error *error = NULL;
    if (shardplan_construct_plan(builder, &plan, &error) != SHARDPLAN_OK)
        fail_msg("%s, seed %d: %s", what, (int)seed, shardplan_error_message(error));
    return plan;
}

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
        shardplan_builder *builder = start(ranks[0], ranks[1], seed % 2, 4096, seed % 5);
        for (size_t t = 0; t < TINY_TABLES; t++) {
            const int64_t height = SP_DRAW_FROM(&dice, rows), width = SP_DRAW_FROM(&dice, widths);
            add(builder, t, height, width, SP_DRAW_FROM(&dice, factors));
        }
        shardplan_plan *plan = construct(builder, "tiny", seed);
        const sp_hardware hardware = sp_default_hardware(plan->device);
        const sp_model model = sp_model_of(plan, &hardware);
        sp_tally tally;
        assert_true(sp_tally_plan(&model, &tally));
        const double found = sp_tally_balance(&tally).step_seconds,
                     best = exhaustive_seconds(&model);
        const double bound = sp_lower_bound(&model, INFINITY);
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
    *bound = sp_lower_bound(&model, INFINITY);
    return seconds;
}

/* Copies load no rank more than another, so a search that minds balance may favour them. */
static void copies_do_not_hide_a_quicker_cut(void **state)
{
    static const int64_t rows[] = {30000, 100000, 300000, 1000000, 10000000};
    (void)state;
    for (uint64_t seed = 0; seed < 8 * SP_COUNT(rows); seed++) {
        shardplan_builder *builder = start(2, 1 + (seed & 1), seed >> 1 & 1, 8192, SHARDPLAN_ADAM);
        add(builder, 0, rows[seed / 8], seed & 4 ? 130 : 1, 100);
        shardplan_plan *found = construct(builder, "auto", seed);
        shardplan_row_wise(builder, "t0", 0, NULL, NULL);
        shardplan_plan *cut = construct(builder, "cut", seed);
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
        shardplan_builder *builder = start(6, 2, SHARDPLAN_CUDA, 4096, SHARDPLAN_ROWWISE_ADAGRAD);
        add(builder, 0, 1000000, 64, 20);
        shardplan_grid(builder, "t0", cases[c].bands, cases[c].hosts);
        shardplan_plan *plan = construct(builder, "grid", c);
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
    shardplan_builder *builder = start(32, 8, SHARDPLAN_CUDA, 1024, SHARDPLAN_SGD);
    for (size_t t = 0; t < 4; t++) {
        const name named = name_of(t), other = name_of(t + 4);
        const shardplan_table table = {sizeof table,
                                       named.text,
                                       40000000,
                                       256,
                                       .feature_count = 2,
                                       .feature_names = (const char *[]){named.text, other.text},
                                       .pooling_factors = (double[]){1, 100}};
        shardplan_builder_add_table(builder, &table);
    }
    shardplan_plan *plan = construct(builder, "two routes", 0);
    double bound;
    const double seconds = seconds_of(plan, &bound);
    assert_true(bound <= seconds);
    shardplan_plan_destroy(plan);
    shardplan_builder_destroy(builder);
}

typedef struct {
    const char *name;
    shardplan_sharding witness; /* the directive of the packing that is known */
    bool is_restricted;         /* the tables allow only that one */
    int world_size, local_size;
    size_t tables;
    int64_t batch_size;
    double spare;
} packing;

static void pin_at_random(shardplan_builder *builder, const packing *kind, size_t t, sp_dice *dice)
{
    const name table = name_of(t);
    const int hosts = kind->world_size / kind->local_size;
    const bool by_rows = kind->witness == SHARDPLAN_ROW_WISE;
    int ranks[MOST_RANKS];
    int64_t sizes[MOST_RANKS], total = 0;
    for (int rank = 0; rank < kind->world_size; rank++) {
        ranks[rank] = rank;
        total += sizes[rank] = sp_draw_between(dice, 1, by_rows ? 4000000 : 7);
    }
    const int64_t rows = sp_draw_between(dice, 4000000, 16000000);
    add(builder, t, by_rows ? total : rows, kind->witness == SHARDPLAN_COLUMN_WISE ? total : 64,
        (double)sp_draw_between(dice, 1, 8));
    if (kind->witness == SHARDPLAN_TABLE_WISE)
        shardplan_table_wise(builder, table.text, (int)t % kind->world_size);
    else if (kind->witness == SHARDPLAN_DATA_PARALLEL)
        shardplan_data_parallel(builder, table.text);
    else if (kind->witness == SHARDPLAN_TABLE_ROW_WISE)
        shardplan_table_row_wise(builder, table.text, (int)t % hosts);
    else if (kind->witness == SHARDPLAN_GRID)
        shardplan_grid(builder, table.text, 2,
                       (int[]){(int)t % hosts, (int)sp_draw_between(dice, 0, hosts - 1)});
    else
        (by_rows ? shardplan_row_wise : shardplan_column_wise)(
            builder, table.text, (size_t)kind->world_size, ranks, sizes);
}

/* Gives each rank just over what it holds with the tables as they are pinned. */
static void limit_to_witness(shardplan_builder *builder, const shardplan_plan *witness,
                             double spare)
{
    int64_t limits[MOST_RANKS];
    for (int rank = 0; rank < witness->world_size; rank++)
        limits[rank] = (int64_t)((double)sp_memory_total(witness->memory[rank]) * (1 + spare));
    limit(builder, limits, (size_t)witness->world_size);
}

static void find_packing(const packing *kind, uint64_t seed)
{
    sp_dice dice = {.seed = seed};
    shardplan_builder *builder =
        start(kind->world_size, kind->local_size, SHARDPLAN_CUDA, kind->batch_size, seed % 5);
    for (size_t t = 0; t < kind->tables; t++)
        pin_at_random(builder, kind, t, &dice);
    shardplan_plan *witness = construct(builder, kind->name, seed);
    limit_to_witness(builder, witness, kind->spare);
    const size_t pinned = seed % 2;
    for (size_t t = pinned; t < kind->tables; t++)
        shardplan_auto(builder, name_of(t).text, kind->is_restricted,
                       kind->is_restricted ? &kind->witness : NULL);
    shardplan_plan *plan = construct(builder, kind->name, seed);
    for (size_t t = 0; kind->is_restricted && t < kind->tables; t++)
        assert_int_equal(plan->tables[t].directive.type, kind->witness);
    if (pinned)
        assert_int_equal(plan->tables[0].grid.ranks[0], witness->tables[0].grid.ranks[0]);
    shardplan_plan_destroy(plan);
    shardplan_plan_destroy(witness);
    shardplan_builder_destroy(builder);
}

static void known_packings_are_found(void **state)
{
    static const packing kinds[] = {
        {"any directive, on rows", SHARDPLAN_ROW_WISE, false, 8, 4, 3, 32, 0.02},
        {"any directive, on whole tables", SHARDPLAN_TABLE_WISE, false, 16, 8, 24, 32, 0.02},
        {"any directive, large buffers", SHARDPLAN_TABLE_WISE, false, 8, 4, 16, 16384, 0.02},
        {"rows only", SHARDPLAN_ROW_WISE, true, 12, 4, 5, 512, 0.02},
        {"a few whole tables", SHARDPLAN_TABLE_WISE, true, 4, 4, 12, 32, 0.001},
        {"many whole tables", SHARDPLAN_TABLE_WISE, true, 32, 8, 96, 32, 0.03},
        {"columns only", SHARDPLAN_COLUMN_WISE, true, 8, 8, 3, 32, 0.03},
        {"copies only", SHARDPLAN_DATA_PARALLEL, true, 4, 4, 2, 32, 0.02},
        {"hosts only", SHARDPLAN_TABLE_ROW_WISE, true, 16, 4, 12, 32, 0.03},
        {"grids only", SHARDPLAN_GRID, true, 12, 4, 4, 32, 0.03},
    };
    const char *seeds = getenv("TEST_SEEDS");
    (void)state;
    for (uint64_t seed = 0; seed < (seeds ? strtoull(seeds, NULL, 10) : 2); seed++) {
        for (size_t k = 0; k < SP_COUNT(kinds); k++)
            find_packing(&kinds[k], seed);
    }
}

/* The idle ranks have room to ask that many bands, and no more. */
static void a_count_of_bands_between_the_options_is_found(void **state)
{
    static const int cases[][2] = {{12, 9}, {12, 10}, {12, 11}, {24, 17}, {32, 21}, {32, 29}};
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        const int world_size = cases[c][0], bands = cases[c][1];
        int ranks[MOST_RANKS];
        for (int rank = 0; rank < bands; rank++)
            ranks[rank] = rank;
        shardplan_builder *builder =
            start(world_size, world_size, SHARDPLAN_CUDA, 8192, SHARDPLAN_SGD);
        add(builder, 0, bands * INT64_C(2000000), 64, 200);
        shardplan_row_wise(builder, "t0", (size_t)bands, ranks, NULL);
        shardplan_plan *witness = construct(builder, "witness", c);
        limit_to_witness(builder, witness, 0.02);
        shardplan_auto(builder, "t0", 0, NULL);
        shardplan_plan_destroy(construct(builder, "between", c));
        shardplan_plan_destroy(witness);
        shardplan_builder_destroy(builder);
    }
}

/* No rank has room for the buffers of another band, so most tables must find a rank that just
 * holds them whole. */
static void tables_that_cannot_afford_a_cut_are_packed(void **state)
{
    static const struct {
        int64_t columns;
        double factor;
        size_t bands;
        int ranks[2];
        int64_t sizes[2];
    } tables[] = {{128, 100, 1, {10}, {1681790}},
                  {16, 40, 1, {11}, {2937574}},
                  {128, 40, 2, {2, 8}, {2374257, 1922198}},
                  {16, 3, 1, {11}, {1996063}}};
    (void)state;
    shardplan_builder *builder = start(12, 4, SHARDPLAN_CUDA, 8192, SHARDPLAN_ROWWISE_ADAGRAD);
    for (size_t t = 0; t < SP_COUNT(tables); t++) {
        add(builder, t, tables[t].sizes[0] + tables[t].sizes[1], tables[t].columns,
            tables[t].factor);
        shardplan_row_wise(builder, name_of(t).text, tables[t].bands, tables[t].ranks,
                           tables[t].sizes);
    }
    shardplan_plan *witness = construct(builder, "witness", 0);
    limit_to_witness(builder, witness, 0.02);
    for (size_t t = 0; t < SP_COUNT(tables); t++)
        shardplan_auto(builder, name_of(t).text, 0, NULL);
    shardplan_plan_destroy(construct(builder, "snug", 0));
    shardplan_plan_destroy(witness);
    shardplan_builder_destroy(builder);
}

static void a_search_in_a_hurry_still_fits_its_tables(void **state)
{
    static const struct {
        int ranks[4];
        int64_t sizes[4];
    } cases[] = {{{0, 1, 2, 3}, {9000000, 9000000, 9000000, 9000000}},
                 {{0, 2, 5, 7}, {1000000, 20000000, 3000000, 9000000}}};
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        const int64_t *sizes = cases[c].sizes;
        shardplan_builder *builder = start(8, 4, SHARDPLAN_CUDA, 1, SHARDPLAN_SGD);
        add(builder, 0, sizes[0] + sizes[1] + sizes[2] + sizes[3], 64, 1);
        shardplan_row_wise(builder, "t0", 4, cases[c].ranks, sizes);
        shardplan_plan *plan = construct(builder, "witness", c);
        int64_t limits[8];
        for (size_t rank = 0; rank < SP_COUNT(limits); rank++)
            limits[rank] = sp_memory_total(plan->memory[rank]) + GIB / 64;
        limit(builder, limits, SP_COUNT(limits));
        shardplan_plan_destroy(plan);
        plan = construct(builder, "limited", c);
        sp_table *table = plan->tables;
        sp_grid_destroy(&table->grid);
        free(table->directive.places);
        free(table->directive.sizes);
        table->grid = (sp_grid){0};
        table->directive = (sp_directive){.type = SHARDPLAN_AUTO};
        shardplan_error *error = NULL;
        assert_ok(sp_search_after(plan, INT64_C(1) << 40, &error), &error);
        shardplan_plan_destroy(plan);
        shardplan_builder_destroy(builder);
    }
}

/* Were the search to count less than validation, it would fill ranks past their limits. */
static void the_search_counts_memory_to_the_byte(void **state)
{
    (void)state;
    shardplan_builder *builder = start(1, 1, SHARDPLAN_CPU, 64, SHARDPLAN_ADAM);
    add(builder, 0, 1000, 16, 3);
    shardplan_plan *plan = construct(builder, "unlimited", 0);
    const int64_t bytes = sp_memory_total(plan->memory[0]);
    shardplan_plan_destroy(plan);
    limit(builder, &bytes, 1);
    shardplan_plan_destroy(construct(builder, "exact", 0));
    limit(builder, (int64_t[]){bytes - 1}, 1);
    shardplan_error *error = NULL;
    assert_fails(shardplan_construct_plan(builder, &plan, &error), &error, SHARDPLAN_DOES_NOT_FIT,
                 "(1 bytes) short");
    shardplan_builder_destroy(builder);
}

static void refusals_tell_proof_from_giving_up(void **state)
{
    static const struct {
        int world_size;
        size_t tables;
        int64_t mib; /* of each table, where a rank has 1024 */
        shardplan_sharding allow;
        shardplan_status status;
        const char *text;
    } cases[] = {
        {2, 3, 1024, SHARDPLAN_ROW_WISE, SHARDPLAN_DOES_NOT_FIT,
         "more ranks (at least 4); dtype fp16"},
        {2, 3, 1024, SHARDPLAN_ROW_WISE, SHARDPLAN_DOES_NOT_FIT,
         "short; the largest tables: \"t0\" (1.00 GiB)"},
        {4, 1, 1500, SHARDPLAN_TABLE_WISE, SHARDPLAN_DOES_NOT_FIT, "table \"t0\" cannot fit"},
        {2, 3, 600, SHARDPLAN_TABLE_WISE, SHARDPLAN_DOES_NOT_FIT, "in any packing"},
        {2, 3, 600, SHARDPLAN_TABLE_ROW_WISE, SHARDPLAN_NO_PLAN_FOUND, "though one may exist"},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        shardplan_builder *builder = start(cases[c].world_size, 1, SHARDPLAN_CPU, 8, SHARDPLAN_SGD);
        limit(builder, (int64_t[]){GIB}, 1);
        for (size_t t = 0; t < cases[c].tables; t++) {
            add(builder, t, cases[c].mib << 12, 64, 1);
            shardplan_auto(builder, name_of(t).text, 1, &cases[c].allow);
        }
        shardplan_plan *plan;
        shardplan_error *error = NULL;
        assert_fails(shardplan_construct_plan(builder, &plan, &error), &error, cases[c].status,
                     cases[c].text);
        shardplan_builder_destroy(builder);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tiny_plans_match_exhaustive_search_and_respect_the_bound),
        cmocka_unit_test(copies_do_not_hide_a_quicker_cut),
        cmocka_unit_test(a_host_that_a_grid_names_twice_counts_once),
        cmocka_unit_test(bound_holds_for_features_on_different_routes),
        cmocka_unit_test(known_packings_are_found),
        cmocka_unit_test(a_count_of_bands_between_the_options_is_found),
        cmocka_unit_test(tables_that_cannot_afford_a_cut_are_packed),
        cmocka_unit_test(a_search_in_a_hurry_still_fits_its_tables),
        cmocka_unit_test(the_search_counts_memory_to_the_byte),
        cmocka_unit_test(refusals_tell_proof_from_giving_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
