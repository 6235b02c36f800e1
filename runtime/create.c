/* A runtime's creation and its end. */
#include "base/alloc.h"
#include "base/random.h"
#include "base/sized.h"
#include "base/text.h"
#include "runtime/layout.h"
#include "runtime/shards.h"
#include "runtime/store.h"

#include <inttypes.h>
#include <stdio.h>

static shardplan_status read_options(const shardplan_options *theirs, shardplan_options *options,
                                     shardplan_comm *comm, shardplan_error **error)
{
    shardplan_status status =
        sp_read_sized(options, sizeof *options, theirs, "shardplan_options", error);
    if (options->threads < 0 || options->threads > SP_MAX_THREADS)
        status = sp_fail(error, SHARDPLAN_INVALID, "threads is %d; allowed: 0 (automatic) to %d",
                         options->threads, SP_MAX_THREADS);
    return status == SHARDPLAN_OK
               ? shardplan_comm_set_timeout(comm, options->timeout_seconds, error)
               : status;
}

static shardplan_status check_launch(const shardplan_plan *plan, const shardplan_comm *comm,
                                     shardplan_error **error)
{
    const int ranks = shardplan_comm_size(comm), rank = shardplan_comm_rank(comm);
    if (!plan)
        return sp_fail(error, SHARDPLAN_INVALID, "shardplan_runtime_create: the plan is NULL");
    const char *source = plan->source ? plan->source : "the plan";
    if (plan->world_size != ranks)
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "%s has world_size %d, but the job has %d rank%s; launch it with mpirun -n "
            "%d, or change the plan (--world-size %d%s)",
            source, plan->world_size, ranks, ranks == 1 ? "" : "s", plan->world_size, ranks,
            plan->local_size < plan->world_size ? ", with a --local-size that divides it" : "");
    shardplan_memory memory = {.size = sizeof memory};
    if (shardplan_plan_rank_memory(plan, rank, &memory) != SHARDPLAN_OK)
        return sp_out_of_memory(error, "the plan's memory model");
    if (memory.limit_bytes > 0 && memory.total_bytes > memory.limit_bytes)
        return sp_fail(error, SHARDPLAN_DOES_NOT_FIT,
                       "%s needs %s on rank %d, but memory_per_rank is %s", source,
                       sp_format_bytes(memory.total_bytes).text, rank,
                       sp_format_bytes(memory.limit_bytes).text);
    return SHARDPLAN_OK;
}

/* Up to the point where all ranks know that they hold the same job. */
static shardplan_status start(shardplan_runtime *runtime, const shardplan_plan *plan,
                              shardplan_comm *comm, const shardplan_options *options,
                              shardplan_error **error)
{
    shardplan_error *local = NULL;
    shardplan_status status = runtime ? read_options(options, &runtime->options, comm, &local)
                                      : sp_out_of_memory(&local, "a runtime");
    if (status == SHARDPLAN_OK)
        status = check_launch(plan, comm, &local);
    if (status == SHARDPLAN_OK)
        status = shardplan_plan_copy(plan, &runtime->plan, &local);
    char summary[256] = "";
    sp_intent intent = {.call = "shardplan_runtime_create",
                        .mismatch = "give every rank the same plan and the same overriding flags",
                        .summary = summary};
    if (status == SHARDPLAN_OK) {
        intent.detail = sp_plan_hash(plan);
        (void)snprintf(summary, sizeof summary, "%.200s (fingerprint %016" PRIx64 ")",
                       plan->source ? plan->source : "a plan", intent.detail);
    }
    status = sp_comm_agree(comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK || !runtime)
        return status;
    intent.detail = sp_random_at(runtime->options.seed, runtime->options.skip_init);
    intent.mismatch = "give every rank the same";
    (void)snprintf(summary, sizeof summary, "seed %" PRIu64 "%s", runtime->options.seed,
                   runtime->options.skip_init ? " with skip_init" : "");
    return sp_comm_agree(comm, &intent, SHARDPLAN_OK, NULL, error);
}

static shardplan_status open_device(shardplan_runtime *runtime, shardplan_comm *comm,
                                    shardplan_error **error)
{
    const shardplan_plan *plan = runtime->plan;
    runtime->rank = shardplan_comm_rank(comm);
    shardplan_status status = sp_comm_split(comm, 0, runtime->rank, &runtime->comm, error);
    if (status == SHARDPLAN_OK)
        status = (plan->device == SHARDPLAN_CUDA ? sp_cuda_backend_create : sp_cpu_backend_create)(
            runtime->comm, &runtime->options, &runtime->backend, error);
    if (status != SHARDPLAN_OK)
        return status;
    runtime->device = runtime->backend->device;
    runtime->budget = (sp_budget){.device = runtime->device,
                                  .rank = runtime->rank,
                                  .limit = plan->memory_limits ? plan->memory_limits[runtime->rank]
                                                               : SP_TOO_LARGE};
    sp_backend *backend = runtime->backend;
    status = backend->connect(backend, runtime->comm, plan->local_size, &runtime->transport, error);
    if (status == SHARDPLAN_OK && runtime->transport->is_one_lane && plan->table_count > 0)
        return backend->connect(backend, runtime->comm, plan->local_size, &runtime->id_transport,
                                error);
    return status;
}

static shardplan_status create_shards(shardplan_runtime *runtime, shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_runtime_create"};
    shardplan_error *local = NULL;
    shardplan_status status =
        runtime->device->ops->queue_create(runtime->device, &runtime->queue, &local);
    if (status == SHARDPLAN_OK)
        status = sp_shards_create(runtime, &local);
    /* Filling is slow, and the layout of a table too large for another rank may be huge. */
    status = sp_comm_agree(runtime->comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    local = NULL;
    status = sp_layout_create(runtime, &runtime->layout, &local);
    if (status == SHARDPLAN_OK)
        status = sp_shards_fill(runtime, &local);
    if (status == SHARDPLAN_OK)
        status = sp_stores_create(runtime, &local);
    return sp_comm_agree(runtime->comm, &intent, status, local, error);
}

shardplan_status shardplan_runtime_create(const shardplan_plan *plan, shardplan_comm *comm,
                                          const shardplan_options *options, shardplan_runtime **out,
                                          shardplan_error **error)
{
    shardplan_runtime *runtime = SP_NEW(shardplan_runtime, 1);
    shardplan_status status = start(runtime, plan, comm, options, error);
    if (status == SHARDPLAN_OK && runtime)
        status = open_device(runtime, comm, error);
    if (status == SHARDPLAN_OK && runtime)
        status = create_shards(runtime, error);
    if (status != SHARDPLAN_OK) {
        shardplan_runtime_destroy(runtime);
        runtime = NULL;
    }
    *out = runtime;
    return status;
}

static void free_if_unused(shardplan_runtime *runtime)
{
    if (!runtime->is_destroyed || runtime->handles > 0)
        return;
    if (runtime->kept)
        runtime->destroy_kept(runtime->kept);
    sp_stores_destroy(runtime);
    sp_layout_destroy(runtime, runtime->layout);
    sp_shards_destroy(runtime);
    if (runtime->queue)
        runtime->device->ops->queue_destroy(runtime->queue);
    if (runtime->id_transport)
        runtime->id_transport->ops->destroy(runtime->id_transport);
    if (runtime->transport)
        runtime->transport->ops->destroy(runtime->transport);
    sp_backend_destroy(runtime->backend);
    shardplan_comm_destroy(runtime->comm);
    shardplan_plan_destroy(runtime->plan);
    free(runtime);
}

void shardplan_runtime_destroy(shardplan_runtime *runtime)
{
    if (!runtime)
        return;
    runtime->is_destroyed = true;
    if (runtime->comm)
        sp_comm_note_destroyed(runtime->comm, runtime->comm->number);
    free_if_unused(runtime);
}

void sp_runtime_drop_handle(shardplan_runtime *runtime, uint64_t number)
{
    sp_comm_note_destroyed(runtime->comm, number);
    runtime->handles--;
    free_if_unused(runtime);
}
