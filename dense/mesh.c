#include "dense/mesh.h"

#include "base/alloc.h"
#include "base/random.h"

#include <inttypes.h>

static shardplan_status read_sizes(sp_position *position, int world_size, int axes,
                                   const int *sizes, shardplan_error **error)
{
    if (axes < 1 || axes > SHARDPLAN_MAX_MESH_AXES || !sizes)
        return sp_fail(error, SHARDPLAN_INVALID, "the mesh has %d axes; allowed: 1 to %d",
                       sizes ? axes : 0, SHARDPLAN_MAX_MESH_AXES);
    int64_t product = 1;
    for (int axis = 0; axis < axes; axis++) {
        if (sizes[axis] < 1)
            return sp_fail(error, SHARDPLAN_INVALID,
                           "the mesh's sizes[%d] is %d; allowed: 1 or more", axis, sizes[axis]);
        position->sizes[axis] = sizes[axis];
        product = sp_multiply(product, sizes[axis]);
    }
    if (product != world_size)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the mesh's sizes multiply to %" PRId64 ", but world_size is %d", product,
                       world_size);
    position->axes = axes;
    return SHARDPLAN_OK;
}

/* If every rank finds itself in the list, that holds each once. */
static shardplan_status find_rank(shardplan_mesh *mesh, const int *ranks, shardplan_error **error)
{
    const int rank = mesh->runtime->rank, world_size = mesh->runtime->plan->world_size;
    int index = ranks ? 0 : rank;
    while (ranks && index < world_size && ranks[index] != rank)
        index++;
    if (index == world_size)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the mesh's ranks lack rank %d; they must hold each of 0 to %d once", rank,
                       world_size - 1);
    for (int axis = mesh->position.axes - 1; axis >= 0; axis--) {
        mesh->position.coordinates[axis] = index % mesh->position.sizes[axis];
        index /= mesh->position.sizes[axis];
    }
    return SHARDPLAN_OK;
}

static shardplan_status set_up(shardplan_mesh *mesh, int axes, const int *sizes, const int *ranks,
                               shardplan_error **error)
{
    shardplan_runtime *runtime = mesh->runtime;
    shardplan_status status =
        read_sizes(&mesh->position, runtime->plan->world_size, axes, sizes, error);
    if (status == SHARDPLAN_OK)
        status = find_rank(mesh, ranks, error);
    if (status != SHARDPLAN_OK)
        return status;
    int longest = 1;
    for (int axis = 0; axis < axes; axis++)
        longest = SP_MAX(longest, sizes[axis]);
    mesh->spans = SP_NEW(sp_span, 2 * longest);
    if (!mesh->spans)
        return sp_out_of_memory(error, "a mesh");
    status = sp_runtime_open_queue(runtime, &mesh->link, error);
    if (status != SHARDPLAN_OK)
        return status;
    return runtime->device->ops->dense(mesh->link.queue, &mesh->kernels, error);
}

/* The rank's row-major index along a set of axes. */
static int index_along(const sp_position *position, unsigned axes)
{
    int index = 0;
    for (int axis = 0; axis < position->axes; axis++) {
        if (axes >> axis & 1)
            index = index * position->sizes[axis] + position->coordinates[axis];
    }
    return index;
}

static shardplan_status connect_group(shardplan_mesh *mesh, unsigned axes, bool in_rank_order,
                                      shardplan_error **error)
{
    shardplan_runtime *runtime = mesh->runtime;
    sp_group *group = &mesh->groups[axes];
    for (int axis = 0; axis < mesh->position.axes; axis++) {
        if (axes >> axis & 1 && mesh->position.sizes[axis] == 1)
            return SHARDPLAN_OK; /* no schedule names such an axis */
    }
    if (in_rank_order && sp_group_size(&mesh->position, axes) == runtime->plan->world_size) {
        group->transport = runtime->transport;
        return SHARDPLAN_OK;
    }
    shardplan_status status =
        sp_comm_split(runtime->comm, index_along(&mesh->position, ~axes),
                      index_along(&mesh->position, axes), &group->comm, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    status = runtime->backend->connect(runtime->backend, group->comm, 1, &group->transport, &local);
    return sp_mesh_agree(mesh, (sp_intent){.call = "shardplan_mesh_create"}, status, local, error);
}

shardplan_status shardplan_mesh_create(shardplan_runtime *runtime, int axes, const int *sizes,
                                       const int *ranks, shardplan_mesh **out,
                                       shardplan_error **error)
{
    sp_intent intent = {.call = "shardplan_mesh_create",
                        .mismatch = "they must pass the same sizes and ranks"};
    *out = NULL;
    shardplan_status status = sp_runtime_check(runtime, intent.call, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    shardplan_mesh *mesh = SP_NEW(shardplan_mesh, 1);
    if (mesh)
        *mesh = (shardplan_mesh){.runtime = runtime};
    runtime->handles += mesh != NULL;
    status = mesh ? set_up(mesh, axes, sizes, ranks, &local) : sp_out_of_memory(&local, "a mesh");

    bool in_rank_order = true;
    if (status == SHARDPLAN_OK) {
        intent.detail = sp_hash(0, sizes, (size_t)axes * sizeof *sizes);
        for (int i = 0; i < runtime->plan->world_size; i++) {
            in_rank_order &= !ranks || ranks[i] == i;
            intent.detail = sp_random_at(intent.detail, (uint64_t)(ranks ? ranks[i] : i));
        }
    }
    status = sp_comm_agree(runtime->comm, &intent, status, local, error);
    if (mesh && status == SHARDPLAN_OK)
        mesh->number = sp_comm_number(runtime->comm);
    for (unsigned set = 1; mesh && status == SHARDPLAN_OK && set < 1U << axes; set++)
        status = connect_group(mesh, set, in_rank_order, error);
    if (sp_runtime_note(runtime, status) == SHARDPLAN_OK)
        *out = mesh;
    else
        shardplan_mesh_destroy(mesh);
    return status;
}

void shardplan_mesh_destroy(shardplan_mesh *mesh)
{
    if (!mesh)
        return;
    sp_runtime_close_queue(mesh->runtime, &mesh->link);
    for (sp_group *group = mesh->groups; group < mesh->groups + SP_COUNT(mesh->groups); group++) {
        if (group->comm && group->transport)
            group->transport->ops->destroy(group->transport);
        shardplan_comm_destroy(group->comm);
    }
    sp_buffer_release(&mesh->runtime->budget, &mesh->memory);
    sp_schedule_destroy(&mesh->schedule);
    free(mesh->spans);
    sp_runtime_drop_handle(mesh->runtime, mesh->number);
    free(mesh);
}

shardplan_status sp_mesh_check(const shardplan_mesh *mesh, const char *call,
                               shardplan_error **error)
{
    if (!mesh)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the handle is NULL", call);
    return sp_runtime_check(mesh->runtime, call, error);
}

shardplan_status sp_mesh_agree(shardplan_mesh *mesh, sp_intent intent, shardplan_status status,
                               shardplan_error *local, shardplan_error **error)
{
    intent.object = mesh->number;
    return sp_runtime_note(mesh->runtime,
                           sp_comm_agree(mesh->runtime->comm, &intent, status, local, error));
}
