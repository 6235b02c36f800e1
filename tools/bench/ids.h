/* Generated bags. Each id is a function of its place, so a batch can be made again. */
#ifndef SP_TOOLS_BENCH_IDS_H
#define SP_TOOLS_BENCH_IDS_H

#include <shardplan/plan.h>

typedef struct {
    enum { BENCH_PROFILED, BENCH_UNIFORM, BENCH_ZIPF, BENCH_RANKED } kind;
    double exponent;
    double new_share; /* of raw ids: the part that has never come before */
} bench_ids;

typedef struct {
    shardplan_table table;
    size_t table_index;
    bool replicated, is_shrunk;
    double pooling_factor;
    int64_t full_rows; /* skewed ids are drawn over these, so a shrunken band keeps its share */
    const shardplan_id_profile *groups;
    double *draws_before; /* each group, and the end; to free() */
    double zipf, zipf_low, zipf_high;
    bool is_scattered;
    uint64_t stride; /* has no divisor in common with full_rows */
    uint64_t key, table_key;
    double new_share;
} bench_feature;

/* `plan` may be `full_plan`, shrunk. False when out of memory. */
bool bench_describe_feature(const shardplan_plan *plan, const shardplan_plan *full_plan,
                            size_t feature, bench_ids ids, uint64_t seed, bench_feature *out);

/* Number `index` of the random stream `key`. */
uint64_t bench_random(uint64_t key, uint64_t index);

/* Bags have the pooling factor's length, rounded up as often as its fraction asks. */
static inline int64_t bench_bag_start(const bench_feature *feature, int64_t bag)
{
    const double start = (double)bag * feature->pooling_factor + 0.5;
    return start < 0x1p40 ? (int64_t)start : INT64_C(1) << 40;
}

static inline bool bench_is_padding(const shardplan_table *table, int64_t id)
{
    return table->has_padding_idx && id == table->padding_idx;
}

/* The row that an id names in a table that is not dynamic; -1 for raw padding, which has none. */
static inline int64_t bench_row_of(const shardplan_table *table, int64_t id)
{
    if (table->ids == SHARDPLAN_IDS_ROWS)
        return id;
    return bench_is_padding(table, id) ? -1 : shardplan_slot(id, table->num_embeddings);
}

/* A permutation of full_rows, which puts neighbours far apart. */
int64_t bench_scatter(const bench_feature *feature, int64_t row);
/* The raw id that stands for a row. With a profile's groups, which say where ids fall, or through
 * the second, that row is its slot. */
int64_t bench_fixed_id(const bench_feature *feature, int64_t row);
int64_t bench_id_in_slot(const bench_feature *feature, int64_t slot);

/* The stream of one rank's ids in one batch, and the id at `index` in it. */
uint64_t bench_stream(const bench_feature *feature, int64_t batch, int rank);
int64_t bench_id(const bench_feature *feature, uint64_t stream, int64_t index);

#endif
