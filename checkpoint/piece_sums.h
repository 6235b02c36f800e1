/* The checksum's inner loop. It is built once per instruction set, as xxHash picks its code when
 * it is compiled, and runs over twice as fast with AVX2. */
#ifndef SP_CHECKPOINT_PIECE_SUMS_H
#define SP_CHECKPOINT_PIECE_SUMS_H

#include "base/common.h"

/* `data` lies at `offset` in its tensor. The last piece may be shorter. */
typedef uint64_t sp_piece_sums(const char *data, size_t bytes, size_t piece_bytes, uint64_t offset);
sp_piece_sums sp_sum_pieces_portable, sp_sum_pieces_avx2;

#endif
