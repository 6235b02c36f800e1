/* Asking for memory before it is needed. */
#ifndef SP_KERNELS_CPU_PREFETCH_H
#define SP_KERNELS_CPU_PREFETCH_H

#include "base/arithmetic.h"

#define SP_INLINE static inline __attribute__((always_inline))

enum { SP_LINE_BYTES = 64 };
/* How far to prefetch what is read in order. */
enum { SP_LIST_BYTES_AHEAD = 2048 };

/* Into the second-level cache, which has room for more pending lines than the first. On Zen 4 that
 * nearly doubles the rate of a gather. */
SP_INLINE void sp_prefetch_line(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

/* Asks for every cache line under `bytes` bytes. */
SP_INLINE void sp_prefetch(const void *start, size_t bytes)
{
    for (size_t offset = 0; offset < bytes; offset += SP_LINE_BYTES)
        sp_prefetch_line((const char *)start + offset);
    sp_prefetch_line((const char *)start + bytes - 1);
}

/* An address that may lie past its array. */
SP_INLINE const void *sp_bytes_after(const void *start, size_t bytes)
{
    return (const void *)((uintptr_t)start + bytes); /* NOLINT(performance-no-int-to-ptr) */
}

/* For a list that is read in order. The processor's own prefetch falls behind while rows fill its
 * queues, and in the small pages that ranks share. */
SP_INLINE void sp_prefetch_list(const void *entry)
{
    sp_prefetch_line(sp_bytes_after(entry, SP_LIST_BYTES_AHEAD));
}

/* How many rows ahead to prefetch: enough bytes to cover memory's latency, within the cache. */
SP_INLINE uint32_t sp_rows_ahead(size_t row_bytes)
{
    return (uint32_t)(8192 / SP_MAX(row_bytes, SP_LINE_BYTES) + 1);
}

#endif
