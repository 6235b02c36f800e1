#include "base/alloc.h"
#include "base/random.h"
#include "base/sized.h"
#include "planner/builder.h"
#include "planner/json/write.h"
#include "planner/profile/groups.h"

#include <shardplan/profile.h>

#include <inttypes.h>
#include <math.h>

enum { IDS_PER_TABLE = 1 << 20, IDS_IN_ALL = 1 << 25 };
/* Many tables get fewer groups each, to stay within a plan file's limit on values. */
enum { GROUPS_PER_TABLE = 112, GROUPS_IN_ALL = 1 << 20 };

typedef struct {
    int64_t ids, bags;
    bool weighted;
} feature_totals;

struct shardplan_profiler {
    shardplan_plan *plan;
    sp_id_sample *samples; /* by table */
    feature_totals *features;
};

shardplan_status shardplan_profiler_create(const shardplan_plan *plan, shardplan_profiler **out,
                                           shardplan_error **error)
{
    shardplan_profiler *profiler = SP_NEW(shardplan_profiler, 1);
    if (profiler) {
        shardplan_plan_copy(plan, &profiler->plan, NULL); /* which cannot fail */
        profiler->samples = SP_NEW(sp_id_sample, plan->table_count);
        profiler->features = SP_NEW(feature_totals, plan->feature_count);
    }
    *out = profiler && profiler->samples && profiler->features ? profiler : NULL;
    if (!*out) {
        shardplan_profiler_destroy(profiler);
        return sp_out_of_memory(error, "the profiler");
    }
    for (size_t t = 0; t < plan->table_count; t++)
        profiler->samples[t].most = SP_MIN(IDS_PER_TABLE, IDS_IN_ALL / plan->table_count);
    return SHARDPLAN_OK;
}

void shardplan_profiler_destroy(shardplan_profiler *profiler)
{
    if (!profiler)
        return;
    for (size_t t = 0; profiler->samples && t < profiler->plan->table_count; t++)
        sp_sample_destroy(&profiler->samples[t]);
    free(profiler->samples);
    free(profiler->features);
    shardplan_plan_destroy(profiler->plan);
    free(profiler);
}

static shardplan_status check_batch(const shardplan_plan *plan, const shardplan_id_batch *batch,
                                    shardplan_error **error)
{
    if (batch->feature >= plan->feature_count)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_id_batch: feature is %zu, but the plan has %zu features",
                       batch->feature, plan->feature_count);
    const char *name = plan->feature_names[batch->feature];
    const sp_table *table = &plan->tables[plan->feature_tables[batch->feature]];
    if (batch->id_count < 0 || batch->bags < 0 || (!batch->ids && batch->id_count > 0))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "feature \"%s\": id_count is %" PRId64 " and bags is %" PRId64
                       "; allowed: 0 or more, with an array of that many ids",
                       name, batch->id_count, batch->bags);
    if (batch->weighted && table->pooling != SHARDPLAN_POOL_SUM)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "feature \"%s\": per-id weights go only with pooling sum, not %s", name,
                       shardplan_pooling_name(table->pooling));
    for (int64_t i = 0; table->ids == SHARDPLAN_IDS_ROWS && i < batch->id_count; i++) {
        if (batch->ids[i] < 0 || batch->ids[i] >= table->rows)
            return sp_fail(
                error, SHARDPLAN_INVALID,
                "feature \"%s\": ids[%" PRId64 "] is %" PRId64 "; allowed: 0 to %" PRId64, name,
                sp_add(SP_MAX(batch->first_id, 0), i), batch->ids[i], table->rows - 1);
    }
    return SHARDPLAN_OK;
}

shardplan_status shardplan_profiler_add(shardplan_profiler *profiler,
                                        const shardplan_id_batch *batch, shardplan_error **error)
{
    shardplan_id_batch given;
    shardplan_status status =
        sp_read_sized(&given, sizeof given, batch, "shardplan_id_batch", error);
    if (status == SHARDPLAN_OK)
        status = check_batch(profiler->plan, &given, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_id_sample *sample = &profiler->samples[profiler->plan->feature_tables[given.feature]];
    if (!sp_sample_ids(sample, (const uint64_t *)given.ids, (size_t)given.id_count))
        return sp_out_of_memory(error, "a sample of ids");
    feature_totals *totals = &profiler->features[given.feature];
    totals->ids = sp_add(totals->ids, given.id_count);
    totals->bags = sp_add(totals->bags, given.bags);
    totals->weighted |= given.weighted;
    return SHARDPLAN_OK;
}

/* To four digits or more, and exact where it is whole. */
static json_t *factor_json(const shardplan_profiler *profiler, size_t feature)
{
    const feature_totals *totals = &profiler->features[feature];
    if (totals->bags == 0)
        return json_real(profiler->plan->pooling_factors[feature]);
    const double factor = (double)totals->ids / (double)totals->bags;
    double scale = 1;
    while (factor > 0 && factor * scale < 1000)
        scale *= 10;
    return json_real(round(factor * scale) / scale);
}

static bool set_features(const shardplan_profiler *profiler, const sp_table *table, json_t *entry)
{
    const size_t first = table->first_feature, count = table->feature_count;
    json_t *factors = count == 1 ? factor_json(profiler, first) : json_array();
    bool ok = true, weighted = false;
    for (size_t f = first; f < first + count; f++) {
        weighted |= profiler->features[f].weighted;
        ok = ok && (count == 1 || sp_append(factors, factor_json(profiler, f)));
    }
    return sp_set(entry, "pooling_factor", sp_keep_if(ok, factors)) &&
           (!weighted || sp_set(entry, "weighted", json_true()));
}

static int by_id(const void *left, const void *right)
{
    const sp_id_count *a = left, *b = right;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    return (a->draws > b->draws) - (a->draws < b->draws);
}

/* Turns raw ids into their slots, in order, and gives how many entries are left. Padding has no
 * slot, but travels with the last band. Ids that collide in a hashed table are one row. */
static size_t find_slots(const sp_table *table, sp_id_count *counts, size_t count)
{
    for (sp_id_count *entry = counts; entry < counts + count; entry++)
        entry->id = (uint64_t)(table->has_padding && (int64_t)entry->id == table->padding_id
                                   ? table->rows - 1
                                   : sp_slot_of(sp_mix(entry->id), table->rows));
    qsort(counts, count, sizeof *counts, by_id);
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        if (left > 0 && counts[i].id == counts[left - 1].id && !sp_is_dynamic(table))
            counts[left - 1].draws += counts[i].draws;
        else
            counts[left++] = counts[i];
    }
    return left;
}

static bool set_id_profile(const shardplan_profiler *profiler, size_t table, json_t *entry)
{
    const shardplan_plan *plan = profiler->plan;
    const sp_id_sample *sample = &profiler->samples[table];
    if (sample->count == 0)
        return true;
    const size_t most =
        SP_MAX(SP_MIN(GROUPS_PER_TABLE, GROUPS_IN_ALL / plan->table_count), SP_FEWEST_GROUPS);
    int64_t groups[GROUPS_PER_TABLE][SP_GROUP_FIELDS];
    size_t count;
    sp_id_count *counts = sp_count_ids(sample, &count);
    if (!counts)
        return false;
    const sp_table *own = &plan->tables[table];
    const bool are_raw = own->ids != SHARDPLAN_IDS_ROWS;
    const int64_t distinct = sp_estimate_distinct(sample, count);
    if (are_raw)
        count = find_slots(own, counts, count);
    const shardplan_id_profile profile = {
        .distinct_ids = are_raw ? distinct : SP_MIN(distinct, own->rows),
        .group_count = sp_group_ids(counts, count, own->rows, most, groups),
        .groups = (const int64_t *)groups};
    free(counts);
    return profile.group_count > 0 && sp_set_id_profile(entry, &profile);
}

/* NULL when out of memory. */
static json_t *profiled_document(const shardplan_profiler *profiler)
{
    const shardplan_plan *plan = profiler->plan;
    json_t *document = json_incref(plan->given);
    bool ok = true;
    for (size_t t = 0; ok && t < plan->table_count; t++) {
        json_t *entry = sp_edit_table(&document, t);
        ok = entry && set_features(profiler, &plan->tables[t], entry) &&
             set_id_profile(profiler, t, entry);
        if (plan->tables[t].was_auto) /* it may now lie elsewhere */
            (void)json_object_del(entry, "shards");
    }
    return sp_keep_if(ok, document);
}

shardplan_status shardplan_builder_from_profiler(const shardplan_profiler *profiler,
                                                 shardplan_builder **out, shardplan_error **error)
{
    const shardplan_plan *plan = profiler->plan;
    return sp_builder_of(profiled_document(profiler), plan->source, plan->folder_length, out,
                         error);
}

shardplan_status shardplan_profiler_to_json(const shardplan_profiler *profiler, char **text,
                                            shardplan_error **error)
{
    return sp_document_to_text(profiler->plan, profiled_document(profiler), false, text, error);
}

shardplan_status shardplan_profiler_save(const shardplan_profiler *profiler, const char *path,
                                         shardplan_error **error)
{
    return sp_save_document(profiler->plan, profiled_document(profiler), false, path, error);
}
