#include "base/row_format.h"

#include "base/half.h"

#include <float.h>
#include <math.h>

/* An inexact result gets an odd last bit, so that narrowing it further cannot see a false tie. */
static float round_to_odd(double value)
{
    const float nearest = (float)value;
    const uint32_t toward_zero = sp_float_bits(nearest) - (fabsf(nearest) > fabs(value));
    return sp_bits_float(toward_zero | (nearest != value));
}

static void encode_fp32(const double *values, size_t width, void *row)
{
    for (size_t i = 0; i < width; i++)
        ((float *)row)[i] = (float)values[i];
}

static void decode_fp32(const void *row, size_t width, double *values)
{
    for (size_t i = 0; i < width; i++)
        values[i] = ((const float *)row)[i];
}

static void encode_fp16(const double *values, size_t width, void *row)
{
    for (size_t i = 0; i < width; i++)
        ((uint16_t *)row)[i] = sp_to_fp16(round_to_odd(values[i]));
}

static void decode_fp16(const void *row, size_t width, double *values)
{
    for (size_t i = 0; i < width; i++)
        values[i] = sp_from_fp16(((const uint16_t *)row)[i]);
}

static void encode_bf16(const double *values, size_t width, void *row)
{
    for (size_t i = 0; i < width; i++)
        ((uint16_t *)row)[i] = sp_to_bf16(round_to_odd(values[i]));
}

static void decode_bf16(const void *row, size_t width, double *values)
{
    for (size_t i = 0; i < width; i++)
        values[i] = sp_from_bf16(((const uint16_t *)row)[i]);
}

const sp_row_format sp_row_formats[] = {
    [SHARDPLAN_FP32] = {"fp32", "float32", 32, 0, SHARDPLAN_TENSOR_F32, FLT_MAX, "a number",
                        encode_fp32, decode_fp32},
    [SHARDPLAN_FP16] = {"fp16", "float16", 16, 0, SHARDPLAN_TENSOR_F16, 65504,
                        "a number from -65504 to 65504, for fp16", encode_fp16, decode_fp16},
    [SHARDPLAN_BF16] = {"bf16", "bfloat16", 16, 0, SHARDPLAN_TENSOR_BF16, 0x1.fep127,
                        "a number within 3.389e38 of 0, for bf16", encode_bf16, decode_bf16},
    [SHARDPLAN_INT8] = {"int8", NULL, 8, 8, SHARDPLAN_TENSOR_U8, 1.7e38,
                        "a number within 1.7e38 of 0, for int8", NULL, NULL},
    [SHARDPLAN_INT4] = {"int4", NULL, 4, 4, SHARDPLAN_TENSOR_U8, 65504,
                        "a number from -65504 to 65504, for int4", NULL, NULL},
};
const int sp_row_format_count = SP_COUNT(sp_row_formats);

size_t sp_quantize_row(shardplan_dtype dtype, const float *values, size_t width, void *row)
{
    float least = values[0], greatest = values[0];
    for (size_t c = 0; c < width; c++) {
        if (!isfinite(values[c]))
            return c;
        least = values[c] < least ? values[c] : least;
        greatest = values[c] > greatest ? values[c] : greatest;
    }
    const sp_quantizer quantizer = sp_start_row(row, dtype, width, least, greatest);
    const sp_scaling scaling = sp_scaling_of(row, dtype, width);
    const bool holds = isfinite(scaling.scale) && isfinite(scaling.bias);
    for (size_t c = 0; c < width; c++) {
        if (!holds && values[c] == (isfinite(scaling.bias) && greatest > -least ? greatest : least))
            return c;
        sp_put_whole(row, dtype, c, sp_quantize(quantizer, values[c]));
    }
    return width;
}

typedef struct {
    int64_t first, width; /* of the columns that move, and of their row */
} place;

static void move_columns(shardplan_dtype dtype, char *to, place there, const char *from, place here,
                         int64_t count)
{
    const int64_t bits = sp_row_formats[dtype].value_bits,
                  extra = sp_row_formats[dtype].extra_bytes;
    char *behind = to + sp_row_bytes(dtype, there.width) - extra;
    memcpy(behind, from + sp_row_bytes(dtype, here.width) - extra, (size_t)extra);
    if (bits % 8 == 0) {
        memcpy(to + there.first * bits / 8, from + here.first * bits / 8,
               (size_t)(count * bits / 8));
        return;
    }
    for (int64_t c = 0; c < count; c++)
        sp_put_whole(to, dtype, (size_t)(there.first + c),
                     sp_whole_at(from, dtype, (size_t)(here.first + c)));
    if (there.width % 2)
        behind[-1] &= 15;
}

void sp_cut_row(shardplan_dtype dtype, const void *whole, int64_t width, sp_range columns,
                void *piece)
{
    move_columns(dtype, piece, (place){0, columns.size}, whole, (place){columns.offset, width},
                 columns.size);
}

void sp_join_row(shardplan_dtype dtype, void *whole, int64_t width, sp_range columns,
                 const void *piece)
{
    move_columns(dtype, whole, (place){columns.offset, width}, piece, (place){0, columns.size},
                 columns.size);
}
