#include "planner/spmd/dense_memory.h"

#include "base/alloc.h"
#include "planner/plan/parameters.h"
#include "planner/spmd/lower.h"

/* Fills one entry per place on the model axis, as the data axis only repeats them. */
static bool add_parameters(const shardplan_plan *plan, sp_memory *ranks)
{
    shardplan_plan layers_alone = *plan;
    layers_alone.table_count = 0;
    layers_alone.world_size = plan->dense.mesh_model;
    sp_parameter *parameters;
    size_t count;
    if (!sp_list_parameters(&layers_alone, &parameters, &count))
        return false;
    for (const sp_parameter *p = parameters; p < parameters + count; p++) {
        for (int64_t i = 0; i < sp_grid_shard_count(&p->grid); i++) {
            const sp_shard shard = sp_grid_shard(&p->grid, i);
            sp_memory_add(&ranks[shard.rank],
                          sp_storage_memory(p->dtype, p->optimizer.type, shard.rows.size,
                                            shard.columns.size));
            /* A kept gradient, with a number per row for its norm, and their padding. */
            const int64_t kept =
                sp_add(sp_multiply(shard.rows.size, 4 * (shard.columns.size + 2)), 128);
            if (plan->accumulate > 0 && p->optimizer.type != SHARDPLAN_NO_OPTIMIZER)
                sp_memory_add(&ranks[shard.rank], (sp_memory){.buffers = kept});
        }
    }
    sp_parameters_destroy(parameters, count);
    return true;
}

/* The most that the executor asks for, however the caller brings its samples. */
static bool find_buffer_bytes(const shardplan_plan *plan, int64_t *bytes)
{
    static const unsigned usable[] = {0, 1 << SP_INPUT, 1 << SP_OUTPUT, SP_FORWARD_SLOTS};
    sp_schedule schedule = {0};
    bool ok = true;
    *bytes = 0;
    for (size_t way = 0; ok && way < 2 * SP_COUNT(usable); way++) {
        const sp_batch_form form = sp_planned_batch(plan, way % 2);
        ok = sp_lower_layers(&schedule, &plan->dense, &form);
        if (ok) {
            sp_simplify(&schedule, usable[way / 2]);
            sp_assign_memory(&schedule);
            *bytes = SP_MAX(*bytes, sp_multiply(schedule.floats, sizeof(float)));
        }
    }
    *bytes = sp_add(*bytes, *bytes / SP_HEADROOM_DIVISOR);
    sp_schedule_destroy(&schedule);
    return ok;
}

bool sp_add_dense_memory(const shardplan_plan *plan, sp_memory *ranks)
{
    if (plan->dense.layer_count == 0)
        return true;
    sp_memory everywhere = {0}, *along_model = SP_NEW(sp_memory, plan->dense.mesh_model);
    const bool ok = along_model && add_parameters(plan, along_model) &&
                    find_buffer_bytes(plan, &everywhere.buffers);
    for (int rank = 0; ok && rank < plan->world_size; rank++) {
        sp_memory_add(&ranks[rank], along_model[rank % plan->dense.mesh_model]);
        sp_memory_add(&ranks[rank], everywhere);
    }
    free(along_model);
    return ok;
}
