/* Runs a block's threads as fibers, each until it ends, meets a barrier or swaps in its warp. */
#include "base/random.h"

#include <cuda_runtime.h>

#include <sys/mman.h>
#include <ucontext.h>

namespace
{

constexpr unsigned warp_size = 32, most_threads = 1024;
constexpr size_t stack_bytes = 192 << 10;

using Jump = void *[5];

enum class State { ready, at_barrier, swapping, ended };

struct Fiber {
    Jump jump;
    bool has_stack;
    State state;
    unsigned mask, source_lane;
    uint64_t given, taken;
};

Fiber fibers[most_threads];
Jump scheduler;
char *stacks;
bool any_vote, last_vote; /* at the coming barrier, and at the one before */
unsigned swapping_lanes[most_threads / warp_size];
const std::function<void()> *thread_body;

/* The compiler's own jumps: swapcontext() makes two system calls, and sanitizers object to a
 * longjmp() between stacks. */
#define BETWEEN_STACKS __attribute__((noinline, no_sanitize_address))

BETWEEN_STACKS void jump_to(Jump &to)
{
    __builtin_longjmp(to, 1);
}

void fiber_main();

BETWEEN_STACKS void start_fiber(Jump &)
{
    ucontext_t context;
    getcontext(&context);
    /* Staggered, or the stacks' tops would fight for the same cache lines. */
    context.uc_stack.ss_size = stack_bytes - threadIdx.x * 64;
    context.uc_stack.ss_sp = stacks + threadIdx.x * stack_bytes;
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

BETWEEN_STACKS void switch_stacks(Jump &from, void (*go)(Jump &), Jump &to)
{
    if (__builtin_setjmp(from) == 0)
        go(to);
}

void pause_as(State state)
{
    Fiber &fiber = fibers[threadIdx.x];
    fiber.state = state;
    const bool was_watching = emulator::watch_accesses(false);
    switch_stacks(fiber.jump, jump_to, scheduler);
    emulator::watch_accesses(was_watching);
}

void fiber_main()
{
    for (;;) {
        (*thread_body)();
        pause_as(State::ended);
    }
}

unsigned in_order(unsigned index, unsigned count, bool backwards)
{
    return backwards ? count - 1 - index : index;
}

void run_warp(unsigned warp, bool backwards)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned i = 0; i < warp_size; i++) {
            threadIdx.x = warp * warp_size + in_order(i, warp_size, backwards);
            Fiber &fiber = fibers[threadIdx.x];
            if (fiber.state != State::ready)
                continue;
            moved = true;
            switch_stacks(scheduler, std::exchange(fiber.has_stack, true) ? jump_to : start_fiber,
                          fiber.jump);
        }
    }
}

void run_block(bool backwards)
{
    const unsigned warps = blockDim.x / warp_size;
    emulator::note_block();
    do {
        emulator::note_barrier();
        last_vote = std::exchange(any_vote, false);
        for (unsigned thread = 0; thread < blockDim.x; thread++)
            fibers[thread].state = State::ready;
        for (unsigned i = 0; i < warps; i++)
            run_warp(in_order(i, warps, backwards), backwards);
        for (unsigned thread = 0; thread < blockDim.x; thread++) {
            if (fibers[thread].state == State::swapping)
                emulator::refuse("thread %u swaps with lanes that never come", thread);
            if (fibers[thread].state != fibers[0].state)
                emulator::refuse("only some of a block's threads reach a barrier");
        }
    } while (fibers[0].state == State::at_barrier);
}

bool toss_coin()
{
    static uint64_t tosses;
    return sp_random_at(0, tosses++) % 2 == 1;
}

} // namespace

void emulator::launch(cudaStream_t stream, unsigned blocks, unsigned threads,
                      std::function<void()> thread)
{
    if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > most_threads ||
        threads % warp_size != 0)
        refuse("a launch of %u blocks of %u threads", blocks, threads);
    if (!stacks)
        stacks =
            static_cast<char *>(mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (stacks == MAP_FAILED)
        refuse("no memory for the threads' stacks");
    enqueue_kernel(stream, [=, body = std::move(thread)] {
        note_launch();
        thread_body = &body;
        gridDim.x = blocks;
        blockDim.x = threads;
        const bool backwards = toss_coin();
        for (unsigned i = 0; i < blocks; i++) {
            blockIdx.x = in_order(i, blocks, backwards);
            run_block(toss_coin());
        }
    });
}

bool emulator::is_on_stack(const void *address)
{
    return address >= stacks && address < stacks + most_threads * stack_bytes;
}

bool emulator::wait_for_block(bool vote)
{
    any_vote |= vote;
    pause_as(State::at_barrier);
    return last_vote;
}

uint64_t emulator::swap_in_warp(unsigned mask, uint64_t value, unsigned source_lane)
{
    const unsigned lane = threadIdx.x % warp_size;
    Fiber *warp = &fibers[threadIdx.x - lane];
    unsigned &swapping = swapping_lanes[threadIdx.x / warp_size];
    if (source_lane >= warp_size || !(mask >> lane & 1) || !(mask >> source_lane & 1))
        refuse("lane %u swaps with lane %u under the mask %08x", lane, source_lane, mask);
    warp[lane].mask = mask;
    warp[lane].source_lane = source_lane;
    warp[lane].given = value;
    swapping |= 1U << lane;
    if ((swapping & mask) != mask) {
        pause_as(State::swapping);
        return warp[lane].taken;
    }
    swapping &= ~mask;
    for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
        Fiber &member = warp[__builtin_ctz(rest)];
        if (member.mask != mask)
            refuse("lanes swap under different masks, %08x and %08x", mask, member.mask);
        member.taken = warp[member.source_lane].given;
        member.state = State::ready;
    }
    return warp[lane].taken;
}
