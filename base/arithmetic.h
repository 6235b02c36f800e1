/* Arithmetic on counts and sizes, none of them negative. */
#ifndef SP_BASE_ARITHMETIC_H
#define SP_BASE_ARITHMETIC_H

#include "base/common.h"

/* Sums and products stick at SP_TOO_LARGE, so one test at the end covers a whole formula. */
#define SP_TOO_LARGE INT64_MAX

static inline int64_t sp_add(int64_t a, int64_t b)
{
    int64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SP_TOO_LARGE : sum;
}

static inline int64_t sp_multiply(int64_t a, int64_t b)
{
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? SP_TOO_LARGE : product;
}

static inline int64_t sp_whole_bytes(double bytes)
{
    return __builtin_fabs(bytes) < (double)SP_TOO_LARGE ? (int64_t)bytes : SP_TOO_LARGE;
}

SP_SHARED_INLINE int64_t sp_divide_up(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

SP_SHARED_INLINE size_t sp_round_up(size_t bytes, size_t multiple)
{
    return (bytes + multiple - 1) / multiple * multiple;
}

typedef struct {
    int64_t offset, size;
} sp_range;

/* Piece `index` of n cut into pieces of ceil(n / pieces); an empty one lies at offset n. */
static inline sp_range sp_chunk(int64_t n, int64_t pieces, int64_t index)
{
    const int64_t step = sp_divide_up(n, pieces);
    const int64_t offset = SP_MIN(sp_multiply(step, index), n);
    const sp_range piece = {offset, SP_MIN(step, n - offset)};
    return piece;
}

#endif
