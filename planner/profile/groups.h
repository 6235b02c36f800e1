#ifndef SP_PLANNER_PROFILE_GROUPS_H
#define SP_PLANNER_PROFILE_GROUPS_H

#include "planner/plan/id_profile.h"
#include "planner/profile/sample.h"

/* Enough for ids of each popularity that a sample can hold. */
enum { SP_FEWEST_GROUPS = 12 };

/* Describes the drawn rows of a table, which `counts` has in rising order, as groups of a profile.
 * Gives how many it wrote, or 0 when out of memory. `most` is from SP_FEWEST_GROUPS to
 * SP_MAX_ID_GROUPS. */
size_t sp_group_ids(const sp_id_count *counts, size_t count, int64_t rows, size_t most,
                    int64_t groups[][SP_GROUP_FIELDS]);

#endif
