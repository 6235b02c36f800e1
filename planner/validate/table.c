#include "planner/validate/validate.h"

#include "base/alloc.h"
#include "base/json/write.h"
#include "planner/plan/memory.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static size_t count_features(const json_t *table)
{
    return SP_MAX(json_array_size(json_object_get(table, "feature_names")), 1);
}

static void read_pooling_factors(const sp_node *node, size_t count, double *factors)
{
    if (!json_is_array(node->value)) {
        double factor = 1;
        if (node->value)
            sp_read_real(node, &sp_not_negative, &factor);
        for (size_t f = 0; f < count; f++)
            factors[f] = factor;
        return;
    }
    if (json_array_size(node->value) != count)
        sp_refuse(node, "one number, or a list with one for each of the table's %zu features",
                  count);
    for (size_t f = 0; f < SP_MIN(count, json_array_size(node->value)); f++) {
        const sp_node entry = sp_element(node, f);
        sp_read_real(&entry, &sp_not_negative, &factors[f]);
    }
}

static void read_storage(const sp_node *node, const shardplan_plan *plan, sp_table *table)
{
    const sp_node optimizer = sp_member(node, "optimizer");
    sp_read_scalars(node, sp_table_keys, SP_READ_EARLY, SP_ALL, table);
    table->optimizer = plan->optimizer;
    table->frozen = sp_is_none(optimizer.value);
    if (optimizer.value)
        sp_read_optimizer(&optimizer, &table->optimizer);
    if (sp_memory_total(sp_storage_memory(table->dtype, table->optimizer.type, table->rows,
                                          table->columns)) == SP_TOO_LARGE)
        sp_fault_at(node,
                    "is too large: the weights and state of %" PRId64 " x %" PRId64
                    " pass the limit of 2^63 bytes",
                    table->rows, table->columns);
}

static void read_init(const sp_node *node, sp_table *table)
{
    const sp_row_format *format = &sp_row_formats[table->dtype];
    const sp_interval held = {-format->largest, format->largest, .words = format->range};
    table->init_max = sqrt(1 / (double)SP_MAX(table->rows, 1));
    table->init_min = -table->init_max;
    if (!node->value || !sp_read_object(node, sp_init_keys))
        return;
    const sp_node min = sp_member(node, "min"), max = sp_member(node, "max");
    const bool has_min = sp_read_real(&min, &held, &table->init_min);
    if (!sp_read_real(&max, &held, &table->init_max) || !has_min)
        return;
    if (table->init_max < table->init_min)
        sp_refuse(&max, "a number no less than min, which is %g", table->init_min);
    else if (table->init_max - table->init_min > FLT_MAX)
        sp_refuse(&max, "a number at most %g above min, which is %g", FLT_MAX, table->init_min);
}

static void read_ids(const sp_node *node, sp_table *table)
{
    const sp_node kind = sp_member(node, "ids");
    if (kind.value && sp_find_choice(&sp_id_kinds, kind.value) < 0)
        return; /* that fault has been reported, and would only cause more */
    const sp_node padding = sp_member(node, "padding_idx"),
                  expiry = sp_member(node, "expire_after");
    const int64_t rows = table->rows > 0 ? table->rows : SP_MAX_ROWS;
    const bool are_raw = table->ids != SHARDPLAN_IDS_ROWS;
    table->has_padding =
        padding.value && sp_read_whole(&padding, are_raw ? INT64_MIN : -rows,
                                       are_raw ? INT64_MAX : rows - 1, &table->padding_id);
    if (!are_raw && table->padding_id < 0)
        table->padding_id += rows;
    if (table->expire_after > 0 && !sp_is_dynamic(table))
        sp_refuse(&expiry, "only with \"ids\": \"dynamic\", not \"%s\"",
                  shardplan_id_kind_name(table->ids));
}

static void check_quantized(const sp_node *node, const sp_table *table)
{
    const sp_node dtype = sp_member(node, "dtype"), max_norm = sp_member(node, "max_norm");
    const char *name = shardplan_dtype_name(table->dtype);
    if (table->optimizer.type != SHARDPLAN_NO_OPTIMIZER)
        sp_fault_at(&dtype,
                    "is %s, whose rows cannot be trained, but the table has the optimizer %s; give "
                    "it \"optimizer\": \"none\", or fp32, fp16 or bf16",
                    name, shardplan_optimizer_name(table->optimizer.type));
    if (table->max_norm > 0)
        sp_refuse(&max_norm, "only with fp32, fp16 or bf16, as %s rows cannot be changed", name);
}

static void estimate_repeats(shardplan_plan *plan, const sp_table *table)
{
    /* From fewer draws, the margins for error would outweigh all that the distinct route saves. */
    const bool is_known = table->id_profile && table->id_profile->draws >= 1000;
    const sp_band whole = sp_typical_band(table, 1);
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        const double ids = (double)plan->batch_size * plan->pooling_factors[f];
        plan->distinct_parts[f] =
            is_known && ids >= 1 ? sp_distinct_ids(table, &whole, ids) / ids : 1;
    }
}

static void read_table(const sp_node *node, shardplan_plan *plan, json_t *readers)
{
    sp_table *table = &plan->tables[node->index];
    if (!sp_read_object(node, sp_table_keys))
        return;
    const sp_node factors = sp_member(node, "pooling_factor"), init = sp_member(node, "init");
    const sp_node sharding = sp_member(node, "sharding"), weighted = sp_member(node, "weighted");
    const sp_node profile = sp_member(node, "id_profile");
    table->description = json_string_value(sp_member(node, "description").value);
    sp_read_table_names(node, plan, readers);
    read_storage(node, plan, table);
    sp_read_scalars(node, sp_table_keys, SP_READ_LATE, SP_ALL, table);
    if (table->weighted && table->pooling != SHARDPLAN_POOL_SUM)
        sp_refuse(&weighted, "false, as per-id weights go only with pooling sum, not %s",
                  shardplan_pooling_name(table->pooling));
    read_pooling_factors(&factors, table->feature_count,
                         &plan->pooling_factors[table->first_feature]);
    read_ids(node, table);
    if (sp_is_quantized(table->dtype))
        check_quantized(node, table);
    sp_read_id_profile(&profile, table);
    if (table->rows > 0)
        estimate_repeats(plan, table);
    read_init(&init, table);
    if (sharding.value)
        sp_read_directive(&sharding, plan, table);
}

static bool allocate_tables(const json_t *list, shardplan_plan *plan)
{
    const size_t count = json_array_size(list);
    for (size_t t = 0; t < count; t++)
        plan->feature_count += count_features(json_array_get(list, t));
    plan->tables = SP_NEW(sp_table, count);
    plan->feature_names = SP_NEW(const char *, plan->feature_count);
    plan->plain_names = SP_NEW(const char *, plan->feature_count);
    plan->feature_tables = SP_NEW(size_t, plan->feature_count);
    plan->pooling_factors = SP_NEW(double, plan->feature_count);
    plan->distinct_parts = SP_NEW(double, plan->feature_count);
    if (!plan->tables || !plan->feature_names || !plan->plain_names || !plan->feature_tables ||
        !plan->pooling_factors || !plan->distinct_parts)
        return false;
    plan->table_count = count;
    for (size_t t = 0, feature = 0; t < count; t++) {
        plan->tables[t].first_feature = feature;
        plan->tables[t].feature_count = count_features(json_array_get(list, t));
        for (size_t f = 0; f < plan->tables[t].feature_count; f++)
            plan->feature_tables[feature++] = t;
    }
    return true;
}

static void make_grids(const sp_node *list, shardplan_plan *plan)
{
    for (size_t t = 0; t < plan->table_count; t++) {
        sp_table *table = &plan->tables[t];
        const sp_shard_space space = {table->rows, table->columns, plan->world_size,
                                      plan->local_size};
        if (table->directive.type == SHARDPLAN_AUTO)
            continue;
        if (!sp_allocated(list->faults, sp_shard_table(&table->directive, &space, &table->grid)))
            return;
        const sp_node node = sp_element(list, t);
        sp_check_shards(&node, &table->grid);
    }
}

void sp_read_tables(const sp_node *list, shardplan_plan *plan)
{
    const size_t count = sp_read_list(list, "tables, unless the plan has \"dense\"");
    if (count > SP_MAX_TABLES)
        sp_refuse(list, "at most %d tables", SP_MAX_TABLES);
    if (count == 0 || count > SP_MAX_TABLES)
        return;
    json_t *readers = json_object();
    sp_allocated(list->faults, readers && allocate_tables(list->value, plan));
    const sp_shard_space space = {.world_size = plan->world_size, .local_size = plan->local_size};
    int64_t shards = 0;
    for (size_t t = 0; t < count && !list->faults->out_of_memory; t++) {
        const sp_node node = sp_element(list, t);
        const size_t earlier_faults = list->faults->count;
        read_table(&node, plan, readers);
        if (list->faults->count > earlier_faults)
            plan->tables[t].directive.type = SHARDPLAN_AUTO; /* so that it gets no grid */
        const sp_directive *directive = &plan->tables[t].directive;
        shards = sp_add(shards,
                        directive->type == SHARDPLAN_AUTO ? 1 : sp_count_shards(directive, &space));
    }
    if (!list->faults->out_of_memory)
        sp_name_features(list, plan, readers);
    json_decref(readers);
    if (plan->local_size > 0 && sp_check_shard_count(list, shards))
        make_grids(list, plan);
}
