/* Spreads a stage's jobs over the threads, cutting large jobs into shares. */
#ifndef SP_KERNELS_CPU_TASKS_H
#define SP_KERNELS_CPU_TASKS_H

#include "base/arithmetic.h"

/* Small enough to even out the threads, and large enough to hide the start of a share. */
#define SP_SHARE_BYTES (UINT64_C(512) << 10)
/* For jobs that cannot be cut. */
#define SP_WHOLE_JOBS UINT64_MAX

typedef struct {
    uint32_t index, count;
    int thread;
} sp_share;

/* The share's part of n things. */
static inline sp_range sp_share_of(sp_share share, uint64_t n)
{
    if (share.count == 1)
        return (sp_range){0, (int64_t)n};
    return sp_chunk((int64_t)n, (int64_t)share.count, (int64_t)share.index);
}

typedef struct {
    const void *context;
    size_t jobs;
    /* Roughly the bytes that a job touches. A job of 0 is not run. */
    uint64_t (*bytes)(const void *context, size_t job);
    void (*run)(const void *context, size_t job, sp_share share);
    uint64_t share_bytes;
} sp_tasks;

/* Results must not depend on how jobs are cut, since that depends on `threads`. What they write
 * past the cache is visible on return. */
void sp_run_tasks(const sp_tasks *tasks, int threads);

#endif
