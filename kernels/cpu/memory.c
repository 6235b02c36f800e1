#include "kernels/cpu/memory.h"

#include "base/arithmetic.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256, PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20 };

/* A random gather misses the TLB on every row unless the table lies in huge pages. */
static void *map_huge_pages(size_t bytes)
{
    const size_t length = sp_round_up(bytes, PAGE_BYTES);
    char *start = mmap(NULL, length + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    const size_t before = sp_round_up((uintptr_t)start, HUGE_PAGE_BYTES) - (uintptr_t)start;
    if (before > 0)
        munmap(start, before);
    munmap(start + before + length, HUGE_PAGE_BYTES - before);
    madvise(start + before, length, MADV_HUGEPAGE);
    return start + before;
}

static void *alloc(sp_device *device, size_t bytes)
{
    (void)device;
    if (bytes >= HUGE_PAGE_BYTES)
        return map_huge_pages(bytes);
    void *memory;
    return posix_memalign(&memory, ALIGNMENT, SP_MAX(bytes, 1)) == 0 ? memory : NULL;
}

static void release(sp_device *device, void *memory, size_t bytes)
{
    (void)device;
    if (bytes >= HUGE_PAGE_BYTES)
        munmap(memory, bytes);
    else
        free(memory);
}

/* Whole huge pages, or each growth would leave a run of small ones. */
static size_t room_for(size_t bytes)
{
    return bytes < HUGE_PAGE_BYTES ? bytes : sp_round_up(bytes, HUGE_PAGE_BYTES);
}

static void *resize(sp_queue *queue, void *memory, size_t bytes, size_t new_bytes,
                    size_t most_bytes)
{
    (void)most_bytes;
    const size_t room = room_for(bytes), new_room = room_for(new_bytes);
    if (new_room == room)
        return memory;
    void *moved = new_room > 0 ? alloc(queue->device, new_room) : NULL;
    if (moved && room >= HUGE_PAGE_BYTES) {
        if (mremap(memory, room, new_room, MREMAP_MAYMOVE | MREMAP_FIXED, moved) != MAP_FAILED)
            return moved;
        release(queue->device, moved, new_room);
        return NULL;
    }
    if (moved && memory)
        memcpy(moved, memory, bytes);
    if (moved || new_room == 0)
        release(queue->device, memory, room);
    return moved;
}

void sp_use_host_memory(sp_device_ops *ops)
{
    ops->host_memory = true;
    ops->alloc = alloc;
    ops->free = release;
    ops->resize = resize;
}
