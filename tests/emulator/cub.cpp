/* Stands in for kernels/cuda/cub.cu, and spoils all that CUB may. */
#include "kernels/cuda/cub.h"

#include "tests/emulator/emulator.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

/* False where the caller only asks for the size. */
static bool take_scratch(void *scratch, size_t *bytes, int count)
{
    const size_t needed = 1024 + static_cast<size_t>(count) / 4;
    emulator::current_gpu();
    if (!scratch) {
        *bytes = needed;
        return false;
    }
    if (*bytes < needed)
        emulator::refuse("CUB needs %zu bytes of scratch, not %zu", needed, *bytes);
    emulator::require_device_memory(scratch, *bytes);
    return true;
}

cudaError_t sp_cub_sort(void *scratch, size_t *scratch_bytes, const sp_pairs sides[2], int *side,
                        int count, int bits, cudaStream_t stream)
{
    if (bits < 1 || bits > 32)
        emulator::refuse("a sort by %d bits", bits);
    if (!take_scratch(scratch, scratch_bytes, count))
        return cudaSuccess;
    /* CUB's side depends on both too. */
    *side = (count + (bits + 7) / 8) % 2;
    sp_emulator.sorts++;
    emulator::enqueue(stream, [=, spoiled = *scratch_bytes, from = sides[0], to = sides[*side],
                               other = sides[!*side]] {
        emulator::open_all_memory();
        std::vector<std::pair<uint32_t, uint32_t>> pairs(count);
        for (int i = 0; i < count; i++)
            pairs[i] = {from.keys[i], from.values[i]};
        std::stable_sort(pairs.begin(), pairs.end(), [=](const auto &a, const auto &b) {
            return a.first << (32 - bits) < b.first << (32 - bits);
        });
        for (int i = 0; i < count; i++)
            std::tie(to.keys[i], to.values[i]) = pairs[i];
        std::fill_n(other.keys, count, UINT32_MAX);
        std::fill_n(other.values, count, UINT32_MAX);
        memset(scratch, 0xff, spoiled);
        return true;
    });
    return cudaSuccess;
}

cudaError_t sp_cub_running_sum(void *scratch, size_t *scratch_bytes, uint32_t *values, int count,
                               cudaStream_t stream)
{
    if (take_scratch(scratch, scratch_bytes, count))
        emulator::enqueue_kernel(stream, [=, spoiled = *scratch_bytes] {
            std::partial_sum(values, values + count, values);
            memset(scratch, 0xff, spoiled);
        });
    return cudaSuccess;
}
