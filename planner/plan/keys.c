#include "planner/plan/keys.h"

#include <shardplan/plan.h>

#include <math.h>
#include <string.h>

const sp_choices sp_devices = {.names = {"cpu", "cuda"}};
const sp_choices sp_dtypes = {{"fp32", "fp16", "bf16"}, {"float32", "float16", "bfloat16"}};
const sp_choices sp_poolings = {.names = {"sum", "mean", "max", "none"}};
const sp_choices sp_optimizers = {.names = {NULL, "sgd", "adagrad", "rowwise_adagrad", "adam"}};
const sp_choices sp_shardings = {.names = {"auto", "data_parallel", "table_wise", "row_wise",
                                           "column_wise", "table_row_wise", "table_column_wise",
                                           "grid"}};
const sp_choices sp_ops = {.names = {"linear", "relu", "layer_norm", "softmax", "log_softmax"}};

const sp_key sp_plan_keys[] = {
    {.name = "$schema"},
    {.name = "version"},
    {.name = "description"},
    {.name = "topology", .keys = sp_topology_keys},
    {.name = "batch_size"},
    {.name = "optimizer", .keys = sp_optimizer_keys},
    {.name = "tables", .keys = sp_table_keys},
    {.name = "dense", .keys = sp_dense_keys},
    {0},
};

const sp_key sp_topology_keys[] = {
    {.name = "world_size"},
    {.name = "local_size"},
    {.name = "device", .choices = &sp_devices},
    {.name = "memory_per_rank"},
    {.name = "hardware"},
    {.name = "description"},
    {0},
};

const sp_key sp_optimizer_keys[] = {
    {.name = "type", .choices = &sp_optimizers},
    {.name = "learning_rate"},
    {.name = "eps", .only_for = ~SP_BIT(SHARDPLAN_SGD)},
    {.name = "beta1", .only_for = SP_BIT(SHARDPLAN_ADAM)},
    {.name = "beta2", .only_for = SP_BIT(SHARDPLAN_ADAM)},
    {.name = "description"},
    {0},
};

const sp_key sp_table_keys[] = {
    {.name = "name"},
    {.name = "num_embeddings"},
    {.name = "embedding_dim"},
    {.name = "description"},
    {.name = "dtype", .choices = &sp_dtypes},
    {.name = "pooling", .choices = &sp_poolings},
    {.name = "feature_names"},
    {.name = "pooling_factor"},
    {.name = "padding_idx"},
    {.name = "max_norm"},
    {.name = "norm_type"},
    {.name = "init", .keys = sp_init_keys},
    {.name = "optimizer", .keys = sp_optimizer_keys},
    {.name = "sharding", .keys = sp_sharding_keys},
    {.name = "shards", .keys = sp_shard_keys},
    {0},
};

const sp_key sp_init_keys[] = {{.name = "min"}, {.name = "max"}, {.name = "description"}, {0}};

const sp_key sp_sharding_keys[] = {
    {.name = "type", .choices = &sp_shardings},
    {.name = "rank", .only_for = SP_BIT(SHARDPLAN_TABLE_WISE)},
    {.name = "ranks", .only_for = SP_BIT(SHARDPLAN_ROW_WISE) | SP_BIT(SHARDPLAN_COLUMN_WISE)},
    {.name = "sizes", .only_for = SP_BIT(SHARDPLAN_ROW_WISE) | SP_BIT(SHARDPLAN_COLUMN_WISE)},
    {.name = "host_index",
     .only_for = SP_BIT(SHARDPLAN_TABLE_ROW_WISE) | SP_BIT(SHARDPLAN_TABLE_COLUMN_WISE)},
    {.name = "host_indexes", .only_for = SP_BIT(SHARDPLAN_GRID)},
    {.name = "allow", .choices = &sp_shardings, .only_for = SP_BIT(SHARDPLAN_AUTO)},
    {.name = "description"},
    {0},
};

const sp_key sp_shard_keys[] = {
    {.name = "rank"}, {.name = "offsets"}, {.name = "sizes"}, {.name = "description"}, {0},
};

const sp_key sp_dense_keys[] = {
    {.name = "mesh"},
    {.name = "in_features"},
    {.name = "description"},
    {.name = "layers", .keys = sp_layer_keys},
    {0},
};

const sp_key sp_layer_keys[] = {
    {.name = "name"},
    {.name = "op", .choices = &sp_ops},
    {.name = "out_features", .only_for = SP_BIT(SHARDPLAN_LINEAR)},
    {.name = "bias", .only_for = SP_BIT(SHARDPLAN_LINEAR) | SP_BIT(SHARDPLAN_LAYER_NORM)},
    {.name = "eps", .only_for = SP_BIT(SHARDPLAN_LAYER_NORM)},
    {.name = "sharding", .keys = sp_layer_sharding_keys, .only_for = SP_BIT(SHARDPLAN_LINEAR)},
    {.name = "description"},
    {0},
};

const sp_key sp_layer_sharding_keys[] = {
    {.name = "type", .choices = &sp_shardings},
    {.name = "description"},
    {0},
};

const char *sp_choice_name(const sp_choices *choices, int value)
{
    return value >= 0 && value < SP_MAX_CHOICES ? choices->names[value] : NULL;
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
        if (spells(name, choices->names[value]) || spells(name, choices->aliases[value]))
            return value;
    }
    return -1;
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
    return sp_choice_name(&sp_devices, (int)device);
}

const char *shardplan_dtype_name(shardplan_dtype dtype)
{
    return sp_choice_name(&sp_dtypes, (int)dtype);
}

const char *shardplan_pooling_name(shardplan_pooling pooling)
{
    return sp_choice_name(&sp_poolings, (int)pooling);
}

const char *shardplan_optimizer_name(shardplan_optimizer_type type)
{
    return sp_choice_name(&sp_optimizers, (int)type);
}

const char *shardplan_sharding_name(shardplan_sharding type)
{
    return sp_choice_name(&sp_shardings, (int)type);
}

const char *shardplan_op_name(shardplan_op op)
{
    return sp_choice_name(&sp_ops, (int)op);
}
