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

/* A cell's rows, from some column on. */
typedef struct {
    const char *rows;
    size_t row_bytes, bytes_left;
} sp_strip;

SP_INLINE sp_strip sp_strip_of(const sp_cell *cell, shardplan_dtype dtype, size_t column)
{
    const size_t skipped = sp_values_bytes(dtype, column);
    return (sp_strip){(const char *)cell->weights + skipped, cell->row_bytes,
                      cell->row_bytes - skipped};
}

SP_INLINE sp_open_row sp_open_in(sp_strip strip, shardplan_dtype dtype, size_t row)
{
    return sp_open(sp_row_in(strip.rows, row, strip.row_bytes), dtype, strip.bytes_left);
}

/* For a panel of `columns`. `is_aligned`: it lies in no more cache lines than it must. */
SP_INLINE void sp_prefetch_in(sp_strip strip, shardplan_dtype dtype, size_t row, size_t vectors,
                              size_t columns, bool is_aligned)
{
    const char *start = sp_row_in(strip.rows, row, strip.row_bytes);
    sp_prefetch_panel(start, vectors, dtype);
    if (sp_is_quantized(dtype))
        sp_prefetch_line(start + strip.bytes_left - 1);
    else if (!is_aligned)
        sp_prefetch_line(start + sp_values_bytes(dtype, columns) - 1);
}

#endif
