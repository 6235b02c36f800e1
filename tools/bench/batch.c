#include "tools/bench/batch.h"

#include <stdlib.h>

enum { LINE_BYTES = 64, PIECE_BYTES = 16384 };

static bool upload(tool_job *job, void *to, const void *from, size_t bytes)
{
    return shardplan_runtime_upload(job->runtime, to, from, bytes, &job->error) == SHARDPLAN_OK;
}

static void release(tool_job *job, bench_array *array)
{
    if (array->host != array->device)
        free(array->host);
    shardplan_runtime_free(job->runtime, array->device);
    *array = (bench_array){0};
}

static bool has_room(const bench_array *array, size_t bytes)
{
    return array->device && array->bytes >= bytes;
}

static bool replace(tool_job *job, bench_array *array, size_t bytes)
{
    release(job, array);
    array->bytes = bytes;
    return shardplan_runtime_alloc(job->runtime, bytes ? bytes : 1, &array->device, &job->error) ==
           SHARDPLAN_OK;
}

static bool reserve_input(const bench_batch *batch, bench_array *array, size_t bytes)
{
    if (!has_room(array, bytes) && replace(batch->job, array, bytes))
        array->host = batch->on_host ? array->device : job_alloc(batch->job, bytes, 1);
    return !batch->job->error;
}

/* Filled at once, so that no timed step is the first to touch its pages. */
static bool reserve_small_numbers(tool_job *job, bench_array *array, shardplan_dtype dtype,
                                  size_t bytes)
{
    if (has_room(array, bytes))
        return true;
    union {
        float wide[PIECE_BYTES / 4];
        uint16_t narrow[PIECE_BYTES / 2];
    } numbers;
    /* A sign and a fraction, at 2^-11. */
    const uint16_t random_bits = dtype == SHARDPLAN_FP16 ? 0x83ff : 0x807f;
    const uint16_t exponent = dtype == SHARDPLAN_FP16 ? 0x1000 : 0x3a00;
    for (size_t i = 0; i < PIECE_BYTES / (size_t)bench_row_bytes(dtype, 1); i++) {
        const uint64_t bits = bench_random((uint64_t)job->rank, i);
        if (dtype == SHARDPLAN_FP32)
            numbers.wide[i] = (float)(int16_t)bits * 0x1p-25F;
        else
            numbers.narrow[i] = (uint16_t)((bits & random_bits) | exponent);
    }
    bool ok = replace(job, array, bytes);
    for (size_t done = 0; ok && done < bytes; done += PIECE_BYTES)
        ok = upload(job, (char *)array->device + done, &numbers,
                    bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES);
    return ok;
}

static bool has_matrix(const bench_feature *feature, bool of_gradients)
{
    return !of_gradients || feature->table.optimizer;
}

/* Points the matrices into `base`, or with NULL only counts its bytes. Unpooled features follow
 * the matrix of the pooled ones. */
static size_t place_matrices(const bench_batch *batch, bool of_gradients, char *base,
                             shardplan_matrix *matrices)
{
    const shardplan_dtype dtype = batch->settings->output_dtype;
    int64_t width = 0, column = 0;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const bench_feature *feature = &batch->features[f];
        if (has_matrix(feature, of_gradients) && feature->table.pooling != SHARDPLAN_POOL_NONE)
            width += feature->table.embedding_dim;
    }
    int64_t used = bench_row_bytes(dtype, width) * batch->most_bags;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const shardplan_table *table = &batch->features[f].table;
        const bool pooled = table->pooling != SHARDPLAN_POOL_NONE;
        if (!has_matrix(&batch->features[f], of_gradients))
            continue;
        used = (used + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
        if (base)
            matrices[f] =
                (shardplan_matrix){.data = base + (pooled ? bench_row_bytes(dtype, column) : used),
                                   .row_stride = pooled ? width : 0,
                                   .dtype = dtype};
        if (base && of_gradients && batch->bags[f].weighted)
            matrices[f].weights_grad = batch->weights_grad.device;
        if (pooled)
            column += table->embedding_dim;
        else
            used += batch->bags[f].ids * bench_row_bytes(dtype, table->embedding_dim);
    }
    return (size_t)used;
}

static bool lay_out_matrices(bench_batch *batch, bool of_gradients)
{
    bench_array *array = of_gradients ? &batch->gradient : &batch->output;
    shardplan_matrix *list = batch->matrix_list + (of_gradients ? batch->feature_count : 0);
    if (!reserve_small_numbers(batch->job, array, batch->settings->output_dtype,
                               place_matrices(batch, of_gradients, NULL, NULL)))
        return false;
    place_matrices(batch, of_gradients, array->device, list);
    *(of_gradients ? &batch->gradients : &batch->outputs) =
        (shardplan_matrices){sizeof(shardplan_matrices), list, batch->feature_count, sizeof *list};
    return true;
}

static bool lay_out_samples(bench_batch *batch, int64_t samples, bool of_gradients)
{
    tool_job *job = batch->job;
    int64_t in_features = 0;
    shardplan_layer last = {.size = sizeof last};
    (void)shardplan_plan_dense(job->plan, &in_features, NULL, NULL);
    (void)shardplan_plan_layer(job->plan, shardplan_plan_layer_count(job->plan) - 1, &last);
    const size_t column_bytes =
        (size_t)shardplan_dense_samples(batch->dense, samples, NULL) * sizeof(float);
    bench_array *in = &batch->dense_inputs[of_gradients],
                *out = &batch->dense_outputs[of_gradients];
    const bool ok =
        reserve_small_numbers(job, in, SHARDPLAN_FP32, column_bytes * (size_t)in_features) &&
        reserve_small_numbers(job, out, SHARDPLAN_FP32, column_bytes * (size_t)last.out_features);
    *(of_gradients ? &batch->sample_gradients : &batch->samples) =
        (shardplan_dense_batch){.size = sizeof(shardplan_dense_batch),
                                .samples = samples,
                                .input = in->device,
                                .output = out->device};
    return ok;
}

static bool lay_out_inputs(bench_batch *batch)
{
    bool weighted = false;
    batch->bag_count = batch->id_count = batch->most_bags = 0;
    for (bench_bags *bags = batch->bags; bags < batch->bags + batch->feature_count; bags++) {
        bags->first = batch->bag_count;
        bags->first_id = batch->id_count;
        batch->bag_count += bags->count;
        batch->id_count += bags->ids;
        batch->most_bags = bags->count > batch->most_bags ? bags->count : batch->most_bags;
        weighted |= bags->weighted;
    }
    const size_t ids = (size_t)batch->id_count, weight_bytes = weighted ? ids * sizeof(float) : 0;
    if (!reserve_input(batch, &batch->ids, ids * sizeof(int64_t)) ||
        !reserve_input(batch, &batch->offsets, ((size_t)batch->bag_count + 1) * sizeof(int64_t)) ||
        !reserve_input(batch, &batch->weights, weight_bytes) ||
        !reserve_small_numbers(batch->job, &batch->weights_grad, SHARDPLAN_FP32,
                               batch->tables_train ? weight_bytes : 0))
        return false;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const bench_bags *bags = &batch->bags[f];
        batch->input_list[f] =
            (shardplan_input){.ids = batch->ids.device,
                              .id_count = batch->id_count,
                              .offsets = (int64_t *)batch->offsets.device + bags->first,
                              .weights = bags->weighted ? batch->weights.device : NULL,
                              .first_id = bags->first_id_in_file - bags->first_id,
                              .bags = bags->count,
                              .first_bag = bags->first_in_file,
                              .has_bags = true};
    }
    batch->inputs = (shardplan_inputs){.size = sizeof batch->inputs,
                                       .features = batch->input_list,
                                       .count = batch->feature_count,
                                       .element_size = sizeof *batch->input_list};
    return true;
}

bool bench_batch_lay_out(bench_batch *batch, int64_t samples)
{
    return lay_out_inputs(batch) && lay_out_matrices(batch, false) &&
           (!batch->tables_train || lay_out_matrices(batch, true)) &&
           (!batch->dense || lay_out_samples(batch, samples, false)) &&
           (!batch->layers_train || lay_out_samples(batch, samples, true));
}

bool bench_batch_upload(bench_batch *batch)
{
    const bench_array *const arrays[] = {&batch->ids, &batch->offsets, &batch->weights};
    bool ok = true;
    for (size_t i = 0; ok && !batch->on_host && i < sizeof arrays / sizeof(arrays[0]); i++)
        ok = upload(batch->job, arrays[i]->device, arrays[i]->host, arrays[i]->bytes);
    return ok;
}

static bool choose_what_trains(bench_batch *batch)
{
    shardplan_optimizer optimizer = {.size = sizeof optimizer};
    (void)shardplan_plan_optimizer(batch->job->plan, &optimizer);
    batch->layers_train = batch->dense && optimizer.type != SHARDPLAN_NO_OPTIMIZER;
    for (size_t f = 0; f < batch->feature_count; f++)
        batch->tables_train |= batch->features[f].table.optimizer != NULL;
    return batch->tables_train || batch->layers_train ||
           job_fail(batch->job,
                    "--train needs a table or layer with an optimizer, and the plan has none");
}

bool bench_batch_create(bench_batch *batch)
{
    tool_job *job = batch->job;
    const bench_settings *settings = batch->settings;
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
    batch->feature_count = count;
    batch->features = job_alloc(job, count, sizeof *batch->features);
    batch->bags = job_alloc(job, count, sizeof *batch->bags);
    batch->input_list = job_alloc(job, count, sizeof *batch->input_list);
    batch->matrix_list = job_alloc(job, 2 * count, sizeof *batch->matrix_list);
    if (job->error)
        return false;
    for (size_t f = 0; f < count; f++) {
        if (!bench_describe_feature(job->plan,
                                    settings->full_plan ? settings->full_plan : job->plan, f,
                                    settings->ids, settings->options.seed, &batch->features[f]))
            return job_fail(job, "out of memory for an id profile");
    }
    return !settings->train || choose_what_trains(batch);
}

void bench_batch_destroy(bench_batch *batch)
{
    bench_array *const arrays[] = {&batch->ids,
                                   &batch->offsets,
                                   &batch->weights,
                                   &batch->output,
                                   &batch->gradient,
                                   &batch->weights_grad,
                                   &batch->dense_inputs[0],
                                   &batch->dense_inputs[1],
                                   &batch->dense_outputs[0],
                                   &batch->dense_outputs[1]};
    for (size_t i = 0; i < sizeof arrays / sizeof(arrays[0]); i++)
        release(batch->job, arrays[i]);
    shardplan_dense_destroy(batch->dense);
    for (size_t f = 0; batch->features && f < batch->feature_count; f++)
        free(batch->features[f].draws_before);
    free(batch->features);
    free(batch->bags);
    free(batch->input_list);
    free(batch->matrix_list);
}
