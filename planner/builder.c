#include "planner/builder.h"

#include "base/alloc.h"
#include "base/atomic_file.h"
#include "base/json/parse.h"
#include "base/sized.h"
#include "planner/plan/plan.h"

#include <math.h>
#include <string.h>

shardplan_status sp_builder_of(json_t *document, const char *source, size_t folder_length,
                               shardplan_builder **out, shardplan_error **error)
{
    shardplan_builder *builder = SP_NEW(shardplan_builder, 1);
    if (builder) {
        builder->document = json_incref(document);
        builder->source = source ? sp_duplicate(source, strlen(source) + 1, 1) : NULL;
        builder->folder_length = folder_length;
        builder->table_indexes = json_object();
    }
    json_decref(document);
    const bool ok = builder && document && builder->table_indexes && (builder->source || !source);
    *out = ok ? builder : NULL;
    if (ok)
        return SHARDPLAN_OK;
    shardplan_builder_destroy(builder);
    return sp_out_of_memory(error, "a builder");
}

shardplan_status shardplan_builder_create(shardplan_builder **out, shardplan_error **error)
{
    json_t *document = json_object();
    const bool ok = sp_set(document, "version", json_integer(SP_PLAN_VERSION));
    return sp_builder_of(sp_keep_if(ok, document), NULL, 0, out, error);
}

shardplan_status shardplan_builder_from_plan(const shardplan_plan *plan, shardplan_builder **out,
                                             shardplan_error **error)
{
    return sp_builder_of(json_incref(plan->document), plan->source, plan->folder_length, out,
                         error);
}

shardplan_status shardplan_builder_from_file(const char *path, shardplan_builder **out,
                                             shardplan_error **error)
{
    json_t *document;
    *out = NULL;
    const shardplan_status status = sp_parse_object_file(path, sp_passed_limit, &document, error);
    return status == SHARDPLAN_OK
               ? sp_builder_of(document, sp_source_name(path), sp_folder_length(path), out, error)
               : status;
}

shardplan_status shardplan_builder_from_json(const char *text, size_t length, const char *source,
                                             shardplan_builder **out, shardplan_error **error)
{
    json_t *document;
    *out = NULL;
    const shardplan_status status = sp_parse_object(
        text, length, source ? source : "the plan's text", sp_passed_limit, &document, error);
    return status == SHARDPLAN_OK ? sp_builder_of(document, source, 0, out, error) : status;
}

void shardplan_builder_destroy(shardplan_builder *builder)
{
    if (!builder)
        return;
    json_decref(builder->document);
    json_decref(builder->table_indexes);
    shardplan_error_destroy(builder->faults);
    shardplan_plan_destroy(builder->previous);
    free(builder->source);
    free(builder);
}

/* What JSON cannot hold goes in as something that validation refuses, with its path. */
static json_t *real_json(double value)
{
    if (isfinite(value))
        return json_real(value);
    if (isnan(value))
        return json_string("nan");
    return json_string(value > 0 ? "inf" : "-inf");
}

static json_t *text_json(const char *text)
{
    return text ? json_string_nocheck(text) : json_null();
}

static json_t *scalar_json(const sp_key *key, const void *given)
{
    if (key->type == SP_KEY_REAL)
        return real_json(SP_FIELD_AT(const double, given, key->given));
    if (key->type == SP_KEY_NAME || key->type == SP_KEY_TEXT)
        return text_json(SP_FIELD_AT(const char *const, given, key->given));
    const int64_t value = sp_get_whole(given, key->given);
    if (key->type == SP_KEY_CHOICE)
        return sp_choice_json(key->choices, (int)value);
    return key->type == SP_KEY_SWITCH ? json_boolean(value) : json_integer(value);
}

static bool is_given(const sp_key *key, const void *given)
{
    static const int64_t zero;
    if (sp_get_whole(given, key->has))
        return true;
    return key->type == SP_KEY_REAL
               ? SP_FIELD_AT(const double, given, key->given) != 0
               : memcmp((const char *)given + key->given.offset, &zero, key->given.size) != 0;
}

/* Sets the keys that a public struct gives, and those that its type, with these `groups`, must
 * have. */
static bool set_scalars(json_t *object, const sp_key *keys, unsigned groups, const void *given)
{
    bool ok = object != NULL;
    for (const sp_key *key = keys; ok && key->name; key++) {
        if (key->given.size > 0 && (key->required ? sp_takes(key, groups) : is_given(key, given)))
            ok = sp_set(object, key->name, scalar_json(key, given));
    }
    return ok;
}

/* A file may have anything under a key. What cannot be edited stays, for validation to refuse. */
static bool is_misshapen(const json_t *object, const char *key, json_type type)
{
    const json_t *value = json_object_get(object, key);
    return value && !json_is_null(value) && json_typeof(value) != type;
}

static json_t *edit_part(shardplan_builder *builder, const char *key, json_t *(*make)(void))
{
    return sp_edit_member(sp_edit_root(&builder->document), key, make);
}

static json_t *limits_json(const int64_t *limits, size_t count)
{
    return count == 1 ? json_integer(limits[0]) : sp_numbers_json(NULL, limits, count);
}

shardplan_status shardplan_builder_set_topology(shardplan_builder *builder,
                                                const shardplan_topology *topology)
{
    shardplan_topology given;
    const shardplan_status status =
        sp_read_sized(&given, sizeof given, topology, "shardplan_topology", &builder->faults);
    if (status != SHARDPLAN_OK || is_misshapen(builder->document, "topology", JSON_OBJECT))
        return status;
    json_t *object = edit_part(builder, "topology", json_object);
    const bool ok =
        set_scalars(object, sp_topology_keys, SP_ALL, &given) &&
        (!given.memory_per_rank ||
         sp_set(object, "memory_per_rank", limits_json(given.memory_per_rank, given.memory_count)));
    return sp_builder_status(builder, ok);
}

shardplan_status shardplan_builder_set_batch_size(shardplan_builder *builder, int64_t batch_size)
{
    json_t *root = sp_edit_root(&builder->document);
    return sp_builder_status(builder, sp_set(root, "batch_size", json_integer(batch_size)));
}

shardplan_status shardplan_builder_set_accumulate(shardplan_builder *builder, int64_t accumulate)
{
    json_t *root = sp_edit_root(&builder->document);
    return sp_builder_status(builder, sp_set(root, "accumulate", json_integer(accumulate)));
}

static json_t *optimizer_json(const shardplan_optimizer *given)
{
    if (given->type == SHARDPLAN_NO_OPTIMIZER)
        return json_null();
    json_t *object = json_object();
    return sp_keep_if(set_scalars(object, sp_optimizer_keys, SP_ALL, given), object);
}

shardplan_status shardplan_builder_set_optimizer(shardplan_builder *builder,
                                                 const shardplan_optimizer *optimizer)
{
    shardplan_optimizer given;
    const shardplan_status status =
        sp_read_sized(&given, sizeof given, optimizer, "shardplan_optimizer", &builder->faults);
    if (status != SHARDPLAN_OK)
        return status;
    json_t *root = sp_edit_root(&builder->document);
    return sp_builder_status(builder, sp_set(root, "optimizer", optimizer_json(&given)));
}

static bool set_features(json_t *object, const shardplan_table *table)
{
    bool ok = true;
    if (table->feature_count > 0) {
        json_t *names = sp_edit_member(object, "feature_names", json_array);
        for (size_t f = 0; ok && f < table->feature_count; f++)
            ok = sp_append(names, text_json(table->feature_names ? table->feature_names[f] : NULL));
    }
    if (!table->pooling_factors)
        return ok && ((table->pooling_factor == 0 && !table->has_pooling_factor) ||
                      sp_set(object, "pooling_factor", real_json(table->pooling_factor)));
    json_t *factors = sp_edit_member(object, "pooling_factor", json_array);
    for (size_t f = 0; ok && f < SP_MAX(table->feature_count, 1); f++)
        ok = sp_append(factors, real_json(table->pooling_factors[f]));
    return ok;
}

static bool set_init(json_t *object, const shardplan_table *table)
{
    if (!table->has_init && table->init_min == 0 && table->init_max == 0)
        return true;
    return set_scalars(sp_edit_member(object, "init", json_object), sp_init_keys, SP_ALL, table);
}

bool sp_set_id_profile(json_t *table, const shardplan_id_profile *profile)
{
    json_t *object = json_object();
    json_t *description = json_object_get(json_object_get(table, "id_profile"), "description");
    bool ok = set_scalars(object, sp_id_profile_keys, SP_ALL, profile) &&
              (!description || sp_set(object, "description", json_incref(description))) &&
              (profile->group_count > 0 ? sp_set(object, "groups", json_array())
                                        : sp_set(object, "zipf", real_json(profile->zipf)));
    for (size_t g = 0; ok && profile->groups && g < profile->group_count; g++)
        ok = sp_append(
            json_object_get(object, "groups"),
            sp_numbers_json(NULL, &profile->groups[g * SP_GROUP_FIELDS], SP_GROUP_FIELDS));
    return sp_set(table, "id_profile", sp_keep_if(ok, object));
}

static json_t *table_json(const shardplan_table *table, const shardplan_optimizer *optimizer,
                          const shardplan_id_profile *profile)
{
    json_t *object = json_object();
    const bool ok = set_scalars(object, sp_table_keys, SP_ALL, table) &&
                    set_features(object, table) && set_init(object, table) &&
                    (!table->id_profile || sp_set_id_profile(object, profile)) &&
                    (!table->optimizer || sp_set(object, "optimizer", optimizer_json(optimizer))) &&
                    (!table->frozen || sp_set(object, "optimizer", json_string("none")));
    return sp_keep_if(ok, object);
}

shardplan_status shardplan_builder_add_table(shardplan_builder *builder,
                                             const shardplan_table *table)
{
    shardplan_table given;
    shardplan_optimizer optimizer;
    shardplan_id_profile profile;
    shardplan_status status =
        sp_read_sized(&given, sizeof given, table, "shardplan_table", &builder->faults);
    if (status == SHARDPLAN_OK)
        status = sp_read_sized(&optimizer, sizeof optimizer, given.optimizer, "shardplan_optimizer",
                               &builder->faults);
    if (status == SHARDPLAN_OK)
        status = sp_read_sized(&profile, sizeof profile, given.id_profile, "shardplan_id_profile",
                               &builder->faults);
    if (status == SHARDPLAN_OK && given.frozen && optimizer.type != SHARDPLAN_NO_OPTIMIZER)
        status =
            sp_fail(&builder->faults, SHARDPLAN_INVALID,
                    "shardplan_builder_add_table: table \"%s\" is frozen and has an optimizer; "
                    "allowed: one of the two",
                    given.name ? given.name : "");
    if (status != SHARDPLAN_OK || is_misshapen(builder->document, "tables", JSON_ARRAY))
        return status;
    json_t *tables = edit_part(builder, "tables", json_array);
    return sp_builder_status(builder, sp_append(tables, table_json(&given, &optimizer, &profile)));
}

shardplan_status shardplan_builder_set_dense(shardplan_builder *builder, int64_t in_features,
                                             int mesh_data, int mesh_model)
{
    if (is_misshapen(builder->document, "dense", JSON_OBJECT))
        return SHARDPLAN_OK;
    json_t *dense = edit_part(builder, "dense", json_object);
    const bool has_mesh = mesh_data != 0 || mesh_model != 0;
    const bool ok =
        sp_set(dense, "in_features", json_integer(in_features)) &&
        sp_set(dense, "mesh", has_mesh ? json_pack("[ii]", mesh_data, mesh_model) : json_null());
    return sp_builder_status(builder, ok);
}

/* It takes back what shardplan_plan_layer() gives, which has a width and a sharding for any op. */
static json_t *layer_json(const shardplan_layer *layer)
{
    json_t *object = json_object();
    bool ok =
        set_scalars(object, sp_layer_keys, sp_choice_of(&sp_ops, (int)layer->op).keys, layer) &&
        (!layer->no_bias || sp_set(object, "bias", json_false()));
    if (ok && layer->sharding != SHARDPLAN_AUTO && layer->sharding != SHARDPLAN_DATA_PARALLEL)
        ok = set_scalars(sp_edit_member(object, "sharding", json_object), sp_layer_sharding_keys,
                         SP_ALL, layer);
    return sp_keep_if(ok, object);
}

shardplan_status shardplan_builder_add_layer(shardplan_builder *builder,
                                             const shardplan_layer *layer)
{
    shardplan_layer given;
    const shardplan_status status =
        sp_read_sized(&given, sizeof given, layer, "shardplan_layer", &builder->faults);
    if (status != SHARDPLAN_OK || is_misshapen(builder->document, "dense", JSON_OBJECT) ||
        is_misshapen(json_object_get(builder->document, "dense"), "layers", JSON_ARRAY))
        return status;
    json_t *layers = sp_edit_member(edit_part(builder, "dense", json_object), "layers", json_array);
    return sp_builder_status(builder, sp_append(layers, layer_json(&given)));
}

shardplan_status shardplan_builder_allow_overflow(shardplan_builder *builder)
{
    builder->allow_overflow = true;
    return SHARDPLAN_OK;
}

shardplan_status shardplan_builder_set_previous(shardplan_builder *builder,
                                                const shardplan_plan *previous)
{
    shardplan_plan *replaced = builder->previous;
    builder->previous = NULL;
    if (previous)
        shardplan_plan_copy(previous, &builder->previous, NULL); /* which cannot fail */
    shardplan_plan_destroy(replaced);
    return SHARDPLAN_OK;
}
