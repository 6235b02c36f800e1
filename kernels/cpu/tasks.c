#include "kernels/cpu/tasks.h"

#include <omp.h>
#include <stdatomic.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Below this, waking the other threads takes longer than the work. */
enum { LEAST_PARALLEL_BYTES = 128 << 10 };

static void end_streaming(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

static bool is_worth_threads(const sp_tasks *tasks)
{
    uint64_t total = 0;
    for (size_t job = 0; job < tasks->jobs && total < LEAST_PARALLEL_BYTES; job++)
        total += tasks->bytes(tasks->context, job);
    return total >= LEAST_PARALLEL_BYTES;
}

/* Shares are numbered through all jobs, and each thread draws the next number when it is free. */
static void work(const sp_tasks *tasks, atomic_uint_fast64_t *next)
{
    uint64_t first = 0, ticket = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
    for (size_t job = 0; job < tasks->jobs; job++) {
        const uint64_t bytes = tasks->bytes(tasks->context, job);
        const uint64_t count = bytes ? (bytes - 1) / tasks->share_bytes + 1 : 0;
        for (; ticket < first + count;
             ticket = atomic_fetch_add_explicit(next, 1, memory_order_relaxed))
            tasks->run(
                tasks->context, job,
                (sp_share){(uint32_t)(ticket - first), (uint32_t)count, omp_get_thread_num()});
        first += count;
    }
    end_streaming();
}

void sp_run_tasks(const sp_tasks *tasks, int threads)
{
    if (threads > 1 && is_worth_threads(tasks)) {
        atomic_uint_fast64_t next = 0;
#pragma omp parallel num_threads(threads)
        work(tasks, &next);
        return;
    }
    for (size_t job = 0; job < tasks->jobs; job++) {
        if (tasks->bytes(tasks->context, job) > 0)
            tasks->run(tasks->context, job, (sp_share){.count = 1});
    }
    end_streaming();
}
