/* Where the rows lie that applied files have replaced: a hash table by linear probing. */
#ifndef SP_SERVE_INDEX_H
#define SP_SERVE_INDEX_H

#include "base/common.h"

typedef struct {
    uint64_t key; /* mix(id), or of fixed rows mix(row) */
    uint32_t row; /* 0: the place is free */
} sp_index_entry;

typedef struct {
    sp_index_entry *entries;
    size_t mask, count;
} sp_index;

/* The key's entry, or the free one where it would go. */
static inline sp_index_entry *sp_index_find(const sp_index *index, uint64_t key)
{
    size_t at = key & index->mask;
    while (index->entries[at].row != 0 && index->entries[at].key != key)
        at = (at + 1) & index->mask;
    return &index->entries[at];
}

/* Growing takes two steps, so that the second cannot fail. This gives an empty index, or {0} if
 * `index` has room for `more` keys. False when out of memory. */
bool sp_index_prepare(const sp_index *index, size_t more, sp_index *larger);
/* Takes over `larger`. */
void sp_index_grow(sp_index *index, sp_index *larger);

/* A `row` of 0 removes the key. Gives the row that it had, or 0. */
uint32_t sp_index_set(sp_index *index, uint64_t key, uint32_t row);

#endif
