#include "planner/plan/parameters.h"

#include "base/alloc.h"

#include <math.h>

static bool describe_table(const sp_table *table, sp_parameter *out)
{
    *out = (sp_parameter){.owner = table->name,
                          .role = "weight",
                          .layer = -1,
                          .rows = table->rows,
                          .columns = table->columns,
                          .dtype = table->dtype,
                          .padding_row = sp_padding_row(table),
                          .ids = table->ids,
                          .init_min = table->init_min,
                          .init_max = table->init_max,
                          .optimizer = table->optimizer};
    return sp_grid_copy(&out->grid, &table->grid);
}

/* A linear weight is [out, in], so a column-wise layer cuts the weight's rows. A layer norm's
 * vectors, and the bias of a row-wise layer, are whole on every rank. */
static bool place_on_mesh(const shardplan_plan *plan, const sp_layer *layer, sp_parameter *out)
{
    const int model = plan->dense.mesh_model;
    const bool linear = layer->op == SHARDPLAN_LINEAR;
    const bool by_rows = linear && layer->sharding == SHARDPLAN_COLUMN_WISE;
    const bool by_columns = linear && layer->sharding == SHARDPLAN_ROW_WISE && !out->is_vector;
    if (!sp_grid_create(&out->grid, out->rows, by_rows ? model : 1, out->columns,
                        by_columns ? model : 1))
        return false;
    const int pieces = by_rows || by_columns ? model : 1;
    for (int piece = 0; piece < pieces; piece++)
        out->grid.ranks[piece] = piece;
    out->grid.copies = plan->world_size / pieces;
    out->grid.copy_stride = pieces;
    return true;
}

static bool describe_layer(const shardplan_plan *plan, size_t index, bool bias, sp_parameter *out)
{
    const sp_layer *layer = &plan->dense.layers[index];
    const bool linear = layer->op == SHARDPLAN_LINEAR;
    /* PyTorch's initial values. */
    const double bound = sqrt(1 / (double)layer->in_features), constant = bias ? 0 : 1;
    *out = (sp_parameter){.owner = layer->name,
                          .role = bias ? "bias" : "weight",
                          .layer = (int64_t)index,
                          .is_vector = bias || !linear,
                          .rows = layer->out_features,
                          .columns = linear && !bias ? layer->in_features : 1,
                          .padding_row = -1,
                          .init_min = linear ? -bound : constant,
                          .init_max = linear ? bound : constant,
                          .optimizer = plan->optimizer};
    if (sp_optimizer_kinds[plan->optimizer.type].for_layers)
        out->optimizer.type = sp_optimizer_kinds[plan->optimizer.type].for_layers;
    return place_on_mesh(plan, layer, out);
}

bool sp_list_parameters(const shardplan_plan *plan, sp_parameter **parameters, size_t *count)
{
    sp_parameter *list = SP_NEW(sp_parameter, plan->table_count + 2 * plan->dense.layer_count);
    size_t listed = 0;
    bool ok = list != NULL;
    for (size_t t = 0; ok && t < plan->table_count; t++)
        ok = describe_table(&plan->tables[t], &list[listed++]);
    for (size_t l = 0; ok && l < plan->dense.layer_count; l++) {
        const sp_layer *layer = &plan->dense.layers[l];
        if (!sp_op_has_weights(layer->op))
            continue;
        ok = describe_layer(plan, l, false, &list[listed++]);
        if (ok && layer->bias)
            ok = describe_layer(plan, l, true, &list[listed++]);
    }
    if (!ok) {
        sp_parameters_destroy(list, listed);
        return false;
    }
    *parameters = list;
    *count = listed;
    return true;
}

void sp_parameters_destroy(sp_parameter *parameters, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sp_grid_destroy(&parameters[i].grid);
    free(parameters);
}
