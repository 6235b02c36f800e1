#include "serve/index.h"

#include "base/alloc.h"

#include <string.h>

bool sp_index_prepare(const sp_index *index, size_t more, sp_index *larger)
{
    *larger = (sp_index){0};
    size_t size = index->mask + 1;
    if (2 * (index->count + more) <= size)
        return true;
    while (size < 2 * (index->count + more))
        size *= 2;
    *larger = (sp_index){SP_NEW(sp_index_entry, size), .mask = size - 1};
    /* A fresh page that is read before it is written makes the system interrupt every reader. */
    if (larger->entries)
        memset(larger->entries, 0, size * sizeof *larger->entries);
    return larger->entries != NULL;
}

void sp_index_grow(sp_index *index, sp_index *larger)
{
    if (!larger->entries)
        return;
    for (size_t at = 0; index->entries && at <= index->mask; at++) {
        if (index->entries[at].row != 0)
            *sp_index_find(larger, index->entries[at].key) = index->entries[at];
    }
    larger->count = index->count;
    free(index->entries);
    *index = *larger;
    *larger = (sp_index){0};
}

/* Later entries move up where the gap would hide them. */
static void close_gap(sp_index *index, size_t gap)
{
    sp_index_entry *entries = index->entries;
    for (size_t at = (gap + 1) & index->mask; entries[at].row != 0; at = (at + 1) & index->mask) {
        if (((at - entries[at].key) & index->mask) >= ((at - gap) & index->mask)) {
            entries[gap] = entries[at];
            gap = at;
        }
    }
    entries[gap].row = 0;
}

uint32_t sp_index_set(sp_index *index, uint64_t key, uint32_t row)
{
    if (!index->entries)
        return 0;
    sp_index_entry *entry = sp_index_find(index, key);
    const uint32_t before = entry->row;
    index->count = index->count + (row != 0) - (before != 0);
    if (row != 0)
        *entry = (sp_index_entry){key, row};
    else if (before != 0)
        close_gap(index, (size_t)(entry - index->entries));
    return before;
}
