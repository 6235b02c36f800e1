#include "tools/bench/ids.h"

#include <math.h>
#include <stdlib.h>

__extension__ typedef unsigned __int128 wide;

enum { FIRST_ROW, ROWS, IDS, DRAWS, GROUP_FIELDS };

/* One multiplication, folded: quick, and even enough for a benchmark. */
uint64_t bench_random(uint64_t key, uint64_t index)
{
    const uint64_t state = key + (index + 1) * UINT64_C(0xa0761d6478bd642f);
    const wide product = (wide)state * (state ^ UINT64_C(0xe7037ed1a0b428db));
    return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

/* The integral of x^-s, and its inverse. */
static double area(double s, double x)
{
    return s == 1 ? log(x) : expm1((1 - s) * log(x)) / (1 - s);
}

static double area_inverse(double s, double y)
{
    return exp(s == 1 ? y : log1p(y * (1 - s)) / (1 - s));
}

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    while (b != 0) {
        const uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static bool sum_draws(bench_feature *feature, const shardplan_id_profile *profile)
{
    double *sums = calloc(profile->group_count + 1, sizeof *sums);
    for (size_t g = 0; sums && g < profile->group_count; g++)
        sums[g + 1] = sums[g] + (double)profile->groups[g * GROUP_FIELDS + DRAWS];
    feature->groups = profile;
    feature->draws_before = sums;
    return sums != NULL;
}

bool bench_describe_feature(const shardplan_plan *plan, const shardplan_plan *full_plan,
                            size_t feature, bench_ids ids, uint64_t seed, bench_feature *out)
{
    shardplan_feature about = {.size = sizeof about};
    shardplan_table full = {.size = sizeof full};
    (void)shardplan_plan_feature(plan, feature, &about);
    (void)shardplan_plan_table(full_plan, about.table, &full);
    const int64_t unshrunk_rows = full.num_embeddings;
    if (full.ids != SHARDPLAN_IDS_ROWS) /* their slots keep each band's share at any size */
        (void)shardplan_plan_table(plan, about.table, &full);
    const shardplan_id_profile *profile = ids.kind == BENCH_PROFILED ? full.id_profile : NULL;
    *out = (bench_feature){.table = {.size = sizeof out->table},
                           .table_index = about.table,
                           .replicated = shardplan_plan_sharding(plan, about.table) ==
                                         SHARDPLAN_DATA_PARALLEL,
                           .pooling_factor = about.pooling_factor,
                           .full_rows = full.num_embeddings,
                           .zipf = profile ? profile->zipf : ids.exponent,
                           .is_scattered = ids.kind == BENCH_ZIPF,
                           .key = bench_random(seed, feature),
                           .table_key = bench_random(~seed, about.table),
                           .new_share = ids.new_share};
    (void)shardplan_plan_table(plan, about.table, &out->table);
    out->is_shrunk = out->table.num_embeddings < unshrunk_rows;
    const double rows = (double)out->full_rows;
    out->zipf_low = area(out->zipf, 1.5) - 1;
    out->zipf_high = area(out->zipf, rows + 0.5);
    out->stride = (uint64_t)(rows * 0.618) + 1;
    while (common_divisor(out->stride, (uint64_t)out->full_rows) != 1)
        out->stride++;
    return !profile || profile->group_count == 0 || sum_draws(out, profile);
}

int64_t bench_scatter(const bench_feature *feature, int64_t row)
{
    return (int64_t)((wide)(row + 1) * feature->stride % (uint64_t)feature->full_rows);
}

/* Undoes the mix() of docs/plans.md. */
static int64_t unmix(uint64_t x)
{
    x = (x ^ x >> 31 ^ x >> 62) * UINT64_C(0x319642b2d24d8ec3);
    x = (x ^ x >> 27 ^ x >> 54) * UINT64_C(0x96de1b173f119089);
    return (int64_t)(x ^ x >> 30 ^ x >> 60);
}

int64_t bench_id_in_slot(const bench_feature *feature, int64_t slot)
{
    /* At least num_embeddings, so that rounding down stays in the slot. */
    const uint64_t within = bench_random(feature->table_key, (uint64_t)slot) | UINT64_C(1) << 48;
    return unmix((uint64_t)(((wide)slot << 64 | within) / (uint64_t)feature->table.num_embeddings));
}

int64_t bench_fixed_id(const bench_feature *feature, int64_t row)
{
    /* One id to each slot would flatter a map, and hide a hashed table's collisions. */
    return feature->groups
               ? bench_id_in_slot(feature, row)
               : (int64_t)(feature->table_key + (uint64_t)row * UINT64_C(0x9e3779b97f4a7c15));
}

uint64_t bench_stream(const bench_feature *feature, int64_t batch, int rank)
{
    return bench_random(bench_random(feature->key, (uint64_t)batch), (uint64_t)rank);
}

/* Rejection-inversion (Hoermann and Derflinger, 1996): k from 1, with a chance that goes as k^-s.
 */
static uint64_t draw_zipf(const bench_feature *feature, uint64_t bits)
{
    const double s = feature->zipf, rows = (double)feature->full_rows;
    for (;; bits = bench_random(bits, 0)) {
        const double y = feature->zipf_low +
                         (double)(bits >> 11) * 0x1p-53 * (feature->zipf_high - feature->zipf_low);
        const double x = area_inverse(s, y), k = fmin(fmax(round(x), 1), rows);
        if (x >= k || y >= area(s, k + 0.5) - pow(k, -s))
            return (uint64_t)k;
    }
}

static int64_t draw_from_groups(const bench_feature *feature, uint64_t bits)
{
    const double *before = feature->draws_before;
    const double draw = (double)(bits >> 11) * 0x1p-53 * before[feature->groups->group_count];
    size_t g = 0;
    for (size_t count = feature->groups->group_count; count > 1; count -= count / 2)
        g += before[g + count / 2] <= draw ? count / 2 : 0;
    const int64_t *group = &feature->groups->groups[g * GROUP_FIELDS];
    const uint64_t rows = (uint64_t)group[ROWS], ids = (uint64_t)group[IDS];
    const wide id = (wide)bench_random(bits, 0) * ids >> 64;
    return group[FIRST_ROW] + (int64_t)((2 * id + 1) * rows / (2 * (wide)ids));
}

static int64_t draw_skewed(const bench_feature *feature, uint64_t bits)
{
    if (feature->groups)
        return draw_from_groups(feature, bits);
    const int64_t row = (int64_t)draw_zipf(feature, bits) - 1;
    return feature->is_scattered ? bench_scatter(feature, row) : row;
}

static int64_t draw_row(const bench_feature *feature, uint64_t bits)
{
    const int64_t rows = feature->table.num_embeddings;
    if (feature->zipf == 0 && !feature->groups)
        return (int64_t)((wide)bits * (uint64_t)rows >> 64);
    return shardplan_limited_row(draw_skewed(feature, bits), feature->full_rows, rows);
}

int64_t bench_id(const bench_feature *feature, uint64_t stream, int64_t index)
{
    const uint64_t bits = bench_random(stream, (uint64_t)index);
    if (feature->table.ids == SHARDPLAN_IDS_ROWS)
        return draw_row(feature, bits);
    const bool is_new = (double)(bench_random(bits, 2) >> 11) * 0x1p-53 < feature->new_share;
    return is_new ? (int64_t)bits : bench_fixed_id(feature, draw_row(feature, bits));
}
