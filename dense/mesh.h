/* The inside of a mesh: groups of ranks, and the executor that runs a schedule on them. */
#ifndef SP_DENSE_MESH_H
#define SP_DENSE_MESH_H

#include "kernels/dense.h"
#include "planner/spmd/schedule.h"
#include "runtime/runtime.h"

#include <shardplan/dense.h>

/* The ranks that differ from this one along a set of axes, in the order of their coordinates. */
typedef struct {
    shardplan_comm *comm; /* NULL where the transport is the runtime's, or there is none */
    sp_transport *transport;
} sp_group;

/* The caller's memory in a slot. */
typedef struct {
    float *data;
    int64_t stride; /* of its rows; 0: packed */
    int64_t extent; /* floats from the first to the last */
} sp_binding;

struct shardplan_mesh {
    shardplan_runtime *runtime;
    uint64_t number;
    sp_position position;
    sp_group groups[1 << SHARDPLAN_MAX_MESH_AXES]; /* by their axes, a bit each */
    const sp_dense_ops *kernels;
    sp_queue_link link;

    sp_schedule schedule;
    sp_buffer memory;
    sp_span *spans; /* [2][the longest axis] */
};

/* Refuses a NULL mesh or a broken runtime. */
shardplan_status sp_mesh_check(const shardplan_mesh *mesh, const char *call,
                               shardplan_error **error);
/* sp_comm_agree() among the runtime's ranks, which must also mean the same mesh. */
shardplan_status sp_mesh_agree(shardplan_mesh *mesh, sp_intent intent, shardplan_status status,
                               shardplan_error *local, shardplan_error **error);

/* The slots of bindings[SP_PARAMETERS] that sp_simplify() may use directly. */
unsigned sp_usable_slots(const sp_binding *bindings);

/* Reserves all that the mesh's schedule needs, so that running it allocates nothing. Not
 * collective. */
shardplan_status sp_mesh_prepare(shardplan_mesh *mesh, shardplan_error **error);
/* Runs the forward instructions or the backward ones. Collective, once all ranks are prepared. */
shardplan_status sp_mesh_run(shardplan_mesh *mesh, const sp_binding *bindings, bool backward,
                             const shardplan_call *call, shardplan_error **error);

#endif
