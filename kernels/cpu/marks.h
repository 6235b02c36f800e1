/* Setting the bits of changed rows. */
#ifndef SP_KERNELS_CPU_MARKS_H
#define SP_KERNELS_CPU_MARKS_H

#include "kernels/cpu/prefetch.h"

/* `is_shared`: another thread may set a bit of the same word. */
SP_INLINE void sp_mark(uint32_t *changed, uint32_t row, bool is_shared)
{
    uint32_t *word = &changed[row / 32];
    if (!is_shared)
        *word |= 1U << row % 32;
    else if (!(__atomic_load_n(word, __ATOMIC_RELAXED) >> row % 32 & 1))
        __atomic_fetch_or(word, 1U << row % 32, __ATOMIC_RELAXED);
}

/* A piece of a rising list, which shares only its first and last word with other pieces. */
SP_INLINE void sp_mark_rising(uint32_t *changed, const uint32_t *rows, size_t count)
{
    size_t first = 0, end = count;
    while (first < end && rows[first] / 32 == rows[0] / 32)
        sp_mark(changed, rows[first++], true);
    while (first < end && rows[end - 1] / 32 == rows[count - 1] / 32)
        sp_mark(changed, rows[--end], true);
    /* From both ends at once, as neighbours would wait for each other's word. */
    for (; first < end; first++, end--) {
        sp_mark(changed, rows[first], false);
        sp_mark(changed, rows[end - 1], false);
    }
}

#endif
