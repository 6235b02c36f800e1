/* 16-bit floats, converted in portable C. Both narrowings round to nearest, ties to even. */
#ifndef SP_BASE_HALF_H
#define SP_BASE_HALF_H

#include "base/common.h"

#include <string.h>

SP_SHARED_INLINE uint32_t sp_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SP_SHARED_INLINE float sp_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float sp_from_bf16(uint16_t half)
{
    return sp_bits_float((uint32_t)half << 16);
}

static inline uint16_t sp_to_bf16(float value)
{
    const uint32_t bits = sp_float_bits(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U)
        return (uint16_t)(bits >> 16 | 0x40); /* rounding could turn a NaN into infinity */
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

SP_SHARED_INLINE float sp_from_fp16(uint16_t half)
{
    const uint32_t sign = (uint32_t)(half & 0x8000U) << 16, rest = half & 0x7fffU;
    if (rest >= 0x7c00)
        return sp_bits_float(sign | 0x7f800000U | rest << 13);
    if (rest < 0x400)
        return sp_bits_float(sign | sp_float_bits((float)rest / (1 << 24)));
    return sp_bits_float(sign | ((rest << 13) + (112U << 23)));
}

SP_SHARED_INLINE uint16_t sp_to_fp16(float value)
{
    const uint32_t sign = sp_float_bits(value) >> 16 & 0x8000U;
    const uint32_t rest = sp_float_bits(value) & 0x7fffffffU;
    if (rest > 0x7f800000U)
        return (uint16_t)(sign | 0x7e00);
    if (rest >= 0x477ff000U) /* 65520, halfway past the largest fp16 */
        return (uint16_t)(sign | 0x7c00);
    if (rest < 0x38800000U) /* subnormal: beside 0.5, a float's last bit is fp16's last */
        return (uint16_t)(sign | (sp_float_bits(sp_bits_float(rest) + 0.5F) - 0x3f000000U));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

/* One of the value's two neighbours in fp16 or bf16, as a float, with the value as its expectation
 * where `random` is uniform. */
SP_SHARED_INLINE float sp_round_at_random(float value, bool is_fp16, uint32_t random)
{
    const uint32_t sign = sp_float_bits(value) & 0x80000000U, dropped = is_fp16 ? 0x1fff : 0xffff;
    const uint32_t rest = sp_float_bits(value) ^ sign;
    if (rest >= 0x7f800000U)
        return value;
    /* fp16's subnormal numbers are as far apart as those just above 2^-14. */
    const float lift = is_fp16 && rest < 0x38800000U ? 0x1p-14F : 0;
    const uint32_t rounded =
        (sp_float_bits(sp_bits_float(rest) + lift) + (random & dropped)) & ~dropped;
    return sp_bits_float(sign | sp_float_bits(sp_bits_float(rounded) - lift));
}

#endif
