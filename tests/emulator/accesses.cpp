/* Sees every load and store of a kernel. The kernels are compiled with -fsanitize=thread, and these
 * hooks stand in for that sanitizer's library. */
#include "base/arithmetic.h"

#include <cuda_runtime.h>

#include <cstring>
#include <vector>

/* The linker's bounds of this module. Its constants come first, and its shared variables last. */
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], __bss_start[], _end[];
/* Present under AddressSanitizer, where tests poison the gaps between their arrays. */
extern "C" __attribute__((weak)) void *__asan_region_is_poisoned(const void *, size_t);

using emulator::Access;
using emulator::Mark;
using emulator::refuse;

namespace
{

struct SharedByte {
    Mark mark;
    uint32_t writing_block;
};

std::vector<SharedByte> shared(_end - __bss_start);
/* Blocks are numbered through all launches, and threads anew behind each barrier. So a mark below
 * the first number of the launch, or of the threads, is ordered before all that they do. */
uint32_t block, first_block, first_thread = 1;
bool in_kernel;

/* False if an access since `first`, by another than `actor`, conflicts with this one. */
bool touch(Mark &mark, uint32_t first, uint32_t actor, Access access)
{
    if (mark.actor < first || (mark.actor == actor && mark.access == Access::read))
        mark = Mark{actor, access};
    else if (mark.actor == actor && mark.access != Access::reads && mark.access != Access::atomics)
        mark.access = access == mark.access ? access : Access::write;
    else if (access == Access::read && mark.access <= Access::reads)
        mark.access = Access::reads;
    else if (access == Access::atomic && mark.access >= Access::atomic)
        mark.access = Access::atomics;
    else
        return false;
    return true;
}

void touch_shared(const char *address, size_t bytes, Access access)
{
    SharedByte *first = &shared[address - __bss_start];
    for (SharedByte *byte = first; byte < first + bytes; byte++) {
        if (access != Access::write && byte->writing_block != block)
            refuse("thread %u reads shared memory that its block has not written", threadIdx.x);
        if (!touch(byte->mark, first_thread, first_thread + threadIdx.x, access))
            refuse("thread %u races with another for shared memory", threadIdx.x);
        byte->writing_block = block;
    }
}

void touch_global(const char *address, size_t bytes, Access access)
{
    Mark *marks = emulator::marks_of(address, bytes);
    if (!marks)
        refuse("a kernel %s host memory", access == Access::read ? "reads" : "writes");
    if (__asan_region_is_poisoned && __asan_region_is_poisoned(address, bytes))
        refuse("a kernel touches memory beside an array");
    for (size_t i = 0; i < bytes / emulator::marked_bytes; i++) {
        if (!touch(marks[i], first_block, block, access))
            refuse("block %u races with another for global memory", blockIdx.x);
    }
}

} // namespace

void emulator::watch(const void *memory, size_t bytes, Access access)
{
    const char *address = static_cast<const char *>(memory);
    if (!in_kernel || is_on_stack(address) || (address >= __ehdr_start && address < __bss_start))
        return;
    in_kernel = false; /* the linker may have given the emulator an instrumented template */
    if (address >= __bss_start && address < _end)
        touch_shared(address, bytes, access);
    else
        touch_global(address, bytes, access);
    in_kernel = true;
}

bool emulator::watch_accesses(bool on)
{
    return std::exchange(in_kernel, on);
}

void emulator::note_launch()
{
    first_block = block + 1;
}

void emulator::note_block()
{
    block++;
}

void emulator::note_barrier()
{
    first_thread += blockDim.x;
    if (first_thread < most_actors / 2)
        return;
    first_thread = 1;
    for (SharedByte &byte : shared)
        byte.mark = {};
}

#define HOOK(name, bytes, access)                                                                  \
    extern "C" __attribute__((visibility("hidden"))) void __tsan_##name##bytes(void *address)      \
    {                                                                                              \
        emulator::watch(address, bytes, Access::access);                                           \
    }
#define HOOKS(bytes)                                                                               \
    HOOK(read, bytes, read)                                                                        \
    HOOK(write, bytes, write)                                                                      \
    HOOK(unaligned_read, bytes, read) HOOK(unaligned_write, bytes, write)

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

#pragma GCC visibility push(hidden)
extern "C" {

void __tsan_read_range(void *address, size_t bytes)
{
    emulator::watch(address, bytes, Access::read);
}

void __tsan_write_range(void *address, size_t bytes)
{
    emulator::watch(address, bytes, Access::write);
}

void *__tsan_memset(void *to, int value, size_t bytes)
{
    emulator::watch(to, bytes, Access::write);
    return memset(to, value, bytes);
}

void *__tsan_memcpy(void *to, const void *from, size_t bytes)
{
    emulator::watch(from, bytes, Access::read);
    emulator::watch(to, bytes, Access::write);
    return memmove(to, from, bytes);
}

void __tsan_init()
{
}

void __tsan_func_entry(void *)
{
}

void __tsan_func_exit()
{
}
}
#pragma GCC visibility pop
