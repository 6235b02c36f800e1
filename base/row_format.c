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
};
const int sp_row_format_count = SP_COUNT(sp_row_formats);
