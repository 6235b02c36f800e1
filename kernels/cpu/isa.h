/* The files that include this are built once per instruction set, and SP_ISA() keeps the builds'
 * names apart. Each sets its stage's kernels in a device's table. */
#ifndef SP_KERNELS_CPU_ISA_H
#define SP_KERNELS_CPU_ISA_H

#include "kernels/cpu/tasks.h"
#include "kernels/cpu/vector.h"
#include "kernels/device.h"

#if defined(SP_USE_AVX512)
#define SP_ISA(name) name##_avx512
#elif defined(SP_USE_AVX2)
#define SP_ISA(name) name##_avx2
#else
#define SP_ISA(name) name##_portable
#endif

void SP_ISA(sp_use_array_kernels)(sp_device_ops *ops);
void SP_ISA(sp_use_check_kernel)(sp_device_ops *ops);
void SP_ISA(sp_use_bucketize_kernel)(sp_device_ops *ops);
void SP_ISA(sp_use_pool_kernels)(sp_device_ops *ops);
void SP_ISA(sp_use_merge_kernels)(sp_device_ops *ops);
void SP_ISA(sp_use_update_kernels)(sp_device_ops *ops);

/* Whether no row lies in more cache lines than it must. */
SP_INLINE bool sp_has_aligned_rows(const sp_cell *cell)
{
    return cell->row_bytes % SP_LINE_BYTES == 0 || SP_LINE_BYTES % cell->row_bytes == 0;
}

SP_INLINE char *sp_row(const sp_cell *cell, size_t row)
{
    return (char *)cell->weights + row * cell->row_bytes;
}

/* For lookups: it has no state. */
SP_INLINE sp_cell sp_columns_of(const sp_cell *cell, size_t first, size_t count)
{
    return (sp_cell){.weights = (char *)cell->weights + first * sp_value_bytes(cell->dtype),
                     .rows = cell->rows,
                     .width = (uint32_t)count,
                     .dtype = cell->dtype,
                     .row_bytes = cell->row_bytes};
}

#endif
