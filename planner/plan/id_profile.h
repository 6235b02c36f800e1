/* Where a table's ids fall, and how often they repeat. Each id is taken as drawn on its own. Like
 * the cost model, this uses only correctly rounded arithmetic. */
#ifndef SP_PLANNER_PLAN_ID_PROFILE_H
#define SP_PLANNER_PLAN_ID_PROFILE_H

#include "base/arithmetic.h"

#include <shardplan/plan.h>

enum { SP_MAX_ID_GROUPS = 256 };
/* The numbers of a group, as a plan file and shardplan_id_profile have them. */
enum { SP_GROUP_FIRST_ROW, SP_GROUP_ROW_COUNT, SP_GROUP_ID_COUNT, SP_GROUP_DRAWS, SP_GROUP_FIELDS };

/* Equally likely ids that lie evenly over some rows. Groups may overlap. */
typedef struct {
    double first_row, end_row;
    double share_per_row; /* of all draws */
    double chance;        /* of each id, in one draw */
} sp_id_group;

typedef struct {
    shardplan_id_profile given; /* it owns the groups */
    size_t group_count, knot_count;
    sp_id_group *groups;
    /* The share of the draws that lies below a row is linear between these. */
    int64_t *knots;
    double *below;
    double draws; /* that were measured; INFINITY for zipf */
} sp_id_profile;

/* Works out the rest of a profile from `given`, which is valid. False when out of memory. Raw
 * ids scatter Zipf's ranks over the rows. */
bool sp_complete_id_profile(sp_id_profile *profile, int64_t rows, bool are_raw);
void sp_id_profile_destroy(sp_id_profile *profile);

/* The share of the draws that names a row below `row`. */
double sp_share_below(const sp_id_profile *profile, int64_t row);
/* The highest row with no more than `share` below it. */
int64_t sp_row_at_share(const sp_id_profile *profile, double share);

#endif
