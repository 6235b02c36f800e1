/* Row cuts of a table with an id profile. They level the ranks by ids rather than rows, and give no
 * rank more than its memory holds. */
#include "planner/search/state.h"

#include "planner/plan/memory.h"

#include <math.h>

/* Levels are found to this part of a band, and memory limits to this part of its rows. */
enum { LEVEL_PRECISION = 128, LIMIT_PRECISION = 2048 };
/* Bands whose shares are within this of an even one need no order. */
#define FLAT 1.1

/* One round of bands over the ranks of the search's grid. */
typedef struct {
    sp_search *search;
    const sp_id_profile *profile;
    int count;
    double row_bytes, share_bytes; /* what a band takes, beyond a fixed part */
    sp_range rows;                 /* to cut */
    sp_range hole;                 /* among those, left to another round */
    double hole_share;
    bool is_reversed;
} round_of_bands;

/* What an order by load looks at: ids under a cut by rows, and else rows, as cold ids cost more. */
static double weight_of(const sp_table *table, const sp_grid *grid, int band, bool is_chunked)
{
    const double bands = (double)grid->row_bands;
    if (is_chunked)
        return sp_band_at(table, sp_chunk(table->rows, grid->row_bands, band)).share;
    return (double)(sp_row_at_share(table->id_profile, (band + 1) / bands) -
                    sp_row_at_share(table->id_profile, band / bands)) /
           (double)table->rows;
}

void sp_order_by_load(sp_search *search, const sp_item *item, const sp_option *option,
                      bool is_chunked)
{
    sp_grid *grid = &search->grid;
    const int count = (int)grid->row_bands;
    sp_candidate *bands = search->selection, *ranks = search->hosts;
    bool is_flat = true;
    for (int i = 0; i < count; i++) {
        const double weight = weight_of(item->table, grid, i, is_chunked);
        bands[i] = (sp_candidate){.score = -weight, .index = i};
        ranks[i] = (sp_candidate){.score = sp_relative_load(search, &option->cell, grid->ranks[i]),
                                  .index = grid->ranks[i]};
        is_flat &= weight * count < FLAT;
    }
    search->work += 6 * (int64_t)count;
    if (is_flat)
        return;
    sp_sort_candidates(search, bands, count);
    sp_sort_candidates(search, ranks, count);
    for (int i = 0; i < count; i++)
        grid->ranks[bands[i].index] = ranks[i].index;
}

/* The rows from `start` to `end`, and their share, without the hole. */
static sp_band measure(const round_of_bands *run, int64_t start, int64_t end)
{
    const bool spans_hole = start <= run->hole.offset && end > run->hole.offset;
    return (sp_band){.rows = end - start - (spans_hole ? run->hole.size : 0),
                     .share = sp_share_below(run->profile, end) -
                              sp_share_below(run->profile, start) -
                              (spans_hole ? run->hole_share : 0)};
}

static double bytes_of(const round_of_bands *run, sp_band band)
{
    return run->row_bytes * (double)band.rows + run->share_bytes * band.share;
}

/* Where the band ends that has so many rows. */
static int64_t end_after(const round_of_bands *run, int64_t start, int64_t rows)
{
    const bool spans_hole = start <= run->hole.offset && start + rows > run->hole.offset;
    return start + rows + (spans_hole ? run->hole.size : 0);
}

/* The end of the longest band from `start` with at most that share and those bytes. */
static int64_t reach(const round_of_bands *run, int64_t start, double share, double bytes)
{
    const int64_t last = run->rows.offset + run->rows.size;
    if (share <= 0 || bytes <= 0 || start == last)
        return start;
    const double target = sp_share_below(run->profile, start) + share;
    int64_t end = sp_row_at_share(run->profile, target);
    if (start <= run->hole.offset && end >= run->hole.offset)
        end = SP_MAX(sp_row_at_share(run->profile, target + run->hole_share),
                     run->hole.offset + run->hole.size);
    /* A row that alone passes the level must not lift every other band to it. */
    if (end <= start && share * run->count >= 0.5 * measure(run, run->rows.offset, last).share)
        end = end_after(run, start, 1);
    end = SP_MAX(SP_MIN(end, last), start);
    run->search->work += 6;
    /* Only a band of one row may have more than its share. */
    if (end - start > 1 && bytes_of(run, (sp_band){.rows = end - start, .share = share}) <= bytes)
        return end;
    const sp_band wanted = measure(run, start, end);
    if (bytes_of(run, wanted) <= bytes)
        return end;
    int64_t fits = (int64_t)SP_MAX((bytes - run->share_bytes * wanted.share) / run->row_bytes, 0);
    int64_t fails = (int64_t)SP_MIN(bytes / run->row_bytes + 1, (double)wanted.rows);
    while (fails - fits > 1 + fits / LIMIT_PRECISION) {
        const int64_t rows = (fits + fails) / 2;
        const sp_band band = measure(run, start, end_after(run, start, rows));
        *(bytes_of(run, band) <= bytes ? &fits : &fails) = rows;
        run->search->work += 3;
    }
    return end_after(run, start, fits);
}

static int place_of(const round_of_bands *run, int band)
{
    return run->is_reversed ? run->count - 1 - band : band;
}

/* Raises each rank in turn to `level`. Whether that takes all the rows. */
static bool fill(const round_of_bands *run, double level, int64_t *ends)
{
    const sp_search *search = run->search;
    int64_t end = run->rows.offset;
    for (int band = 0; band < run->count; band++) {
        const int i = place_of(run, band);
        ends[band] = end = reach(run, end, level - search->loads[i], search->rooms[i]);
    }
    return end == run->rows.offset + run->rows.size;
}

/* Finds the bands' ends at the lowest level, if memory allows any. */
static bool level_out(const round_of_bands *run, int64_t *ends)
{
    const double *loads = run->search->loads;
    const double share = measure(run, run->rows.offset, run->rows.offset + run->rows.size).share;
    double low = INFINITY, high = -INFINITY;
    for (int i = 0; i < run->count; i++) {
        low = SP_MIN(low, loads[i]);
        high = SP_MAX(high, loads[i] + share + 0.01);
    }
    if (!fill(run, high, ends))
        return false;
    const double close_enough = SP_MAX(share, 0.01) / run->count / LEVEL_PRECISION;
    for (int step = 0; step < SP_LEVEL_STEPS && high - low > close_enough; step++) {
        const double level = (low + high) / 2;
        *(fill(run, level, ends) ? &high : &low) = level;
    }
    return fill(run, high, ends);
}

/* A band's bytes are concave in its share, so their tangent at an even cut is on the safe side.
 * Gives the fixed part. */
static double estimate_bytes(round_of_bands *run, const sp_table *table, const sp_cut *cut)
{
    const shardplan_plan *plan = run->search->plan;
    sp_band even = sp_typical_band(table, 1.0 / run->count), more = even;
    more.share *= 1.125;
    const double buffers = (double)sp_shard_memory(plan, table, cut, &even, table->columns).buffers;
    const double added =
        (double)sp_shard_memory(plan, table, cut, &more, table->columns).buffers - buffers;
    run->row_bytes = sp_table_bytes(table) / (double)table->rows;
    run->share_bytes = added / (more.share - even.share);
    return buffers - run->share_bytes * even.share;
}

/* Ends the grid's last band at `end`, or adds one on another rank. */
static void extend(sp_grid *grid, int rank, int64_t end)
{
    if (end <= grid->row_cuts[grid->row_bands])
        return;
    if (grid->row_bands == 0 || grid->ranks[grid->row_bands - 1] != rank)
        grid->ranks[grid->row_bands++] = rank;
    grid->row_cuts[grid->row_bands] = end;
}

static void write_grid(const round_of_bands *hot, const int64_t *cold_ends, const int64_t *hot_ends)
{
    sp_grid *grid = &hot->search->grid;
    sp_candidate *ranks = hot->search->selection;
    for (int i = 0; i < hot->count; i++)
        ranks[i].index = grid->ranks[i];
    grid->row_bands = 0;
    for (int i = 0, has_hot = hot->rows.size == 0; i < hot->count; i++) {
        if (!has_hot && cold_ends[i] > hot->rows.offset) {
            extend(grid, ranks[i].index, hot->rows.offset);
            for (int band = 0; band < hot->count; band++)
                extend(grid, ranks[place_of(hot, band)].index, hot_ends[band]);
            has_hot = true;
        }
        extend(grid, ranks[i].index, cold_ends[i]);
    }
}

sp_range sp_hot_rows(const sp_table *table, int64_t rows)
{
    const int64_t median = sp_row_at_share(table->id_profile, 0.5);
    return (sp_range){SP_MAX(SP_MIN(median - rows / 2, table->rows - rows), 0), rows};
}

bool sp_cut_by_ids(sp_search *search, const sp_item *item, const sp_option *option, sp_cut cut,
                   sp_range hot_rows, double margin)
{
    const sp_table *table = item->table;
    const sp_grid *grid = &search->grid;
    const int count = (int)grid->row_bands;
    const double hot_share = sp_band_at(table, hot_rows).share;
    round_of_bands cold = {
        search,           table->id_profile,      count, .rows = {0, table->rows},
        .hole = hot_rows, .hole_share = hot_share};
    cut.row_bands *= hot_rows.size > 0 ? 2 : 1;
    const double fixed_bytes = estimate_bytes(&cold, table, &cut);
    const double asking = sp_common_bytes(search->plan, table, &cut) - item->least_common_bytes;
    search->work += 2 * sp_pricing_work(table);
    /* The hot rows' round comes second, so the first leaves it its mean. */
    const double kept =
        hot_rows.size == 0
            ? 0
            : fixed_bytes +
                  bytes_of(&cold, (sp_band){.rows = hot_rows.size, .share = hot_share}) / count;
    for (int i = 0; i < count; i++) {
        const double cells = sp_relative_load(search, &option->cell, grid->ranks[i]);
        search->loads[i] = cells / count * (1 - hot_share);
        search->rooms[i] = search->tally.has_limits
                               ? sp_free_bytes(&search->tally, grid->ranks[i]) - asking - margin -
                                     fixed_bytes - kept
                               : INFINITY;
    }
    int64_t *cold_ends = search->limits, *hot_ends = cold_ends + count;
    if (!level_out(&cold, cold_ends))
        return false;
    round_of_bands hot = {search,   table->id_profile,  count, cold.row_bytes, cold.share_bytes,
                          hot_rows, .is_reversed = true};
    for (int i = 0; hot_rows.size > 0 && i < count; i++) {
        const sp_band band = measure(&cold, i > 0 ? cold_ends[i - 1] : 0, cold_ends[i]);
        search->loads[i] = search->loads[i] / SP_MAX(1 - hot_share, 1e-9) + band.share;
        search->rooms[i] += kept - fixed_bytes - bytes_of(&cold, band);
    }
    if (hot_rows.size > 0 && !level_out(&hot, hot_ends))
        return false;
    write_grid(&hot, cold_ends, hot_ends);
    return true;
}
