/* What some rows of a table can expect of its ids: by its id profile, or else uniformly. */
#ifndef SP_PLANNER_PLAN_BAND_H
#define SP_PLANNER_PLAN_BAND_H

#include "planner/plan/plan.h"

/* A range of rows, or a typical part of all. */
typedef struct {
    sp_range within;
    double part; /* of `within` */
    int64_t rows;
    double share; /* of the table's draws */
} sp_band;

sp_band sp_band_at(const sp_table *table, sp_range rows);
/* For a cut that is not made yet: that part of the rows, with as much of every kind of id. */
sp_band sp_typical_band(const sp_table *table, double part);
static inline sp_band sp_band_of_rows(const sp_table *table, int64_t rows)
{
    return sp_typical_band(table, (double)rows / (double)table->rows);
}

/* The band's share, and as much more as a measured profile may have missed. */
double sp_share_at_most(const sp_table *table, const sp_band *band);

/* How many rows of the band are expected to be named, by `draws` ids over the whole table. */
double sp_distinct_ids(const sp_table *table, const sp_band *band, double draws);

typedef struct {
    double distinct;
    double misses; /* a row's first read, and later ones as far as it is too rare to stay cached */
} sp_reads;

/* The same, with a cache of so many rows. */
sp_reads sp_expected_reads(const sp_table *table, const sp_band *band, double draws,
                           double cached_rows);
/* Of `draws` reads of `rows` equally likely rows. */
sp_reads sp_uniform_reads(double rows, double draws, double cached_rows);

#endif
