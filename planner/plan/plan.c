/* A plan's life after construction, and its hash. */
#include "planner/plan/plan.h"

#include "base/alloc.h"
#include "base/json/scalar.h"
#include "base/random.h"

#include <jansson.h>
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
        sp_grid_destroy(&plan->tables[t].grid);
    }
    free(plan->tables);
    free((void *)plan->feature_names);
    free(plan->feature_tables);
    free(plan->pooling_factors);
    free(plan->dense.layers);
    free(plan->memory_limits);
    free(plan->memory);
    free(plan->source);
    free(plan->refusal);
    json_decref(plan->document);
    json_decref(plan->names);
    free(plan);
}

void sp_put_table_name(sp_text *out, const sp_table *table)
{
    sp_put_quoted(out, table->name, strlen(table->name), SP_SHOWN_BYTES);
}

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

static uint64_t hash_optimizer(uint64_t hash, const shardplan_optimizer *optimizer)
{
    const double values[] = {optimizer->type, optimizer->learning_rate, optimizer->eps,
                             optimizer->beta1, optimizer->beta2};
    return hash_reals(hash, values, SP_COUNT(values));
}

static uint64_t hash_table(uint64_t hash, const sp_table *table)
{
    const sp_grid *grid = &table->grid;
    const int64_t wholes[] = {table->dtype, table->pooling, (int64_t)table->feature_count,
                              table->padding_row, grid->copies};
    const double reals[] = {table->max_norm, table->norm_type, table->init_min, table->init_max};
    hash = hash_name(hash, table->name);
    hash = hash_wholes(hash, wholes, SP_COUNT(wholes));
    hash = hash_reals(hash, reals, SP_COUNT(reals));
    hash = hash_optimizer(hash, &table->optimizer);
    hash = hash_wholes(hash, grid->row_cuts, (size_t)grid->row_bands + 1);
    hash = hash_wholes(hash, grid->column_cuts, (size_t)grid->column_bands + 1);
    for (int64_t cell = 0; cell < grid->row_bands * grid->column_bands; cell++)
        hash = sp_random_at(hash, (uint64_t)grid->ranks[cell]);
    return hash;
}

static uint64_t hash_layer(uint64_t hash, const sp_layer *layer)
{
    const int64_t wholes[] = {layer->op, layer->sharding, layer->in_features, layer->out_features,
                              layer->bias};
    hash = hash_name(hash, layer->name);
    hash = hash_wholes(hash, wholes, SP_COUNT(wholes));
    return hash_reals(hash, &layer->eps, 1);
}

uint64_t sp_plan_hash(const shardplan_plan *plan)
{
    const int64_t wholes[] = {plan->world_size, plan->local_size,           plan->device,
                              plan->batch_size, (int64_t)plan->table_count, plan->dense.mesh_model};
    uint64_t hash = hash_wholes(0, wholes, SP_COUNT(wholes));
    hash =
        hash_wholes(hash, plan->memory_limits, plan->memory_limits ? (size_t)plan->world_size : 0);
    hash = hash_optimizer(hash, &plan->optimizer);
    for (size_t t = 0; t < plan->table_count; t++)
        hash = hash_table(hash, &plan->tables[t]);
    for (size_t f = 0; f < plan->feature_count; f++)
        hash = hash_name(hash, plan->feature_names[f]);
    hash = hash_reals(hash, plan->pooling_factors, plan->feature_count);
    for (size_t l = 0; l < plan->dense.layer_count; l++)
        hash = hash_layer(hash, &plan->dense.layers[l]);
    return hash;
}
