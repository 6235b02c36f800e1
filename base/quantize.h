/* Rows of int8 and int4, byte for byte PyTorch's: whole numbers q, and behind them a scale and a
 * bias. A value is q scale + bias, rounded once. A column shard repeats its whole row's two. */
#ifndef SP_BASE_QUANTIZE_H
#define SP_BASE_QUANTIZE_H

#include "base/half.h"

#include <shardplan/types.h>

#include <math.h>

SP_SHARED_INLINE bool sp_is_quantized(shardplan_dtype dtype)
{
    return dtype == SHARDPLAN_INT8 || dtype == SHARDPLAN_INT4;
}

/* The narrowest float type that holds a table's values. */
SP_SHARED_INLINE shardplan_dtype sp_value_dtype(shardplan_dtype dtype)
{
    return sp_is_quantized(dtype) ? SHARDPLAN_FP32 : dtype;
}

/* The rest is for quantized rows alone. Those have no alignment. */

SP_SHARED_INLINE size_t sp_scaling_bytes(shardplan_dtype dtype)
{
    return dtype == SHARDPLAN_INT8 ? 2 * sizeof(float) : 2 * sizeof(uint16_t);
}

SP_SHARED_INLINE size_t sp_wholes_bytes(shardplan_dtype dtype, size_t width)
{
    return dtype == SHARDPLAN_INT8 ? width : (width + 1) / 2;
}

SP_SHARED_INLINE uint32_t sp_whole_at(const void *row, shardplan_dtype dtype, size_t column)
{
    const unsigned char *bytes = (const unsigned char *)row;
    return dtype == SHARDPLAN_INT8 ? bytes[column] : bytes[column / 2] >> column % 2 * 4 & 15U;
}

/* Keeps the other half of a byte. */
SP_SHARED_INLINE void sp_put_whole(void *row, shardplan_dtype dtype, size_t column, uint32_t whole)
{
    unsigned char *bytes = (unsigned char *)row;
    const unsigned shift = column % 2 * 4;
    if (dtype == SHARDPLAN_INT8)
        bytes[column] = (unsigned char)whole;
    else
        bytes[column / 2] = (unsigned char)((bytes[column / 2] & 0xf0U >> shift) | whole << shift);
}

typedef struct {
    float scale, bias;
} sp_scaling;

SP_SHARED_INLINE sp_scaling sp_scaling_of(const void *row, shardplan_dtype dtype, size_t width)
{
    const char *stored = (const char *)row + sp_wholes_bytes(dtype, width);
    sp_scaling scaling;
    uint16_t halves[2];
    if (dtype == SHARDPLAN_INT8) {
        memcpy(&scaling, stored, sizeof scaling);
    } else {
        memcpy(halves, stored, sizeof halves);
        scaling.scale = sp_from_fp16(halves[0]);
        scaling.bias = sp_from_fp16(halves[1]);
    }
    return scaling;
}

typedef struct {
    float bias, inverse, top;
} sp_quantizer;

/* Writes the scale and bias for these extremes, and clears any spare half byte. */
SP_SHARED_INLINE sp_quantizer sp_start_row(void *row, shardplan_dtype dtype, size_t width,
                                           float least, float greatest)
{
    char *stored = (char *)row + sp_wholes_bytes(dtype, width);
    stored[-1] = 0;
    if (dtype == SHARDPLAN_INT8) {
        const sp_scaling scaling = {(greatest - least) / 255, least};
        const sp_quantizer quantizer = {least, 255 / (greatest - least + 1e-8F), 255};
        memcpy(stored, &scaling, sizeof scaling);
        return quantizer;
    }
    const float bias = sp_from_fp16(sp_to_fp16(least));
    const float rounded = sp_from_fp16(sp_to_fp16((greatest - bias) / 15));
    const float scale = rounded == 0 ? 1 : rounded;
    const uint16_t halves[] = {sp_to_fp16(scale), sp_to_fp16(bias)};
    const sp_quantizer quantizer = {bias, 1 / scale, 15};
    memcpy(stored, halves, sizeof halves);
    return quantizer;
}

SP_SHARED_INLINE uint32_t sp_quantize(sp_quantizer quantizer, float value)
{
    const float steps = (value - quantizer.bias) * quantizer.inverse;
    /* Beside 2^23 a float has no fraction, so the sum rounds as rint does. */
    return sp_float_bits((steps > 0 ? SP_MIN(steps, quantizer.top) : 0) + 0x1p23F) & 0xff;
}

#endif
