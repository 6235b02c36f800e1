/* Fills a batch: with generated ids, or with this rank's share of a file's. */
#include "tools/bench/batch.h"
#include "tools/share.h"

#include <inttypes.h>

static int64_t planned_samples(const tool_job *job)
{
    return shardplan_plan_batch_size(job->plan) * job->size;
}

/* They are the same in every batch. */
static bool generate_bags(bench_batch *batch)
{
    const int64_t count = shardplan_plan_batch_size(batch->job->plan);
    for (size_t f = 0; f < batch->feature_count; f++) {
        const bench_feature *feature = &batch->features[f];
        batch->bags[f] = (bench_bags){count, bench_bag_start(feature, count),
                                      .weighted = feature->table.weighted};
        if (batch->bags[f].ids > INT32_MAX || count >= INT32_MAX)
            return job_fail(batch->job,
                            "table \"%s\": %" PRId64
                            " bags of %g ids are more than the 2^31 that a "
                            "feature may have in a step; use a smaller --batch-size",
                            feature->table.name, count, feature->pooling_factor);
    }
    if (!bench_batch_lay_out(batch, planned_samples(batch->job)))
        return false;
    for (size_t f = 0; f < batch->feature_count; f++) {
        int64_t *offsets = (int64_t *)batch->offsets.host + batch->bags[f].first;
        for (int64_t bag = 0; bag <= count; bag++)
            offsets[bag] = batch->bags[f].first_id + bench_bag_start(&batch->features[f], bag);
    }
    return true;
}

static bool generate(bench_batch *batch)
{
    if (!batch->ids.device && !generate_bags(batch))
        return false;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const bench_bags *bags = &batch->bags[f];
        const uint64_t stream = bench_stream(&batch->features[f], batch->number, batch->job->rank);
        int64_t *ids = batch->ids.host;
        float *weights = batch->weights.host;
        for (int64_t i = 0; i < bags->ids; i++)
            ids[bags->first_id + i] = bench_id(&batch->features[f], stream, i);
        for (int64_t i = 0; bags->weighted && i < bags->ids; i++)
            weights[bags->first_id + i] =
                (float)(uint16_t)bench_random(~stream, (uint64_t)i) * 0x1p-15F;
    }
    return true;
}

/* An id outside the full table stays as it is, for the step to refuse. */
static int64_t shrink_id(const bench_feature *feature, int64_t id)
{
    const shardplan_table *table = &feature->table;
    if (table->ids != SHARDPLAN_IDS_ROWS)
        return bench_is_padding(table, id)
                   ? id
                   : bench_id_in_slot(feature, shardplan_slot(id, table->num_embeddings));
    return id >= 0 && id < feature->full_rows
               ? shardplan_limited_row(id, feature->full_rows, table->num_embeddings)
               : id;
}

static bool read_feature(const bench_batch *batch, const batch_file *file, size_t f,
                         const share *own)
{
    const batch_feature *given = &file->features[f];
    const bench_feature *feature = &batch->features[f];
    const bench_bags *bags = &batch->bags[f];
    shardplan_error **error = &batch->job->error;
    int64_t *offsets = (int64_t *)batch->offsets.host + bags->first;
    int64_t *ids = (int64_t *)batch->ids.host + bags->first_id;
    for (int64_t bag = 0; bag <= bags->count; bag++)
        offsets[bag] =
            bags->first_id + (own->offsets ? own->offsets[bag] : bag * given->bag_length);
    if (shardplan_tensors_read(file->file, given->ids.index, own->ids.first, bags->ids,
                               batch_id_type(given), ids, error) != SHARDPLAN_OK)
        return false;
    for (int64_t i = 0; feature->is_shrunk && i < bags->ids; i++)
        ids[i] = shrink_id(feature, ids[i]);
    return !bags->weighted ||
           shardplan_tensors_read(
               file->file, given->weights.index, own->ids.first, bags->ids, SHARDPLAN_TENSOR_F32,
               (float *)batch->weights.host + bags->first_id, error) == SHARDPLAN_OK;
}

/* Collective. */
static bool open_file(tool_job *job, batch_file *file, const char *path)
{
    batch_open_ids(file, job->plan, path, &job->error);
    return share_agree_on_batch(job, file);
}

static bool read_file(bench_batch *batch)
{
    tool_job *job = batch->job;
    batch_file file;
    share *shares = open_file(job, &file, bench_input_path(batch->settings, batch->number))
                        ? shares_read(job, &file)
                        : NULL;
    for (size_t f = 0; shares && f < batch->feature_count; f++)
        batch->bags[f] = (bench_bags){.count = shares[f].bags.count,
                                      .ids = shares[f].ids.count,
                                      .weighted = batch_has(&file.features[f].weights),
                                      .first_in_file = shares[f].bags.first,
                                      .first_id_in_file = shares[f].ids.first};
    const int64_t samples =
        batch_has(&file.dense_input) ? file.dense_input.about.shape[0] : planned_samples(job);
    bool ok = shares && bench_batch_lay_out(batch, samples);
    for (size_t f = 0; ok && f < batch->feature_count; f++)
        ok = read_feature(batch, &file, f, &shares[f]);
    shares_destroy(shares, batch->feature_count);
    batch_close(&file);
    return ok;
}

const char *bench_input_path(const bench_settings *settings, int64_t number)
{
    const tool_list *inputs = &settings->inputs;
    return inputs->count ? inputs->items[(size_t)(number % settings->steps) % inputs->count] : NULL;
}

bool bench_check_inputs(tool_job *job, const bench_settings *settings)
{
    bool ok = true;
    for (size_t i = 0; ok && i < settings->inputs.count; i++) {
        batch_file file;
        ok = open_file(job, &file, settings->inputs.items[i]);
        batch_close(&file);
    }
    return ok;
}

void bench_batch_load(bench_batch *batch, int64_t number)
{
    batch->number = number;
    if (batch->settings->inputs.count > 0 ? read_file(batch) : generate(batch))
        bench_batch_upload(batch);
}
