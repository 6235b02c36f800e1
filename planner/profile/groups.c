/* Ids of like popularity start as one group. Then the group that lies least evenly over its rows is
 * split, again and again. */
#include "planner/profile/groups.h"

#include "base/alloc.h"

#include <math.h>

/* Ids drawn once, 2 or 3 times, 4 to 15 times, 16 to 63 times, and so on. */
enum { CLASSES = SP_FEWEST_GROUPS };
/* Where ids that were drawn less often lie is partly chance. */
enum { SURE_DRAWS = 16 };
/* Of all draws: a smaller error is not worth a group. */
#define NEGLIGIBLE 2e-4

typedef struct {
    const sp_id_count *first, *end;
    int64_t first_row, end_row, draws;
    double error; /* the most draws that an even spread puts on the wrong side of a row */
    const sp_id_count *split; /* the first id past that row */
} group;

static int class_of(int64_t draws, bool has_long_tail)
{
    if (draws < 4)
        return has_long_tail && draws > 1;
    return SP_MIN(1 + (63 - __builtin_clzll((uint64_t)draws)) / 2, CLASSES - 1);
}

/* Whether far more ids were drawn once than Poisson's law gives, from those drawn twice and thrice.
 * If not, all three are alike, and only chance told them apart. */
static bool has_long_tail(const sp_id_count *counts, size_t count)
{
    double drawn[4] = {0};
    for (size_t i = 0; i < count; i++)
        drawn[counts[i].draws < 4 ? counts[i].draws : 0]++;
    return drawn[3] > 2 && drawn[1] * drawn[3] > 2 * drawn[2] * drawn[2];
}

static group measure(const sp_id_count *first, const sp_id_count *end, int64_t first_row,
                     int64_t end_row)
{
    group part = {first, end, first_row, end_row, .split = first};
    double variance = 0, below = 0;
    for (const sp_id_count *id = first; id < end; id++) {
        part.draws += id->draws;
        variance += id->draws < SURE_DRAWS ? (double)(id->draws * id->draws) : 0;
    }
    const double per_row = (double)part.draws / (double)(end_row - first_row);
    for (const sp_id_count *id = first; id < end; id++) {
        const double even = per_row * (double)((int64_t)id->id - first_row);
        const double too_few = even - below;
        below += (double)id->draws;
        const double too_many = below - even - per_row;
        if (SP_MAX(too_few, too_many) > part.error) {
            part.error = SP_MAX(too_few, too_many);
            part.split = too_few > too_many ? id : id + 1;
        }
    }
    part.error -= sqrt(variance);
    return part;
}

/* The rows between the two parts belong to neither. Gives how many groups there are now. */
static size_t split(group *parts, size_t count, group *whole)
{
    const group was = *whole;
    if (was.split > was.first)
        *whole = measure(was.first, was.split, was.first_row, (int64_t)was.split[-1].id + 1);
    if (was.split < was.end)
        *(was.split > was.first ? &parts[count++] : whole) =
            measure(was.split, was.end, (int64_t)was.split->id, was.end_row);
    return count;
}

/* How many equally likely ids would give as many distinct ones in as many draws. So those that no
 * draw has shown yet count too. */
static int64_t estimate_ids(const group *part)
{
    const double seen = (double)(part->end - part->first), draws = (double)part->draws;
    int64_t low = part->end - part->first, high = part->end_row - part->first_row;
    while (low < high) {
        const int64_t ids = low + (high - low) / 2;
        if (-(double)ids * expm1(draws * log1p(-1 / (double)ids)) < seen - 0.5)
            low = ids + 1;
        else
            high = ids;
    }
    return seen == draws ? part->end_row - part->first_row : low;
}

static int by_rows(const void *left, const void *right)
{
    const group *a = left, *b = right;
    if (a->first_row != b->first_row)
        return a->first_row < b->first_row ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

/* Fills `ordered` class by class, and gives the number of groups. */
static size_t sort_into_classes(const sp_id_count *counts, size_t count, int64_t rows,
                                sp_id_count *ordered, group *parts)
{
    const bool is_long = has_long_tail(counts, count);
    size_t made = 0;
    for (int class = 0; class < CLASSES; class ++) {
        const sp_id_count *first = ordered;
        for (size_t i = 0; i < count; i++) {
            if (class_of(counts[i].draws, is_long) == class)
                *ordered++ = counts[i];
        }
        /* Rare ids stand for others like them, wherever those may lie. */
        if (ordered > first)
            parts[made++] = class <= 1 ? measure(first, ordered, 0, rows)
                                       : measure(first, ordered, (int64_t)first->id,
                                                 (int64_t)ordered[-1].id + 1);
    }
    return made;
}

size_t sp_group_ids(const sp_id_count *counts, size_t count, int64_t rows, size_t most,
                    int64_t groups[][SP_GROUP_FIELDS])
{
    sp_id_count *ordered = SP_NEW(sp_id_count, count);
    if (!ordered)
        return 0;
    group parts[SP_MAX_ID_GROUPS];
    size_t made = sort_into_classes(counts, count, rows, ordered, parts);
    double negligible = 0;
    for (size_t g = 0; g < made; g++)
        negligible += NEGLIGIBLE * (double)parts[g].draws;
    while (made > 0 && made < most) {
        group *worst = parts;
        for (group *part = parts; part < parts + made; part++)
            worst = part->error > worst->error ? part : worst;
        if (worst->error <= negligible)
            break;
        made = split(parts, made, worst);
    }
    qsort(parts, made, sizeof *parts, by_rows);
    for (size_t g = 0; g < made; g++) {
        groups[g][SP_GROUP_FIRST_ROW] = parts[g].first_row;
        groups[g][SP_GROUP_ROW_COUNT] = parts[g].end_row - parts[g].first_row;
        groups[g][SP_GROUP_ID_COUNT] = estimate_ids(&parts[g]);
        groups[g][SP_GROUP_DRAWS] = parts[g].draws;
    }
    free(ordered);
    return made;
}
