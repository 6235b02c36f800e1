#include "tests/step/snapshot.h"

#include "base/half.h"
#include "tests/support/weights.h"

#include <math.h>
#include <stdlib.h>

int64_t array_width(const table_design *table, array_kind kind)
{
    if (kind == WEIGHTS || table->optimizer == SHARDPLAN_ADAM)
        return table->dim;
    if (table->optimizer == SHARDPLAN_ROWWISE_ADAM)
        return kind == STATE ? table->dim : 1;
    if (kind == STATE && table->optimizer == SHARDPLAN_ADAGRAD)
        return table->dim;
    return kind == STATE && table->optimizer == SHARDPLAN_ROWWISE_ADAGRAD;
}

snapshot snapshot_blank(const design *d)
{
    snapshot s = {0};
    size_t starts[MOST_TABLES][ARRAY_KINDS];
    for (size_t t = 0; t < d->table_count; t++) {
        for (array_kind kind = WEIGHTS; kind < ARRAY_KINDS; kind++) {
            starts[t][kind] = s.count;
            s.count += d->tables[t].rows * array_width(&d->tables[t], kind);
        }
    }
    s.values = SP_TEST_NEW(float, s.count);
    for (size_t i = 0; i < s.count; i++)
        s.values[i] = NAN;
    for (size_t t = 0; t < d->table_count; t++) {
        for (array_kind kind = WEIGHTS; kind < ARRAY_KINDS; kind++)
            s.arrays[t][kind] = s.values + starts[t][kind];
    }
    return s;
}

static void set_element(float *element, float value)
{
    if (!isnan(*element) && sp_float_bits(*element) != sp_float_bits(value))
        fail_msg("two copies of an element differ: %.9g and %.9g", *element, value);
    *element = value;
}

static void read_array(shardplan_runtime *runtime, const shardplan_local_shard *shard,
                       const table_design *table, array_kind kind, float *whole)
{
    const void *sources[] = {shard->weights, shard->state, shard->second_state};
    const int64_t width = array_width(table, kind);
    assert_int_equal(sources[kind] != NULL, width > 0);
    if (width == 0)
        return;
    const shardplan_dtype dtype = kind == WEIGHTS ? shard->dtype : SHARDPLAN_FP32;
    const int64_t stride =
        ((int64_t[]){shard->row_stride, shard->state_stride, shard->second_state_stride})[kind];
    const bool per_row = ((bool[]){false, shard->state_per_row, shard->second_state_per_row})[kind];
    assert_int_equal(width, per_row ? 1 : table->dim);
    const int64_t columns = SP_MIN(width, shard->columns);
    const size_t bytes = ((shard->rows - 1) * stride + columns) * sp_dtype_bytes(dtype);
    void *host = sp_test_alloc(bytes, 1);
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_download(runtime, host, sources[kind], bytes, &error), &error);
    whole += shard->row_offset * width + (width > 1 ? shard->column_offset : 0);
    for (int64_t row = 0; row < shard->rows; row++) {
        for (int64_t column = 0; column < columns; column++)
            set_element(&whole[row * width + column],
                        sp_load_weight(host, dtype, row * stride + column));
    }
    free(host);
}

static void merge_ranks(snapshot *s, shardplan_comm *comm)
{
    const size_t total = s->count * shardplan_comm_size(comm);
    float *all = SP_TEST_NEW(float, total);
    shardplan_error *error = NULL;
    assert_ok(shardplan_comm_all_gather(comm, s->values, all, s->count * sizeof *all, &error),
              &error);
    for (size_t i = 0; i < total; i++) {
        if (!isnan(all[i]))
            set_element(&s->values[i % s->count], all[i]);
    }
    free(all);
}

snapshot snapshot_take(const design *d, shardplan_runtime *runtime, shardplan_comm *comm)
{
    snapshot s = snapshot_blank(d);
    for (size_t i = 0; i < shardplan_runtime_shard_count(runtime); i++) {
        shardplan_local_shard shard = {.size = sizeof shard};
        assert_int_equal(shardplan_runtime_shard(runtime, i, &shard), SHARDPLAN_OK);
        for (array_kind kind = WEIGHTS; kind < ARRAY_KINDS; kind++)
            read_array(runtime, &shard, &d->tables[shard.table], kind, s.arrays[shard.table][kind]);
    }
    merge_ranks(&s, comm);
    for (size_t i = 0; i < s.count; i++) {
        if (isnan(s.values[i]))
            fail_msg("element %zu of the tables is NaN, or on no rank", i);
    }
    return s;
}

void assert_same_snapshots(const snapshot *a, const snapshot *b)
{
    assert_int_equal(a->count, b->count);
    assert_memory_equal(a->values, b->values, a->count * sizeof *a->values);
}
