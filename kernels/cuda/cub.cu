#include "kernels/cuda/cub.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

/* CUB would report a failure that was dealt with long ago, such as a refused allocation. */
static void forget_last_error()
{
    (void)cudaGetLastError();
}

cudaError_t sp_cub_sort(void *scratch, size_t *scratch_bytes, const sp_pairs sides[2], int *side,
                        int count, int bits, cudaStream_t stream)
{
    forget_last_error();
    cub::DoubleBuffer<uint32_t> keys(sides[0].keys, sides[1].keys);
    cub::DoubleBuffer<uint32_t> values(sides[0].values, sides[1].values);
    const cudaError_t code = cub::DeviceRadixSort::SortPairs(scratch, *scratch_bytes, keys, values,
                                                             count, 0, bits, stream);
    *side = keys.selector;
    return code;
}

cudaError_t sp_cub_running_sum(void *scratch, size_t *scratch_bytes, uint32_t *values, int count,
                               cudaStream_t stream)
{
    forget_last_error();
    return cub::DeviceScan::InclusiveSum(scratch, *scratch_bytes, values, count, stream);
}
