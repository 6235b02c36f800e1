#include "planner/validate/validate.h"

#include "base/alloc.h"
#include "base/text.h"

static void read_mesh(const sp_node *node, int world_size, sp_dense *dense)
{
    int64_t sizes[2] = {world_size, 1};
    bool ok = !node->value || json_array_size(node->value) == 2;
    if (!ok)
        sp_refuse(node, "two sizes, [data, model]");
    for (size_t axis = 0; axis < SP_MIN(json_array_size(node->value), 2); axis++) {
        const sp_node entry = sp_element(node, axis);
        ok &= sp_read_whole(&entry, 1, SP_MAX_RANKS, &sizes[axis]);
    }
    if (ok && world_size > 0 && sizes[0] * sizes[1] != world_size)
        sp_refuse(node, "two sizes whose product is world_size, which is %d", world_size);
    dense->mesh_data = (int)sizes[0];
    dense->mesh_model = (int)sizes[1];
}

/* A checkpoint names optimizer state after a table, or after <layer>.<role>. */
static void check_state_name(const sp_node *name, const shardplan_plan *plan, const sp_layer *layer,
                             const char *role)
{
    if (!layer->name || plan->optimizer.type == SHARDPLAN_NO_OPTIMIZER)
        return;
    sp_text stem = {0};
    sp_text_printf(&stem, "%s.%s", layer->name, role);
    const json_t *other =
        sp_allocated(name->faults, !stem.failed) ? json_object_get(plan->names, stem.data) : NULL;
    if (other && json_integer_value(other) >= 0)
        sp_refuse(name,
                  "another name, as a checkpoint would give the optimizer state of its %s and of "
                  "tables[%" JSON_INTEGER_FORMAT "] the same name",
                  role, json_integer_value(other));
    free(stem.data);
}

static void read_layer(const sp_node *node, shardplan_plan *plan, sp_layer *layer)
{
    if (!sp_read_object(node, sp_layer_keys))
        return;
    const sp_node name = sp_member(node, "name"), sharding = sp_member(node, "sharding");
    int op = SHARDPLAN_RELU; /* which asks for nothing more, if the op has a fault */
    sp_read_type(node, sp_layer_keys, SP_ALL, &op);
    layer->op = (shardplan_op)op;
    layer->description = json_string_value(sp_member(node, "description").value);
    if (name.value || sp_op_has_weights(layer->op))
        sp_read_own_name(&name, plan, -1 - (int64_t)node->index, &layer->name);
    sp_read_scalars(node, sp_layer_keys, SP_READ_EARLY, SP_BIT(op), layer);
    if (sp_op_has_weights(layer->op))
        check_state_name(&name, plan, layer, "weight");
    if (layer->bias)
        check_state_name(&name, plan, layer, "bias");
    sp_read_scalars(node, sp_layer_keys, SP_READ_LATE, SP_BIT(op), layer);
    const unsigned allowed = SP_BIT(SHARDPLAN_DATA_PARALLEL) | SP_BIT(SHARDPLAN_ROW_WISE) |
                             SP_BIT(SHARDPLAN_COLUMN_WISE);
    if (sharding.value && op == SHARDPLAN_LINEAR)
        sp_read_sharding(&sharding, sp_layer_sharding_keys, allowed, &layer->sharding);
}

void sp_read_dense(const sp_node *node, shardplan_plan *plan)
{
    sp_dense *dense = &plan->dense;
    const size_t earlier_faults = node->faults->count;
    if (!sp_read_object(node, sp_dense_keys))
        return;
    const sp_node mesh = sp_member(node, "mesh"), layers = sp_member(node, "layers");
    read_mesh(&mesh, plan->world_size, dense);
    sp_read_scalars(node, sp_dense_keys, SP_READ_LATE, SP_ALL, dense);
    const size_t count = sp_read_list(&layers, "layers");
    dense->layers = SP_NEW(sp_layer, count);
    if (!sp_allocated(node->faults, dense->layers))
        return;
    int64_t width = dense->in_features;
    for (size_t l = 0; l < count; l++) {
        const sp_node entry = sp_element(&layers, l);
        dense->layers[l] = (sp_layer){
            .sharding = SHARDPLAN_DATA_PARALLEL, .in_features = width, .out_features = width};
        read_layer(&entry, plan, &dense->layers[l]);
        width = dense->layers[l].out_features;
    }
    if (node->faults->count == earlier_faults)
        dense->layer_count = count;
}
