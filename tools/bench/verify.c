/* A scalar reference for sampled outputs. Each sample's asker publishes its bag; every rank then
 * reads what its own shards add to it, in double precision, and the parts are gathered and
 * compared. A dynamic table's rows are read by lookups of one id each. */
#include "tools/bench/batch.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLES = 512, ENOUGH_IDS = 1 << 20 };

typedef struct {
    bool is_drawn;
    int64_t column, start,
        count; /* of its output; of its ids, among those that the asker publishes */
    double output;
} sample;

typedef struct {
    int64_t id;
    double weight;
} entry;

typedef struct {
    double sum, magnitude, largest;
    int64_t count;
} part;

static uint64_t draw(const bench_batch *batch, size_t index, uint64_t purpose)
{
    return bench_random(bench_random((uint64_t)batch->number, index), purpose);
}

static size_t feature_of(const bench_batch *batch, size_t index)
{
    return (batch->feature_count > SAMPLES ? draw(batch, index, 0) : index) % batch->feature_count;
}

static int asker_of(const bench_batch *batch, size_t index)
{
    return (int)(draw(batch, index, 1) % (uint64_t)batch->job->size);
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
    case SHARDPLAN_INT8:
        return width + 8;
    case SHARDPLAN_INT4:
        return (width + 1) / 2 + 4;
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
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        break;
    }
    abort();
}

static double read_weight(tool_job *job, const shardplan_local_shard *shard, int64_t row,
                          int64_t column)
{
    const int64_t bytes = bench_row_bytes(shard->dtype, shard->row_stride);
    const char *start = (const char *)shard->weights + row * bytes;
    if (shard->dtype != SHARDPLAN_INT8 && shard->dtype != SHARDPLAN_INT4)
        return read_value(job, shard->dtype, start, column);
    const bool is_int4 = shard->dtype == SHARDPLAN_INT4;
    const shardplan_dtype scale_type = is_int4 ? SHARDPLAN_FP16 : SHARDPLAN_FP32;
    const char *scale = start + bytes - bench_row_bytes(scale_type, 2);
    unsigned char byte = 0;
    download(job, &byte, start + (is_int4 ? column / 2 : column), 1);
    const int whole = is_int4 ? byte >> column % 2 * 4 & 15 : byte;
    return fmaf((float)whole, (float)read_value(job, scale_type, scale, 0),
                (float)read_value(job, scale_type, scale, 1));
}

/* Gives the place of its first id in the batch. */
static int64_t draw_sample(const bench_batch *batch, size_t index, sample *out)
{
    const size_t f = feature_of(batch, index);
    const shardplan_table *table = &batch->features[f].table;
    const bench_bags *bags = &batch->bags[f];
    const bool pooled = table->pooling != SHARDPLAN_POOL_NONE;
    const int64_t rows = pooled ? bags->count : bags->ids;
    if (rows == 0)
        return 0;
    const int64_t row = (int64_t)(draw(batch, index, 2) % (uint64_t)rows);
    const int64_t *offsets = (const int64_t *)batch->offsets.host + bags->first;
    const shardplan_matrix *matrix = &batch->outputs.features[f];
    const int64_t stride = matrix->row_stride ? matrix->row_stride : table->embedding_dim;
    out->is_drawn = true;
    out->column = (int64_t)(draw(batch, index, 3) % (uint64_t)table->embedding_dim);
    out->count = pooled ? offsets[row + 1] - offsets[row] : 1;
    out->output = read_value(batch->job, matrix->dtype, matrix->data, row * stride + out->column);
    return pooled ? offsets[row] : bags->first_id + row;
}

/* Every rank's samples, and their ids in `*room` entries for each rank. Collective. */
static entry *publish_samples(const bench_batch *batch, sample **samples, size_t *room)
{
    tool_job *job = batch->job;
    sample own[SAMPLES] = {{0}};
    int64_t places[SAMPLES] = {0}, used = 0, looked_up = 0;
    for (size_t i = 0; i < SAMPLES && used < ENOUGH_IDS; i++) {
        const shardplan_table *table = &batch->features[feature_of(batch, i)].table;
        const bool is_dynamic = table->ids == SHARDPLAN_IDS_DYNAMIC;
        /* Under max_norm a second lookup may change a row again. */
        if (asker_of(batch, i) == job->rank &&
            (!is_dynamic || (table->max_norm == 0 && looked_up < BENCH_IDS_AT_ONCE)))
            places[i] = draw_sample(batch, i, &own[i]);
        own[i].start = used;
        used += own[i].count;
        looked_up += is_dynamic ? own[i].count : 0;
    }
    const sample *all = *samples = job_all_gather(job, own, sizeof own);
    *room = 0;
    for (size_t i = 0; all && i < SAMPLES * (size_t)job->size; i++) {
        const size_t end = (size_t)(all[i].start + all[i].count);
        *room = end > *room ? end : *room;
    }
    entry *entries = job_alloc(job, *room, sizeof *entries);
    const int64_t *ids = batch->ids.host;
    const float *weights = batch->weights.host;
    for (size_t i = 0; entries && i < SAMPLES; i++) {
        const bool weighted = batch->bags[feature_of(batch, i)].weighted;
        for (int64_t k = 0; k < own[i].count; k++)
            entries[own[i].start + k] =
                (entry){ids[places[i] + k], weighted ? weights[places[i] + k] : 1};
    }
    entry *published = job_all_gather(job, entries, *room * sizeof *entries);
    free(entries);
    return published;
}

static bool takes_part(const shardplan_table *table, int64_t id)
{
    return table->pooling == SHARDPLAN_POOL_NONE || !bench_is_padding(table, id);
}

static void add_value(part *out, double value)
{
    out->sum += value;
    out->magnitude += fabs(value);
    out->largest = out->count++ ? fmax(out->largest, value) : value;
}

static void add_shard(tool_job *job, const shardplan_table *table, const sample *s,
                      const entry *bag, const shardplan_local_shard *shard, part *out)
{
    const int64_t column = s->column - shard->column_offset;
    for (int64_t i = 0; i < s->count && column >= 0 && column < shard->columns; i++) {
        const int64_t row = bench_row_of(table, bag[i].id) - shard->row_offset;
        if (row < 0 || row >= shard->rows || !takes_part(table, bag[i].id))
            continue;
        add_value(out, bag[i].weight * read_weight(job, shard, row, column));
    }
}

static void read_part(tool_job *job, const bench_feature *feature, const sample *s,
                      const entry *bag, part *out)
{
    shardplan_local_shard shard = {.size = sizeof shard};
    for (size_t i = 0; shardplan_runtime_shard(job->runtime, i, &shard) == SHARDPLAN_OK; i++) {
        if (shard.table == feature->table_index)
            add_shard(job, &feature->table, s, bag, &shard, out);
    }
}

/* Of this rank's own samples of a feature. Collective. */
static void look_up_parts(const bench_batch *batch, size_t f, const sample *own,
                          const entry *entries, part *parts)
{
    const shardplan_table *table = &batch->features[f].table;
    int64_t count = 0;
    for (size_t i = 0; i < SAMPLES; i++)
        count += feature_of(batch, i) == f ? own[i].count : 0;
    int64_t *ids = job_alloc(batch->job, (size_t)count, sizeof *ids), *id = ids;
    float *rows = job_alloc(batch->job, (size_t)(count * table->embedding_dim), sizeof *rows);
    for (size_t i = 0; ids && i < SAMPLES; i++) {
        for (int64_t k = 0; feature_of(batch, i) == f && k < own[i].count; k++)
            *id++ = entries[own[i].start + k].id;
    }
    const float *row =
        job_agree(batch->job) && bench_read_rows(batch, f, ids, count, rows) ? rows : NULL;
    for (size_t i = 0; row && i < SAMPLES; i++) {
        for (int64_t k = 0; feature_of(batch, i) == f && k < own[i].count; k++) {
            const entry *asked = &entries[own[i].start + k];
            if (takes_part(table, asked->id))
                add_value(&parts[i], asked->weight * row[own[i].column]);
            row += table->embedding_dim;
        }
    }
    free(ids);
    free(rows);
}

/* Whether `output` may be a rounding of a number within `slack` of `exact`. */
static bool rounds_to(shardplan_dtype dtype, double exact, double slack, double output)
{
    /* read_value() gives fp16's infinity as 2^16. */
    if (dtype == SHARDPLAN_FP16)
        exact = fmax(fmin(exact, 0x1p16), -0x1p16);
    const double size = fabs(exact) + slack;
    const double rounding = dtype == SHARDPLAN_FP16   ? fmax(size * 0x1p-11, 0x1p-25)
                            : dtype == SHARDPLAN_BF16 ? size * 0x1p-8
                                                      : 0;
    return fabs(output - exact) <= slack + rounding;
}

/* parts[rank * SAMPLES] are the sample's. */
static bool is_right(const bench_batch *batch, shardplan_pooling pooling, double output,
                     const part *parts)
{
    const shardplan_dtype dtype = batch->settings->output_dtype;
    part all = {0};
    for (int rank = 0; rank < batch->job->size; rank++) {
        const part *p = &parts[(size_t)rank * SAMPLES];
        if (p->count > 0)
            all.largest = all.count > 0 ? fmax(all.largest, p->largest) : p->largest;
        all.sum += p->sum;
        all.magnitude += p->magnitude;
        all.count += p->count;
    }
    if (pooling == SHARDPLAN_POOL_MAX)
        return rounds_to(dtype, all.largest, 0, output);
    const double divisor = pooling == SHARDPLAN_POOL_MEAN && all.count > 0 ? (double)all.count : 1;
    /* The most that fp32 can lose in a sum of this length, and in the division. */
    const double bound = (double)(all.count + 3) * 0x1p-24 * all.magnitude;
    return rounds_to(dtype, all.sum / divisor, bound / divisor, output);
}

bool bench_verify(const bench_batch *batch, bench_result *result)
{
    tool_job *job = batch->job;
    if (batch->feature_count == 0)
        return true;
    sample *samples;
    size_t room;
    entry *entries = publish_samples(batch, &samples, &room);
    part mine[SAMPLES] = {{0}};
    for (size_t i = 0; samples && entries && i < SAMPLES; i++) {
        const bench_feature *feature = &batch->features[feature_of(batch, i)];
        const size_t asker = (size_t)asker_of(batch, i);
        const sample *s = &samples[asker * SAMPLES + i];
        if (!feature->replicated || asker == (size_t)job->rank)
            read_part(job, feature, s, &entries[asker * room + (size_t)s->start], &mine[i]);
    }
    for (size_t f = 0, rank = (size_t)job->rank; samples && entries && f < batch->feature_count;
         f++) {
        const shardplan_table *table = &batch->features[f].table;
        if (table->ids == SHARDPLAN_IDS_DYNAMIC && table->max_norm == 0)
            look_up_parts(batch, f, &samples[rank * SAMPLES], &entries[rank * room], mine);
    }
    part *parts = job_all_gather(job, mine, sizeof mine);
    for (size_t i = 0; samples && parts && i < SAMPLES; i++) {
        const shardplan_pooling pooling = batch->features[feature_of(batch, i)].table.pooling;
        const sample *s = &samples[(size_t)asker_of(batch, i) * SAMPLES + i];
        result->checked += s->is_drawn;
        result->wrong += s->is_drawn && !is_right(batch, pooling, s->output, &parts[i]);
    }
    free(samples);
    free(entries);
    free(parts);
    return !job->error;
}
