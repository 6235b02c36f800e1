/* Single values in packed arrays of a dtype. */
#ifndef SP_TESTS_SUPPORT_WEIGHTS_H
#define SP_TESTS_SUPPORT_WEIGHTS_H

#include "base/row_format.h"

static inline size_t sp_dtype_bytes(shardplan_dtype dtype)
{
    return (size_t)sp_row_bytes(dtype, 1);
}

static inline float sp_load_weight(const void *weights, shardplan_dtype dtype, size_t index)
{
    double value;
    sp_row_formats[dtype].decode((const char *)weights + index * sp_dtype_bytes(dtype), 1, &value);
    return (float)value;
}

static inline void sp_store_weight(void *weights, shardplan_dtype dtype, size_t index, double value)
{
    sp_row_formats[dtype].encode(&value, 1, (char *)weights + index * sp_dtype_bytes(dtype));
}

#endif
