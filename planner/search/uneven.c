/* Uneven cuts. The least loaded ranks get the most of a table, until their loads are level, and
 * none more than its memory holds. */
#include "planner/search/state.h"

#include "planner/plan/memory.h"

#include <math.h>

enum { LIMIT_PRECISION = 8192, BEST_FIT_SLOPE = 64 };

typedef struct {
    const shardplan_plan *plan;
    const sp_table *table;
    const sp_cut *cut;
    bool by_rows;
    int64_t granule, total; /* the table is `total` granules long */
} cut_axis;

static sp_memory piece_memory(const cut_axis *axis, int64_t granules)
{
    const int64_t size = granules * axis->granule;
    const sp_band band = sp_band_of_rows(axis->table, axis->by_rows ? size : axis->table->rows);
    return sp_shard_memory(axis->plan, axis->table, axis->cut, &band,
                           axis->by_rows ? axis->table->columns : size);
}

/* The most granules, or very nearly, that fit in `bytes`, where all of them do not. */
static int64_t most_that_fit(sp_search *search, const cut_axis *axis, double whole_bytes,
                             double bytes)
{
    int64_t fits = 0, fails = axis->total;
    double fit_bytes = 0, fail_bytes = whole_bytes;
    for (bool aims_low = true; fails - fits > 1 + fits / LIMIT_PRECISION; aims_low = !aims_low) {
        /* Memory is nearly linear, so probes just either side of the line end this in a few. */
        const double line =
            (double)fits + (double)(fails - fits) * (bytes - fit_bytes) / (fail_bytes - fit_bytes);
        const double aim = line + (aims_low ? -line : line) / (4 * LIMIT_PRECISION) + !aims_low;
        const int64_t probe = SP_MIN(SP_MAX((int64_t)aim, fits + 1), fails - 1);
        const double probe_bytes = (double)sp_memory_total(piece_memory(axis, probe));
        *(probe_bytes <= bytes ? &fits : &fails) = probe;
        *(probe_bytes <= bytes ? &fit_bytes : &fail_bytes) = probe_bytes;
        search->work += SP_PRICING_WORK * (int64_t)axis->table->feature_count / 2;
    }
    return fits;
}

/* Fills search->limits, and gives their sum. */
static double find_limits(sp_search *search, const cut_axis *axis, int64_t count, double kept_bytes)
{
    const double whole_bytes = (double)sp_memory_total(piece_memory(axis, axis->total));
    double sum = 0, bytes_before = NAN;
    for (int64_t i = 0; i < count; i++) {
        const double bytes = sp_free_bytes(&search->tally, search->grid.ranks[i]) - kept_bytes;
        if (!search->tally.has_limits || bytes >= whole_bytes)
            search->limits[i] = axis->total;
        else if (bytes == bytes_before)
            search->limits[i] = search->limits[i - 1];
        else
            search->limits[i] = bytes > 0 ? most_that_fit(search, axis, whole_bytes, bytes) : 0;
        sum += (double)search->limits[i];
        bytes_before = bytes;
    }
    return sum;
}

static int64_t size_at_level(const sp_search *search, int64_t i, double level)
{
    const double granules = SP_MIN(level - search->loads[i], (double)search->limits[i]);
    return granules > 0 ? (int64_t)granules : 0;
}

/* Replaces search->limits with sizes that add up to `total`, which the limits must reach. */
static void level_out(sp_search *search, int64_t count, int64_t total)
{
    double low = INFINITY, high = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        low = SP_MIN(low, search->loads[i]);
        high = SP_MAX(high, search->loads[i] + (double)total + 1);
    }
    const double close_enough = SP_MAX(0.01, (double)total / (double)count / LIMIT_PRECISION);
    int64_t left = total;
    for (int step = 0; step < SP_LEVEL_STEPS && high - low > close_enough; step++) {
        const double level = (low + high) / 2;
        int64_t sum = 0;
        for (int64_t i = 0; i < count && sum < total; i++)
            sum += size_at_level(search, i, level);
        left = sum < total ? total - sum : left;
        *(sum < total ? &low : &high) = level;
        search->work += count / 4;
    }
    /* The rest goes where the higher level would put it; if rounding leaves some, wherever it fits.
     */
    int64_t unused = 0;
    for (int64_t i = 0; i < count; i++)
        unused = sp_add(unused, size_at_level(search, i, high) - size_at_level(search, i, low));
    const bool high_suffices = unused >= left;
    for (int64_t i = 0; i < count; i++) {
        const int64_t size = size_at_level(search, i, low);
        const int64_t most = high_suffices ? size_at_level(search, i, high) : search->limits[i];
        const int64_t more = SP_MIN(left, most - size);
        search->limits[i] = size + more;
        left -= more;
    }
}

void sp_cut_unevenly(sp_search *search, const sp_item *item, const sp_option *option,
                     int64_t granule, double margin)
{
    const sp_table *table = item->table;
    const bool by_rows = option->type == SHARDPLAN_ROW_WISE;
    sp_grid *grid = &search->grid;
    int64_t *bands = by_rows ? &grid->row_bands : &grid->column_bands;
    int64_t *cuts = by_rows ? grid->row_cuts : grid->column_cuts;
    const int64_t count = *bands, total = (by_rows ? table->rows : table->columns) / granule;
    const sp_cut cut = search->trial.shape.cut;
    const cut_axis axis = {search->plan, table, &cut, by_rows, granule, total};

    const double asking = search->trial.common_bytes - item->least_common_bytes;
    const bool fits = find_limits(search, &axis, count, asking + margin) >= (double)total;
    for (int64_t i = 0; i < count; i++) {
        const double cells = sp_relative_load(search, &option->cell, grid->ranks[i]) +
                             search->policy.noise * sp_chance(search);
        const double limit = (double)search->limits[i];
        if (!fits) /* what does not fit is shared out equally */
            search->loads[i] = -limit;
        else if (search->policy.is_best_fit) /* small rooms fill first */
            search->loads[i] = BEST_FIT_SLOPE * limit;
        else
            search->loads[i] = cells * (double)total / (double)count;
        search->limits[i] = fits ? search->limits[i] : total;
    }
    level_out(search, count, total);
    *bands = 0;
    for (int64_t i = 0; i < count; i++) {
        if (search->limits[i] == 0)
            continue;
        grid->ranks[*bands] = grid->ranks[i];
        cuts[*bands + 1] = cuts[*bands] + search->limits[i] * granule;
        ++*bands;
    }
}
