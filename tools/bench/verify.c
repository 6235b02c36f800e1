/* A scalar reference for sampled outputs. Every rank draws the same samples and reads what its own
 * shards add to each, in double precision; the parts are then gathered and compared. */
#include "tools/bench/batch.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLES = 512 };

typedef struct {
    const bench_feature *feature;
    int asker;
    int64_t row, column; /* of the output */
    int64_t first_id, end_id;
} sample;

typedef struct {
    double sum, magnitude, largest;
    int64_t count;
    float output; /* from the asker alone */
} part;

static sample draw_sample(const bench_batch *batch, size_t index)
{
    const uint64_t key = bench_random((uint64_t)batch->number, index);
    const size_t spread = batch->feature_count > SAMPLES ? bench_random(key, 0) : index;
    sample s = {.feature = &batch->features[spread % batch->feature_count],
                .asker = (int)(bench_random(key, 1) % (uint64_t)batch->job->size)};
    const bool pooled = s.feature->table.pooling != SHARDPLAN_POOL_NONE;
    const int64_t rows = pooled ? batch->bags : bench_bag_start(s.feature, batch->bags);
    if (rows == 0)
        return (sample){0};
    s.row = (int64_t)(bench_random(key, 2) % (uint64_t)rows);
    s.column = (int64_t)(bench_random(key, 3) % (uint64_t)s.feature->table.embedding_dim);
    s.first_id = pooled ? bench_bag_start(s.feature, s.row) : s.row;
    s.end_id = pooled ? bench_bag_start(s.feature, s.row + 1) : s.row + 1;
    return s;
}

static void download(tool_job *job, void *to, const void *from, size_t bytes)
{
    if (!job->error)
        (void)shardplan_runtime_download(job->runtime, to, from, bytes, &job->error);
}

/* The reference shares no code with the library, so each dtype has a case here and in the next. */
int64_t bench_row_bytes(shardplan_dtype dtype, int64_t width)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        return 4 * width;
    case SHARDPLAN_FP16:
    case SHARDPLAN_BF16:
        return 2 * width;
    }
    abort();
}

static double read_value(tool_job *job, shardplan_dtype dtype, const char *row, int64_t column)
{
    union {
        uint32_t bits;
        float value;
    } as = {0};
    download(job, &as, row + bench_row_bytes(dtype, column), (size_t)bench_row_bytes(dtype, 1));
    switch (dtype) {
    case SHARDPLAN_FP32:
        return as.value;
    case SHARDPLAN_FP16: /* in fp32's fields, its exponent is 112 too small */
        as.bits = (as.bits & 0x8000) << 16 | (as.bits & 0x7fff) << 13;
        return ldexp(as.value, 112);
    case SHARDPLAN_BF16:
        as.bits <<= 16;
        return as.value;
    }
    abort();
}

static void add_shard(const bench_batch *batch, const sample *s, const shardplan_local_shard *shard,
                      part *out)
{
    const shardplan_table *table = &s->feature->table;
    const bool skips = table->has_padding_idx && table->pooling != SHARDPLAN_POOL_NONE;
    const int64_t padding = (table->padding_idx + table->num_embeddings) % table->num_embeddings;
    const int64_t column = s->column - shard->column_offset;
    const uint64_t stream = bench_stream(s->feature, batch->number, s->asker);
    for (int64_t i = s->first_id; i < s->end_id && column >= 0 && column < shard->columns; i++) {
        const int64_t id = bench_id(s->feature, stream, i), row = id - shard->row_offset;
        if (row < 0 || row >= shard->rows || (skips && id == padding))
            continue;
        const int64_t start = row * bench_row_bytes(shard->dtype, shard->row_stride);
        const double value =
            read_value(batch->job, shard->dtype, (const char *)shard->weights + start, column);
        out->sum += value;
        out->magnitude += fabs(value);
        out->largest = out->count++ ? fmax(out->largest, value) : value;
    }
}

static void read_part(const bench_batch *batch, const sample *s, part *out)
{
    tool_job *job = batch->job;
    shardplan_local_shard shard = {.size = sizeof shard};
    for (size_t i = 0; shardplan_runtime_shard(job->runtime, i, &shard) == SHARDPLAN_OK; i++) {
        if (shard.table == s->feature->table_index && bench_serves(batch, s->feature, s->asker))
            add_shard(batch, s, &shard, out);
    }
    const shardplan_matrix *matrix = &batch->outputs.features[s->feature - batch->features];
    const int64_t stride =
        matrix->row_stride ? matrix->row_stride : s->feature->table.embedding_dim;
    if (s->asker == job->rank)
        download(job, &out->output, (const float *)matrix->data + s->row * stride + s->column,
                 sizeof out->output);
}

/* parts[rank * SAMPLES] are the sample's. */
static bool is_right(const sample *s, const part *parts, int ranks)
{
    part all = {0};
    for (int rank = 0; rank < ranks; rank++) {
        const part *p = &parts[(size_t)rank * SAMPLES];
        if (p->count > 0)
            all.largest = all.count > 0 ? fmax(all.largest, p->largest) : p->largest;
        all.sum += p->sum;
        all.magnitude += p->magnitude;
        all.count += p->count;
    }
    const double output = parts[(size_t)s->asker * SAMPLES].output;
    if (s->feature->table.pooling == SHARDPLAN_POOL_MAX)
        return output == all.largest;
    const bool divides = s->feature->table.pooling == SHARDPLAN_POOL_MEAN && all.count > 0;
    /* The most that fp32 can lose in a sum of this length, and in the division. */
    const double bound = (double)(all.count + 3) * 0x1p-24 * all.magnitude;
    return fabs(output * (divides ? (double)all.count : 1) - all.sum) <= bound;
}

bool bench_verify(const bench_batch *batch, bench_result *result)
{
    tool_job *job = batch->job;
    const size_t count = batch->feature_count > 0 ? SAMPLES : 0;
    part mine[SAMPLES] = {{0}};
    for (size_t i = 0; i < count; i++) {
        const sample s = draw_sample(batch, i);
        if (s.feature)
            read_part(batch, &s, &mine[i]);
    }
    part *parts = job_all_gather(job, mine, sizeof mine);
    for (size_t i = 0; parts && i < count; i++) {
        const sample s = draw_sample(batch, i);
        result->checked += s.feature != NULL;
        result->wrong += s.feature && !is_right(&s, &parts[i], job->size);
    }
    free(parts);
    return !job->error;
}
