/* A plan's life after construction. */
#include "planner/plan/plan.h"

#include "base/alloc.h"
#include "base/json/write.h"

#include <string.h>

shardplan_status shardplan_plan_copy(const shardplan_plan *plan, shardplan_plan **out,
                                     shardplan_error **error)
{
    (void)error;
    *out = (shardplan_plan *)plan;
    __atomic_add_fetch(&(*out)->references, 1, __ATOMIC_RELAXED);
    return SHARDPLAN_OK;
}

void shardplan_plan_destroy(shardplan_plan *plan)
{
    if (!plan || __atomic_sub_fetch(&plan->references, 1, __ATOMIC_ACQ_REL) > 0)
        return;
    for (size_t t = 0; t < plan->table_count; t++) {
        free(plan->tables[t].directive.places);
        free(plan->tables[t].directive.sizes);
        sp_id_profile_destroy(plan->tables[t].id_profile);
        sp_grid_destroy(&plan->tables[t].grid);
    }
    free(plan->tables);
    free((void *)plan->feature_names);
    free((void *)plan->plain_names);
    free(plan->feature_tables);
    free(plan->pooling_factors);
    free(plan->distinct_parts);
    free(plan->dense.layers);
    free(plan->memory_limits);
    free(plan->memory);
    free(plan->source);
    free(plan->refusal);
    json_decref(plan->document);
    json_decref(plan->given);
    json_decref(plan->names);
    json_decref(plan->joined_names);
    free(plan);
}

void sp_put_table_name(sp_text *out, const sp_table *table)
{
    sp_put_quoted(out, table->name, strlen(table->name), SP_SHOWN_BYTES);
}
