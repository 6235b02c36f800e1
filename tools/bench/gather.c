/* The floor of a lookup: a loop that only brings the same rows in, touching each cache line once.
 * It checks no ids, adds nothing up and writes nothing. */
#include "tools/bench/batch.h"

#include <stdlib.h>

enum { LINE_BYTES = 64, BYTES_AHEAD = 8192, LIST_AHEAD = 512, ROWS_PER_PIECE = 8192 };

typedef struct {
    const unsigned char *weights;
    size_t row_bytes;
    size_t first, end; /* in the list of rows */
} piece;

typedef struct {
    int64_t *rows;
    piece *pieces;
    size_t row_count, piece_count;
} reading;

static void add_row(reading *list, const shardplan_local_shard *shard, int64_t row, bool *is_open)
{
    if (!*is_open || list->row_count % ROWS_PER_PIECE == 0) {
        if (list->pieces)
            list->pieces[list->piece_count] =
                (piece){.weights = shard->weights,
                        .row_bytes = (size_t)bench_row_bytes(shard->dtype, shard->columns),
                        .first = list->row_count};
        list->piece_count++;
        *is_open = true;
    }
    if (list->pieces) {
        list->rows[list->row_count] = row;
        list->pieces[list->piece_count - 1].end = list->row_count + 1;
    }
    list->row_count++;
}

/* Without arrays in `list`, it only counts. */
static void list_rows(const bench_batch *batch, int64_t number, reading *list)
{
    shardplan_local_shard shard = {.size = sizeof shard};
    const bench_feature *first = batch->features, *end = first + batch->feature_count;
    list->row_count = list->piece_count = 0;
    for (size_t s = 0; shardplan_runtime_shard(batch->job->runtime, s, &shard) == SHARDPLAN_OK;
         s++) {
        bool is_open = false;
        while (first < end && first->table_index < shard.table)
            first++;
        for (const bench_feature *f = first; f < end && f->table_index == shard.table; f++) {
            for (int asker = 0; asker < batch->job->size; asker++) {
                const uint64_t stream = bench_stream(f, number, asker);
                const int64_t count =
                    bench_serves(batch, f, asker) ? bench_bag_start(f, batch->bags) : 0;
                for (int64_t i = 0; i < count; i++) {
                    const int64_t row = bench_id(f, stream, i) - shard.row_offset;
                    if (row >= 0 && row < shard.rows)
                        add_row(list, &shard, row, &is_open);
                }
            }
        }
    }
}

/* Into the second-level cache, as the kernels do. */
static inline __attribute__((always_inline)) void prefetch(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

static inline __attribute__((always_inline)) void read_rows(piece p, const int64_t *rows,
                                                            size_t row_bytes)
{
    const size_t ahead = BYTES_AHEAD / (row_bytes < LINE_BYTES ? LINE_BYTES : row_bytes) + 1;
    const bool straddles = row_bytes % LINE_BYTES != 0 && LINE_BYTES % row_bytes != 0;
    for (size_t i = p.first; i < p.first + ahead && i < p.end; i++)
        prefetch(p.weights + (size_t)rows[i] * row_bytes);
    for (size_t i = p.first; i < p.end; i++) {
        const unsigned char *later =
            p.weights + (size_t)rows[i + ahead < p.end ? i + ahead : i] * row_bytes;
        const volatile unsigned char *row = p.weights + (size_t)rows[i] * row_bytes;
        prefetch(&rows[i + LIST_AHEAD]);
#pragma GCC unroll 8
        for (size_t byte = 0; byte < row_bytes; byte += LINE_BYTES)
            prefetch(later + byte);
#pragma GCC unroll 8
        for (size_t byte = 0; byte < row_bytes; byte += LINE_BYTES)
            (void)row[byte];
        if (straddles) {
            prefetch(later + row_bytes - 1);
            (void)row[row_bytes - 1];
        }
    }
}

/* Common sizes get unrolled loops, as they do in the kernels; else this would be no floor. */
static void read_piece(piece p, const int64_t *rows)
{
    switch (p.row_bytes) {
    case 64:
        read_rows(p, rows, 64);
        break;
    case 128:
        read_rows(p, rows, 128);
        break;
    case 256:
        read_rows(p, rows, 256);
        break;
    case 512:
        read_rows(p, rows, 512);
        break;
    default:
        read_rows(p, rows, p.row_bytes);
        break;
    }
}

bool bench_bare_gather(const bench_batch *batch, int64_t number, int threads, double *seconds)
{
    reading list = {0};
    list_rows(batch, number, &list);
    list.rows = job_alloc(batch->job, list.row_count + LIST_AHEAD, sizeof *list.rows);
    list.pieces = job_alloc(batch->job, list.piece_count, sizeof *list.pieces);
    if (list.pieces)
        list_rows(batch, number, &list);
    const bool ready = job_agree(batch->job);
    if (ready && list.pieces) {
        const bool is_large = list.row_count > ROWS_PER_PIECE;
        const double start = job_now();
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (is_large)
        for (size_t i = 0; i < list.piece_count; i++)
            read_piece(list.pieces[i], list.rows);
        *seconds = job_now() - start;
    }
    free(list.rows);
    free(list.pieces);
    return ready;
}
