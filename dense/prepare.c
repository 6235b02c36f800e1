/* All that can fail before a schedule runs. */
#include "dense/mesh.h"
#include "planner/spmd/moves.h"

#include <limits.h>

static bool overlap(const sp_binding *a, const sp_binding *b)
{
    const uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return a_start < b_start + (uintptr_t)b->extent * sizeof(float) &&
           b_start < a_start + (uintptr_t)a->extent * sizeof(float);
}

unsigned sp_usable_slots(const sp_binding *bindings)
{
    unsigned usable = 0;
    for (int slot = SP_INPUT; slot < SP_PARAMETERS; slot++) {
        bool alone = true;
        for (int other = SP_INPUT; other < SP_PARAMETERS; other++)
            alone &= other == slot || !overlap(&bindings[slot], &bindings[other]);
        if (alone && bindings[slot].stride == 0)
            usable |= 1U << slot;
    }
    return usable;
}

/* BLAS counts rows and columns in an int. */
static shardplan_status check_gemm(const sp_schedule *schedule, const sp_instruction *at,
                                   shardplan_error **error)
{
    for (int k = 0; k < 2; k++) {
        const shardplan_dtensor *factor = sp_tensor_of(schedule, at->in[k]);
        const sp_piece piece = sp_piece_of(factor, &schedule->mesh);
        const int last = piece.dims - 1;
        if (sp_product(piece.sizes, 0, last) > INT_MAX || piece.sizes[last] > INT_MAX)
            return sp_fail(error, SHARDPLAN_INVALID,
                           "a linear has a factor of shape %s; allowed: up to %d rows and columns "
                           "on a rank",
                           sp_format_shape(factor).text, INT_MAX);
    }
    return SHARDPLAN_OK;
}

/* `joined` carries the floats of the all-reduces that share this one's message. */
static shardplan_status reserve_message(shardplan_mesh *mesh, const sp_instruction *at,
                                        int64_t *joined, shardplan_error **error)
{
    const sp_schedule *schedule = &mesh->schedule;
    const int64_t ranks = sp_group_size(&mesh->position, at->axes);
    int64_t sent = *joined + sp_piece_elements(sp_tensor_of(schedule, at->in[0]), &mesh->position);
    int64_t received =
        *joined + sp_piece_elements(sp_tensor_of(schedule, at->out), &mesh->position);
    *joined = at->joins_next ? sent : 0;
    if (at->action == SP_ALL_GATHER)
        sent *= ranks;
    if (at->action == SP_REDUCE_SCATTER)
        received *= ranks;
    sp_transport *transport = mesh->groups[at->axes].transport;
    return transport->ops->reserve(transport, (size_t)sent * sizeof(float),
                                   (size_t)received * sizeof(float), error);
}

shardplan_status sp_mesh_prepare(shardplan_mesh *mesh, shardplan_error **error)
{
    sp_schedule *schedule = &mesh->schedule;
    const sp_instruction *end = schedule->instructions + schedule->count;
    shardplan_status status = SHARDPLAN_OK;
    for (const sp_instruction *at = schedule->instructions; !status && at < end; at++)
        status = at->action == SP_GEMM ? check_gemm(schedule, at, error) : SHARDPLAN_OK;
    if (status != SHARDPLAN_OK)
        return status;

    sp_assign_memory(schedule);
    status = sp_buffer_reserve(&mesh->runtime->budget, &mesh->memory,
                               sp_multiply(schedule->floats, sizeof(float)),
                               "the buffers of dense layers", error);
    size_t updates = 0;
    int64_t joined = 0;
    for (size_t i = 0; status == SHARDPLAN_OK && i < schedule->count; i++) {
        const sp_instruction *at = &schedule->instructions[i];
        updates += at->action == SP_UPDATE;
        if (at->action == SP_ALL_REDUCE || sp_is_exchange(at->action))
            status = reserve_message(mesh, at, &joined, error);
    }
    if (status != SHARDPLAN_OK)
        return status;
    return mesh->runtime->device->ops->queue_reserve(
        mesh->link.queue, updates * (sizeof(sp_dense_update) + sizeof(sp_copy)), error);
}
