/* Each allocation is a mapping of its own between two guard pages; a device's is closed to the
 * host.
 */
#include "base/arithmetic.h"
#include "tests/emulator/emulator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include <sys/mman.h>
#include <unistd.h>

/* Present under AddressSanitizer. */
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const void *, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const void *, size_t);

namespace
{

constexpr size_t alignment = 256, largest_allocation = size_t{16} << 30, most_garbage = 64 << 20;
/* As floats NaNs, and as indexes far out of range. */
constexpr char garbage = '\xff', fence = '\xa5';
constexpr int pinned = -1;
constexpr size_t granule = 2 << 20;
const size_t page = sysconf(_SC_PAGESIZE);

struct Allocation {
    char *pages, *data; /* the data ends as near to the pages' end as its alignment allows */
    size_t page_bytes, bytes;
    int gpu; /* or pinned */
    bool is_open;
    emulator::Mark *marks; /* of the data */
    size_t reserved = 0;   /* addresses, of which the pages are the mapped start */

    size_t mark_bytes() const
    {
        return (std::max(bytes, reserved) / emulator::marked_bytes + 1) * sizeof *marks;
    }

    bool holds(const void *memory, size_t count) const
    {
        return memory >= data && static_cast<const char *>(memory) + count <= data + bytes;
    }

    void set_open(bool open)
    {
        open |= gpu == pinned;
        if (open != is_open && mprotect(pages, page_bytes, open ? PROT_READ | PROT_WRITE : 0) != 0)
            emulator::refuse("mprotect failed");
        is_open = open;
    }

    /* Calls visit(start, bytes) for what the data leaves of the pages, on both sides. */
    template <class Function> void for_fences(Function visit) const
    {
        visit(pages, static_cast<size_t>(data - pages));
        visit(data + bytes, static_cast<size_t>(pages + page_bytes - (data + bytes)));
    }
};

std::map<const void *, Allocation> allocations; /* by their data */
const Allocation *recent[256];                  /* those that kernels touched, by page */

Allocation *allocation_with(const void *address)
{
    const auto after = allocations.upper_bound(address);
    if (after == allocations.begin())
        return nullptr;
    Allocation &found = std::prev(after)->second;
    return address < found.pages + found.page_bytes + page ? &found : nullptr;
}

bool is_on_device(const void *address)
{
    const Allocation *found = allocation_with(address);
    return found && found->gpu != pinned;
}

char *map(size_t bytes, int protection)
{
    void *mapping =
        mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        emulator::refuse("the host cannot map %zu bytes", bytes);
    return static_cast<char *>(mapping);
}

void raise_fence(char *start, size_t bytes)
{
    memset(start, fence, bytes);
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(start, bytes);
}

void check_fence(char *start, size_t bytes)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(start, bytes);
    if (std::count(start, start + bytes, fence) != static_cast<ptrdiff_t>(bytes))
        emulator::refuse("a store outside an allocation");
}

bool fails(size_t bytes)
{
    emulator::current_gpu();
    emulator::refuse_in_capture("allocating");
    return ++sp_emulator.allocations == sp_emulator.failing_allocation ||
           bytes > largest_allocation;
}

cudaError_t allocate(void **memory, size_t bytes, int gpu)
{
    if (fails(bytes))
        return cudaErrorMemoryAllocation;
    const size_t page_bytes = sp_round_up(bytes, page);
    char *pages = map(page_bytes + 2 * page, PROT_NONE) + page;
    char *data = pages + page_bytes - sp_round_up(bytes, alignment);
    Allocation &made = allocations[data];
    made = {pages, data, page_bytes, bytes, gpu, false, nullptr};
    made.marks = reinterpret_cast<emulator::Mark *>(map(made.mark_bytes(), PROT_READ | PROT_WRITE));
    made.set_open(true);
    memset(data, garbage, std::min(bytes, most_garbage));
    made.for_fences(raise_fence);
    made.set_open(false);
    *memory = data;
    return cudaSuccess;
}

cudaError_t release(void *memory, bool is_pinned)
{
    const auto entry = allocations.find(memory);
    if (entry == allocations.end() || (entry->second.gpu == pinned) != is_pinned ||
        entry->second.reserved > 0)
        emulator::refuse("%p is freed, but is no allocation of that kind", memory);
    Allocation &freed = entry->second;
    freed.set_open(true);
    freed.for_fences(check_fence);
    munmap(freed.pages - page, freed.page_bytes + 2 * page);
    munmap(freed.marks, freed.mark_bytes());
    allocations.erase(entry);
    std::fill(std::begin(recent), std::end(recent), nullptr);
    return cudaSuccess;
}

/* The reservation in which `end` is where the accessible bytes end. */
Allocation &reservation_up_to(CUdeviceptr end, size_t more)
{
    Allocation *found = allocation_with(reinterpret_cast<void *>(end));
    if (!found || reinterpret_cast<CUdeviceptr>(found->data + found->bytes) != end ||
        more % granule != 0 || found->bytes + more > found->reserved)
        emulator::refuse("a range that does not continue or end a reservation's mapped part");
    return *found;
}

} // namespace

void emulator::require_device_memory(const void *memory, size_t bytes)
{
    const Allocation *found = allocation_with(memory);
    if (!found || found->gpu != current_gpu() || !found->holds(memory, bytes))
        refuse("%zu bytes at %p are not within an allocation of this GPU", bytes, memory);
}

void emulator::open_memory(const void *memory)
{
    if (Allocation *found = allocation_with(memory))
        found->set_open(true);
}

void emulator::open_all_memory()
{
    for (auto &entry : allocations)
        entry.second.set_open(true);
}

void emulator::close_memory()
{
    for (auto &entry : allocations)
        entry.second.set_open(false);
}

emulator::Mark *emulator::marks_of(const void *memory, size_t bytes)
{
    const Allocation *&found =
        recent[reinterpret_cast<uintptr_t>(memory) / 4096 % SP_COUNT(recent)];
    if (!found || !found->holds(memory, bytes))
        found = allocation_with(memory);
    if (!found)
        return nullptr;
    if (!found->holds(memory, bytes))
        refuse("a kernel touches memory outside an allocation");
    return found->marks + (static_cast<const char *>(memory) - found->data) / marked_bytes;
}

CUresult emulator::describe_pointer(unsigned count, CUpointer_attribute *attributes, void **values,
                                    CUdeviceptr pointer)
{
    sp_emulator.pointer_queries++;
    const Allocation *found = allocation_with(reinterpret_cast<const void *>(pointer));
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *static_cast<unsigned *>(values[i]) =
                found ? found->gpu == pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE : 0;
            break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED:
            *static_cast<unsigned *>(values[i]) = 0;
            break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *static_cast<int *>(values[i]) = found ? std::max(found->gpu, 0) : -2;
            break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
            *static_cast<void **>(values[i]) = found ? found->data : nullptr;
            break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
            *static_cast<size_t *>(values[i]) = found ? found->bytes : 0;
            break;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *, int)
{
    *bytes = granule;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long)
{
    char *pages = map(bytes + page, PROT_NONE);
    Allocation &made = allocations[pages];
    made = {pages, pages, 0, 0, emulator::current_gpu(), false, nullptr, bytes};
    made.marks = reinterpret_cast<emulator::Mark *>(map(made.mark_bytes(), PROT_READ | PROT_WRITE));
    *start = reinterpret_cast<CUdeviceptr>(pages);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes)
{
    const Allocation freed = reservation_up_to(start, bytes);
    if (bytes != freed.reserved)
        emulator::refuse("a part of a reservation is freed");
    munmap(freed.pages, bytes + page);
    munmap(freed.marks, freed.mark_bytes());
    allocations.erase(freed.data);
    std::fill(std::begin(recent), std::end(recent), nullptr);
    return CUDA_SUCCESS;
}

/* A handle is its size. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *, unsigned long long)
{
    *handle = bytes;
    return fails(bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle)
{
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long)
{
    reservation_up_to(start, bytes);
    if (handle != bytes)
        emulator::refuse("a part of a handle is mapped");
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *, size_t)
{
    Allocation &grown = reservation_up_to(start, bytes);
    grown.page_bytes = grown.bytes += bytes;
    grown.set_open(true);
    memset(reinterpret_cast<void *>(start), garbage, std::min(bytes, most_garbage));
    grown.set_open(false);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes)
{
    Allocation &shrunk = reservation_up_to(start + bytes, 0);
    shrunk.page_bytes = shrunk.bytes -= bytes;
    return CUDA_SUCCESS;
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return allocate(memory, bytes, emulator::current_gpu());
}

cudaError_t cudaFree(void *memory)
{
    return release(memory, false);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    return allocate(memory, bytes, pinned);
}

cudaError_t cudaFreeHost(void *memory)
{
    return release(memory, true);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream)
{
    sp_emulator.other_copies++;
    emulator::require_device_memory(to, bytes);
    emulator::enqueue(stream, [=] {
        emulator::open_memory(to);
        memset(to, value, bytes);
        return true;
    });
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream)
{
    ++(is_on_device(from) ? sp_emulator.other_copies : sp_emulator.uploads);
    if (is_on_device(to) || !is_on_device(from))
        emulator::require_device_memory(to, bytes);
    if (is_on_device(from))
        emulator::require_device_memory(from, bytes);
    if (to < static_cast<const char *>(from) + bytes && from < static_cast<char *>(to) + bytes)
        emulator::refuse("a copy between overlapping memory");
    emulator::enqueue(stream, [=] {
        emulator::open_memory(to);
        emulator::open_memory(from);
        memcpy(to, from, bytes);
        return true;
    });
    return cudaSuccess;
}
