/* Shrinking a builder's tables. Values that have a fault stay as they are, to be reported. */
#include "planner/builder.h"
#include "planner/validate/validate.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

/* Zipf's shares, as whole draws. */
#define ZIPF_DRAWS 0x1p40

typedef struct {
    int64_t rows, new_rows;
    bool is_skewed;
} shrinking;

static int64_t scale(int64_t row, int64_t rows, int64_t new_rows)
{
    return (int64_t)(__extension__(__int128) row * new_rows / rows);
}

int64_t shardplan_limited_row(int64_t row, int64_t rows, int64_t max_rows)
{
    if (max_rows < 1 || rows <= max_rows)
        return row;
    /* Where ids go by popularity, merging the first rows would make one far hotter. */
    const int64_t kept = (int64_t)sqrt((double)(max_rows - 1));
    return row <= kept ? row : kept + scale(row - kept, rows - kept, max_rows - kept);
}

static int64_t move_row(const shrinking *table, int64_t row)
{
    return table->is_skewed ? shardplan_limited_row(row, table->rows, table->new_rows)
                            : scale(row, table->rows, table->new_rows);
}

static bool adds_up(const json_t *sizes, int64_t rows)
{
    int64_t sum = 0, size;
    for (size_t i = 0; i < json_array_size(sizes); i++) {
        if (!sp_json_whole(json_array_get(sizes, i), &size) || size < 0)
            return false;
        sum = sp_add(sum, size);
    }
    return sum == rows;
}

static bool shrink_row_sizes(json_t *entry, const shrinking *table)
{
    const json_t *sharding = json_object_get(entry, "sharding");
    const json_t *sizes = json_object_get(sharding, "sizes");
    if (sp_find_choice(&sp_shardings, json_object_get(sharding, "type")) != SHARDPLAN_ROW_WISE ||
        !adds_up(sizes, table->rows))
        return true;
    json_t *scaled = json_array();
    bool ok = true;
    int64_t start = 0, size = 0;
    for (size_t i = 0; ok && i < json_array_size(sizes); i++, start += size) {
        sp_json_whole(json_array_get(sizes, i), &size);
        ok =
            sp_append(scaled, json_integer(move_row(table, start + size) - move_row(table, start)));
    }
    return sp_set(sp_edit_member(entry, "sharding", json_object), "sizes", sp_keep_if(ok, scaled));
}

/* As groups, since Zipf over fewer rows would give the bands other shares. */
static size_t list_groups(const sp_id_profile *profile, int64_t groups[][SP_GROUP_FIELDS])
{
    size_t count = profile->given.group_count;
    for (size_t i = 0; i < count * SP_GROUP_FIELDS; i++)
        groups[i / SP_GROUP_FIELDS][i % SP_GROUP_FIELDS] = profile->given.groups[i];
    const size_t last = profile->knot_count - 1, stride = last / SP_MAX_ID_GROUPS + 1;
    for (size_t k = 0; profile->given.group_count == 0 && k < last; k += stride, count++) {
        const size_t end = SP_MIN(k + stride, last);
        groups[count][SP_GROUP_FIRST_ROW] = profile->knots[k];
        groups[count][SP_GROUP_ROW_COUNT] = groups[count][SP_GROUP_ID_COUNT] =
            profile->knots[end] - profile->knots[k];
        groups[count][SP_GROUP_DRAWS] =
            1 + (int64_t)(ZIPF_DRAWS * (profile->below[end] - profile->below[k]));
    }
    return count;
}

static bool shrink_id_profile(json_t *entry, const shrinking *table, const sp_id_profile *profile)
{
    int64_t groups[SP_MAX_ID_GROUPS][SP_GROUP_FIELDS] = {{0}};
    const shardplan_id_profile shrunk = {.group_count = list_groups(profile, groups),
                                         .groups = (const int64_t *)groups};
    for (size_t g = 0; g < shrunk.group_count; g++) {
        int64_t *group = groups[g];
        const int64_t last =
            move_row(table, group[SP_GROUP_FIRST_ROW] + group[SP_GROUP_ROW_COUNT] - 1);
        group[SP_GROUP_FIRST_ROW] = move_row(table, group[SP_GROUP_FIRST_ROW]);
        group[SP_GROUP_ROW_COUNT] = last + 1 - group[SP_GROUP_FIRST_ROW];
        group[SP_GROUP_ID_COUNT] = SP_MIN(group[SP_GROUP_ID_COUNT], group[SP_GROUP_ROW_COUNT]);
    }
    return sp_set_id_profile(entry, &shrunk);
}

static bool shrink_table(json_t *entry, int64_t rows, int64_t new_rows)
{
    sp_faults unreported = {0};
    const sp_node node = {.value = entry, .faults = &unreported},
                  profile = sp_member(&node, "id_profile");
    sp_table read = {.rows = rows};
    sp_read_id_profile(&profile, &read);
    const char *ids = json_string_value(json_object_get(entry, "ids"));
    const bool are_raw = ids && strcasecmp(ids, shardplan_id_kind_name(SHARDPLAN_IDS_ROWS)) != 0;
    const shrinking table = {rows, new_rows, read.id_profile && !are_raw};
    bool ok = !unreported.out_of_memory &&
              sp_set(entry, "num_embeddings", json_integer(new_rows)) &&
              shrink_row_sizes(entry, &table) &&
              (!read.id_profile || (are_raw && read.id_profile->given.group_count == 0) ||
               shrink_id_profile(entry, &table, read.id_profile));
    int64_t padding;
    if (!are_raw && sp_json_whole(json_object_get(entry, "padding_idx"), &padding) &&
        padding >= -rows && padding < rows)
        ok &= sp_set(entry, "padding_idx",
                     json_integer(SP_MAX(-new_rows, SP_MIN(padding, new_rows - 1))));
    (void)json_object_del(entry, "shards");
    sp_id_profile_destroy(read.id_profile);
    return ok;
}

shardplan_status shardplan_builder_limit_rows(shardplan_builder *builder, int64_t max_rows)
{
    if (max_rows < 1)
        return sp_fail(&builder->faults, SHARDPLAN_INVALID,
                       "shardplan_builder_limit_rows: max_rows is %" PRId64 "; allowed: 1 or more",
                       max_rows);
    const size_t count = json_array_size(json_object_get(builder->document, "tables"));
    bool ok = true;
    for (size_t t = 0; ok && t < count; t++) {
        const json_t *table = json_array_get(json_object_get(builder->document, "tables"), t);
        int64_t rows;
        if (sp_json_whole(json_object_get(table, "num_embeddings"), &rows) && rows > max_rows &&
            rows <= SP_MAX_ROWS)
            ok = shrink_table(sp_edit_table(&builder->document, t), rows, max_rows);
    }
    return sp_builder_status(builder, ok);
}
