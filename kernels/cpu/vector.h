/* One vector of floats, in the widest form that the compiler's flags allow. This is all that
 * differs between the builds of the kernels. Each load and store takes a count of 1 to SP_LANES,
 * and touches no memory past it; lanes past it load as 0. */
#ifndef SP_KERNELS_CPU_VECTOR_H
#define SP_KERNELS_CPU_VECTOR_H

#include "base/quantize.h"
#include "kernels/cpu/prefetch.h"

#include <shardplan/types.h>

#include <math.h>

#if defined(SP_USE_AVX512)
#define SP_LANES 16
#elif defined(SP_USE_AVX2)
#define SP_LANES 8
#else
#define SP_LANES 4
#endif

typedef float sp_vector __attribute__((vector_size(SP_LANES * 4)));
typedef int32_t sp_int_vector __attribute__((vector_size(SP_LANES * 4)));
typedef uint32_t sp_bit_vector __attribute__((vector_size(SP_LANES * 4)));

SP_INLINE sp_vector sp_broadcast(float value)
{
    return value - (sp_vector){0};
}

SP_INLINE sp_vector sp_select(sp_int_vector mask, sp_vector yes, sp_vector no)
{
    return (sp_vector)((mask & (sp_int_vector)yes) | (~mask & (sp_int_vector)no));
}

SP_INLINE sp_int_vector sp_is_nan(sp_vector value)
{
    return ((sp_int_vector)value & 0x7fffffff) > 0x7f800000;
}

/* As sp_exceeds(), lane by lane. */
SP_INLINE sp_int_vector sp_exceeding(sp_vector value, sp_vector other)
{
    return ~(value <= other) & ~sp_is_nan(value);
}

/* As sp_to_bf16(), in the low half of each lane. */
SP_INLINE sp_int_vector sp_round_to_bf16(sp_vector value)
{
    const sp_bit_vector bits = (sp_bit_vector)value;
    return (sp_int_vector)sp_select(sp_is_nan(value), (sp_vector)(bits >> 16 | 0x40),
                                    (sp_vector)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

#if defined(SP_USE_AVX512)
#include "kernels/cpu/vector_avx512.h"
#elif defined(SP_USE_AVX2)
#include "kernels/cpu/vector_avx2.h"
#else
#include "kernels/cpu/vector_portable.h"
#endif

/* Rounded once in every build, so that a quantized value has the same bits on every device. */
SP_INLINE sp_vector sp_fused_multiply_add(sp_vector a, sp_vector b, sp_vector c)
{
#if SP_LANES == 4
    for (unsigned lane = 0; lane < SP_LANES; lane++)
        c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return sp_multiply_add(a, b, c);
#endif
}

#ifndef SP_USE_AVX512
SP_INLINE unsigned sp_store_chosen(void *to, sp_vector value, unsigned bits)
{
    unsigned count = 0;
#pragma GCC unroll 8
    for (unsigned lane = 0; lane < SP_LANES; lane++) {
        memcpy((uint32_t *)to + count, (const uint32_t *)&value + lane, sizeof(uint32_t));
        count += bits >> lane & 1;
    }
    return count;
}
#endif

SP_INLINE unsigned sp_lanes_at(size_t column, size_t width)
{
    return (unsigned)SP_MIN(width - column, (size_t)SP_LANES);
}

/* The one size, load and store of each dtype. In int4, columns that start a vector are even. */
SP_INLINE size_t sp_values_bytes(shardplan_dtype dtype, size_t count)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        return count * sizeof(float);
    case SHARDPLAN_FP16:
    case SHARDPLAN_BF16:
        return count * sizeof(uint16_t);
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        return sp_wholes_bytes(dtype, count);
    }
    __builtin_unreachable();
}

/* Of a quantized row it gives the whole numbers, and anything finite in the lanes past `count`. */
SP_INLINE sp_vector sp_load_stored(const void *row, shardplan_dtype dtype, size_t column,
                                   unsigned count)
{
    const char *from = (const char *)row + sp_values_bytes(dtype, column);
    switch (dtype) {
    case SHARDPLAN_FP32:
        return sp_load(from, count);
    case SHARDPLAN_FP16:
    case SHARDPLAN_BF16:
        return sp_load_halves(from, dtype == SHARDPLAN_FP16, count);
    case SHARDPLAN_INT8:
        return __builtin_convertvector(sp_load_int8(from, count), sp_vector);
    case SHARDPLAN_INT4:
        return __builtin_convertvector(sp_load_int4(from, count), sp_vector);
    }
    __builtin_unreachable();
}

SP_INLINE void sp_store_stored(void *row, shardplan_dtype dtype, size_t column, sp_vector value,
                               unsigned count)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        sp_store((float *)row + column, value, count);
        break;
    case SHARDPLAN_FP16:
    case SHARDPLAN_BF16:
        sp_store_halves((uint16_t *)row + column, dtype == SHARDPLAN_FP16, value, count);
        break;
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        __builtin_unreachable();
    }
}

/* A table's row from some column on, with what scales it. */
typedef struct {
    sp_vector scale, bias;
    const char *start;
} sp_open_row;

/* The row ends `bytes` after `start`. */
SP_INLINE sp_open_row sp_open(const char *start, shardplan_dtype dtype, size_t bytes)
{
    sp_open_row row = {.start = start};
    if (dtype == SHARDPLAN_INT8) {
        const sp_scaling scaling = sp_scaling_of(start + bytes - sizeof scaling, dtype, 0);
        row.scale = sp_broadcast(scaling.scale);
        row.bias = sp_broadcast(scaling.bias);
    } else if (dtype == SHARDPLAN_INT4) {
        uint16_t halves[2];
        memcpy(halves, start + bytes - sizeof halves, sizeof halves);
        row.scale = sp_broadcast_half(halves[0]);
        row.bias = sp_broadcast_half(halves[1]);
    }
    return row;
}

SP_INLINE sp_vector sp_values(sp_open_row row, shardplan_dtype dtype, size_t column, unsigned count)
{
    const sp_vector stored = sp_load_stored(row.start, dtype, column, count);
    return sp_is_quantized(dtype) ? sp_fused_multiply_add(stored, row.scale, row.bias) : stored;
}

/* Whether rows may be written past the cache, in order: only whole lines are worth it. */
SP_INLINE bool sp_fills_lines(const float *rows, int64_t stride, size_t width)
{
    const size_t unit = (size_t)stride == width ? sizeof(sp_vector) : SP_LINE_BYTES;
    return ((uintptr_t)rows | (size_t)stride * sizeof(float) | width * sizeof(float)) % unit == 0;
}

/* A stage that writes more than a core's own cache holds would wait to read each line first. */
#define SP_STREAMING_BYTES (UINT64_C(1) << 20)

SP_INLINE void sp_write(float *to, sp_vector value, unsigned count, bool streams)
{
    if (streams)
        sp_stream(to, value);
    else
        sp_store(to, value, count);
}

/* A panel is as many columns as are summed in registers. SP_FOR_PANEL calls function(n, ...) with a
 * constant n, the vectors that `columns` take, so that each n gets code of its own. */
#if SP_LANES == 4 && defined(__x86_64__)
/* Only processors without AVX2 run this build, which is not worth the time of wide panels. */
#define SP_PANEL_VECTORS 4
#define SP_WIDER_PANELS(function, ...)
#else
#define SP_PANEL_VECTORS 16
/* clang-format off */
#define SP_WIDER_PANELS(function, ...)                                                             \
    case 4: function(4, __VA_ARGS__); break;                                                       \
    case 5: function(5, __VA_ARGS__); break;                                                       \
    case 6: function(6, __VA_ARGS__); break;                                                       \
    case 7: function(7, __VA_ARGS__); break;                                                       \
    case 8: function(8, __VA_ARGS__); break;
/* clang-format on */
#endif

/* The first panel of `columns`. Past 8 vectors only 16 have code, so that 128 columns are one panel
 * with AVX2 too. */
SP_INLINE size_t sp_panel_columns(size_t columns)
{
    const size_t widest = (size_t)SP_PANEL_VECTORS * SP_LANES;
    return columns >= widest ? widest : SP_MIN(columns, (size_t)8 * SP_LANES);
}

/* clang-format off */
#define SP_FOR_PANEL(columns, function, ...)                                                       \
    switch (((columns) + SP_LANES - 1) / SP_LANES) {                                               \
    case 1: function(1, __VA_ARGS__); break;                                                       \
    case 2: function(2, __VA_ARGS__); break;                                                       \
    case 3: function(3, __VA_ARGS__); break;                                                       \
    SP_WIDER_PANELS(function, __VA_ARGS__)                                                         \
    default: function(SP_PANEL_VECTORS, __VA_ARGS__); break;                                       \
    }

#define SP_FLOAT_CASES(function, ...)                                                              \
    case SHARDPLAN_FP32: function(SHARDPLAN_FP32, __VA_ARGS__); break;                             \
    case SHARDPLAN_FP16: function(SHARDPLAN_FP16, __VA_ARGS__); break;                             \
    case SHARDPLAN_BF16: function(SHARDPLAN_BF16, __VA_ARGS__); break;

/* The same for a table's dtype; and for that of a matrix, or of a table that changes. */
#define SP_FOR_DTYPE(dtype, function, ...)                                                         \
    switch (dtype) {                                                                               \
    SP_FLOAT_CASES(function, __VA_ARGS__)                                                          \
    case SHARDPLAN_INT8: function(SHARDPLAN_INT8, __VA_ARGS__); break;                             \
    case SHARDPLAN_INT4: function(SHARDPLAN_INT4, __VA_ARGS__); break;                             \
    }
#define SP_FOR_FLOAT_TYPE(dtype, function, ...)                                                    \
    switch (dtype) {                                                                               \
    SP_FLOAT_CASES(function, __VA_ARGS__)                                                          \
    case SHARDPLAN_INT8: case SHARDPLAN_INT4: __builtin_unreachable();                             \
    }
/* clang-format on */

#define SP_EACH_VECTOR(v, vectors)                                                                 \
    _Pragma("GCC unroll 16") for (size_t v = 0; (v) < (vectors); (v)++)

/* The lanes of vector v in a panel of `columns`. */
SP_INLINE unsigned sp_panel_lanes(size_t v, size_t vectors, size_t columns)
{
    return v + 1 < vectors ? SP_LANES : (unsigned)(columns - v * SP_LANES);
}

/* Row `index` of a matrix. The sum is hidden from GCC, which would otherwise keep a base for each
 * of a panel's vectors, run out of registers, and double the instructions of a row. */
SP_INLINE char *sp_row_in(const void *rows, size_t index, size_t row_bytes)
{
    char *row = (char *)rows + index * row_bytes;
    __asm__("" : "+r"(row));
    return row;
}

/* As sp_prefetch(), unrolled, for a panel that starts on a cache line. */
SP_INLINE void sp_prefetch_panel(const void *start, size_t vectors, shardplan_dtype dtype)
{
    SP_EACH_VECTOR (line, (sp_values_bytes(dtype, vectors * SP_LANES) + SP_LINE_BYTES - 1) /
                              SP_LINE_BYTES)
        sp_prefetch_line((const char *)start + line * SP_LINE_BYTES);
}

/* A row that is not streamed is read before it is written. This asks for a later one of `out`. */
SP_INLINE void sp_prefetch_output(const float *out, int64_t stride, size_t vectors, size_t columns)
{
    enum { ROWS_AHEAD = 16 };
    const float *later = sp_bytes_after(out, ROWS_AHEAD * (size_t)stride * sizeof *out);
    sp_prefetch_panel(later, vectors, SHARDPLAN_FP32);
    sp_prefetch_line(sp_bytes_after(later, columns * sizeof *out - 1));
}

SP_INLINE void sp_store_panel(size_t vectors, float *out, int64_t stride, const sp_vector *values,
                              size_t columns)
{
    sp_prefetch_output(out, stride, vectors, columns);
    SP_EACH_VECTOR (v, vectors)
        sp_store(out + v * SP_LANES, values[v], sp_panel_lanes(v, vectors, columns));
}

#endif
