/* One launch for many jobs: their arrays go up in one copy, and each block finds its own job.
 *
 * The emulator compiles the kernels as plain C++, so they use no <<<>>>, inline PTX or dynamic
 * shared memory. */
#ifndef SP_KERNELS_CUDA_LAUNCH_CUH
#define SP_KERNELS_CUDA_LAUNCH_CUH

#include "base/arithmetic.h"
#include "kernels/cuda/queue.h"

#include <cuda_runtime.h>

#include <string.h>

#define SP_DEVICE __device__ __forceinline__
#define SP_HOST_AND_DEVICE __host__ __device__ __forceinline__

namespace sp
{

constexpr uint32_t block_threads = 256;
constexpr uint32_t warp_threads = 32;

inline uint64_t blocks_for(uint64_t items, uint32_t per_thread = 1)
{
    const uint64_t per_block = uint64_t{block_threads} * per_thread;
    return (items + per_block - 1) / per_block;
}

template <class T> struct Exactly {
    using Type = T;
};

/* Runs blocks of block_threads threads. */
template <class... Parameters>
void launch(sp_queue *queue, void (*kernel)(Parameters...), uint64_t blocks,
            typename Exactly<Parameters>::Type... arguments)
{
    if (blocks > INT32_MAX)
        sp_cuda_fail(queue, SHARDPLAN_DEVICE_ERROR, "a stage is too large for one launch");
    if (blocks == 0 || !sp_cuda_ok(queue))
        return;
    void *addresses[] = {&arguments...};
    sp_cuda_queued(queue,
                   cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)),
                                    dim3(block_threads), addresses, 0, sp_cuda_stream(queue)),
                   "launching a kernel");
}

/* An array on its way to the device. */
template <class T> struct Staged {
    size_t count;
    const T *source = nullptr; /* or the caller fills `host` */
    T *host = nullptr;

    size_t bytes() const
    {
        return sp_round_up(count * sizeof(T), 16);
    }

    void place(char *&room)
    {
        host = reinterpret_cast<T *>(room);
        if (source && count > 0)
            memcpy(host, source, count * sizeof(T));
        room += bytes();
    }
};

/* The arrays of one call, side by side. */
class Upload
{
  public:
    /* Pinned memory that kernels may write, for the host to read after the next wait. */
    size_t answer_bytes = 0;

    /* False if the queue has failed. */
    template <class... T> bool pack(sp_queue *queue, Staged<T> &...arrays)
    {
        bytes = (arrays.bytes() + ...);
        char *room = host = sp_cuda_stage(queue, bytes + answer_bytes);
        if (!room)
            return false;
        memset(room, 0, bytes); /* so that equal arrays have equal gaps */
        (arrays.place(room), ...);
        return true;
    }

    char *answers() const
    {
        return host + bytes;
    }

    void send(sp_queue *queue)
    {
        device = sp_cuda_send(queue, bytes);
    }

    /* Where an array lies once it is sent. */
    template <class T> const T *operator[](const Staged<T> &array) const
    {
        return reinterpret_cast<const T *>(device + (reinterpret_cast<char *>(array.host) - host));
    }

  private:
    char *host = nullptr;
    const char *device = nullptr;
    size_t bytes = 0;
};

/* The first index from `low` up to `high` where `holds` is false, or `high`. It must hold for none
 * after that. */
template <class Predicate>
SP_DEVICE uint32_t first_not(uint32_t low, uint32_t high, Predicate holds)
{
    while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        if (holds(middle))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Which of `count` pieces holds `place`, where piece i starts at starts[i]. Some may be empty. */
template <class T> SP_DEVICE uint32_t piece_of(const T *starts, uint32_t count, T place)
{
    return first_not(1, count, [=](uint32_t i) { return __ldg(&starts[i]) <= place; }) - 1;
}

/* A block's place in its job. */
struct Share {
    uint32_t job, block, blocks;

    SP_DEVICE uint64_t thread() const
    {
        return uint64_t{block} * block_threads + threadIdx.x;
    }
};

/* How the blocks of a launch are dealt to its jobs. */
struct Grid {
    const uint32_t *first_blocks; /* [jobs + 1] */
    uint32_t jobs;

    SP_DEVICE Share share() const
    {
        const uint32_t job = piece_of(first_blocks, jobs, blockIdx.x);
        const uint32_t first = __ldg(&first_blocks[job]);
        return {job, blockIdx.x - first, __ldg(&first_blocks[job + 1]) - first};
    }
};

/* A grid on its way to the device. */
struct Deal : Staged<uint32_t> {
    uint64_t blocks = 0;

    explicit Deal(size_t jobs) : Staged{jobs + 1}
    {
    }

    /* Gives each job blocks_of(job) blocks. */
    template <class Job, class BlocksOf> void deal(const Staged<Job> &jobs, BlocksOf blocks_of)
    {
        for (size_t j = 0; j < jobs.count; j++) {
            blocks += blocks_of(jobs.host[j]);
            host[j + 1] = static_cast<uint32_t>(blocks);
        }
    }

    /* Runs kernel(grid, arguments...). */
    template <class... Parameters>
    void launch(sp_queue *queue, const Upload &upload, void (*kernel)(Grid, Parameters...),
                typename Exactly<Parameters>::Type... arguments) const
    {
        const Grid grid = {upload[*this], static_cast<uint32_t>(count - 1)};
        sp::launch(queue, kernel, blocks, grid, arguments...);
    }
};

/* A stage of one launch: kernel(grid, jobs, more arrays...). */
template <class Job, class BlocksOf, class... More>
void run_jobs(sp_queue *queue, void (*kernel)(Grid, const Job *, const More *...), Staged<Job> jobs,
              BlocksOf blocks_of, Staged<More>... more)
{
    Deal grid(jobs.count);
    Upload upload;
    if (jobs.count == 0 || !upload.pack(queue, jobs, grid, more...))
        return;
    grid.deal(jobs, blocks_of);
    if (grid.blocks == 0)
        return;
    upload.send(queue);
    grid.launch(queue, upload, kernel, upload[jobs], upload[more]...);
}

} // namespace sp
#endif
