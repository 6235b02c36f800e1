/* The hash by which ranks tell that they hold the same plan. */
#include "base/random.h"
#include "planner/plan/keys.h"
#include "planner/plan/plan.h"

#include <string.h>

static uint64_t hash_wholes(uint64_t hash, const int64_t *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        hash = sp_random_at(hash, (uint64_t)values[i]);
    return sp_random_at(hash, count);
}

static uint64_t hash_reals(uint64_t hash, const double *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const double value = values[i] + 0.0; /* -0 is written back as 0 */
        hash = sp_hash(hash, &value, sizeof value);
    }
    return hash;
}

static uint64_t hash_name(uint64_t hash, const char *name)
{
    return sp_hash(hash, name, name ? strlen(name) : 0);
}

static uint64_t hash_scalars(uint64_t hash, const sp_key *keys, const void *object)
{
    for (const sp_key *key = keys; key->name; key++) {
        if (key->place.size == 0 || key->may_differ)
            continue;
        if (key->type == SP_KEY_REAL)
            hash = hash_reals(hash, &SP_FIELD_AT(const double, object, key->place), 1);
        else if (key->type == SP_KEY_NAME || key->type == SP_KEY_TEXT)
            hash = hash_name(hash, SP_FIELD_AT(const char *const, object, key->place));
        else
            hash = sp_random_at(hash, (uint64_t)sp_get_whole(object, key->place));
    }
    return hash;
}

static uint64_t hash_table(uint64_t hash, const sp_table *table)
{
    const sp_grid *grid = &table->grid;
    const int64_t counts[] = {(int64_t)table->feature_count, grid->copies, table->has_padding};
    hash = hash_scalars(hash_scalars(hash, sp_table_keys, table), sp_init_keys, table);
    hash = hash_scalars(hash, sp_optimizer_keys, &table->optimizer);
    if (table->id_profile) { /* routes may follow from it */
        const shardplan_id_profile *given = &table->id_profile->given;
        hash = hash_scalars(hash, sp_id_profile_keys, given);
        hash = hash_wholes(hash, given->groups, given->group_count * SP_GROUP_FIELDS);
    }
    hash = hash_wholes(hash, counts, SP_COUNT(counts));
    hash = hash_wholes(hash, grid->row_cuts, (size_t)grid->row_bands + 1);
    hash = hash_wholes(hash, grid->column_cuts, (size_t)grid->column_bands + 1);
    for (int64_t cell = 0; cell < grid->row_bands * grid->column_bands; cell++)
        hash = sp_random_at(hash, (uint64_t)grid->ranks[cell]);
    return hash;
}

uint64_t sp_plan_hash(const shardplan_plan *plan)
{
    const int64_t counts[] = {(int64_t)plan->table_count, plan->dense.mesh_model};
    uint64_t hash = hash_wholes(0, counts, SP_COUNT(counts));
    hash = hash_scalars(hash_scalars(hash, sp_plan_keys, plan), sp_topology_keys, plan);
    hash =
        hash_wholes(hash, plan->memory_limits, plan->memory_limits ? (size_t)plan->world_size : 0);
    hash = hash_scalars(hash, sp_optimizer_keys, &plan->optimizer);
    for (size_t t = 0; t < plan->table_count; t++)
        hash = hash_table(hash, &plan->tables[t]);
    for (size_t f = 0; f < plan->feature_count; f++)
        hash = hash_name(hash, plan->feature_names[f]);
    hash = hash_reals(hash, plan->pooling_factors, plan->feature_count);
    hash = hash_scalars(hash, sp_dense_keys, &plan->dense);
    for (size_t l = 0; l < plan->dense.layer_count; l++) {
        const sp_layer *layer = &plan->dense.layers[l];
        hash =
            hash_scalars(hash_scalars(hash, sp_layer_keys, layer), sp_layer_sharding_keys, layer);
    }
    return hash;
}
