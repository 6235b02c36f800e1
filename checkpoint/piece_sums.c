#include "checkpoint/piece_sums.h"

#include "base/random.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#ifdef SP_USE_AVX2
#define SUM_PIECES sp_sum_pieces_avx2
#else
#define SUM_PIECES sp_sum_pieces_portable
#endif

uint64_t SUM_PIECES(const char *data, size_t bytes, size_t piece_bytes, uint64_t offset)
{
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += piece_bytes)
        sum += sp_mix(XXH3_64bits(data + at, SP_MIN(piece_bytes, bytes - at)) + offset + at);
    return sum;
}
