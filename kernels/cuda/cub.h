/* All that the kernels take from CUB. As there, a NULL scratch only asks for its size. */
#ifndef SP_KERNELS_CUDA_CUB_H
#define SP_KERNELS_CUDA_CUB_H

#include "base/common.h"

#include <cuda_runtime_api.h>

SP_BEGIN_C

typedef struct {
    uint32_t *keys, *values;
} sp_pairs;

/* Sorts the pairs of sides[0] by the keys' lowest bits, keeping equal keys in order. They end in
 * sides[*side], and the other is spoiled. */
cudaError_t sp_cub_sort(void *scratch, size_t *scratch_bytes, const sp_pairs sides[2], int *side,
                        int count, int bits, cudaStream_t stream);
/* Replaces each value with the sum up to and including it. */
cudaError_t sp_cub_running_sum(void *scratch, size_t *scratch_bytes, uint32_t *values, int count,
                               cudaStream_t stream);

SP_END_C
#endif
