/* NCCL has no time-out of its own. So the communicator is non-blocking, every wait for it or for
 * the GPU polls its state, and a failed or silent peer ends in ncclCommAbort. */
#include "exchange/nccl_transport.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/library.h"
#include "kernels/cuda/queue.h"

#include <nccl.h>

#include <sched.h>
#include <stdio.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) == sizeof((sp_nccl_group){0}.id), "the id must fit its place");

#define NCCL_FAILED                                                                                \
    "NCCL failed: %s; NCCL_DEBUG=WARN tells more, and SHARDPLAN_CUDA_STAGED=1 does without it"

/* Not linked: one rank needs none, and a process may have loaded its own, as PyTorch does. */
#ifndef SP_NCCL_LIBRARY
#define SP_NCCL_LIBRARY "libnccl.so.2"
#endif

#define NCCL_FUNCTIONS(each)                                                                       \
    each(ncclGetVersion) each(ncclGetErrorString) each(ncclGetUniqueId)                            \
        each(ncclCommInitRankConfig) each(ncclCommGetAsyncError) each(ncclCommFinalize)            \
            each(ncclCommAbort) each(ncclGroupStart) each(ncclGroupEnd) each(ncclSend)             \
                each(ncclRecv) each(ncclAllReduce)

typedef struct {
    sp_transport base;
    NCCL_FUNCTIONS(SP_FUNCTION_POINTER)
    sp_cuda_watch watch;
    sp_gpu *gpu;
    sp_nccl_group group;
    ncclComm_t comm; /* NULL once aborted */
    char trouble[256];
} nccl_transport;

static nccl_transport *watched(sp_cuda_watch *watch)
{
    return (nccl_transport *)((char *)watch - offsetof(nccl_transport, watch));
}

static ncclResult_t state_of(const nccl_transport *nccl)
{
    ncclResult_t state = ncclSuccess;
    const ncclResult_t code = nccl->ncclCommGetAsyncError(nccl->comm, &state);
    return code == ncclSuccess ? state : code;
}

static bool is_failure(ncclResult_t code)
{
    return code != ncclSuccess && code != ncclInProgress;
}

static const char *judge(nccl_transport *nccl, ncclResult_t state, double seconds)
{
    /* A peer may need a message from this rank's host before it can join the exchange. */
    const char *cause = nccl->group.progress(nccl->group.context);
    if (cause)
        snprintf(nccl->trouble, sizeof nccl->trouble, "%s", cause);
    else if (is_failure(state))
        snprintf(nccl->trouble, sizeof nccl->trouble, NCCL_FAILED, nccl->ncclGetErrorString(state));
    else if (seconds > nccl->group.timeout_seconds)
        snprintf(nccl->trouble, sizeof nccl->trouble,
                 "an NCCL exchange timed out after %g s (timeout_seconds, --timeout): a peer has "
                 "failed, or has not made the same call",
                 nccl->group.timeout_seconds);
    else
        return NULL;
    return nccl->trouble;
}

static const char *watch_trouble(sp_cuda_watch *watch, double seconds)
{
    return judge(watched(watch), state_of(watched(watch)), seconds);
}

/* In one group, as an abort by itself waits behind the other communicators' stuck kernels. */
static void abort_all(sp_cuda_watch *watch)
{
    const nccl_transport *nccl = watched(watch);
    (void)nccl->ncclGroupStart();
    for (sp_gpu *gpu = nccl->gpu; gpu->watches; gpu->watches = gpu->watches->next) {
        nccl_transport *each = watched(gpu->watches);
        if (each->comm)
            (void)nccl->ncclCommAbort(each->comm);
        each->comm = NULL;
    }
    (void)nccl->ncclGroupEnd();
}

/* Waits until the call that gave `code` has done its work on the host, as it must have before the
 * next call or any later work on the stream. Gives the trouble, or NULL. */
static const char *complete(nccl_transport *nccl, ncclResult_t code)
{
    const double start = sp_seconds();
    if (!is_failure(code))
        code = state_of(nccl);
    while (code != ncclSuccess) {
        if (judge(nccl, code, sp_seconds() - start)) {
            abort_all(&nccl->watch);
            return nccl->trouble;
        }
        sched_yield();
        code = state_of(nccl);
    }
    return NULL;
}

static bool can_start(const nccl_transport *nccl, sp_queue *queue)
{
    if (!nccl->comm)
        sp_cuda_fail(queue, SHARDPLAN_TRANSPORT_ERROR,
                     "NCCL was shut down after an earlier failure");
    return sp_cuda_ok(queue);
}

static shardplan_status finish(nccl_transport *nccl, sp_queue *queue, ncclResult_t code,
                               shardplan_error **error)
{
    const char *trouble = complete(nccl, code);
    sp_cuda_queued(queue, cudaSuccess, "an exchange");
    if (trouble)
        sp_cuda_fail(queue, SHARDPLAN_TRANSPORT_ERROR, "%s", trouble);
    return sp_cuda_report(queue, error);
}

static shardplan_status all_to_all(sp_transport *transport, sp_queue *queue, const sp_span *send,
                                   const sp_span *receive, shardplan_error **error)
{
    nccl_transport *nccl = (nccl_transport *)transport;
    const int self = nccl->group.rank;
    if (send[self].data != receive[self].data)
        sp_cuda_transfer(queue, receive[self].data, send[self].data, send[self].bytes);
    if (!can_start(nccl, queue))
        return sp_cuda_report(queue, error);

    /* Both sides know each size, so they agree on skipping the empty ones. */
    cudaStream_t stream = sp_cuda_stream(queue);
    ncclResult_t code = nccl->ncclGroupStart();
    for (int peer = 0; peer < nccl->group.size && !is_failure(code); peer++) {
        if (peer != self && send[peer].bytes > 0)
            code = nccl->ncclSend(send[peer].data, send[peer].bytes, ncclInt8, peer, nccl->comm,
                                  stream);
        if (peer != self && receive[peer].bytes > 0 && !is_failure(code))
            code = nccl->ncclRecv(receive[peer].data, receive[peer].bytes, ncclInt8, peer,
                                  nccl->comm, stream);
    }
    const ncclResult_t ended = nccl->ncclGroupEnd();
    return finish(nccl, queue, is_failure(code) ? code : ended, error);
}

static shardplan_status all_reduce(sp_transport *transport, sp_queue *queue, float *values,
                                   size_t count, sp_reduce_op op, shardplan_error **error)
{
    nccl_transport *nccl = (nccl_transport *)transport;
    if (!can_start(nccl, queue) || count == 0)
        return sp_cuda_report(queue, error);
    return finish(nccl, queue,
                  nccl->ncclAllReduce(values, values, count, ncclFloat32,
                                      op == SP_REDUCE_MAX ? ncclMax : ncclSum, nccl->comm,
                                      sp_cuda_stream(queue)),
                  error);
}

/* Finalizing sends what the network has not yet taken. But it and ncclCommDestroy may wait for the
 * other ranks, so it gets only a moment. */
static void leave(const nccl_transport *nccl)
{
    const double deadline = sp_seconds() + 1;
    ncclResult_t state = nccl->ncclCommFinalize(nccl->comm);
    while (!is_failure(state) && (state = state_of(nccl)) != ncclSuccess && sp_seconds() < deadline)
        sched_yield();
    (void)nccl->ncclCommAbort(nccl->comm);
}

static void destroy(sp_transport *transport)
{
    nccl_transport *nccl = (nccl_transport *)transport;
    CUcontext before = sp_gpu_enter(nccl->gpu);
    sp_gpu_settle(nccl->gpu);
    if (nccl->comm)
        leave(nccl);
    sp_gpu_leave(nccl->gpu, before);
    for (sp_cuda_watch **link = &nccl->gpu->watches; *link; link = &(*link)->next) {
        if (*link == &nccl->watch) {
            *link = nccl->watch.next;
            break;
        }
    }
    free(nccl);
}

static shardplan_status load(nccl_transport *nccl, shardplan_error **error)
{
    int version = 0;
    if (!SP_FIND_FUNCTIONS(dlopen(SP_NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL), nccl, NCCL_FUNCTIONS))
        return sp_fail(error, SHARDPLAN_DEVICE_ERROR,
                       "several GPUs need NCCL, which did not load (%s); add its folder to "
                       "LD_LIBRARY_PATH, or set SHARDPLAN_CUDA_STAGED=1 to do without it",
                       dlerror());
    if (nccl->ncclGetVersion(&version) != ncclSuccess || version < NCCL_VERSION(2, 22, 0))
        return sp_fail(
            error, SHARDPLAN_DEVICE_ERROR,
            "NCCL has version %d.%d; allowed: 2.22 or later, as an older one can hang in "
            "a time-out; upgrade it, or set SHARDPLAN_CUDA_STAGED=1 to do without it",
            version / 10000, version / 100 % 100);
    return SHARDPLAN_OK;
}

static shardplan_status make_id(nccl_transport *nccl, sp_nccl_group *group, shardplan_error **error)
{
    ncclUniqueId id;
    CUcontext before = sp_gpu_enter(nccl->gpu);
    const ncclResult_t code = nccl->ncclGetUniqueId(&id);
    sp_gpu_leave(nccl->gpu, before);
    if (code != ncclSuccess)
        return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, NCCL_FAILED,
                       nccl->ncclGetErrorString(code));
    memcpy(group->id, &id, sizeof id);
    return SHARDPLAN_OK;
}

shardplan_status sp_nccl_create(sp_device *device, sp_nccl_group *group, sp_transport **out,
                                shardplan_error **error)
{
    static const sp_transport_ops ops = {.destroy = destroy,
                                         .reserve = sp_reserve_nothing,
                                         .all_to_all = all_to_all,
                                         .all_reduce = all_reduce};
    nccl_transport *nccl = SP_NEW(nccl_transport, 1);
    if (!nccl)
        return sp_out_of_memory(error, "a transport");
    nccl->base = (sp_transport){.ops = &ops, .name = "nccl", .is_one_lane = true};
    nccl->gpu = (sp_gpu *)device;
    shardplan_status status = load(nccl, error);
    if (status == SHARDPLAN_OK && group->rank == 0)
        status = make_id(nccl, group, error);
    if (status == SHARDPLAN_OK)
        *out = &nccl->base;
    else
        free(nccl);
    return status;
}

shardplan_status sp_nccl_connect(sp_transport *transport, const sp_nccl_group *group,
                                 shardplan_error **error)
{
    nccl_transport *nccl = (nccl_transport *)transport;
    nccl->group = *group;
    nccl->watch = (sp_cuda_watch){nccl->gpu->watches, watch_trouble, abort_all};
    nccl->gpu->watches = &nccl->watch;

    ncclUniqueId id;
    memcpy(&id, group->id, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CUcontext before = sp_gpu_enter(nccl->gpu);
    const char *trouble = complete(
        nccl, nccl->ncclCommInitRankConfig(&nccl->comm, group->size, id, group->rank, &config));
    sp_gpu_leave(nccl->gpu, before);
    if (trouble)
        return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "connecting the GPUs: %s", trouble);
    return SHARDPLAN_OK;
}
