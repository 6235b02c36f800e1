/* How each dtype stores a row. Nothing else on the host may assume a size per value. */
#ifndef SP_BASE_ROW_FORMAT_H
#define SP_BASE_ROW_FORMAT_H

#include "base/arithmetic.h"
#include "base/quantize.h"

#include <shardplan/tensors.h>
#include <shardplan/types.h>

SP_BEGIN_C

typedef struct {
    const char *name, *alias;
    int value_bits, extra_bytes; /* a row is its values, packed, and then such as a scale */
    shardplan_tensor_type file_type;
    double largest;    /* that a value can be */
    const char *range; /* the same, as a message allows it */
    /* Of a float type, on aligned host memory. Encoding rounds once, to nearest. */
    void (*encode)(const double *values, size_t width, void *row);
    void (*decode)(const void *row, size_t width, double *values);
} sp_row_format;

/* By dtype. */
extern const sp_row_format sp_row_formats[];
extern const int sp_row_format_count;

static inline int64_t sp_row_bytes(shardplan_dtype dtype, int64_t width)
{
    const sp_row_format *format = &sp_row_formats[dtype];
    return sp_divide_up(width * format->value_bits, 8) + format->extra_bytes;
}

/* For estimates, where a width is a mean. */
static inline double sp_mean_row_bytes(shardplan_dtype dtype, double width)
{
    const sp_row_format *format = &sp_row_formats[dtype];
    return width * format->value_bits / 8 + format->extra_bytes;
}

/* Gives the column of a value that the row cannot hold, or `width`. */
size_t sp_quantize_row(shardplan_dtype dtype, const float *values, size_t width, void *row);

/* Between a whole row and a shard's row of those columns. In a quantized format that is no slice of
 * its bytes. */
void sp_cut_row(shardplan_dtype dtype, const void *whole, int64_t width, sp_range columns,
                void *piece);
void sp_join_row(shardplan_dtype dtype, void *whole, int64_t width, sp_range columns,
                 const void *piece);

SP_END_C
#endif
