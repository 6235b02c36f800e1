/* Chooses each rank's GPU, and between NCCL and staging through the host. */
#include "base/alloc.h"
#include "base/random.h"
#include "exchange/backend.h"
#include "exchange/module.h"
#include "exchange/staged_transport.h"

#include <string.h>

/* Why ranks stage their exchanges. The largest of any rank holds for all. */
typedef enum { NOT_STAGED, STAGED_ON_REQUEST, STAGED_WITHOUT_NCCL, STAGED_ON_SHARED_GPU } staging;

#define STAGED ", so exchanges are staged through host memory, which is slower than NCCL"
static const char *const notices[] = {
    [STAGED_ON_REQUEST] = "SHARDPLAN_CUDA_STAGED is set" STAGED,
    [STAGED_WITHOUT_NCCL] = "shardplan was built without NCCL" STAGED,
    [STAGED_ON_SHARED_GPU] = "some ranks share a GPU" STAGED,
};

typedef struct {
    sp_backend base;
    const sp_cuda_module *module;
    staging staging;
} cuda_backend;

static const sp_intent connecting = {.call = "connecting the GPUs"};

static shardplan_status connect_nccl(const cuda_backend *cuda, shardplan_comm *comm,
                                     sp_nccl_group *group, sp_transport *transport,
                                     shardplan_error **error)
{
    shardplan_status status = sp_comm_broadcast(comm, group->id, sizeof group->id, 0, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    status = cuda->module->nccl_connect(transport, group, &local);
    return sp_comm_agree(comm, &connecting, status, local, error);
}

static const char *progress(void *comm)
{
    return sp_comm_progress(comm);
}

static shardplan_status connect_ranks(sp_backend *backend, shardplan_comm *comm, int local_size,
                                      sp_transport **out, shardplan_error **error)
{
    (void)local_size;
    const cuda_backend *cuda = (const cuda_backend *)backend;
    sp_nccl_group group = {.rank = shardplan_comm_rank(comm),
                           .size = shardplan_comm_size(comm),
                           .timeout_seconds = comm ? comm->timeout_seconds : 0,
                           .progress = progress,
                           .context = comm};
    const bool uses_nccl = group.size > 1 && cuda->staging == NOT_STAGED;
    sp_transport *transport = NULL;
    shardplan_error *local = NULL;
    shardplan_status status =
        uses_nccl
            ? cuda->module->nccl_create(backend->device, &group, &transport, &local)
            : sp_staged_transport_create(cuda->module, backend->device, comm, &transport, &local);
    if (transport && group.size > 1)
        transport->notice = notices[cuda->staging];
    status = sp_comm_agree(comm, &connecting, status, local, error);
    if (status == SHARDPLAN_OK && uses_nccl)
        status = connect_nccl(cuda, comm, &group, transport, error);
    if (status == SHARDPLAN_OK)
        *out = transport;
    else if (transport)
        transport->ops->destroy(transport);
    return status;
}

static shardplan_status open_gpu(cuda_backend *cuda, const shardplan_options *options,
                                 int rank_in_machine, uint64_t *bus_id, shardplan_error **error)
{
    static const sp_module_kind kind = {.name = "CUDA",
                                        .file = "shardplan-cuda.so",
                                        .variable = "SHARDPLAN_CUDA_MODULE",
                                        .symbol = "shardplan_cuda_module_v1",
                                        .option = "--with-cuda",
                                        .need = "device is cuda and needs a GPU",
                                        .otherwise = "pass --device cpu",
                                        .failure = SHARDPLAN_DEVICE_ERROR};
    int gpus = 0;
    cuda->module = sp_load_module(&kind, error);
    const shardplan_status status =
        cuda->module ? cuda->module->count_gpus(&gpus, error) : kind.failure;
    if (status != SHARDPLAN_OK)
        return status;
    const int gpu = options->has_gpu || options->gpu ? options->gpu : rank_in_machine % gpus;
    if (gpu < 0 || gpu >= gpus)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "options.gpu is %d; allowed: 0 to %d, the GPUs that this rank sees", gpu,
                       gpus - 1);
    return cuda->module->device_create(gpu, options->tf32, &cuda->base.device, bus_id, error);
}

/* What NCCL tells GPUs apart by. So a card's MIG slices are one GPU, and its number plays no part,
 * which a scheduler may make 0 for every rank. */
static uint64_t place_of(uint64_t bus_id)
{
    const char *host = getenv("NCCL_HOSTID");
    return sp_random_at(host ? sp_hash(0, host, strlen(host)) : sp_machine_id(), bus_id);
}

static staging own_staging(const cuda_backend *cuda, int rank, const uint64_t *places)
{
    for (int r = 0; r < rank; r++) {
        if (places[r] == places[rank])
            return STAGED_ON_SHARED_GPU;
    }
    if (!cuda->module->nccl_connect)
        return STAGED_WITHOUT_NCCL;
    const char *request = getenv("SHARDPLAN_CUDA_STAGED");
    return request && *request && strcmp(request, "0") != 0 ? STAGED_ON_REQUEST : NOT_STAGED;
}

static shardplan_status agree_on_staging(cuda_backend *cuda, shardplan_comm *comm, uint64_t place,
                                         shardplan_error **error)
{
    const uint64_t *places = sp_comm_gather(comm, &place, sizeof place, error);
    if (!places)
        return SHARDPLAN_TRANSPORT_ERROR;
    uint64_t reason = own_staging(cuda, shardplan_comm_rank(comm), places);
    const shardplan_status status = sp_comm_maximum(comm, &reason, error);
    cuda->staging = (staging)reason;
    return status;
}

shardplan_status sp_cuda_backend_create(shardplan_comm *comm, const shardplan_options *options,
                                        sp_backend **out, shardplan_error **error)
{
    const uint64_t machine = sp_machine_id();
    const uint64_t *machines = sp_comm_gather(comm, &machine, sizeof machine, error);
    if (!machines)
        return SHARDPLAN_TRANSPORT_ERROR;
    int rank_in_machine = 0;
    for (int r = 0; r < shardplan_comm_rank(comm); r++)
        rank_in_machine += machines[r] == machine;

    shardplan_error *local = NULL;
    uint64_t bus_id = 0;
    cuda_backend *cuda = SP_NEW(cuda_backend, 1);
    const shardplan_status own = cuda ? open_gpu(cuda, options, rank_in_machine, &bus_id, &local)
                                      : sp_out_of_memory(&local, "the CUDA backend");
    shardplan_status status =
        sp_comm_agree(comm, &(sp_intent){.call = "choosing the GPUs"}, own, local, error);
    if (status == SHARDPLAN_OK && own == SHARDPLAN_OK) {
        cuda->base.connect = connect_ranks;
        status = agree_on_staging(cuda, comm, place_of(bus_id), error);
    }
    if (status == SHARDPLAN_OK)
        *out = (sp_backend *)cuda;
    else
        sp_backend_destroy((sp_backend *)cuda);
    return status;
}
