#include "tools/bench/batch.h"

#include <inttypes.h>
#include <stdlib.h>

enum { LINE_FLOATS = 16, PIECE_FLOATS = 4096 };

static bool allocate(tool_job *job, size_t bytes, void **out)
{
    return shardplan_runtime_alloc(job->runtime, bytes, out, &job->error) == SHARDPLAN_OK;
}

static bool upload(tool_job *job, void *to, const void *from, size_t bytes)
{
    return shardplan_runtime_upload(job->runtime, to, from, bytes, &job->error) == SHARDPLAN_OK;
}

static int64_t ids_of(const bench_batch *batch, size_t feature)
{
    return bench_bag_start(&batch->features[feature], batch->bags);
}

/* Points the matrices into `base`, or with NULL only counts its floats. Unpooled features follow
 * the matrix of the pooled ones. */
static size_t lay_out_matrices(const bench_batch *batch, float *base, shardplan_matrix *matrices)
{
    size_t width = 0;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const shardplan_table *table = &batch->features[f].table;
        width += table->pooling == SHARDPLAN_POOL_NONE ? 0 : (size_t)table->embedding_dim;
    }
    size_t column = 0, used = width * (size_t)batch->bags;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const shardplan_table *table = &batch->features[f].table;
        const bool pooled = table->pooling != SHARDPLAN_POOL_NONE;
        used = (used + LINE_FLOATS - 1) / LINE_FLOATS * LINE_FLOATS;
        if (base)
            matrices[f] = (shardplan_matrix){.data = base + (pooled ? column : used),
                                             .row_stride = pooled ? (int64_t)width : 0};
        if (pooled)
            column += (size_t)table->embedding_dim;
        else
            used += (size_t)(ids_of(batch, f) * table->embedding_dim);
    }
    return used;
}

static bool make_small_numbers(tool_job *job, size_t count, float **out)
{
    void *memory;
    if (!allocate(job, count * sizeof(float), &memory))
        return false;
    *out = memory;
    float piece[PIECE_FLOATS];
    for (size_t i = 0; i < PIECE_FLOATS; i++)
        piece[i] = (float)(int16_t)bench_random((uint64_t)job->rank, i) * 0x1p-25F;
    for (size_t done = 0; done < count; done += PIECE_FLOATS) {
        const size_t length = count - done < PIECE_FLOATS ? count - done : PIECE_FLOATS;
        if (!upload(job, *out + done, piece, length * sizeof(float)))
            return false;
    }
    return true;
}

static bool make_matrices(bench_batch *batch, shardplan_matrix *list, float **memory,
                          shardplan_matrices *matrices)
{
    if (!make_small_numbers(batch->job, lay_out_matrices(batch, NULL, NULL), memory))
        return false;
    lay_out_matrices(batch, *memory, list);
    *matrices = (shardplan_matrices){sizeof *matrices, list, batch->feature_count, sizeof *list};
    return true;
}

static bool make_samples(const bench_batch *batch, shardplan_dense_batch *out)
{
    tool_job *job = batch->job;
    int64_t in_features = 0;
    shardplan_layer last = {.size = sizeof last};
    (void)shardplan_plan_dense(job->plan, &in_features, NULL, NULL);
    (void)shardplan_plan_layer(job->plan, shardplan_plan_layer_count(job->plan) - 1, &last);
    *out = (shardplan_dense_batch){.size = sizeof *out, .samples = batch->bags * job->size};
    return !batch->dense ||
           (make_small_numbers(job, (size_t)(batch->bags * in_features), &out->input) &&
            make_small_numbers(job, (size_t)(batch->bags * last.out_features), &out->output));
}

static bool make_inputs(bench_batch *batch)
{
    tool_job *job = batch->job;
    const size_t bags = (size_t)batch->bags, offset_count = batch->feature_count * bags + 1;
    if (!allocate(job, (size_t)batch->id_count * sizeof(int64_t), &batch->ids) ||
        !allocate(job, offset_count * sizeof(int64_t), &batch->offsets))
        return false;
    batch->host_ids =
        batch->on_host ? batch->ids : job_alloc(job, (size_t)batch->id_count, sizeof(int64_t));
    int64_t *offsets = job_alloc(job, offset_count, sizeof *offsets);
    if (!offsets)
        return false;
    for (size_t f = 0; f < batch->feature_count; f++) {
        for (size_t bag = 1; bag <= bags; bag++)
            offsets[f * bags + bag] =
                offsets[f * bags] + bench_bag_start(&batch->features[f], (int64_t)bag);
        batch->input_list[f] = (shardplan_input){.ids = batch->ids,
                                                 .id_count = batch->id_count,
                                                 .offsets = (int64_t *)batch->offsets + f * bags};
    }
    batch->inputs = (shardplan_inputs){.size = sizeof batch->inputs,
                                       .bags = batch->bags,
                                       .features = batch->input_list,
                                       .count = batch->feature_count,
                                       .element_size = sizeof *batch->input_list};
    const bool uploaded = upload(job, batch->offsets, offsets, offset_count * sizeof *offsets);
    free(offsets);
    return uploaded;
}

bool bench_batch_create(bench_batch *batch, const bench_settings *settings)
{
    tool_job *job = batch->job;
    const shardplan_dense_options as_tables_give_them = {.size = sizeof as_tables_give_them,
                                                         .split_samples = true};
    if (shardplan_plan_layer_count(job->plan) > 0 &&
        shardplan_dense_create(job->runtime, &as_tables_give_them, &batch->dense, &job->error) !=
            SHARDPLAN_OK)
        return false;
    shardplan_topology topology = {.size = sizeof topology};
    (void)shardplan_plan_topology(job->plan, &topology);
    const size_t count = shardplan_plan_feature_count(job->plan);
    batch->on_host = topology.device == SHARDPLAN_CPU;
    batch->bags = shardplan_plan_batch_size(job->plan);
    batch->feature_count = count;
    batch->features = job_alloc(job, count, sizeof *batch->features);
    batch->input_list = job_alloc(job, count, sizeof *batch->input_list);
    batch->matrix_list = job_alloc(job, 2 * count, sizeof *batch->matrix_list);
    if (job->error)
        return false;
    for (size_t f = 0; f < count; f++) {
        bench_feature *feature = &batch->features[f];
        if (!bench_describe_feature(job->plan,
                                    settings->full_plan ? settings->full_plan : job->plan, f,
                                    settings->ids, settings->options.seed, feature))
            return job_fail(job, "out of memory for an id profile");
        if (ids_of(batch, f) > INT32_MAX || batch->bags >= INT32_MAX)
            return job_fail(job,
                            "table \"%s\": %" PRId64
                            " bags of %g ids are more than the 2^31 that a "
                            "feature may have in a step; use a smaller --batch-size",
                            feature->table.name, batch->bags, feature->pooling_factor);
        batch->id_count += ids_of(batch, f);
    }
    if (!make_inputs(batch) ||
        !make_matrices(batch, batch->matrix_list, &batch->output, &batch->outputs) ||
        !make_samples(batch, &batch->samples))
        return false;
    return !settings->train ||
           (make_matrices(batch, batch->matrix_list + count, &batch->gradient, &batch->gradients) &&
            make_samples(batch, &batch->sample_gradients));
}

void bench_batch_destroy(bench_batch *batch)
{
    shardplan_runtime *runtime = batch->job->runtime;
    if (!batch->on_host)
        free(batch->host_ids);
    void *const arrays[] = {batch->ids,
                            batch->offsets,
                            batch->output,
                            batch->gradient,
                            batch->samples.input,
                            batch->samples.output,
                            batch->sample_gradients.input,
                            batch->sample_gradients.output};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        shardplan_runtime_free(runtime, arrays[i]);
    shardplan_dense_destroy(batch->dense);
    for (size_t f = 0; batch->features && f < batch->feature_count; f++)
        free(batch->features[f].draws_before);
    free(batch->features);
    free(batch->input_list);
    free(batch->matrix_list);
}

void bench_batch_advance(bench_batch *batch)
{
    int64_t *id = batch->host_ids;
    batch->number++;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const uint64_t stream = bench_stream(&batch->features[f], batch->number, batch->job->rank);
        for (int64_t i = 0, count = ids_of(batch, f); i < count; i++)
            *id++ = bench_id(&batch->features[f], stream, i);
    }
    if (!batch->on_host)
        upload(batch->job, batch->ids, batch->host_ids, (size_t)batch->id_count * sizeof *id);
}
