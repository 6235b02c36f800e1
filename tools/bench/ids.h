/* Generated bags. Each id is a function of its place, so a batch can be made again. */
#ifndef SP_TOOLS_BENCH_IDS_H
#define SP_TOOLS_BENCH_IDS_H

#include <shardplan/plan.h>

typedef struct {
    enum { BENCH_PROFILED, BENCH_UNIFORM, BENCH_ZIPF, BENCH_RANKED } kind;
    double exponent;
} bench_ids;

typedef struct {
    shardplan_table table;
    size_t table_index;
    bool replicated;
    double pooling_factor;
    int64_t full_rows; /* skewed ids are drawn over these, so a shrunken band keeps its share */
    const shardplan_id_profile *groups;
    double *draws_before; /* each group, and the end; to free() */
    double zipf, zipf_low, zipf_high;
    uint64_t scatter; /* spreads the popular ids over the table; 0 leaves them ranked */
    uint64_t key;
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

/* The stream of one rank's ids in one batch, and the id at `index` in it. */
uint64_t bench_stream(const bench_feature *feature, int64_t batch, int rank);
int64_t bench_id(const bench_feature *feature, uint64_t stream, int64_t index);

#endif
