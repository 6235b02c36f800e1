#include "base/alloc.h"
#include "planner/validate/validate.h"

#include <inttypes.h>

static void read_group(const sp_node *node, int64_t rows, int64_t *group)
{
    if (json_array_size(node->value) != SP_GROUP_FIELDS) {
        sp_refuse(node, "four whole numbers: [first row, rows, ids, draws]");
        return;
    }
    for (size_t field = 0; field < SP_GROUP_FIELDS; field++) {
        const sp_node entry = sp_element(node, field);
        sp_read_whole(&entry, field != SP_GROUP_FIRST_ROW, SP_MAX_ROWS, &group[field]);
    }
    if (rows > 0 && group[SP_GROUP_FIRST_ROW] + group[SP_GROUP_ROW_COUNT] > rows)
        sp_refuse(node, "rows within num_embeddings, which is %" PRId64 "; profile the table again",
                  rows);
}

static void read_groups(const sp_node *list, int64_t rows, shardplan_id_profile *out)
{
    const size_t count = sp_read_list(list, "groups"), earlier_faults = list->faults->count;
    if (count > SP_MAX_ID_GROUPS) {
        sp_refuse(list, "at most %d groups", SP_MAX_ID_GROUPS);
        return;
    }
    int64_t *groups = SP_NEW(int64_t, count * SP_GROUP_FIELDS);
    out->groups = groups;
    out->group_count = count;
    sp_allocated(list->faults, groups);
    /* A table that has shrunk would give one fault for each. */
    for (size_t g = 0; groups && g < count && list->faults->count == earlier_faults; g++) {
        const sp_node entry = sp_element(list, g);
        read_group(&entry, rows, &groups[g * SP_GROUP_FIELDS]);
    }
}

void sp_read_id_profile(const sp_node *node, sp_table *table)
{
    const size_t earlier_faults = node->faults->count;
    if (!node->value || !sp_read_object(node, sp_id_profile_keys))
        return;
    sp_id_profile *profile = SP_NEW(sp_id_profile, 1);
    if (!sp_allocated(node->faults, profile))
        return;
    const sp_node zipf = sp_member(node, "zipf"), groups = sp_member(node, "groups");
    profile->given.size = sizeof profile->given;
    if (!zipf.value == !groups.value && node->faults->count == earlier_faults)
        sp_fault_at(node, "has %s; allowed: one of them",
                    zipf.value ? "both zipf and groups" : "neither zipf nor groups");
    sp_read_scalars(node, sp_id_profile_keys, SP_READ_LATE, SP_ALL, &profile->given);
    if (groups.value)
        read_groups(&groups, table->rows, &profile->given);
    if (node->faults->count == earlier_faults && table->rows > 0 &&
        sp_allocated(node->faults, sp_complete_id_profile(profile, table->rows,
                                                          table->ids != SHARDPLAN_IDS_ROWS)))
        table->id_profile = profile;
    else
        sp_id_profile_destroy(profile);
}
