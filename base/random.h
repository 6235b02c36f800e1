/* Hashes and counter-based random numbers, the same on every machine and device. */
#ifndef SP_BASE_RANDOM_H
#define SP_BASE_RANDOM_H

#include "base/common.h"

/* SplitMix64's increment and finalizer (Steele, Lea and Flood, 2014). */
#define SP_GOLDEN_GAMMA UINT64_C(0x9e3779b97f4a7c15)

SP_SHARED_INLINE uint64_t sp_mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

static inline uint64_t sp_unmix(uint64_t x)
{
    x = (x ^ x >> 31 ^ x >> 62) * UINT64_C(0x319642b2d24d8ec3);
    x = (x ^ x >> 27 ^ x >> 54) * UINT64_C(0x96de1b173f119089);
    return x ^ x >> 30 ^ x >> 60;
}

/* Where a raw id falls among so many rows. Its key is sp_mix() of it. */
SP_SHARED_INLINE int64_t sp_slot_of(uint64_t key, int64_t rows)
{
    return (int64_t)(__extension__(unsigned __int128) key * (uint64_t)rows >> 64);
}

/* Number `index` of the stream `key`. */
SP_SHARED_INLINE uint64_t sp_random_at(uint64_t key, uint64_t index)
{
    return sp_mix(key + (index + 1) * SP_GOLDEN_GAMMA);
}

static inline uint64_t sp_hash(uint64_t hash, const void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        hash = sp_random_at(hash, ((const unsigned char *)bytes)[i]);
    return sp_random_at(hash, count);
}

/* In 32 bits, which vectors multiply faster. The constants are Chris Wellons's "lowbias32". */
SP_SHARED_INLINE uint32_t sp_rounding_bits(uint64_t row_key, uint32_t column)
{
    uint32_t x = (uint32_t)row_key + column * (uint32_t)(SP_GOLDEN_GAMMA >> 32);
    x = (x ^ x >> 16) * 0x7feb352dU;
    x = (x ^ x >> 15 ^ (uint32_t)(row_key >> 32)) * 0x846ca68bU;
    return x ^ x >> 16;
}

/* A weight's first value, where row_key is sp_random_at(the parameter's key, row). The product is
 * exact in double, so it does not matter whether a compiler fuses it with the sum. */
SP_SHARED_INLINE float sp_initial_weight(uint64_t row_key, uint64_t column, float low, float span)
{
    const double unit = (double)(int32_t)(sp_random_at(row_key, column) >> 40) / (1 << 24);
    return (float)(low + unit * span);
}

#endif
