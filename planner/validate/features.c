/* The names of features. One that several tables list stands for <feature>@<table> in each. */
#include "planner/validate/validate.h"

#include "base/alloc.h"
#include "base/json/write.h"

#include <string.h>

/* `readers` maps a name to the last table that has it: its index, or -1 - that if it is not the
 * first. */
static size_t last_reader(const json_t *entry)
{
    const json_int_t value = json_integer_value(entry);
    return (size_t)(value < 0 ? -1 - value : value);
}

static bool claim(const sp_node *node, const char *name, size_t table, json_t *readers)
{
    const sp_node *document = node;
    while (document->parent)
        document = document->parent;
    const json_t *other = json_object_get(readers, name);
    const json_int_t index = (json_int_t)table;
    if (strcmp(name, "dense") == 0 && sp_member(document, "dense").value)
        sp_refuse(node, "another feature name, as the dense layers have the tensors dense.grad and "
                        "dense.output");
    else if (other && last_reader(other) == table)
        sp_refuse(node, "a feature name that is unique in its table");
    else
        return sp_allocated(node->faults,
                            sp_set(readers, name, json_integer(other ? -1 - index : index)));
    return false;
}

void sp_read_table_names(const sp_node *table, shardplan_plan *plan, json_t *readers)
{
    sp_table *own = &plan->tables[table->index];
    const sp_node name = sp_member(table, "name"), list = sp_member(table, "feature_names");
    const char **plain_names = &plan->plain_names[own->first_feature];
    const bool is_named = sp_read_own_name(&name, plan, (int64_t)table->index, &own->name);
    if (!list.value && is_named && claim(&name, own->name, table->index, readers))
        plain_names[0] = own->name;
    const size_t count = list.value ? sp_read_list(&list, "names") : 0;
    for (size_t f = 0; f < count; f++) {
        const sp_node entry = sp_element(&list, f);
        const char *plain;
        if (sp_read_name(&entry, &plain) && claim(&entry, plain, table->index, readers))
            plain_names[f] = plain;
    }
}

static void refuse_clash(const sp_node *tables, const shardplan_plan *plan, size_t feature,
                         const json_t *joined, size_t other)
{
    const size_t t = plan->feature_tables[feature];
    const sp_node table = sp_element(tables, t), list = sp_member(&table, "feature_names");
    const sp_node node = list.value ? sp_element(&list, feature - plan->tables[t].first_feature)
                                    : sp_member(&table, "name");
    sp_text name = {0};
    sp_put_scalar(&name, joined, SP_SHOWN_BYTES);
    if (sp_allocated(tables->faults, !name.failed))
        sp_refuse(&node,
                  "another name: several tables have this feature, so here it stands for %s, which "
                  "must be unique, and tables[%zu] has that too",
                  name.data, other);
    free(name.data);
}

void sp_name_features(const sp_node *tables, shardplan_plan *plan, json_t *readers)
{
    plan->joined_names = json_array();
    sp_allocated(tables->faults, plan->joined_names);
    for (size_t f = 0; f < plan->feature_count && !tables->faults->out_of_memory; f++) {
        const size_t t = plan->feature_tables[f];
        const char *plain = plan->feature_names[f] = plan->plain_names[f];
        /* A table whose name is taken has its fault already. */
        const char *table = plan->tables[t].name;
        if (!plain || json_integer_value(json_object_get(readers, plain)) >= 0 || !table ||
            shardplan_plan_find_table(plan, table) != (int64_t)t)
            continue;
        json_t *joined = json_sprintf("%s@%s", plain, table);
        if (!sp_allocated(tables->faults, sp_append(plan->joined_names, joined)))
            return;
        plan->feature_names[f] = json_string_value(joined);
        const json_t *other = json_object_get(readers, plan->feature_names[f]);
        if (other)
            refuse_clash(tables, plan, f, joined, last_reader(other));
        else
            sp_allocated(tables->faults,
                         sp_set(readers, plan->feature_names[f], json_integer((json_int_t)t)));
    }
}
