#include "embedding/overlap.h"

static uintptr_t end_of(const sp_extent *extent)
{
    return extent->start + (extent->rows - 1) * extent->stride + extent->width;
}

static bool touches(const sp_extent *extent, uintptr_t start, size_t bytes)
{
    if (start + bytes <= extent->start)
        return false;
    const size_t last =
        SP_MIN((start + bytes - 1 - extent->start) / extent->stride, extent->rows - 1);
    return start < extent->start + last * extent->stride + extent->width;
}

/* `later` starts no earlier. With one stride, its first row stands for all. */
static bool overlap(const sp_extent *earlier, const sp_extent *later)
{
    const size_t rows = earlier->stride == later->stride ? 1 : later->rows;
    for (size_t row = 0; row < rows && later->start + row * later->stride < end_of(earlier);
         row++) {
        if (touches(earlier, later->start + row * later->stride, later->width))
            return true;
    }
    return false;
}

/* Not qsort(), which may allocate. */
static void sort_by_start(sp_extent *extents, size_t count)
{
    for (size_t gap = count / 3 + 1; gap > 0; gap = gap == 1 ? 0 : gap / 3 + 1) {
        for (size_t i = gap; i < count; i++) {
            for (size_t j = i; j >= gap && extents[j - gap].start > extents[j].start; j -= gap) {
                const sp_extent moved = extents[j];
                extents[j] = extents[j - gap];
                extents[j - gap] = moved;
            }
        }
    }
}

bool sp_find_overlap(sp_extent *extents, size_t count, size_t owners[2])
{
    bool in_order = true;
    for (size_t i = 1; i < count; i++)
        in_order &= extents[i - 1].start <= extents[i].start;
    if (!in_order)
        sort_by_start(extents, count);
    uintptr_t end = 0;
    bool side_by_side = false;
    for (size_t i = 0, first = 0; i < count; end = SP_MAX(end, end_of(&extents[i])), i++) {
        const sp_extent *next = &extents[i], *head = &extents[first];
        if (next->start >= end) {
            first = i;
            side_by_side = true;
            continue;
        }
        side_by_side &= next->stride == head->stride &&
                        next[-1].start + next[-1].width <= next->start &&
                        next->start + next->width <= head->start + head->stride;
        for (const sp_extent *earlier = head; !side_by_side && earlier < next; earlier++) {
            if (overlap(earlier, next)) {
                owners[0] = earlier->owner;
                owners[1] = next->owner;
                return true;
            }
        }
    }
    return false;
}
