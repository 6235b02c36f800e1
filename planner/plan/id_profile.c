#include "planner/plan/id_profile.h"

#include "base/alloc.h"

#include <math.h>

/* Zipf's knots lie this part of their row apart, and its groups span several. */
enum { KNOT_DIVISOR = 16, GROUP_DIVISOR = 2 };
#define LN_2 0.6931471805599453

/* x^-s for x of 1 or more, to nine digits. The last bit of pow() differs between machines. */
static double inverse_power(double x, double s)
{
    int exponent;
    const double fraction = frexp(x, &exponent), z = (fraction - 1) / (fraction + 1);
    double series = 0;
    for (int n = 19; n > 0; n -= 2)
        series = series * z * z + 1.0 / n;
    const double power_of_2 = -s * (exponent + 2 * z * series / LN_2), whole = floor(power_of_2);
    double rest = 1;
    for (int n = 10; n > 0; n--)
        rest = 1 + rest * (power_of_2 - whole) * (LN_2 / n);
    return ldexp(rest, (int)whole);
}

static int64_t next_zipf_knot(int64_t row, int64_t rows)
{
    return SP_MIN(row + SP_MAX(row / KNOT_DIVISOR, 1), rows);
}

static bool allocate(sp_id_profile *profile, size_t groups, size_t knots)
{
    profile->groups = SP_NEW(sp_id_group, groups);
    profile->knots = SP_NEW(int64_t, knots);
    profile->below = SP_NEW(double, knots);
    return profile->groups && profile->knots && profile->below;
}

/* Turns the weight between each knot and the one before into the share below it. */
static void accumulate(sp_id_profile *profile)
{
    for (size_t k = 1; k < profile->knot_count; k++)
        profile->below[k] += profile->below[k - 1];
    for (size_t k = 1; k < profile->knot_count; k++)
        profile->below[k] /= profile->below[profile->knot_count - 1];
}

static void add_group(sp_id_profile *profile, sp_range rows, int64_t ids, double share)
{
    /* Ids that share a row count as one. */
    profile->groups[profile->group_count++] =
        (sp_id_group){(double)rows.offset, (double)(rows.offset + rows.size),
                      share / (double)rows.size, share / (double)SP_MIN(ids, rows.size)};
}

static bool complete_zipf(sp_id_profile *profile, int64_t rows)
{
    size_t count = 1, groups = 1;
    for (int64_t row = 0; row < rows; row = next_zipf_knot(row, rows))
        count++;
    for (int64_t row = 0; row < rows; row += row / GROUP_DIVISOR + 1)
        groups++;
    if (!allocate(profile, groups, count))
        return false;
    int64_t *knots = profile->knots;
    profile->knot_count = count;
    profile->draws = INFINITY;
    for (size_t k = 1; k < count; k++) {
        knots[k] = next_zipf_knot(knots[k - 1], rows);
        profile->below[k] =
            (double)(knots[k] - knots[k - 1]) *
            inverse_power((double)(knots[k - 1] + knots[k] + 1) / 2, profile->given.zipf);
    }
    accumulate(profile);
    for (size_t first = 0, k = 1; k < count; k++) {
        const sp_range range = {knots[first], knots[k] - knots[first]};
        if (range.size <= range.offset / GROUP_DIVISOR && k + 1 < count)
            continue;
        add_group(profile, range, range.size, profile->below[k] - profile->below[first]);
        first = k;
    }
    return true;
}

static int by_row(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The last knot that is not past `row`. */
static size_t find_knot(const sp_id_profile *profile, int64_t row)
{
    size_t low = 0;
    for (size_t count = profile->knot_count; count > 1; count -= count / 2)
        low += profile->knots[low + count / 2] <= row ? count / 2 : 0;
    return low;
}

static bool complete_groups(sp_id_profile *profile, int64_t rows)
{
    const size_t count = profile->given.group_count, ends = 2 * count + 2;
    const int64_t *first = profile->given.groups, *end = first + count * SP_GROUP_FIELDS;
    if (!allocate(profile, count, ends))
        return false;
    int64_t *knots = profile->knots, *knot = knots + 1;
    for (const int64_t *group = first; group < end; group += SP_GROUP_FIELDS) {
        *knot++ = group[SP_GROUP_FIRST_ROW];
        *knot++ = group[SP_GROUP_FIRST_ROW] + group[SP_GROUP_ROW_COUNT];
        profile->draws += (double)group[SP_GROUP_DRAWS];
    }
    *knot = rows;
    qsort(knots, ends, sizeof *knots, by_row);
    for (size_t k = 0; k < ends; k++) {
        if (k == 0 || knots[k] > knots[profile->knot_count - 1])
            knots[profile->knot_count++] = knots[k];
    }
    for (const int64_t *group = first; group < end; group += SP_GROUP_FIELDS) {
        const sp_range range = {group[SP_GROUP_FIRST_ROW], group[SP_GROUP_ROW_COUNT]};
        const double share = (double)group[SP_GROUP_DRAWS] / profile->draws;
        add_group(profile, range, group[SP_GROUP_ID_COUNT], share);
        for (size_t k = find_knot(profile, range.offset); knots[k] < range.offset + range.size; k++)
            profile->below[k + 1] += share * (double)(knots[k + 1] - knots[k]) / (double)range.size;
    }
    accumulate(profile);
    return true;
}

static void scatter(sp_id_profile *profile, int64_t rows)
{
    for (sp_id_group *group = profile->groups; group < profile->groups + profile->group_count;
         group++) {
        const double share = group->share_per_row * (group->end_row - group->first_row);
        *group = (sp_id_group){0, (double)rows, share / (double)rows, group->chance};
    }
    profile->knot_count = 2;
    profile->knots[1] = rows;
    profile->below[1] = 1;
}

bool sp_complete_id_profile(sp_id_profile *profile, int64_t rows, bool are_raw)
{
    if (profile->given.group_count > 0)
        return complete_groups(profile, rows);
    const bool ok = complete_zipf(profile, rows);
    if (ok && are_raw)
        scatter(profile, rows);
    return ok;
}

void sp_id_profile_destroy(sp_id_profile *profile)
{
    if (!profile)
        return;
    free((void *)profile->given.groups);
    free(profile->groups);
    free(profile->knots);
    free(profile->below);
    free(profile);
}

double sp_share_below(const sp_id_profile *profile, int64_t row)
{
    const size_t k = find_knot(profile, row);
    const int64_t *knots = &profile->knots[k];
    const double *below = &profile->below[k];
    if (k + 1 == profile->knot_count)
        return 1;
    return below[0] +
           (below[1] - below[0]) * (double)(row - knots[0]) / (double)(knots[1] - knots[0]);
}

int64_t sp_row_at_share(const sp_id_profile *profile, double share)
{
    size_t k = 0;
    for (size_t count = profile->knot_count; count > 1; count -= count / 2)
        k += profile->below[k + count / 2] <= share ? count / 2 : 0;
    const int64_t *knots = &profile->knots[k];
    const double *below = &profile->below[k];
    if (k + 1 == profile->knot_count || share <= below[0])
        return knots[0];
    return knots[0] +
           (int64_t)((double)(knots[1] - knots[0]) * ((share - below[0]) / (below[1] - below[0])));
}
