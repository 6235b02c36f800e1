#include "planner/plan/keys.h"

#include "planner/plan/plan.h"

#include <float.h>
#include <math.h>
#include <string.h>

static sp_choice describe_dtype(int dtype)
{
    if (dtype >= sp_row_format_count)
        return (sp_choice){0};
    return (sp_choice){sp_row_formats[dtype].name, .alias = sp_row_formats[dtype].alias};
}

static sp_choice describe_optimizer(int type)
{
    if (type >= sp_optimizer_kind_count)
        return (sp_choice){0};
    return (sp_choice){sp_optimizer_kinds[type].name, .keys = sp_optimizer_kinds[type].keys};
}

static const sp_choices devices = {.names = {"cpu", "cuda"}};
static const sp_choices dtypes = {.describe = describe_dtype};
static const sp_choices poolings = {.names = {"sum", "mean", "max", "none"}};
const sp_choices sp_id_kinds = {.names = {"rows", "hashed", "dynamic"}};
static const sp_choices optimizers = {.describe = describe_optimizer};
const sp_choices sp_shardings = {.names = {"auto", "data_parallel", "table_wise", "row_wise",
                                           "column_wise", "table_row_wise", "table_column_wise",
                                           "grid"}};
const sp_choices sp_ops = {.names = {"linear", "relu", "layer_norm", "softmax", "log_softmax"}};

/* The runtime computes in fp32. */
const sp_interval sp_not_negative = {0, FLT_MAX, .words = "a number, 0 or more"};
static const sp_interval positive = {FLT_TRUE_MIN, FLT_MAX, .words = "a number above 0"};
static const sp_interval decay = {0, 1 - 0x1p-53, .words = "a number, 0 or more and below 1"};
static const sp_interval norm_order = {FLT_TRUE_MIN, FLT_MAX, "\"inf\" or a number above 0", true};
static const sp_interval exponent = {0, 20, .words = "a number from 0 to 20"};

/* BLAS counts in int. */
enum { MAX_FEATURES = INT32_MAX };

/* clang-format off */
#define FIELD(type, member) {offsetof(type, member), sizeof(((type *)0)->member)}
/* clang-format on */
/* A key's member of the plan's struct, and then of the public one. */
#define TOPOLOGY(member) FIELD(shardplan_plan, member), FIELD(shardplan_topology, member)
#define OPTIMIZER(member) FIELD(shardplan_optimizer, member), FIELD(shardplan_optimizer, member)
#define TABLE(own, given) FIELD(sp_table, own), FIELD(shardplan_table, given)
#define ID_PROFILE(member) FIELD(shardplan_id_profile, member), FIELD(shardplan_id_profile, member)
#define LAYER(member) FIELD(sp_layer, member), FIELD(shardplan_layer, member)
#define SETTING(member) OPTIMIZER(member), FIELD(shardplan_optimizer, has_##member)
#define APART .reading = SP_READ_APART
#define EARLY .reading = SP_READ_EARLY

const sp_key sp_plan_keys[] = {
    {"$schema", SP_KEY_TEXT, EARLY},
    {.name = "version"},
    {.name = "description"},
    {"topology", .keys = sp_topology_keys},
    {"batch_size", SP_KEY_WHOLE, FIELD(shardplan_plan, batch_size), .fallback = 512, .min = 1,
     .max = INT64_MAX},
    {"accumulate", SP_KEY_WHOLE, FIELD(shardplan_plan, accumulate), .fallback = 0, .min = 0,
     .max = INT32_MAX},
    {"optimizer", .keys = sp_optimizer_keys},
    {"tables", .keys = sp_table_keys},
    {"dense", .keys = sp_dense_keys},
    {0},
};

const sp_key sp_topology_keys[] = {
    {"world_size", SP_KEY_WHOLE, TOPOLOGY(world_size), APART},
    {"local_size", SP_KEY_WHOLE, TOPOLOGY(local_size), APART},
    {"device", SP_KEY_CHOICE, TOPOLOGY(device), FIELD(shardplan_topology, has_device),
     .choices = &devices, EARLY},
    {.name = "memory_per_rank"},
    {"hardware", SP_KEY_NAME, TOPOLOGY(hardware), .may_differ = true},
    {.name = "description"},
    {0},
};

const sp_key sp_optimizer_keys[] = {
    {"type", SP_KEY_CHOICE, OPTIMIZER(type), .choices = &optimizers, .required = true, APART},
    {"learning_rate", SP_KEY_REAL, SETTING(learning_rate), .fallback = 0.01,
     .interval = &sp_not_negative},
    {"eps", SP_KEY_REAL, SETTING(eps), .fallback = 1e-8, .interval = &sp_not_negative,
     .only_for = SP_TAKES_EPS},
    {"beta1", SP_KEY_REAL, SETTING(beta1), .fallback = 0.9, .interval = &decay,
     .only_for = SP_TAKES_BETAS},
    {"beta2", SP_KEY_REAL, SETTING(beta2), .fallback = 0.999, .interval = &decay,
     .only_for = SP_TAKES_BETAS},
    {"initial_accumulator_value", SP_KEY_REAL, OPTIMIZER(initial_accumulator_value),
     .interval = &sp_not_negative, .only_for = SP_TAKES_ACCUMULATOR},
    {"weight_decay", SP_KEY_REAL, OPTIMIZER(weight_decay), .interval = &sp_not_negative},
    {"decoupled_weight_decay", SP_KEY_SWITCH, OPTIMIZER(decoupled_weight_decay), .fallback = false},
    {"stochastic_rounding", SP_KEY_SWITCH, OPTIMIZER(stochastic_rounding), .fallback = false},
    {.name = "description"},
    {0},
};

const sp_key sp_table_keys[] = {
    {"name", SP_KEY_NAME, TABLE(name, name), APART},
    {"num_embeddings", SP_KEY_WHOLE, TABLE(rows, num_embeddings), .min = 1, .max = SP_MAX_ROWS,
     .required = true, EARLY},
    {"embedding_dim", SP_KEY_WHOLE, TABLE(columns, embedding_dim), .min = 1, .max = SP_MAX_COLUMNS,
     .required = true, EARLY},
    {"description", SP_KEY_TEXT, TABLE(description, description), .may_differ = true, APART},
    {"dtype", SP_KEY_CHOICE, TABLE(dtype, dtype), .choices = &dtypes, EARLY},
    {"pooling", SP_KEY_CHOICE, TABLE(pooling, pooling), .choices = &poolings},
    {"ids", SP_KEY_CHOICE, TABLE(ids, ids), .choices = &sp_id_kinds, EARLY},
    {"expire_after", SP_KEY_WHOLE, TABLE(expire_after, expire_after), .min = 1, .max = INT64_MAX},
    {.name = "feature_names"},
    {.name = "pooling_factor"},
    {"id_profile", .keys = sp_id_profile_keys},
    {"weighted", SP_KEY_SWITCH, TABLE(weighted, weighted), .fallback = false},
    {"padding_idx", SP_KEY_WHOLE, TABLE(padding_id, padding_idx),
     FIELD(shardplan_table, has_padding_idx), APART},
    {"max_norm", SP_KEY_REAL, TABLE(max_norm, max_norm), .interval = &positive},
    {"norm_type", SP_KEY_REAL, TABLE(norm_type, norm_type), .fallback = 2, .interval = &norm_order},
    {"weight_key", SP_KEY_NAME, TABLE(weight_key, weight_key), .reading = SP_READ_LATE},
    {"init", .keys = sp_init_keys},
    {"optimizer", .keys = sp_optimizer_keys},
    {"sharding", .keys = sp_sharding_keys},
    {"shards", .keys = sp_shard_keys},
    {0},
};

const sp_key sp_id_profile_keys[] = {
    {"zipf", SP_KEY_REAL, ID_PROFILE(zipf), .interval = &exponent},
    {"distinct_ids", SP_KEY_WHOLE, ID_PROFILE(distinct_ids), .max = INT64_MAX},
    {.name = "description"},
    {.name = "groups"},
    {0},
};

const sp_key sp_init_keys[] = {
    {"min", SP_KEY_REAL, TABLE(init_min, init_min), .required = true, APART},
    {"max", SP_KEY_REAL, TABLE(init_max, init_max), .required = true, APART},
    {.name = "description"},
    {0},
};

const sp_key sp_sharding_keys[] = {
    {"type", .choices = &sp_shardings},
    {"rank", .only_for = SP_BIT(SHARDPLAN_TABLE_WISE)},
    {"ranks", .only_for = SP_BIT(SHARDPLAN_ROW_WISE) | SP_BIT(SHARDPLAN_COLUMN_WISE)},
    {"sizes", .only_for = SP_BIT(SHARDPLAN_ROW_WISE) | SP_BIT(SHARDPLAN_COLUMN_WISE)},
    {"host_index",
     .only_for = SP_BIT(SHARDPLAN_TABLE_ROW_WISE) | SP_BIT(SHARDPLAN_TABLE_COLUMN_WISE)},
    {"host_indexes", .only_for = SP_BIT(SHARDPLAN_GRID)},
    {"allow", .choices = &sp_shardings, .only_for = SP_BIT(SHARDPLAN_AUTO)},
    {.name = "description"},
    {0},
};

const sp_key sp_shard_keys[] = {
    {.name = "rank"}, {.name = "offsets"}, {.name = "sizes"}, {.name = "description"}, {0},
};

const sp_key sp_dense_keys[] = {
    {.name = "mesh"},
    {"in_features", SP_KEY_WHOLE, FIELD(sp_dense, in_features), .min = 1, .max = MAX_FEATURES,
     .required = true},
    {.name = "description"},
    {"layers", .keys = sp_layer_keys},
    {0},
};

const sp_key sp_layer_keys[] = {
    {"name", SP_KEY_NAME, LAYER(name), APART},
    {"op", SP_KEY_CHOICE, LAYER(op), .choices = &sp_ops, .required = true, APART},
    {"out_features", SP_KEY_WHOLE, LAYER(out_features), .min = 1, .max = MAX_FEATURES,
     .only_for = SP_BIT(SHARDPLAN_LINEAR), .required = true},
    {"bias", SP_KEY_SWITCH, FIELD(sp_layer, bias), .fallback = true,
     .only_for = SP_BIT(SHARDPLAN_LINEAR) | SP_BIT(SHARDPLAN_LAYER_NORM), EARLY},
    {"eps", SP_KEY_REAL, LAYER(eps), FIELD(shardplan_layer, has_eps), .fallback = 1e-5,
     .interval = &sp_not_negative, .only_for = SP_BIT(SHARDPLAN_LAYER_NORM)},
    {"sharding", .keys = sp_layer_sharding_keys, .only_for = SP_BIT(SHARDPLAN_LINEAR)},
    {"description", SP_KEY_TEXT, LAYER(description), .may_differ = true, APART},
    {0},
};

const sp_key sp_layer_sharding_keys[] = {
    {"type", SP_KEY_CHOICE, LAYER(sharding), .choices = &sp_shardings, .required = true, APART},
    {.name = "description"},
    {0},
};

int64_t sp_get_whole(const void *object, sp_field field)
{
    if (field.size == sizeof(int64_t))
        return SP_FIELD_AT(const int64_t, object, field);
    if (field.size == sizeof(int))
        return SP_FIELD_AT(const int, object, field);
    return field.size > 0 && SP_FIELD_AT(const bool, object, field);
}

void sp_set_whole(void *object, sp_field field, int64_t value)
{
    if (field.size == sizeof(int64_t))
        SP_FIELD_AT(int64_t, object, field) = value;
    else if (field.size == sizeof(int))
        SP_FIELD_AT(int, object, field) = (int)value;
    else if (field.size > 0)
        SP_FIELD_AT(bool, object, field) = value;
}

void sp_give_scalars(const sp_key *keys, unsigned groups, const void *own, void *given)
{
    for (const sp_key *key = keys; key->name; key++) {
        memmove((char *)given + key->given.offset, (const char *)own + key->place.offset,
                key->given.size);
        sp_set_whole(given, key->has, sp_takes(key, groups));
    }
}

sp_choice sp_choice_of(const sp_choices *choices, int value)
{
    if (value < 0 || value >= SP_MAX_CHOICES)
        return (sp_choice){0};
    return choices->describe ? choices->describe(value)
                             : (sp_choice){choices->names[value], .keys = SP_BIT(value)};
}

static bool spells(const json_t *typed, const char *name)
{
    if (!name || json_string_length(typed) != strlen(name))
        return false;
    for (const char *c = json_string_value(typed); *name; c++, name++) {
        /* Not tolower(), which follows the caller's locale. */
        const int lower = *c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c;
        if ((lower == '-' ? '_' : lower) != *name)
            return false;
    }
    return true;
}

int sp_find_choice(const sp_choices *choices, const json_t *name)
{
    for (int value = 0; value < SP_MAX_CHOICES; value++) {
        const sp_choice choice = sp_choice_of(choices, value);
        if (spells(name, choice.name) || spells(name, choice.alias))
            return value;
    }
    return -1;
}

bool sp_is_none(const json_t *value)
{
    return spells(value, "none");
}

bool sp_json_whole(const json_t *value, int64_t *out)
{
    const double real = json_real_value(value);
    if (!json_is_number(value) || real != floor(real) || fabs(real) >= 0x1p63)
        return false;
    *out = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return true;
}

const char *shardplan_device_name(shardplan_device device)
{
    return sp_choice_of(&devices, (int)device).name;
}

const char *shardplan_dtype_name(shardplan_dtype dtype)
{
    return sp_choice_of(&dtypes, (int)dtype).name;
}

const char *shardplan_id_kind_name(shardplan_id_kind kind)
{
    return sp_choice_of(&sp_id_kinds, (int)kind).name;
}

const char *shardplan_pooling_name(shardplan_pooling pooling)
{
    return sp_choice_of(&poolings, (int)pooling).name;
}

const char *shardplan_optimizer_name(shardplan_optimizer_type type)
{
    return sp_choice_of(&optimizers, (int)type).name;
}

const char *shardplan_sharding_name(shardplan_sharding type)
{
    return sp_choice_of(&sp_shardings, (int)type).name;
}

const char *shardplan_op_name(shardplan_op op)
{
    return sp_choice_of(&sp_ops, (int)op).name;
}
