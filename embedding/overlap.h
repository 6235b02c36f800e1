/* Finds matrices that share a byte. */
#ifndef SP_EMBEDDING_OVERLAP_H
#define SP_EMBEDDING_OVERLAP_H

#include "base/common.h"

/* In bytes. It is not empty, and its stride is at least its width. */
typedef struct {
    uintptr_t start;
    size_t width, stride, rows;
    size_t owner;
} sp_extent;

/* Gives the owners of two that do. It reorders the extents, and is linear for those that follow one
 * another or lie side by side. */
bool sp_find_overlap(sp_extent *extents, size_t count, size_t owners[2]);

#endif
