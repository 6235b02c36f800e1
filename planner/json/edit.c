#include "planner/json/edit.h"

static size_t entry_count(const json_t *container)
{
    return json_object_size(container) + json_array_size(container);
}

/* A new reference to `container` if nothing else holds it, and else to a shallow copy. */
static json_t *unshared(json_t *container)
{
    if (!container || __atomic_load_n(&container->refcount, __ATOMIC_ACQUIRE) == 1)
        return json_incref(container);
    /* json_copy() leaves out the entries for which it has no memory. */
    json_t *copy = json_copy(container);
    return sp_keep_if(entry_count(copy) == entry_count(container), copy);
}

json_t *sp_edit_root(json_t **document)
{
    json_t *root = unshared(*document);
    if (root) {
        json_decref(*document);
        *document = root;
    }
    return root;
}

json_t *sp_edit_member(json_t *object, const char *key, json_t *(*make)(void))
{
    json_t *old = json_object_get(object, key);
    json_t *member = old && !json_is_null(old) ? unshared(old) : make();
    return sp_set(object, key, member) ? member : NULL;
}

json_t *sp_edit_table(json_t **document, size_t table)
{
    json_t *tables = sp_edit_member(sp_edit_root(document), "tables", json_array);
    json_t *entry = unshared(json_array_get(tables, table));
    return json_array_set_new(tables, table, entry) == 0 ? entry : NULL;
}

json_t *sp_choice_json(const sp_choices *choices, int value)
{
    const char *name = sp_choice_of(choices, value).name;
    return name ? json_string(name) : json_integer(value);
}

const char *sp_places_key(shardplan_sharding type)
{
    static const char *const keys[] = {
        [SHARDPLAN_TABLE_WISE] = "rank",           [SHARDPLAN_ROW_WISE] = "ranks",
        [SHARDPLAN_COLUMN_WISE] = "ranks",         [SHARDPLAN_GRID] = "host_indexes",
        [SHARDPLAN_TABLE_ROW_WISE] = "host_index", [SHARDPLAN_TABLE_COLUMN_WISE] = "host_index",
    };
    return keys[type];
}

bool sp_has_one_place(shardplan_sharding type)
{
    return type == SHARDPLAN_TABLE_WISE || type == SHARDPLAN_TABLE_ROW_WISE ||
           type == SHARDPLAN_TABLE_COLUMN_WISE;
}

json_t *sp_numbers_json(const int *narrow, const int64_t *wide, size_t count)
{
    json_t *list = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = sp_append(list, json_integer(narrow ? narrow[i] : wide[i]));
    return sp_keep_if(ok, list);
}

static json_t *directive_json(const sp_directive *directive)
{
    json_t *object = json_object();
    bool ok = sp_set(object, "type", sp_choice_json(&sp_shardings, (int)directive->type));
    if (directive->places)
        ok &= sp_set(object, sp_places_key(directive->type),
                     sp_has_one_place(directive->type)
                         ? json_integer(directive->places[0])
                         : sp_numbers_json(directive->places, NULL, directive->count));
    if (directive->sizes)
        ok &= sp_set(object, "sizes", sp_numbers_json(NULL, directive->sizes, directive->count));
    return sp_keep_if(ok, object);
}

bool sp_set_directive(json_t *table, const sp_directive *directive)
{
    json_t *description = json_object_get(json_object_get(table, "sharding"), "description");
    json_t *sharding = directive_json(directive);
    const bool ok = !description || sp_set(sharding, "description", json_incref(description));
    (void)json_object_del(table, "shards");
    return sp_set(table, "sharding", sp_keep_if(ok, sharding));
}
