/* The floors of a step: loops that touch each cache line of the same rows once, and check and add
 * nothing. That of a lookup only reads. That of an update goes once, in order, through each named
 * row and its state, and writes back what it read. */
#include "tools/bench/batch.h"

#include <stdlib.h>

enum { LINE_BYTES = 64, BYTES_AHEAD = 8192, LIST_AHEAD = 512, ROWS_PER_PIECE = 8192 };

typedef struct {
    unsigned char *weights;
    size_t row_bytes;
    size_t first, end; /* in the list of rows */
} piece;

typedef struct {
    tool_job *job;
    bool updates;
    int64_t *rows;
    piece *pieces;
    size_t row_count, piece_count;
} reading;

static int by_row(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static size_t keep_distinct(int64_t *rows, size_t count)
{
    size_t kept = 0;
    qsort(rows, count, sizeof *rows, by_row);
    for (size_t i = 0; i < count; i++) {
        if (kept == 0 || rows[i] != rows[kept - 1])
            rows[kept++] = rows[i];
    }
    return kept;
}

static void add_pieces(reading *list, size_t first, void *array, int64_t row_bytes)
{
    for (; array && first < list->row_count; first += ROWS_PER_PIECE) {
        const bool is_last = list->row_count - first < ROWS_PER_PIECE;
        list->pieces[list->piece_count++] = (piece){
            array, (size_t)row_bytes, first, is_last ? list->row_count : first + ROWS_PER_PIECE};
    }
}

static void add_shard(reading *list, const shardplan_local_shard *shard, const int64_t *ids,
                      size_t count)
{
    int64_t *rows = realloc(list->rows, (list->row_count + count + LIST_AHEAD) * sizeof *rows);
    const size_t most_pieces = list->piece_count + 3 * (count / ROWS_PER_PIECE + 1);
    piece *pieces = realloc(list->pieces, most_pieces * sizeof *pieces);
    list->rows = rows ? rows : list->rows;
    list->pieces = pieces ? pieces : list->pieces;
    if (!rows || !pieces) {
        job_fail(list->job, "rank %d is out of memory for the bare gather", list->job->rank);
        return;
    }
    const size_t first = list->row_count;
    for (size_t i = 0; i < count; i++) {
        if (ids[i] >= shard->row_offset && ids[i] - shard->row_offset < shard->rows)
            rows[list->row_count++] = ids[i] - shard->row_offset;
    }
    if (list->updates)
        list->row_count = first + keep_distinct(rows + first, list->row_count - first);
    add_pieces(list, first, shard->weights, bench_row_bytes(shard->dtype, shard->columns));
    if (list->updates) {
        add_pieces(list, first, shard->state, 4 * shard->state_stride);
        add_pieces(list, first, shard->second_state, 4 * shard->second_state_stride);
    }
}

/* The rows that this rank's shards may be asked for, with -1 in the gaps, in an array to free().
 * Collective. */
static int64_t *gather_rows(tool_job *job, const bench_feature *feature, const int64_t *own,
                            size_t *count)
{
    size_t *counts = job_all_gather(job, count, sizeof *count), most = 0;
    for (int rank = 0; counts && rank < job->size; rank++)
        most = counts[rank] > most ? counts[rank] : most;
    int64_t *padded = job_alloc(job, most, sizeof *padded);
    for (size_t i = 0; padded && i < most; i++)
        padded[i] = i < *count ? bench_row_of(&feature->table, own[i]) : -1;
    free(counts);
    if (feature->replicated)
        return padded;
    int64_t *all = job_all_gather(job, padded, most * sizeof *padded);
    *count = most * (size_t)job->size;
    free(padded);
    return all;
}

/* Collective. */
static bool list_rows(const bench_batch *batch, reading *list)
{
    tool_job *job = batch->job;
    size_t next_shard = 0;
    for (size_t f = 0; f < batch->feature_count && !job->all_failed;) {
        const bench_feature *feature = &batch->features[f];
        const int64_t *own = (const int64_t *)batch->ids.host + batch->bags[f].first_id;
        size_t count = 0;
        for (; f < batch->feature_count && batch->features[f].table_index == feature->table_index;
             f++)
            count += (size_t)batch->bags[f].ids;
        int64_t *all = gather_rows(job, feature, own, &count);
        shardplan_local_shard shard = {.size = sizeof shard};
        for (; all && !job->error &&
               shardplan_runtime_shard(job->runtime, next_shard, &shard) == SHARDPLAN_OK &&
               shard.table == feature->table_index;
             next_shard++)
            add_shard(list, &shard, all, list->updates && !feature->table.optimizer ? 0 : count);
        free(all);
    }
    return job_agree(job);
}

/* Into the second-level cache, as the kernels do. */
static inline __attribute__((always_inline)) void prefetch(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

static inline __attribute__((always_inline)) void touch(volatile unsigned char *byte, bool writes)
{
    const unsigned char value = *byte;
    if (writes)
        *byte = value;
}

static inline __attribute__((always_inline)) void read_rows(piece p, const int64_t *rows,
                                                            size_t row_bytes, bool writes)
{
    const size_t ahead = BYTES_AHEAD / (row_bytes < LINE_BYTES ? LINE_BYTES : row_bytes) + 1;
    const bool straddles = row_bytes % LINE_BYTES != 0 && LINE_BYTES % row_bytes != 0;
    for (size_t i = p.first; i < p.first + ahead && i < p.end; i++)
        prefetch(p.weights + (size_t)rows[i] * row_bytes);
    for (size_t i = p.first; i < p.end; i++) {
        const unsigned char *later =
            p.weights + (size_t)rows[i + ahead < p.end ? i + ahead : i] * row_bytes;
        volatile unsigned char *row = p.weights + (size_t)rows[i] * row_bytes;
        prefetch(&rows[i + LIST_AHEAD]);
#pragma GCC unroll 8
        for (size_t byte = 0; byte < row_bytes; byte += LINE_BYTES)
            prefetch(later + byte);
#pragma GCC unroll 8
        for (size_t byte = 0; byte < row_bytes; byte += LINE_BYTES)
            touch(row + byte, writes);
        if (straddles) {
            prefetch(later + row_bytes - 1);
            touch(row + row_bytes - 1, writes);
        }
    }
}

/* Common sizes get unrolled loops, as they do in the kernels; else this would be no floor. */
static inline __attribute__((always_inline)) void read_piece(piece p, const int64_t *rows,
                                                             bool writes)
{
    switch (p.row_bytes) {
    case 64:
        read_rows(p, rows, 64, writes);
        break;
    case 128:
        read_rows(p, rows, 128, writes);
        break;
    case 256:
        read_rows(p, rows, 256, writes);
        break;
    case 512:
        read_rows(p, rows, 512, writes);
        break;
    default:
        read_rows(p, rows, p.row_bytes, writes);
        break;
    }
}

bool bench_bare_pass(const bench_batch *batch, bool updates, int threads, double *seconds)
{
    reading list = {.job = batch->job, .updates = updates};
    const bool ready = job_agree(batch->job) && list_rows(batch, &list);
    if (ready && list.row_count > 0) {
        const bool is_large = list.row_count > ROWS_PER_PIECE;
        const double start = job_now();
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (is_large)
        for (size_t i = 0; i < list.piece_count; i++) {
            if (updates)
                read_piece(list.pieces[i], list.rows, true);
            else
                read_piece(list.pieces[i], list.rows, false);
        }
        *seconds += job_now() - start;
    }
    free(list.rows);
    free(list.pieces);
    return ready;
}
