/* The CPU device with its thread count, and the host transport. */
#include "base/alloc.h"
#include "exchange/backend.h"
#include "exchange/host_transport.h"
#include "kernels/cpu/cpu.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>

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

static void *start_more_threads(void *count)
{
    int *left = count;
    pthread_t next;
    if (--*left > 0 && pthread_create(&next, NULL, start_more_threads, left) == 0)
        pthread_join(next, NULL);
    return NULL;
}

/* Not inlined: clang starts OpenMP on entering a function with a parallel region, and its OpenMP
 * ends the process on a negative OMP_NUM_THREADS. */
static __attribute__((noinline)) void start_team(int threads)
{
#pragma omp parallel num_threads(threads)
    __asm__ volatile("");
}

static shardplan_status choose_threads(int asked, int *threads, shardplan_error **error)
{
    const char *variable = getenv("OMP_NUM_THREADS");
    if (variable && *variable) {
        char *end;
        const long number = strtol(variable, &end, 10);
        /* After a comma come the counts of nested teams. */
        if (number < 1 || number > SP_MAX_THREADS || !strchr(",", end[strspn(end, " \t\r\n")]))
            return sp_fail(error, SHARDPLAN_INVALID, "OMP_NUM_THREADS is \"%s\"; allowed: 1 to %d",
                           variable, SP_MAX_THREADS);
        *threads = (int)number;
    }
    *threads = asked > 0 ? asked : *threads;
    /* OpenMP ends the process where it cannot start a thread, so they are tried first. */
    int missing = *threads;
    start_more_threads(&missing);
    if (missing > 0)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "only %d of %d threads could be started; set a lower OMP_NUM_THREADS, or "
                       "raise the limits on processes and memory (ulimit -u, -v)",
                       *threads - missing, *threads);
    start_team(*threads); /* takes their stacks before the tables take the room */
    return SHARDPLAN_OK;
}

shardplan_status sp_cpu_backend_create(shardplan_comm *comm, const shardplan_options *options,
                                       sp_backend **out, shardplan_error **error)
{
    int threads;
    shardplan_status status = share_cores(comm, &threads, error);
    if (status != SHARDPLAN_OK)
        return status;
    const char *kernels = getenv("SHARDPLAN_KERNELS");
    shardplan_error *local = NULL;
    sp_backend *backend = SP_NEW(sp_backend, 1);
    status = backend ? choose_threads(options->threads, &threads, &local)
                     : sp_out_of_memory(&local, "a device");
    if (status == SHARDPLAN_OK) {
        *backend = (sp_backend){.connect = connect};
        status = sp_cpu_device_create(kernels && *kernels ? kernels : NULL, threads,
                                      &backend->device, &local);
    }
    const sp_intent intent = {.call = "opening the cpu device"};
    status = sp_comm_agree(comm, &intent, status, local, error);
    if (status == SHARDPLAN_OK)
        *out = backend;
    else
        sp_backend_destroy(backend);
    return status;
}
