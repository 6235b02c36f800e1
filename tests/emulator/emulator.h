/* The inside of the emulator. It is stricter than a GPU, and ends the process on any misuse:
 * - device memory faults when the host touches it, and once it is freed;
 * - a stream runs nothing until it is waited on, and freeing memory does not wait;
 * - threads and blocks run in either order, each as far ahead of the others as it can get;
 * - a kernel may not race, read shared memory before it is written, or touch pageable memory;
 * - no GPU is current until one is set. */
#ifndef SP_TESTS_EMULATOR_EMULATOR_H
#define SP_TESTS_EMULATOR_EMULATOR_H

#include "tests/emulator/controls.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

namespace emulator
{

[[noreturn]] void refuse(const char *format, ...) SP_PRINTF(1, 2);
/* Refuses if there is none. */
int current_gpu();
int bus_of(int gpu);

/* Refuses unless the bytes lie in one allocation of the current GPU. */
void require_device_memory(const void *memory, size_t bytes);
/* Let queued work touch one allocation, or all, until control returns to the module. */
void open_memory(const void *memory);
void open_all_memory();
void close_memory();
/* Stands in for cuPointerGetAttributes. */
CUresult describe_pointer(unsigned count, CUpointer_attribute *attributes, void **values,
                          CUdeviceptr pointer);

/* In the plural, by more than one actor. */
enum class Access : uint32_t { read, reads, write, atomic, atomics };

/* What was last done to some bytes, and by which block or thread. */
constexpr uint32_t most_actors = 1 << 29;
struct Mark {
    uint32_t actor : 29;
    Access access : 3;
};

/* The marks of device or pinned memory, or NULL for any other. Refuses an access past its ends. */
constexpr size_t marked_bytes = 2;
Mark *marks_of(const void *memory, size_t bytes);

/* Judges an access, while a kernel's own code runs. */
void watch(const void *memory, size_t bytes, Access access);
/* Says whether that is so, and gives the earlier setting. */
bool watch_accesses(bool on);
void note_launch();
void note_block();
void note_barrier();

/* Gives false while it has to wait for a peer, and is then called again. */
using Work = std::function<bool()>;

/* The end of some work in a stream. */
struct Ticket {
    cudaStream_t stream;
    uint64_t number;
};

Ticket enqueue(cudaStream_t stream, Work work);
/* Queues work that may touch all device memory, as a library's kernel does. */
void enqueue_kernel(cudaStream_t stream, std::function<void()> kernel);
/* Runs the stream up to the ticket, or until it has to wait: false then. */
bool advance(const Ticket &ticket);
void *create_stream();
void capture(void *stream);
void replay(void *stream);
void refuse_in_capture(const char *what);

void launch(cudaStream_t stream, unsigned blocks, unsigned threads, std::function<void()> thread);
/* For the threads of a kernel. */
bool wait_for_block(bool vote); /* gives whether any voted */
uint64_t swap_in_warp(unsigned mask, uint64_t value, unsigned source_lane);
bool is_on_stack(const void *address);

} // namespace emulator
#endif
