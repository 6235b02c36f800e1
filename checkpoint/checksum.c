#include "checkpoint/checksum.h"

#include "checkpoint/piece_sums.h"

#include <inttypes.h>
#include <stdio.h>

int64_t sp_rows_of(const sp_tensor_entry *tensor)
{
    const int64_t rows = tensor->axes > 0 ? tensor->shape[0] : 0;
    return rows > 0 && (tensor->end - tensor->begin) % rows == 0 ? rows : 1;
}

sp_blocks sp_blocks_of(const sp_tensor_entry *tensor, sp_range rows, int64_t most_bytes)
{
    const int64_t row_bytes = (tensor->end - tensor->begin) / sp_rows_of(tensor);
    return (sp_blocks){.offset = rows.offset * row_bytes,
                       .start = rows.offset * row_bytes,
                       .end = (rows.offset + rows.size) * row_bytes,
                       .row_bytes = row_bytes,
                       .most_bytes = most_bytes};
}

bool sp_next_block(sp_blocks *at)
{
    at->offset += at->bytes;
    if (at->offset == at->end)
        return false;
    at->bytes = at->row_bytes > SP_PIECE_BYTES
                    ? SP_MIN(at->most_bytes, at->row_bytes - at->offset % at->row_bytes)
                    : SP_MIN(at->most_bytes - at->most_bytes % at->row_bytes, at->end - at->offset);
    return true;
}

uint64_t sp_block_sum(const sp_blocks *at, const void *data)
{
    const size_t piece = (size_t)SP_MIN(at->row_bytes, SP_PIECE_BYTES);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return sp_sum_pieces_avx2(data, (size_t)at->bytes, piece, (uint64_t)at->offset);
#endif
    return sp_sum_pieces_portable(data, (size_t)at->bytes, piece, (uint64_t)at->offset);
}

sp_checksum_text sp_format_checksum(uint64_t sum)
{
    sp_checksum_text out;
    (void)snprintf(out.text, sizeof out.text, "%016" PRIx64, sum);
    return out;
}
