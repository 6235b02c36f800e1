/* The table of keys, against the schema and the plan's hash. */
#include "planner/plan/keys.h"
#include "planner/plan/plan.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static json_t *schema;
static shardplan_plan *plan;

static int load_files(void **state)
{
    const char *root = getenv("SOURCE_DIR");
    char path[4096];
    (void)state;
    snprintf(path, sizeof path, "%s/plans/plan.schema.json", root ? root : ".");
    schema = json_load_file(path, 0, NULL);
    snprintf(path, sizeof path, "%s/tests/planner/version1.json", root ? root : ".");
    return !schema || shardplan_plan_load(path, &plan, NULL) != SHARDPLAN_OK;
}

static int destroy_files(void **state)
{
    (void)state;
    json_decref(schema);
    shardplan_plan_destroy(plan);
    return 0;
}

static json_t *definition(const char *name)
{
    return json_object_get(json_object_get(schema, "definitions"), name);
}

/* A keyword's first value in a schema, in the one that it refers to, or in its alternatives. */
static json_t *keyword(const json_t *within, const char *name)
{
    const char *reference = json_string_value(json_object_get(within, "$ref"));
    const json_t *alternatives = json_object_get(within, "anyOf");
    json_t *value = json_object_get(within, name);
    if (!value && reference)
        value = keyword(definition(strrchr(reference, '/') + 1), name);
    for (size_t i = 0; !value && i < json_array_size(alternatives); i++)
        value = keyword(json_array_get(alternatives, i), name);
    return value;
}

/* Whether the list has this text, or is it. */
static bool lists(const json_t *list, const char *text)
{
    bool found = json_is_string(list) && strcmp(json_string_value(list), text) == 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        found |= lists(json_array_get(list, i), text);
    return found;
}

/* The schema of an object's member, which one of the object's types may give. */
static json_t *property(const json_t *object, const char *name)
{
    const json_t *alternatives = json_object_get(object, "anyOf");
    json_t *value = json_object_get(json_object_get(object, "properties"), name);
    for (size_t i = 0; !value && i < json_array_size(alternatives); i++)
        value = property(json_array_get(alternatives, i), name);
    return value;
}

static void require(bool holds, const sp_key *key, const char *what)
{
    if (!holds)
        fail_msg("the schema and the key \"%s\" differ in %s", key->name, what);
}

static bool is_number(const json_t *value, double number)
{
    return json_is_number(value) && json_number_value(value) == number;
}

static void check_choices(const sp_key *key, const json_t *rules)
{
    const json_t *examples = keyword(rules, "examples");
    size_t count = 0;
    for (int value = 0; value < SP_MAX_CHOICES; value++) {
        const char *name = sp_choice_of(key->choices, value).name;
        require(!name || lists(examples, name), key, "their choices");
        count += name != NULL;
    }
    require(json_array_size(examples) == count, key, "the number of choices");
}

static void check_scalar(const sp_key *key, const json_t *rules)
{
    static const char *const types[] = {
        [SP_KEY_SWITCH] = "boolean", [SP_KEY_WHOLE] = "integer", [SP_KEY_CHOICE] = "string",
        [SP_KEY_REAL] = "number",    [SP_KEY_NAME] = "string",   [SP_KEY_TEXT] = "string"};
    const json_t *alternatives = keyword(rules, "anyOf"), *fallback = keyword(rules, "default");
    bool has_type = lists(keyword(rules, "type"), types[key->type]);
    for (size_t i = 0; i < json_array_size(alternatives); i++)
        has_type |= lists(keyword(json_array_get(alternatives, i), "type"), types[key->type]);
    require(has_type, key, "their type");
    if (key->type == SP_KEY_CHOICE && !key->required)
        require(lists(fallback, sp_choice_of(key->choices, (int)key->fallback).name), key,
                "their default");
    else if (key->type == SP_KEY_SWITCH)
        require(json_is_true(fallback) == (key->fallback != 0), key, "their default");
    else /* an index has -1 for none */
        require(json_number_value(fallback) == key->fallback, key, "their default");
    if (key->max > 0)
        require(is_number(keyword(rules, "minimum"), (double)key->min) &&
                    is_number(keyword(rules, "maximum"), (double)key->max),
                key, "their range");
    if (key->interval)
        require(is_number(keyword(rules, "minimum"), key->interval->min) &&
                    (is_number(keyword(rules, "maximum"), key->interval->max) ||
                     is_number(keyword(rules, "exclusiveMaximum"),
                               nextafter(key->interval->max, INFINITY))),
                key, "their range");
}

static void the_schema_has_each_key_and_no_other(void **state)
{
    const struct {
        const sp_key *keys;
        const json_t *schema;
    } objects[] = {
        {sp_plan_keys, schema},
        {sp_topology_keys, definition("topology")},
        {sp_optimizer_keys, definition("optimizer")},
        {sp_table_keys, definition("table")},
        {sp_id_profile_keys, definition("idProfile")},
        {sp_init_keys, property(definition("table"), "init")},
        {sp_sharding_keys, definition("directive")},
        {sp_shard_keys, definition("shard")},
        {sp_dense_keys, definition("dense")},
        {sp_layer_keys, definition("layer")},
    };
    (void)state;
    for (size_t o = 0; o < SP_COUNT(objects); o++) {
        const json_t *object = objects[o].schema;
        const json_t *names = keyword(keyword(object, "propertyNames"), "enum");
        size_t count = 0;
        for (const sp_key *key = objects[o].keys; key->name; key++, count++) {
            const json_t *rules = property(object, key->name);
            require(rules && (!names || lists(names, key->name)), key, "that one lacks it");
            if (key->choices && !key->only_for)
                check_choices(key, rules);
            if (key->type != SP_KEY_OTHER)
                check_scalar(key, rules);
            if (key->type != SP_KEY_OTHER && key->reading != SP_READ_APART && !key->only_for)
                require(lists(keyword(object, "required"), key->name) == key->required, key,
                        "whether it is required");
        }
        assert_int_equal(count, names ? json_array_size(names)
                                      : json_object_size(keyword(object, "properties")));
    }
}

static void each_descriptor_can_be_chosen(void **state)
{
    (void)state;
    for (int dtype = 0; dtype < sp_row_format_count; dtype++)
        assert_non_null(shardplan_dtype_name((shardplan_dtype)dtype));
    for (int type = SHARDPLAN_SGD; type < sp_optimizer_kind_count; type++)
        assert_non_null(shardplan_optimizer_name((shardplan_optimizer_type)type));
}

/* Changes a scalar, and changes it back on the next call. */
static void flip(const sp_key *key, void *object)
{
    static const char *other = "other";
    if (key->type == SP_KEY_NAME || key->type == SP_KEY_TEXT) {
        const char *text = SP_FIELD_AT(const char *, object, key->place);
        SP_FIELD_AT(const char *, object, key->place) = other;
        other = text;
    } else {
        SP_FIELD_AT(unsigned char, object, key->place) ^= 1;
    }
}

static void each_scalar_that_ranks_must_share_is_hashed(void **state)
{
    const struct {
        const sp_key *keys;
        void *object;
    } objects[] = {
        {sp_plan_keys, plan},
        {sp_topology_keys, plan},
        {sp_optimizer_keys, &plan->optimizer},
        {sp_table_keys, &plan->tables[2]},
        {sp_init_keys, &plan->tables[2]},
        {sp_optimizer_keys, &plan->tables[2].optimizer},
        {sp_dense_keys, &plan->dense},
        {sp_layer_keys, &plan->dense.layers[2]},
        {sp_layer_sharding_keys, &plan->dense.layers[2]},
    };
    (void)state;
    free(plan->memory_limits); /* as world_size counts them */
    plan->memory_limits = NULL;
    const uint64_t hash = sp_plan_hash(plan);
    for (size_t o = 0; o < SP_COUNT(objects); o++) {
        for (const sp_key *key = objects[o].keys; key->name; key++) {
            if (key->place.size == 0)
                continue;
            assert_true(key->given.size == 0 || key->given.size == key->place.size);
            flip(key, objects[o].object);
            if ((sp_plan_hash(plan) == hash) != key->may_differ)
                fail_msg("%s is %s", key->name, key->may_differ ? "hashed" : "not hashed");
            flip(key, objects[o].object);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_schema_has_each_key_and_no_other),
        cmocka_unit_test(each_descriptor_can_be_chosen),
        cmocka_unit_test(each_scalar_that_ranks_must_share_is_hashed),
    };
    return cmocka_run_group_tests(tests, load_files, destroy_files);
}
