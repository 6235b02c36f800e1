/* The builder's calls that change tables which it already has. */
#include "planner/builder.h"

/* Catches up with the tables that were added since the last look-up. */
static bool index_tables(shardplan_builder *builder)
{
    const json_t *tables = json_object_get(builder->document, "tables");
    for (; builder->indexed < json_array_size(tables); builder->indexed++) {
        const json_t *table = json_array_get(tables, builder->indexed);
        const char *name = json_string_value(json_object_get(table, "name"));
        if (name &&
            !sp_set(builder->table_indexes, name, json_integer((json_int_t)builder->indexed)))
            return false;
    }
    return true;
}

/* Gives the table's object in *out, if that is not NULL. */
static shardplan_status direct(shardplan_builder *builder, const char *name,
                               const sp_directive *directive, json_t **out)
{
    if (!index_tables(builder))
        return sp_builder_status(builder, false);
    const json_t *index = json_object_get(builder->table_indexes, name);
    if (!index)
        return sp_fail(&builder->faults, SHARDPLAN_INVALID,
                       "shardplan_%s: no table is named \"%s\"; add it before its directive",
                       shardplan_sharding_name(directive->type), name ? name : "");
    json_t *table = sp_edit_table(&builder->document, (size_t)json_integer_value(index));
    if (out)
        *out = table;
    return sp_builder_status(builder, sp_set_directive(table, directive));
}

static shardplan_status place(shardplan_builder *builder, const char *table,
                              shardplan_sharding type, size_t count, const int *places,
                              const int64_t *sizes)
{
    /* The directive is only read. */
    const sp_directive directive = {
        .type = type, .count = count, .places = (int *)places, .sizes = (int64_t *)sizes};
    return direct(builder, table, &directive, NULL);
}

shardplan_status shardplan_data_parallel(shardplan_builder *builder, const char *table)
{
    return place(builder, table, SHARDPLAN_DATA_PARALLEL, 0, NULL, NULL);
}

shardplan_status shardplan_table_wise(shardplan_builder *builder, const char *table, int rank)
{
    return place(builder, table, SHARDPLAN_TABLE_WISE, 1, &rank, NULL);
}

shardplan_status shardplan_row_wise(shardplan_builder *builder, const char *table, size_t count,
                                    const int *ranks, const int64_t *sizes)
{
    return place(builder, table, SHARDPLAN_ROW_WISE, count, ranks, sizes);
}

shardplan_status shardplan_column_wise(shardplan_builder *builder, const char *table, size_t count,
                                       const int *ranks, const int64_t *sizes)
{
    return place(builder, table, SHARDPLAN_COLUMN_WISE, count, ranks, sizes);
}

shardplan_status shardplan_table_row_wise(shardplan_builder *builder, const char *table,
                                          int host_index)
{
    return place(builder, table, SHARDPLAN_TABLE_ROW_WISE, 1, &host_index, NULL);
}

shardplan_status shardplan_table_column_wise(shardplan_builder *builder, const char *table,
                                             int host_index)
{
    return place(builder, table, SHARDPLAN_TABLE_COLUMN_WISE, 1, &host_index, NULL);
}

shardplan_status shardplan_grid(shardplan_builder *builder, const char *table, size_t count,
                                const int *host_indexes)
{
    return place(builder, table, SHARDPLAN_GRID, count, host_indexes, NULL);
}

shardplan_status shardplan_auto(shardplan_builder *builder, const char *table, size_t count,
                                const shardplan_sharding *allow)
{
    json_t *object;
    const shardplan_status status =
        direct(builder, table, &(sp_directive){.type = SHARDPLAN_AUTO}, &object);
    if (status != SHARDPLAN_OK || count == 0)
        return status;
    json_t *list = sp_edit_member(json_object_get(object, "sharding"), "allow", json_array);
    bool ok = list != NULL;
    for (size_t i = 0; ok && allow && i < count; i++)
        ok = sp_append(list, sp_choice_json(&sp_shardings, (int)allow[i]));
    return sp_builder_status(builder, ok);
}

static bool unpin_table(shardplan_builder *builder, size_t index)
{
    const json_t *entry = json_array_get(json_object_get(builder->document, "tables"), index);
    if (!json_is_object(entry))
        return true;
    const json_t *type = json_object_get(json_object_get(entry, "sharding"), "type");
    json_t *table = sp_edit_table(&builder->document, index);
    (void)json_object_del(table, "shards");
    return table && (sp_find_choice(&sp_shardings, type) == SHARDPLAN_AUTO ||
                     sp_set_directive(table, &(sp_directive){.type = SHARDPLAN_AUTO}));
}

static bool all_equal(const json_t *list)
{
    for (size_t i = 1; i < json_array_size(list); i++) {
        if (!json_equal(json_array_get(list, i), json_array_get(list, 0)))
            return false;
    }
    return json_array_size(list) > 0;
}

/* Takes over `value`. */
static bool replace(shardplan_builder *builder, const char *part, const char *key, json_t *value)
{
    return sp_set(sp_edit_member(sp_edit_root(&builder->document), part, json_object), key, value);
}

/* Values that have a fault of their own stay, to be reported. */
static bool fit_to_world_size(shardplan_builder *builder)
{
    const json_t *topology = json_object_get(builder->document, "topology");
    const json_t *mesh = json_object_get(json_object_get(builder->document, "dense"), "mesh");
    const json_t *limits = json_object_get(topology, "memory_per_rank");
    int64_t world, local, data, model;
    if (!sp_json_whole(json_object_get(topology, "world_size"), &world))
        return true;
    bool ok = true;
    if (sp_json_whole(json_object_get(topology, "local_size"), &local) && local > 0 &&
        world % local != 0)
        ok = replace(builder, "topology", "local_size", json_null());
    if (json_array_size(mesh) == 2 && sp_json_whole(json_array_get(mesh, 0), &data) &&
        sp_json_whole(json_array_get(mesh, 1), &model) && data > 0 && model > 0 &&
        sp_multiply(data, model) != world)
        ok &= replace(builder, "dense", "mesh", json_null());
    if ((int64_t)json_array_size(limits) != world && all_equal(limits))
        ok &=
            replace(builder, "topology", "memory_per_rank", json_incref(json_array_get(limits, 0)));
    return ok;
}

shardplan_status shardplan_builder_unpin(shardplan_builder *builder)
{
    const size_t count = json_array_size(json_object_get(builder->document, "tables"));
    bool ok = fit_to_world_size(builder);
    for (size_t t = 0; ok && t < count; t++)
        ok = unpin_table(builder, t);
    return sp_builder_status(builder, ok);
}
