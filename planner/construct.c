/* From a builder to a plan: validate, place the auto tables, and check memory. */
#include "base/alloc.h"
#include "planner/builder.h"
#include "planner/cost/fit.h"
#include "planner/cost/hardware.h"
#include "planner/search/search.h"
#include "planner/validate/validate.h"

#include <string.h>

static bool has_auto_tables(const shardplan_plan *plan)
{
    for (size_t t = 0; t < plan->table_count; t++) {
        if (plan->tables[t].directive.type == SHARDPLAN_AUTO)
            return true;
    }
    return false;
}

static shardplan_status place_tables(const shardplan_builder *builder, shardplan_plan *plan,
                                     shardplan_error **error)
{
    sp_search_terms terms = {.previous = builder->previous,
                             .allow_overflow = builder->allow_overflow};
    const shardplan_status status = sp_load_hardware(plan, &terms.hardware, error);
    return status == SHARDPLAN_OK ? sp_place_auto_tables(plan, &terms, error) : status;
}

/* What validation had to leave until the auto tables had their grids. */
static shardplan_status check_placed_tables(const sp_node *document, const shardplan_plan *plan)
{
    const sp_node tables = sp_member(document, "tables");
    int64_t shards = 0;
    for (size_t t = 0; t < plan->table_count; t++) {
        const sp_node table = sp_element(&tables, t);
        if (plan->tables[t].was_auto)
            sp_check_shards(&table, &plan->tables[t].grid);
        shards += sp_grid_shard_count(&plan->tables[t].grid);
    }
    sp_check_shard_count(&tables, shards);
    return sp_finish_faults(document->faults);
}

/* Makes the document that of the resolved plan. */
static bool pin_tables(shardplan_plan *plan)
{
    for (size_t t = 0; t < plan->table_count; t++) {
        const json_t *entry = json_array_get(json_object_get(plan->document, "tables"), t);
        if (!plan->tables[t].was_auto && !json_object_get(entry, "shards"))
            continue;
        json_t *table = sp_edit_table(&plan->document, t);
        if (!table ||
            (plan->tables[t].was_auto && !sp_set_directive(table, &plan->tables[t].directive)))
            return false;
        (void)json_object_del(table, "shards");
    }
    return true;
}

static shardplan_status check_memory(shardplan_plan *plan, bool allow_overflow,
                                     shardplan_error **error)
{
    plan->memory = SP_NEW(sp_memory, plan->world_size);
    if (!plan->memory || !sp_plan_memory(plan, plan->memory))
        return sp_out_of_memory(error, "the plan");
    return sp_check_fit(plan, !allow_overflow, error);
}

static shardplan_status fill_plan(const shardplan_builder *builder, shardplan_plan *plan,
                                  shardplan_error **error)
{
    sp_faults faults = {.source = plan->source, .error = error};
    const sp_node document = {.value = builder->document, .faults = &faults};
    if (builder->faults) {
        sp_add_faults(error, shardplan_error_status(builder->faults),
                      shardplan_error_message(builder->faults));
        faults.count = shardplan_error_count(builder->faults);
    }
    sp_read_plan(&document, plan);
    shardplan_status status = sp_finish_faults(&faults);
    if (status != SHARDPLAN_OK) {
        /* The sound tables alone may be too much for a rank, and that is a fault as well. */
        if (status == SHARDPLAN_INVALID && plan->local_size > 0)
            (void)check_memory(plan, builder->allow_overflow, error);
        return status;
    }
    status = has_auto_tables(plan) ? place_tables(builder, plan, error)
                                   : sp_check_hardware_name(plan, error);
    if (status == SHARDPLAN_OK)
        status = check_placed_tables(&document, plan);
    if (status == SHARDPLAN_OK)
        status = check_memory(plan, builder->allow_overflow, error);
    if (status == SHARDPLAN_OK && !pin_tables(plan))
        status = sp_out_of_memory(error, "the plan");
    return status;
}

shardplan_status shardplan_construct_plan(const shardplan_builder *builder, shardplan_plan **out,
                                          shardplan_error **error)
{
    *out = NULL;
    shardplan_plan *plan = builder->out_of_memory ? NULL : SP_NEW(shardplan_plan, 1);
    if (!plan)
        return sp_out_of_memory(error, "the plan");
    plan->references = 1;
    plan->folder_length = builder->folder_length;
    plan->document = json_incref(builder->document);
    plan->given = json_incref(builder->document);
    if (builder->source)
        plan->source = sp_duplicate(builder->source, strlen(builder->source) + 1, 1);
    const shardplan_status status = builder->source && !plan->source
                                        ? sp_out_of_memory(error, "the plan")
                                        : fill_plan(builder, plan, error);
    if (status == SHARDPLAN_OK)
        *out = plan;
    else
        shardplan_plan_destroy(plan);
    return status;
}

shardplan_status shardplan_plan_load(const char *path, shardplan_plan **out,
                                     shardplan_error **error)
{
    shardplan_builder *builder;
    *out = NULL;
    shardplan_status status = shardplan_builder_from_file(path, &builder, error);
    if (status == SHARDPLAN_OK)
        status = shardplan_construct_plan(builder, out, error);
    shardplan_builder_destroy(builder);
    return status;
}
