/* The way up for the arrays of jobs: the same bytes twice, pinned on the host and on the device.
 * What went up stays while there is room, so a step like the last one uploads nothing. */
#ifndef SP_KERNELS_CUDA_STAGING_H
#define SP_KERNELS_CUDA_STAGING_H

#include "base/common.h"

#include <string.h>

/* Uploads that are remembered. A step has under half as many. */
enum { SP_KEPT_UPLOADS = 64 };

typedef struct {
    char *host, *device;
    size_t bytes, used;
    size_t ends[SP_KEPT_UPLOADS]; /* of the first uploads, which lie one behind the other */
    int kept;
} sp_staging;

/* Only while no queued work needs what is there. */
static inline void sp_staging_clear(sp_staging *staging)
{
    staging->used = 0;
    staging->kept = 0;
}

/* Between two waits, a queue needs at most half. */
static inline bool sp_staging_is_half_full(const sp_staging *staging)
{
    return staging->used > staging->bytes / 2 || staging->kept > SP_KEPT_UPLOADS / 2;
}

/* The offset of an upload that equals the `bytes` behind the last one; else those are taken, and
 * the caller must upload them. */
static inline size_t sp_staging_find(sp_staging *staging, size_t bytes, bool *is_new)
{
    const size_t fresh = staging->used;
    *is_new = false;
    for (size_t i = 0, start = 0; i < (size_t)staging->kept; start = staging->ends[i++]) {
        if (staging->ends[i] - start == bytes &&
            memcmp(staging->host + start, staging->host + fresh, bytes) == 0)
            return start;
    }
    *is_new = true;
    staging->used += bytes;
    if (staging->kept < SP_KEPT_UPLOADS)
        staging->ends[staging->kept++] = staging->used;
    return fresh;
}

#endif
