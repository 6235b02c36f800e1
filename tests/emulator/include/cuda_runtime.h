/* The part of CUDA's language that the kernels use, as plain C++. */
#ifndef SP_TESTS_EMULATOR_CUDA_RUNTIME_H
#define SP_TESTS_EMULATOR_CUDA_RUNTIME_H

#include "base/half.h"
#include "tests/emulator/emulator.h"

#include <cmath>
#include <tuple>
#include <utility>

#define __global__
#define __device__
#define __host__
/* Really so: GCC does not instrument the store of a struct that a call returns. */
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
/* Blocks run one after another, and all of the module's zeroed data counts as shared memory. */
#define __shared__ static

#ifdef SP_EMULATED_KERNEL
/* The sanitizer plants no calls for these, and clang copies structs by them. */
asm("memcpy = __tsan_memcpy\nmemset = __tsan_memset");
#endif

struct dim3 {
    unsigned x;

    constexpr explicit dim3(unsigned size = 0) : x(size)
    {
    }
};

/* Not among the zeroed data. */
inline dim3 threadIdx(1), blockIdx(1), blockDim(1), gridDim(1);

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <class T> T *emulator_aligned(T *address)
{
    if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0)
        emulator::refuse("a misaligned access of %zu bytes", sizeof(T));
    return address;
}

template <class T> T __ldg(const T *from)
{
    return *emulator_aligned(from);
}

template <class T> T __ldcg(const T *from)
{
    return *emulator_aligned(from);
}

template <class T> void __stwb(T *to, T value)
{
    *emulator_aligned(to) = value;
}

inline float __uint_as_float(unsigned bits)
{
    return sp_bits_float(bits);
}

inline unsigned __float_as_uint(float value)
{
    return sp_float_bits(value);
}

#define EMULATOR_UNWATCHED __attribute__((noinline, no_sanitize_thread))

/* Only for integers: a float atomic would make sums depend on timing. */
#define EMULATOR_ATOMIC(name, type, result, ...)                                                   \
    EMULATOR_UNWATCHED inline type name(type *address, ##__VA_ARGS__, type value)                  \
    {                                                                                              \
        emulator::watch(address, sizeof value, emulator::Access::atomic);                          \
        const type old = *address;                                                                 \
        *address = result;                                                                         \
        return old;                                                                                \
    }

EMULATOR_ATOMIC(atomicAdd, unsigned, old + value)
EMULATOR_ATOMIC(atomicOr, unsigned, old | value)
EMULATOR_ATOMIC(atomicMin, unsigned, SP_MIN(old, value))
EMULATOR_ATOMIC(atomicMin, unsigned long long, SP_MIN(old, value))
EMULATOR_ATOMIC(atomicExch, unsigned, value)
EMULATOR_ATOMIC(atomicExch, unsigned long long, value)
EMULATOR_ATOMIC(atomicCAS, unsigned, old == expected ? value : old, unsigned expected)

inline void __threadfence_system()
{
}

inline void __syncthreads()
{
    emulator::wait_for_block(false);
}

inline int __syncthreads_or(int vote)
{
    return emulator::wait_for_block(vote);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::swap_in_warp(mask, bits, threadIdx.x % 32 ^ distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class... Parameters, size_t... I>
std::function<void()> emulator_bind(void (*kernel)(Parameters...), void **arguments,
                                    std::index_sequence<I...>)
{
    return [kernel, copies = std::make_tuple(*static_cast<Parameters *>(arguments[I])...)] {
        /* On the thread's stack, since a kernel may not read the heap. */
        const auto run = kernel;
        const std::tuple<Parameters...> own = copies;
        emulator::watch_accesses(true);
        std::apply(run, own);
        emulator::watch_accesses(false);
    };
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's arguments have 4 KiB");
    if (shared_bytes > 0)
        emulator::refuse("dynamic shared memory");
    emulator::launch(stream, grid.x, block.x,
                     emulator_bind(kernel, arguments, std::index_sequence_for<Parameters...>()));
    return cudaSuccess;
}

#endif
