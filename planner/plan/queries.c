#include "base/random.h"
#include "base/sized.h"
#include "planner/plan/keys.h"
#include "planner/plan/memory.h"

shardplan_status shardplan_plan_topology(const shardplan_plan *plan, shardplan_topology *out)
{
    shardplan_topology topology = {
        .memory_per_rank = plan->memory_limits,
        .memory_count = plan->memory_limits ? (size_t)plan->world_size : 0,
    };
    sp_give_scalars(sp_topology_keys, SP_ALL, plan, &topology);
    return sp_write_sized(out, &topology, sizeof topology);
}

int64_t shardplan_plan_batch_size(const shardplan_plan *plan)
{
    return plan->batch_size;
}

int64_t shardplan_plan_accumulate(const shardplan_plan *plan)
{
    return plan->accumulate;
}

shardplan_status shardplan_plan_optimizer(const shardplan_plan *plan, shardplan_optimizer *out)
{
    return sp_write_sized(out, &plan->optimizer, sizeof plan->optimizer);
}

size_t shardplan_plan_table_count(const shardplan_plan *plan)
{
    return plan->table_count;
}

int64_t shardplan_plan_find_table(const shardplan_plan *plan, const char *name)
{
    const json_t *owner = json_object_get(plan->names, name);
    return owner && json_integer_value(owner) >= 0 ? json_integer_value(owner) : -1;
}

shardplan_status shardplan_plan_table(const shardplan_plan *plan, size_t table,
                                      shardplan_table *out)
{
    if (table >= plan->table_count)
        return SHARDPLAN_INVALID;
    const sp_table *own = &plan->tables[table];
    shardplan_table described = {
        .feature_count = own->feature_count,
        .feature_names = &plan->plain_names[own->first_feature],
        .pooling_factor = plan->pooling_factors[own->first_feature],
        .pooling_factors = &plan->pooling_factors[own->first_feature],
        .optimizer = own->optimizer.type != SHARDPLAN_NO_OPTIMIZER ? &own->optimizer : NULL,
        .has_pooling_factor = true,
        .has_init = true,
        .id_profile = own->id_profile ? &own->id_profile->given : NULL,
        .frozen = own->frozen,
    };
    sp_give_scalars(sp_table_keys, SP_ALL, own, &described);
    sp_give_scalars(sp_init_keys, SP_ALL, own, &described);
    described.has_padding_idx = own->has_padding;
    return sp_write_sized(out, &described, sizeof described);
}

int64_t shardplan_slot(int64_t id, int64_t num_embeddings)
{
    return sp_slot_of(sp_mix((uint64_t)id), num_embeddings);
}

shardplan_sharding shardplan_plan_sharding(const shardplan_plan *plan, size_t table)
{
    return table < plan->table_count ? plan->tables[table].directive.type : SHARDPLAN_AUTO;
}

size_t shardplan_plan_feature_count(const shardplan_plan *plan)
{
    return plan->feature_count;
}

shardplan_status shardplan_plan_feature(const shardplan_plan *plan, size_t feature,
                                        shardplan_feature *out)
{
    if (feature >= plan->feature_count)
        return SHARDPLAN_INVALID;
    const shardplan_feature described = {.name = plan->feature_names[feature],
                                         .table = plan->feature_tables[feature],
                                         .pooling_factor = plan->pooling_factors[feature],
                                         .plain_name = plan->plain_names[feature]};
    return sp_write_sized(out, &described, sizeof described);
}

size_t shardplan_plan_shard_count(const shardplan_plan *plan, size_t table)
{
    return table < plan->table_count ? (size_t)sp_grid_shard_count(&plan->tables[table].grid) : 0;
}

shardplan_status shardplan_plan_shard(const shardplan_plan *plan, size_t table, size_t index,
                                      shardplan_shard *out)
{
    if (index >= shardplan_plan_shard_count(plan, table))
        return SHARDPLAN_INVALID;
    const sp_shard shard = sp_grid_shard(&plan->tables[table].grid, (int64_t)index);
    const shardplan_shard described = {.table = table,
                                       .row_offset = shard.rows.offset,
                                       .column_offset = shard.columns.offset,
                                       .rows = shard.rows.size,
                                       .columns = shard.columns.size,
                                       .rank = shard.rank};
    return sp_write_sized(out, &described, sizeof described);
}

size_t shardplan_plan_rank_shards(const shardplan_plan *plan, int rank, shardplan_shard *shards,
                                  size_t capacity, size_t element_size)
{
    size_t count = 0;
    for (size_t t = 0; t < plan->table_count; t++) {
        for (size_t i = 0; i < shardplan_plan_shard_count(plan, t); i++) {
            if (sp_grid_shard(&plan->tables[t].grid, (int64_t)i).rank != rank)
                continue;
            if (count < capacity && element_size >= sizeof shards->size) {
                shardplan_shard *out = (void *)((char *)shards + count * element_size);
                out->size = element_size;
                (void)shardplan_plan_shard(plan, t, i, out);
            }
            count++;
        }
    }
    return count;
}

shardplan_status shardplan_plan_rank_memory(const shardplan_plan *plan, int rank,
                                            shardplan_memory *out)
{
    if (rank < 0 || rank >= plan->world_size)
        return SHARDPLAN_INVALID;
    const sp_memory own = plan->memory[rank];
    const shardplan_memory described = {
        .weight_bytes = own.weights,
        .state_bytes = own.state,
        .buffer_bytes = own.buffers,
        .total_bytes = sp_memory_total(own),
        .limit_bytes = plan->memory_limits ? plan->memory_limits[rank] : 0,
    };
    return sp_write_sized(out, &described, sizeof described);
}

size_t shardplan_plan_layer_count(const shardplan_plan *plan)
{
    return plan->dense.layer_count;
}

shardplan_status shardplan_plan_layer(const shardplan_plan *plan, size_t layer,
                                      shardplan_layer *out)
{
    if (layer >= plan->dense.layer_count)
        return SHARDPLAN_INVALID;
    const sp_layer *own = &plan->dense.layers[layer];
    shardplan_layer described = {.sharding = own->sharding,
                                 .no_bias = sp_op_has_weights(own->op) && !own->bias};
    sp_give_scalars(sp_layer_keys, SP_BIT(own->op), own, &described);
    return sp_write_sized(out, &described, sizeof described);
}

shardplan_status shardplan_plan_dense(const shardplan_plan *plan, int64_t *in_features,
                                      int *mesh_data, int *mesh_model)
{
    if (plan->dense.layer_count == 0)
        return SHARDPLAN_INVALID;
    if (in_features)
        *in_features = plan->dense.in_features;
    if (mesh_data)
        *mesh_data = plan->dense.mesh_data;
    if (mesh_model)
        *mesh_model = plan->dense.mesh_model;
    return SHARDPLAN_OK;
}
