#include "base/safetensors/types.h"

#include "base/half.h"
#include "base/row_format.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static const sp_tensor_type types[] = {
    [SHARDPLAN_TENSOR_F32] = {"F32", 4, true, 0x7f800000},
    [SHARDPLAN_TENSOR_F16] = {"F16", 2, true, 0x7c00},
    [SHARDPLAN_TENSOR_BF16] = {"BF16", 2, true, 0x7f80},
    [SHARDPLAN_TENSOR_F64] = {"F64", 8, true, UINT64_C(0x7ff) << 52},
    [SHARDPLAN_TENSOR_F8_E4M3] = {"F8_E4M3", 1, true, 0x7f},
    [SHARDPLAN_TENSOR_F8_E5M2] = {"F8_E5M2", 1, true, 0x7c},
    [SHARDPLAN_TENSOR_I64] = {"I64", .bytes = 8},
    [SHARDPLAN_TENSOR_I32] = {"I32", .bytes = 4},
    [SHARDPLAN_TENSOR_I16] = {"I16", .bytes = 2},
    [SHARDPLAN_TENSOR_I8] = {"I8", .bytes = 1},
    [SHARDPLAN_TENSOR_U32] = {"U32", .bytes = 4},
    [SHARDPLAN_TENSOR_U16] = {"U16", .bytes = 2},
    [SHARDPLAN_TENSOR_U8] = {"U8", .bytes = 1},
    [SHARDPLAN_TENSOR_U64] = {"U64", .bytes = 8},
    [SHARDPLAN_TENSOR_BOOL] = {"BOOL", .bytes = 1},
};

const sp_tensor_type *sp_tensor_type_of(shardplan_tensor_type type)
{
    return (size_t)type < SP_COUNT(types) ? &types[type] : NULL;
}

shardplan_tensor_type sp_tensor_type_named(const char *name)
{
    for (size_t type = 0; type < SP_COUNT(types); type++) {
        if (strcmp(types[type].name, name) == 0)
            return (shardplan_tensor_type)type;
    }
    return SHARDPLAN_TENSOR_OTHER;
}

bool sp_can_convert(shardplan_tensor_type from, shardplan_tensor_type to)
{
    if (!sp_tensor_type_of(from) || !sp_tensor_type_of(to))
        return false;
    if (to == SHARDPLAN_TENSOR_I64)
        return !types[from].is_float;
    return from == to || (types[to].is_float && types[to].bytes > 1);
}

static int64_t whole_at(const void *in, shardplan_tensor_type type, size_t i)
{
    switch (type) {
    case SHARDPLAN_TENSOR_I64:
    case SHARDPLAN_TENSOR_U64:
        return ((const int64_t *)in)[i];
    case SHARDPLAN_TENSOR_I32:
        return ((const int32_t *)in)[i];
    case SHARDPLAN_TENSOR_I16:
        return ((const int16_t *)in)[i];
    case SHARDPLAN_TENSOR_I8:
        return ((const int8_t *)in)[i];
    case SHARDPLAN_TENSOR_U32:
        return ((const uint32_t *)in)[i];
    case SHARDPLAN_TENSOR_U16:
        return ((const uint16_t *)in)[i];
    default:
        return ((const uint8_t *)in)[i];
    }
}

/* Laid into fp16's fields, its exponent's bias is 8 too large. It has no infinity. */
static float from_e4m3(uint8_t bits)
{
    const unsigned rest = bits & 0x7fU;
    return rest == 0x7f ? NAN : 256 * sp_from_fp16((uint16_t)((bits & 0x80U) << 8 | rest << 7));
}

static double real_at(const void *in, shardplan_tensor_type type, size_t i)
{
    switch (type) {
    case SHARDPLAN_TENSOR_F64:
        return ((const double *)in)[i];
    case SHARDPLAN_TENSOR_U64:
        return (double)((const uint64_t *)in)[i];
    case SHARDPLAN_TENSOR_F8_E4M3:
        return from_e4m3(((const uint8_t *)in)[i]);
    case SHARDPLAN_TENSOR_F8_E5M2:
        return sp_from_fp16((uint16_t)(((const uint8_t *)in)[i] << 8));
    default:
        return (double)whole_at(in, type, i);
    }
}

/* The row format whose rows are plain arrays of this type, or NULL. */
static const sp_row_format *format_of(shardplan_tensor_type type)
{
    for (int dtype = 0; types[type].is_float && dtype < sp_row_format_count; dtype++) {
        if (sp_row_formats[dtype].file_type == type)
            return &sp_row_formats[dtype];
    }
    return NULL;
}

static void decode(const void *in, shardplan_tensor_type type, size_t first, size_t count,
                   double *values)
{
    const sp_row_format *format = format_of(type);
    if (format)
        format->decode((const char *)in + first * types[type].bytes, count, values);
    for (size_t i = 0; !format && i < count; i++)
        values[i] = real_at(in, type, first + i);
}

static size_t widen(const void *in, shardplan_tensor_type from, int64_t *out, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        out[i] = whole_at(in, from, i);
        if (from == SHARDPLAN_TENSOR_U64 && out[i] < 0)
            return i;
    }
    return count;
}

size_t sp_convert(const void *in, shardplan_tensor_type from, void *out, shardplan_tensor_type to,
                  size_t count)
{
    if (to == SHARDPLAN_TENSOR_I64)
        return widen(in, from, out, count);
    const sp_row_format *target = format_of(to);
    if (!target) {
        decode(in, from, 0, count, out);
        return count;
    }
    const size_t bytes = types[to].bytes;
    double values[512];
    for (size_t done = 0; done < count; done += SP_COUNT(values)) {
        const size_t run = SP_MIN(SP_COUNT(values), count - done);
        char *encoded = (char *)out + done * bytes;
        decode(in, from, done, run, values);
        target->encode(values, run, encoded);
        for (size_t i = 0; (i += sp_first_not_finite(encoded + i * bytes, to, run - i)) < run;
             i++) {
            if (isfinite(values[i]))
                return done + i;
        }
    }
    return count;
}

size_t sp_first_not_finite(const void *floats, shardplan_tensor_type type, size_t count)
{
    enum { WORDS = 64 };
    const size_t bytes = types[type].bytes, stride = WORDS * sizeof(uint64_t) / bytes;
    const uint64_t exponent = types[type].exponent;
    /* A word holds several floats. Adding 1 to a full exponent carries into its sign. */
    const uint64_t lanes = UINT64_MAX / (UINT64_MAX >> (64 - 8 * bytes));
    const uint64_t exponents = lanes * exponent, ones = lanes * (exponent & -exponent);
    size_t first = 0;
    for (; first + stride <= count; first += stride) {
        uint64_t carries = 0;
        /* Unrolled, since the loop's own count would take as long as the test. */
#pragma GCC unroll 8
        for (size_t w = 0; w < WORDS; w++) {
            uint64_t word;
            memcpy(&word, (const char *)floats + first * bytes + w * sizeof word, sizeof word);
            carries |= (word & exponents) + ones;
        }
        if (carries & lanes << (8 * bytes - 1))
            break;
    }
    for (; first < count; first++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)floats + first * bytes, bytes);
        if ((bits & exponent) == exponent)
            break;
    }
    return first;
}

sp_element_text sp_describe_element(const void *elements, shardplan_tensor_type type, size_t index)
{
    sp_element_text out;
    double value;
    decode(elements, type, index, 1, &value);
    if (type == SHARDPLAN_TENSOR_U64)
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64, ((const uint64_t *)elements)[index]);
    else
        (void)snprintf(out.text, sizeof out.text, "%.*g", fabs(value) < 1e15 ? 15 : 7, value);
    return out;
}

const char *sp_describe_range(shardplan_tensor_type type)
{
    if (type == SHARDPLAN_TENSOR_I64)
        return "up to 2^63 - 1";
    return type == SHARDPLAN_TENSOR_F32 ? "a number within 3.403e38 of 0, for fp32"
                                        : format_of(type)->range;
}
