/* The search where memory is tight: on known packings, and where nothing fits. */
#include "planner/plan/memory.h"
#include "planner/search/search.h"
#include "tests/planner/rig.h"
#include "tests/support/random.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum { MOST_RANKS = 32 };
#define GIB (INT64_C(1) << 30)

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
    const table_name table = name_of(t);
    const int hosts = kind->world_size / kind->local_size;
    const bool by_rows = kind->witness == SHARDPLAN_ROW_WISE;
    int ranks[MOST_RANKS];
    int64_t sizes[MOST_RANKS], total = 0;
    for (int rank = 0; rank < kind->world_size; rank++) {
        ranks[rank] = rank;
        total += sizes[rank] = sp_draw_between(dice, 1, by_rows ? 4000000 : 7);
    }
    const int64_t rows = sp_draw_between(dice, 4000000, 16000000);
    add_table(builder, t, by_rows ? total : rows,
              kind->witness == SHARDPLAN_COLUMN_WISE ? total : 64,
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
    limit_memory(builder, limits, (size_t)witness->world_size);
}

static void find_packing(const packing *kind, uint64_t seed)
{
    sp_dice dice = {.seed = seed};
    shardplan_builder *builder =
        start_plan(kind->world_size, kind->local_size, SHARDPLAN_CUDA, kind->batch_size, seed % 5);
    for (size_t t = 0; t < kind->tables; t++)
        pin_at_random(builder, kind, t, &dice);
    shardplan_plan *witness = construct_plan(builder, kind->name, seed);
    limit_to_witness(builder, witness, kind->spare);
    const size_t pinned = seed % 2;
    for (size_t t = pinned; t < kind->tables; t++)
        shardplan_auto(builder, name_of(t).text, kind->is_restricted,
                       kind->is_restricted ? &kind->witness : NULL);
    shardplan_plan *plan = construct_plan(builder, kind->name, seed);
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
            start_plan(world_size, world_size, SHARDPLAN_CUDA, 8192, SHARDPLAN_SGD);
        add_table(builder, 0, bands * INT64_C(2000000), 64, 200);
        shardplan_row_wise(builder, "t0", (size_t)bands, ranks, NULL);
        shardplan_plan *witness = construct_plan(builder, "witness", c);
        limit_to_witness(builder, witness, 0.02);
        shardplan_auto(builder, "t0", 0, NULL);
        shardplan_plan_destroy(construct_plan(builder, "between", c));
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
    shardplan_builder *builder = start_plan(12, 4, SHARDPLAN_CUDA, 8192, SHARDPLAN_ROWWISE_ADAGRAD);
    for (size_t t = 0; t < SP_COUNT(tables); t++) {
        add_table(builder, t, tables[t].sizes[0] + tables[t].sizes[1], tables[t].columns,
                  tables[t].factor);
        shardplan_row_wise(builder, name_of(t).text, tables[t].bands, tables[t].ranks,
                           tables[t].sizes);
    }
    shardplan_plan *witness = construct_plan(builder, "witness", 0);
    limit_to_witness(builder, witness, 0.02);
    for (size_t t = 0; t < SP_COUNT(tables); t++)
        shardplan_auto(builder, name_of(t).text, 0, NULL);
    shardplan_plan_destroy(construct_plan(builder, "snug", 0));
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
        shardplan_builder *builder = start_plan(8, 4, SHARDPLAN_CUDA, 1, SHARDPLAN_SGD);
        add_table(builder, 0, sizes[0] + sizes[1] + sizes[2] + sizes[3], 64, 1);
        shardplan_row_wise(builder, "t0", 4, cases[c].ranks, sizes);
        shardplan_plan *plan = construct_plan(builder, "witness", c);
        int64_t limits[8];
        for (size_t rank = 0; rank < SP_COUNT(limits); rank++)
            limits[rank] = sp_memory_total(plan->memory[rank]) + GIB / 64;
        limit_memory(builder, limits, SP_COUNT(limits));
        shardplan_plan_destroy(plan);
        plan = construct_plan(builder, "limited", c);
        sp_table *table = plan->tables;
        sp_grid_destroy(&table->grid);
        free(table->directive.places);
        free(table->directive.sizes);
        table->grid = (sp_grid){0};
        table->directive = (sp_directive){.type = SHARDPLAN_AUTO};
        shardplan_error *error = NULL;
        const sp_search_terms terms = {sp_default_hardware(plan->device), .work = INT64_C(1) << 40};
        assert_ok(sp_place_auto_tables(plan, &terms, &error), &error);
        shardplan_plan_destroy(plan);
        shardplan_builder_destroy(builder);
    }
}

/* Were the search to count less than validation, it would fill ranks past their limits. */
static void the_search_counts_memory_to_the_byte(void **state)
{
    (void)state;
    shardplan_builder *builder = start_plan(1, 1, SHARDPLAN_CPU, 64, SHARDPLAN_ADAM);
    add_table(builder, 0, 1000, 16, 3);
    shardplan_plan *plan = construct_plan(builder, "unlimited", 0);
    const int64_t bytes = sp_memory_total(plan->memory[0]);
    shardplan_plan_destroy(plan);
    limit_memory(builder, &bytes, 1);
    shardplan_plan_destroy(construct_plan(builder, "exact", 0));
    limit_memory(builder, (int64_t[]){bytes - 1}, 1);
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
        shardplan_builder *builder =
            start_plan(cases[c].world_size, 1, SHARDPLAN_CPU, 8, SHARDPLAN_SGD);
        limit_memory(builder, (int64_t[]){GIB}, 1);
        for (size_t t = 0; t < cases[c].tables; t++) {
            add_table(builder, t, cases[c].mib << 12, 64, 1);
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
        cmocka_unit_test(known_packings_are_found),
        cmocka_unit_test(a_count_of_bands_between_the_options_is_found),
        cmocka_unit_test(tables_that_cannot_afford_a_cut_are_packed),
        cmocka_unit_test(a_search_in_a_hurry_still_fits_its_tables),
        cmocka_unit_test(the_search_counts_memory_to_the_byte),
        cmocka_unit_test(refusals_tell_proof_from_giving_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
