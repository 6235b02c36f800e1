/* SGD, row-wise Adagrad and the norm, fused with the sum: a row's gradient never leaves the
 * registers, and reading it hides under the wait for the row. */
#ifndef SP_KERNELS_CPU_FUSED_UPDATE_H
#define SP_KERNELS_CPU_FUSED_UPDATE_H

#include "kernels/cpu/gradients.h"

/* Updates or measures the first of a block's runs, and returns how many. That is none where the job
 * needs more than this can do, and never a run long enough to fill a block. */
size_t SP_ISA(sp_fused_update)(const sp_row_update *job, const sp_sorted_ids *sorted,
                               const uint32_t *rows, const uint32_t *starts, size_t runs);

#endif
