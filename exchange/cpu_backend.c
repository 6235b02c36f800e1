/* The CPU device with its thread count, and the host transport. */
#include "base/alloc.h"
#include "exchange/backend.h"
#include "exchange/host_transport.h"
#include "kernels/cpu/cpu.h"

#include <omp.h>
#include <sched.h>

static void destroy(sp_backend *backend)
{
    if (backend && backend->device)
        backend->device->ops->destroy(backend->device);
    free(backend);
}

static shardplan_status connect(sp_backend *backend, shardplan_comm *comm, int local_size,
                                sp_transport **out, shardplan_error **error)
{
    (void)backend;
    return sp_host_transport_create(comm, local_size, out, error);
}

/* Splits each core among the machine's ranks that may run on it, and adds up this rank's parts. */
static shardplan_status share_cores(shardplan_comm *comm, int *threads, shardplan_error **error)
{
    struct {
        uint64_t machine;
        cpu_set_t cores;
    } mine = {.machine = sp_machine_id()};
    if (sched_getaffinity(0, sizeof mine.cores, &mine.cores) != 0) {
        for (int core = 0; core < SP_MIN(omp_get_num_procs(), CPU_SETSIZE); core++)
            CPU_SET(core, &mine.cores);
    }
    const __typeof__(mine) *all = sp_comm_gather(comm, &mine, sizeof mine, error);
    double share = 1e-6; /* so that three thirds make a whole */
    for (int core = 0; all && core < CPU_SETSIZE; core++) {
        int users = 0;
        for (int r = 0; CPU_ISSET(core, &mine.cores) && r < shardplan_comm_size(comm); r++)
            users += all[r].machine == mine.machine && CPU_ISSET(core, &all[r].cores);
        share += users > 0 ? 1.0 / users : 0;
    }
    *threads = SP_MAX((int)share, 1);
    return all ? SHARDPLAN_OK : SHARDPLAN_TRANSPORT_ERROR;
}

shardplan_status sp_cpu_backend_create(shardplan_comm *comm, const shardplan_options *options,
                                       sp_backend **out, shardplan_error **error)
{
    int threads;
    shardplan_status status = share_cores(comm, &threads, error);
    if (status != SHARDPLAN_OK)
        return status;
    const char *asked_threads = getenv("OMP_NUM_THREADS"), *kernels = getenv("SHARDPLAN_KERNELS");
    if (options->threads > 0)
        threads = options->threads;
    else if (asked_threads && *asked_threads)
        threads = omp_get_max_threads();

    shardplan_error *local = NULL;
    sp_backend *backend = SP_NEW(sp_backend, 1);
    if (backend) {
        *backend = (sp_backend){.connect = connect, .destroy = destroy};
        status = sp_cpu_device_create(kernels && *kernels ? kernels : NULL, threads,
                                      &backend->device, &local);
    } else {
        status = sp_out_of_memory(&local, "a device");
    }
    const sp_intent intent = {.call = "opening the cpu device"};
    status = sp_comm_agree(comm, &intent, status, local, error);
    if (status == SHARDPLAN_OK)
        *out = backend;
    else
        destroy(backend);
    return status;
}
