#include "tests/step/design.h"

#include "base/arithmetic.h"
#include "tests/support/weights.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_PIECES = 5 };

static table_design draw_table(sp_dice *dice, bool large, bool trains)
{
    static const int64_t dims[] = {1, 2, 3, 4, 7, 8, 16, 17, 32, 50, 64, 130};
    static const double factors[] = {0.5, 1, 1, 3, 200, 200}, norm_types[] = {2, 2, 1, 3, INFINITY};
    table_design table = {.rows = sp_draw_between(dice, 1, sp_one_in(dice, 4) ? 4 : 40)};
    table.rows *= large ? 20 : 1;
    table.dim = dims[sp_draw_between(dice, 0, large ? 8 : SP_COUNT(dims) - 1)];
    table.sharding = (shardplan_sharding)sp_draw_between(dice, SHARDPLAN_AUTO, SHARDPLAN_GRID);
    table.pooling = (shardplan_pooling)(sp_draw_between(dice, 0, 4) % 4);
    table.dtype = (shardplan_dtype)(sp_draw_between(dice, 0, 3) % 3);
    table.optimizer = trains ? sp_draw_between(dice, SHARDPLAN_SGD, SHARDPLAN_ADAM) : 0;
    table.pooling_factor = SP_DRAW_FROM(dice, factors);
    table.padding = sp_one_in(dice, 2) ? sp_draw_between(dice, 0, table.rows - 1) : -1;
    table.shared = sp_one_in(dice, 3);
    table.narrow = table.pooling == SHARDPLAN_POOL_MAX && sp_one_in(dice, 2);
    if (sp_one_in(dice, 3)) { /* about half of the rows pass this norm */
        const double p = table.norm_type = SP_DRAW_FROM(dice, norm_types);
        table.max_norm = isinf(p) ? 0.8 : pow((double)table.dim / (p + 1), 1 / p);
    }
    return table;
}

static void draw_controls(sp_dice *dice, table_design *table)
{
    table->frozen = sp_one_in(dice, 5);
    table->optimizer =
        table->frozen ? 0 : sp_draw_between(dice, SHARDPLAN_SGD, SHARDPLAN_ROWWISE_ADAM);
    table->weight_decay = sp_one_in(dice, 2) ? 0.125 : 0;
    table->decoupled = sp_one_in(dice, 2);
    table->stochastic = sp_one_in(dice, 2);
    if (table->optimizer == SHARDPLAN_ADAGRAD || table->optimizer == SHARDPLAN_ROWWISE_ADAGRAD)
        table->first_sum = sp_one_in(dice, 2) ? 0.5 : 0;
}

design design_draw(uint64_t seed)
{
    sp_dice dice = {.seed = seed};
    const bool large = seed % 16 == 7, trains = seed % 8 != 2;
    design d = {.seed = seed, .bags = large ? 500 : sp_draw_between(&dice, 1, 12)};
    do
        d.local_size = (int)sp_draw_between(&dice, 1, sp_test_size());
    while (sp_test_size() % d.local_size != 0);
    d.table_count = (size_t)sp_draw_between(&dice, 1, large ? 3 : MOST_TABLES);
    for (size_t t = 0; t < d.table_count; t++)
        d.tables[t] = draw_table(&dice, large, trains);
    d.mixed = seed % 3 != 0;
    for (size_t t = 0; trains && d.mixed && t < d.table_count; t++)
        draw_controls(&dice, &d.tables[t]);
    for (table_design *table = d.tables; table < d.tables + d.table_count; table++) {
        table->zipf = seed % 4 == 0 || seed % 4 == 3 ? 2 : 0;
        if (table->zipf > 0 && sp_one_in(&dice, 2)) /* for the distinct route */
            table->pooling_factor = 3;
        table->ids =
            table->padding < 0 && sp_one_in(&dice, 3) ? SHARDPLAN_IDS_HASHED : SHARDPLAN_IDS_ROWS;
    }
    return d;
}

design design_varied(void)
{
    design d = {.local_size = sp_test_size() == 4 ? 2 : 0, .bags = 6, .table_count = MOST_TABLES};
    for (int t = 0; t < MOST_TABLES; t++) {
        d.tables[t] = (table_design){.rows = 20 + t,
                                     .dim = 5 + 2 * t,
                                     .sharding = SHARDPLAN_DATA_PARALLEL + t,
                                     .pooling = t % 4,
                                     .dtype = t % 3,
                                     .optimizer = SHARDPLAN_SGD + (t + 3) % 4,
                                     .pooling_factor = t % 2 ? 1 : 200,
                                     .max_norm = t % 3 ? 0 : 1.5,
                                     .norm_type = t % 3 ? 0 : 2,
                                     .padding = t % 2 ? 3 : -1,
                                     .shared = t == 2};
    }
    return d;
}

int64_t design_id(const table_design *table, int64_t row)
{
    const uint64_t slot_size = UINT64_MAX / (uint64_t)table->rows;
    if (table->ids == SHARDPLAN_IDS_HASHED)
        return (int64_t)sp_unmix((uint64_t)row * slot_size + slot_size / 2);
    return table->ids == SHARDPLAN_IDS_DYNAMIC ? (row - 5) * (INT64_C(1) << 32) : row;
}

static int64_t planned_rows(const table_design *table)
{
    return table->ids == SHARDPLAN_IDS_DYNAMIC ? table->capacity : table->rows;
}

bool design_trains(const design *d)
{
    return d->tables[0].optimizer || d->tables[0].frozen;
}

size_t design_feature_count(const design *d)
{
    size_t count = d->table_count;
    for (size_t t = 0; t < d->table_count; t++)
        count += d->tables[t].shared;
    return count;
}

size_t design_table_of(const design *d, size_t feature)
{
    size_t t = 0;
    for (; feature > d->tables[t].shared; t++)
        feature -= 1 + d->tables[t].shared;
    return t;
}

/* Ranks may repeat, and pieces may be empty. */
static void cut(shardplan_builder *builder, const char *name, const table_design *table,
                sp_dice *dice)
{
    const bool by_rows = table->sharding == SHARDPLAN_ROW_WISE;
    const size_t count = (size_t)sp_draw_between(dice, 1, MOST_PIECES);
    int ranks[MOST_PIECES];
    int64_t sizes[MOST_PIECES], left = by_rows ? planned_rows(table) : table->dim;
    for (size_t i = 0; i < count; i++) {
        ranks[i] = (int)sp_draw_between(dice, 0, sp_test_size() - 1);
        sizes[i] = i + 1 == count ? left : sp_draw_between(dice, 0, sp_divide_up(left, 2));
        left -= sizes[i];
    }
    const int64_t keys = dice->seed ? sp_draw_between(dice, 0, 2) : 0;
    (by_rows ? shardplan_row_wise : shardplan_column_wise)(
        builder, name, keys ? count : 0, keys ? ranks : NULL, keys == 2 ? sizes : NULL);
}

static void direct(shardplan_builder *builder, const char *name, const table_design *table,
                   int hosts, sp_dice *dice)
{
    int drawn[3];
    for (size_t i = 0; i < SP_COUNT(drawn); i++)
        drawn[i] = (int)sp_draw_between(dice, 0, hosts - 1);
    switch (table->sharding) {
    case SHARDPLAN_AUTO:
        break;
    case SHARDPLAN_DATA_PARALLEL:
        shardplan_data_parallel(builder, name);
        break;
    case SHARDPLAN_TABLE_WISE:
        shardplan_table_wise(builder, name, (int)sp_draw_between(dice, 0, sp_test_size() - 1));
        break;
    case SHARDPLAN_ROW_WISE:
    case SHARDPLAN_COLUMN_WISE:
        cut(builder, name, table, dice);
        break;
    case SHARDPLAN_TABLE_ROW_WISE:
        shardplan_table_row_wise(builder, name, drawn[0]);
        break;
    case SHARDPLAN_TABLE_COLUMN_WISE:
        shardplan_table_column_wise(builder, name, drawn[0]);
        break;
    case SHARDPLAN_GRID:
        shardplan_grid(builder, name, (size_t)sp_draw_between(dice, 2, 3), drawn);
        break;
    }
}

static void add_table(shardplan_builder *builder, const char *name, const table_design *from,
                      int first_feature)
{
    char names[2][16];
    for (int i = 0; i < 2; i++)
        (void)snprintf(names[i], sizeof names[i], "f%d", first_feature + i);
    const bool adam = from->optimizer >= SHARDPLAN_ADAM, sgd = from->optimizer == SHARDPLAN_SGD;
    const shardplan_optimizer optimizer = {.size = sizeof optimizer,
                                           .type = from->optimizer,
                                           .learning_rate = DESIGN_RATE,
                                           .eps = sgd ? 0 : DESIGN_EPS,
                                           .beta1 = adam ? DESIGN_BETA1 : 0,
                                           .beta2 = adam ? DESIGN_BETA2 : 0,
                                           .weight_decay = from->weight_decay,
                                           .decoupled_weight_decay = from->decoupled,
                                           .initial_accumulator_value = from->first_sum,
                                           .stochastic_rounding = from->stochastic};
    const shardplan_id_profile profile = {.size = sizeof profile, .zipf = from->zipf};
    const shardplan_table table = {.size = sizeof table,
                                   .name = name,
                                   .num_embeddings = planned_rows(from),
                                   .embedding_dim = from->dim,
                                   .dtype = from->dtype,
                                   .pooling = from->pooling,
                                   .feature_count = 1 + from->shared,
                                   .feature_names = (const char *[]){names[0], names[1]},
                                   .pooling_factor = from->pooling_factor,
                                   .has_padding_idx = from->padding >= 0,
                                   .padding_idx =
                                       from->padding >= 0 ? design_id(from, from->padding) : 0,
                                   .max_norm = from->max_norm,
                                   .norm_type = from->norm_type,
                                   .has_init = true,
                                   .init_min = from->narrow ? -0.5000001 : -1,
                                   .init_max = from->narrow ? -0.5 : 1,
                                   .frozen = from->frozen,
                                   .weighted = from->weighted,
                                   .ids = from->ids,
                                   .expire_after = from->expire_after,
                                   .id_profile = from->zipf > 0 ? &profile : NULL,
                                   .optimizer = from->optimizer ? &optimizer : NULL};
    shardplan_builder_add_table(builder, &table);
}

shardplan_plan *design_plan(const design *d, int world_size)
{
    const bool sharded = world_size == sp_test_size();
    const shardplan_topology topology = {
        .size = sizeof topology,
        .world_size = world_size,
        .local_size = sharded && d->local_size ? d->local_size : world_size,
        .device = sp_testing_cuda() ? SHARDPLAN_CUDA : SHARDPLAN_CPU,
        .memory_per_rank = d->memory_per_rank ? &d->memory_per_rank : NULL,
        .memory_count = d->memory_per_rank != 0};
    shardplan_error *error = NULL;
    shardplan_builder *builder;
    assert_ok(shardplan_builder_create(&builder, &error), &error);
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_set_batch_size(builder, d->bags);
    shardplan_builder_set_accumulate(builder, d->accumulate);
    sp_dice dice = {.seed = d->seed * 1000};
    for (int t = 0, feature = 0; t < (int)d->table_count; feature += 1 + d->tables[t++].shared) {
        char name[16];
        (void)snprintf(name, sizeof name, "t%d", t);
        add_table(builder, name, &d->tables[t], feature);
        if (sharded)
            direct(builder, name, &d->tables[t], world_size / topology.local_size, &dice);
        else
            shardplan_table_wise(builder, name, 0);
    }
    shardplan_plan *plan;
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    shardplan_builder_destroy(builder);
    return plan;
}

int64_t design_stated_memory(const design *d)
{
    shardplan_plan *plan = design_plan(d, sp_test_size());
    int64_t most = 0;
    for (int rank = 0; rank < sp_test_size(); rank++) {
        shardplan_memory memory = {.size = sizeof memory};
        assert_int_equal(shardplan_plan_rank_memory(plan, rank, &memory), SHARDPLAN_OK);
        most = SP_MAX(most, memory.total_bytes);
    }
    shardplan_plan_destroy(plan);
    return most;
}

static float *draw_floats(sp_dice *dice, int64_t count, shardplan_dtype dtype)
{
    float *values = SP_TEST_NEW(float, count);
    for (int64_t i = 0; i < count; i++) {
        sp_store_weight(&values[i], dtype, 0, sp_draw_float(dice, -1, 1));
        values[i] = sp_load_weight(&values[i], dtype, 0);
    }
    return values;
}

static void draw_ids(sp_dice *dice, const table_design *table, bool uniform, feature_batch *feature)
{
    const int64_t hot = !uniform && sp_one_in(dice, 4) ? table->rows / 2 : -1;
    feature->ids = SP_TEST_NEW(int64_t, feature->count);
    for (int64_t i = 0; i < feature->count; i++) {
        if (hot >= 0 && !sp_one_in(dice, 8))
            feature->ids[i] = hot;
        else if (table->padding >= 0 && sp_one_in(dice, 5))
            feature->ids[i] = table->padding;
        else
            feature->ids[i] = sp_draw_between(dice, 0, table->rows - 1);
    }
}

static void mix_feature(sp_dice *own, sp_dice *common, feature_batch *feature)
{
    feature->absent = sp_one_in(common, 6);
    feature->output_type = (shardplan_dtype)sp_draw_between(common, 0, SHARDPLAN_BF16);
    feature->gradient_type = (shardplan_dtype)sp_draw_between(common, 0, SHARDPLAN_BF16);
    if (feature->absent || sp_one_in(own, 3))
        feature->bags = feature->absent ? 0 : sp_draw_between(own, 0, feature->bags);
}

batch batch_draw(const design *d, uint64_t seed, int rank, int64_t most_bags, int64_t length)
{
    static const int64_t lengths[] = {0, 0, 0, 0, 1, 1, 3}, limits[] = {0, 1, 2, 4, 4, 12, 12};
    sp_dice dice = {.seed = sp_random_at(seed, (uint64_t)rank)}, common = {.seed = seed};
    batch b = {.bags = most_bags};
    for (size_t f = 0; f < design_feature_count(d); f++) {
        const table_design *table = &d->tables[design_table_of(d, f)];
        feature_batch *feature = &b.features[f];
        feature->bags = most_bags;
        if (d->mixed)
            mix_feature(&dice, &common, feature);
        const int64_t bags = feature->bags;
        feature->length = length ? length : SP_DRAW_FROM(&dice, lengths);
        const int64_t limit = SP_DRAW_FROM(&dice, limits);
        feature->offsets = SP_TEST_NEW(int64_t, bags + 1);
        for (int64_t bag = 0; bag < bags; bag++) {
            feature->count += feature->length ? feature->length : sp_draw_between(&dice, 0, limit);
            feature->offsets[bag + 1] = feature->count;
        }
        draw_ids(&dice, table, length > 0, feature);
        if (table->weighted ||
            (sp_one_in(&common, 2) && table->pooling == SHARDPLAN_POOL_SUM && !length))
            feature->weights = draw_floats(&dice, feature->count, SHARDPLAN_FP32);
        feature->rows = table->pooling == SHARDPLAN_POOL_NONE ? feature->count : bags;
        feature->gradient = draw_floats(&dice, feature->rows * table->dim, feature->gradient_type);
    }
    return b;
}

void batch_release(batch *b)
{
    for (size_t f = 0; f < MOST_FEATURES; f++) {
        free(b->features[f].offsets);
        free(b->features[f].ids);
        free(b->features[f].weights);
        free(b->features[f].gradient);
    }
}
