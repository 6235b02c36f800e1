/* A tensor's checksum is a sum over its pieces, so ranks add up their own rows in any order.
 *
 * A piece is a row, or 64 KiB of a longer one. Its term is mix(XXH3_64(piece) + its offset in the
 * tensor), modulo 2^64. */
#ifndef SP_CHECKPOINT_CHECKSUM_H
#define SP_CHECKPOINT_CHECKSUM_H

#include "base/arithmetic.h"
#include "base/safetensors/file.h"

enum { SP_PIECE_BYTES = 1 << 16 };

/* A tensor's bytes, cut into blocks of whole pieces:
 *     for (sp_blocks at = sp_blocks_of(tensor, rows, most); sp_next_block(&at);) */
typedef struct {
    int64_t offset, bytes; /* of the present block, in the tensor */
    int64_t start, end, row_bytes, most_bytes;
} sp_blocks;

/* Its first axis; but 1 for a scalar, and where rows would share a byte. */
int64_t sp_rows_of(const sp_tensor_entry *tensor);
/* `most_bytes` is a multiple of SP_PIECE_BYTES. */
sp_blocks sp_blocks_of(const sp_tensor_entry *tensor, sp_range rows, int64_t most_bytes);
bool sp_next_block(sp_blocks *at);
/* The present block's part of the checksum. */
uint64_t sp_block_sum(const sp_blocks *at, const void *data);

typedef struct {
    char text[17];
} sp_checksum_text;
sp_checksum_text sp_format_checksum(uint64_t sum);

#endif
