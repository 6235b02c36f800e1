#include "base/safetensors/types.h"

#include "base/half.h"
#include "base/row_format.h"

#include <math.h>

static const sp_tensor_type types[] = {
    [SHARDPLAN_TENSOR_F32] = {"F32", 4, true},
    [SHARDPLAN_TENSOR_F16] = {"F16", 2, true},
    [SHARDPLAN_TENSOR_BF16] = {"BF16", 2, true},
    [SHARDPLAN_TENSOR_F64] = {"F64", 8, true},
    [SHARDPLAN_TENSOR_F8_E4M3] = {"F8_E4M3", 1, true},
    [SHARDPLAN_TENSOR_F8_E5M2] = {"F8_E5M2", 1, true},
    [SHARDPLAN_TENSOR_I64] = {"I64", 8, false},
    [SHARDPLAN_TENSOR_I32] = {"I32", 4, false},
    [SHARDPLAN_TENSOR_I16] = {"I16", 2, false},
    [SHARDPLAN_TENSOR_I8] = {"I8", 1, false},
    [SHARDPLAN_TENSOR_U32] = {"U32", 4, false},
    [SHARDPLAN_TENSOR_U16] = {"U16", 2, false},
    [SHARDPLAN_TENSOR_U8] = {"U8", 1, false},
    [SHARDPLAN_TENSOR_BOOL] = {"BOOL", 1, false},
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

void sp_convert(const void *in, shardplan_tensor_type from, void *out, shardplan_tensor_type to,
                size_t count)
{
    if (to == SHARDPLAN_TENSOR_I64) {
        for (size_t i = 0; i < count; i++)
            ((int64_t *)out)[i] = whole_at(in, from, i);
        return;
    }
    const sp_row_format *source = format_of(from), *target = format_of(to);
    double block[512];
    for (size_t done = 0; done < count; done += SP_COUNT(block)) {
        const size_t run = SP_MIN(SP_COUNT(block), count - done);
        double *values = target ? block : (double *)out + done;
        if (source)
            source->decode((const char *)in + done * types[from].bytes, run, values);
        for (size_t i = 0; !source && i < run; i++)
            values[i] = real_at(in, from, done + i);
        if (target)
            target->encode(values, run, (char *)out + done * types[to].bytes);
    }
}
