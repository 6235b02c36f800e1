#include "planner/plan/band.h"

#include <math.h>

sp_band sp_band_at(const sp_table *table, sp_range rows)
{
    const sp_id_profile *profile = table->id_profile;
    const double share = profile ? sp_share_below(profile, rows.offset + rows.size) -
                                       sp_share_below(profile, rows.offset)
                                 : (double)rows.size / (double)table->rows;
    return (sp_band){rows, 1, rows.size, SP_MAX(share, 0)};
}

sp_band sp_typical_band(const sp_table *table, double part)
{
    return (sp_band){{0, table->rows}, part, (int64_t)(part * (double)table->rows + 0.5), part};
}

double sp_share_at_most(const sp_table *table, const sp_band *band)
{
    if (!table->id_profile)
        return band->share;
    /* Two deviations of its count, and room for ids in rows where none was seen. */
    const double one_draw = 1 / table->id_profile->draws;
    return SP_MIN(band->share + 2 * sqrt(band->share * one_draw) + 3 * one_draw, 1);
}

/* The part of the reads that are a row's first, at x reads per row: (1 - e^-x) / x, with a
 * polynomial for e^x. */
static double first_reads(double x)
{
    const double growth = 1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24)));
    return growth / (x * growth + 1);
}

static inline sp_reads read_evenly(double hits, double chance, double draws, double cached_rows)
{
    const double distinct = hits * first_reads(SP_MIN(draws * chance, 1e60));
    return (sp_reads){distinct, distinct + (hits - distinct) * SP_MAX(1 - cached_rows * chance, 0)};
}

sp_reads sp_uniform_reads(double rows, double draws, double cached_rows)
{
    return read_evenly(draws, 1 / rows, draws, cached_rows);
}

sp_reads sp_expected_reads(const sp_table *table, const sp_band *band, double draws,
                           double cached_rows)
{
    const sp_id_profile *profile = table->id_profile;
    if (!profile)
        return read_evenly(draws * band->share, 1 / (double)table->rows, draws, cached_rows);
    const double first = (double)band->within.offset, end = first + (double)band->within.size;
    sp_reads sum = {0};
    double share = 0;
    for (size_t g = 0; g < profile->group_count; g++) {
        const sp_id_group *group = &profile->groups[g];
        const double rows = SP_MIN(end, group->end_row) - SP_MAX(first, group->first_row);
        if (rows <= 0)
            continue;
        const sp_reads reads =
            read_evenly(rows * group->share_per_row, group->chance, draws, cached_rows);
        share += rows * group->share_per_row;
        sum.distinct += reads.distinct;
        sum.misses += reads.misses;
    }
    /* The knots may know the band's share better than the groups do. */
    const double scale = share > 0 ? draws * band->share / share : 0;
    return (sp_reads){SP_MIN(scale * sum.distinct, band->part * (end - first)), scale * sum.misses};
}

double sp_distinct_ids(const sp_table *table, const sp_band *band, double draws)
{
    return sp_expected_reads(table, band, draws, 0).distinct;
}
