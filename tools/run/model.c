#include "tools/run/model.h"

#include "tools/share.h"

#include <stdlib.h>

bool model_create(tool_job *job, model_handles *model)
{
    /* Each rank then reads and writes rows of its own. */
    const shardplan_dense_options options = {.size = sizeof options, .split_samples = true};
    if (shardplan_plan_table_count(job->plan) > 0)
        shardplan_step_create(job->runtime, &model->tables, &job->error);
    if (!job->error && shardplan_plan_layer_count(job->plan) > 0)
        shardplan_dense_create(job->runtime, &options, &model->layers, &job->error);
    return !job->error;
}

void model_destroy(model_handles *model)
{
    shardplan_dense_destroy(model->layers);
    shardplan_step_destroy(model->tables);
}

static piece rows_of(piece rows, int64_t width)
{
    return (piece){rows.first * width, rows.count * width};
}

static void describe_bags(tool_job *job, const batch_feature *feature, const share *own,
                          step_arrays *arrays, shardplan_input *input)
{
    const size_t bags = (size_t)own->bags.count;
    if (own->offsets) {
        input->offsets = arrays_upload(job, arrays, own->offsets, (bags + 1) * sizeof(int64_t));
    } else if (feature->bag_length > 0) {
        input->bag_length = feature->bag_length;
    } else { /* a bag_length of 0 would mean 1 */
        int32_t *zeros = job_alloc(job, bags, sizeof *zeros);
        input->lengths = arrays_upload(job, arrays, zeros, bags * sizeof *zeros);
        input->offset_type = SHARDPLAN_INT32;
        free(zeros);
    }
}

static const shardplan_tensor_type tensor_types[] = {[SHARDPLAN_FP32] = SHARDPLAN_TENSOR_F32,
                                                     [SHARDPLAN_FP16] = SHARDPLAN_TENSOR_F16,
                                                     [SHARDPLAN_BF16] = SHARDPLAN_TENSOR_BF16};

/* A 16-bit gradient stays as it is, and so travels in half the bytes. */
static shardplan_dtype gradient_dtype(const batch_tensor *grad)
{
    if (grad->about.type == SHARDPLAN_TENSOR_F16)
        return SHARDPLAN_FP16;
    return grad->about.type == SHARDPLAN_TENSOR_BF16 ? SHARDPLAN_BF16 : SHARDPLAN_FP32;
}

/* output->dtype is given. */
static void prepare_feature(tool_job *job, const batch_file *batch, const batch_feature *feature,
                            const share *own, step_arrays *arrays, shardplan_input *input,
                            shardplan_matrix *output, shardplan_matrix *gradient)
{
    const shardplan_tensor *ids = &feature->ids.about;
    const bool is_narrow = ids->type == SHARDPLAN_TENSOR_I32;
    const int64_t shape[] = {batch_output_rows(feature), feature->dim};
    const piece rows =
        rows_of(feature->pooling == SHARDPLAN_POOL_NONE ? own->ids : own->bags, feature->dim);
    /* First, so that an output beyond all memory fails before any memory is touched. */
    output->data = arrays_add_result(job, arrays, feature->name, "output",
                                     tensor_types[output->dtype], 2, shape, rows);
    input->ids = arrays_read(job, arrays, batch, &feature->ids,
                             is_narrow ? SHARDPLAN_TENSOR_I32 : batch_id_type(feature), own->ids);
    input->id_count = own->ids.count;
    input->first_id = own->ids.first;
    input->bags = own->bags.count;
    input->first_bag = own->bags.first;
    input->has_bags = true;
    input->id_type = is_narrow ? SHARDPLAN_INT32 : SHARDPLAN_INT64;
    describe_bags(job, feature, own, arrays, input);
    input->weights =
        arrays_read(job, arrays, batch, &feature->weights, SHARDPLAN_TENSOR_F32, own->ids);
    gradient->dtype = gradient_dtype(&feature->grad);
    gradient->data =
        arrays_read(job, arrays, batch, &feature->grad, tensor_types[gradient->dtype], rows);
    if (input->weights && gradient->data)
        gradient->weights_grad =
            arrays_add_result(job, arrays, feature->name, "weights_grad", SHARDPLAN_TENSOR_F32,
                              ids->axes, ids->shape, own->ids);
}

static shardplan_call call_of(const model_handles *model, bool training)
{
    return (shardplan_call){.size = sizeof(shardplan_call),
                            .training = training,
                            .deferred = model_defers(&model->controls)};
}

static bool run_tables(tool_job *job, const model_handles *model, const batch_file *batch,
                       step_arrays *arrays)
{
    share *shares = shares_read(job, batch);
    if (!shares)
        return false;
    const size_t count = batch->feature_count;
    shardplan_input *features = job_alloc(job, count, sizeof *features);
    shardplan_matrix *results = job_alloc(job, count, sizeof *results);
    shardplan_matrix *grads = job_alloc(job, count, sizeof *grads);
    for (size_t f = 0; features && results && grads && f < count; f++) {
        results[f].dtype = model->controls.output_dtype;
        prepare_feature(job, batch, &batch->features[f], &shares[f], arrays, &features[f],
                        &results[f], &grads[f]);
    }
    const shardplan_inputs inputs = {.size = sizeof inputs,
                                     .features = features,
                                     .count = count,
                                     .element_size = sizeof *features};
    const shardplan_matrices outputs = {sizeof outputs, results, count, sizeof *results};
    const shardplan_matrices gradients = {sizeof gradients, grads, count, sizeof *grads};
    shardplan_step *step = model->tables;
    const shardplan_call call = call_of(model, batch->trains_features);
    if (job_agree(job) && (shardplan_route(step, &inputs, &call, &job->error) != SHARDPLAN_OK ||
                           shardplan_forward(step, &outputs, &call, &job->error) != SHARDPLAN_OK ||
                           (call.training && shardplan_backward(step, &gradients, &call,
                                                                &job->error) != SHARDPLAN_OK)))
        job->subject = batch->path;
    shares_destroy(shares, count);
    free(features);
    free(results);
    free(grads);
    return !job->error;
}

static bool run_layers(tool_job *job, const model_handles *model, const batch_file *batch,
                       step_arrays *arrays)
{
    shardplan_dense *layers = model->layers;
    const shardplan_call call = call_of(model, batch_has(&batch->dense_grad));
    const int64_t *in_shape = batch->dense_input.about.shape;
    const int64_t out_shape[] = {in_shape[0], batch->dense_out_features};
    piece own;
    own.count = shardplan_dense_samples(layers, in_shape[0], &own.first);
    const piece in = rows_of(own, in_shape[1]), out = rows_of(own, out_shape[1]);
    shardplan_dense_batch values = {.size = sizeof values, .samples = in_shape[0]}, grads = values;
    values.input = arrays_read(job, arrays, batch, &batch->dense_input, SHARDPLAN_TENSOR_F32, in);
    values.output =
        arrays_add_result(job, arrays, "dense", "output", SHARDPLAN_TENSOR_F32, 2, out_shape, out);
    grads.output = arrays_read(job, arrays, batch, &batch->dense_grad, SHARDPLAN_TENSOR_F32, out);
    if (call.training)
        grads.input = arrays_add_result(job, arrays, "dense", "input_grad", SHARDPLAN_TENSOR_F32, 2,
                                        in_shape, in);
    if (job_agree(job) &&
        (shardplan_dense_forward(layers, &values, &call, &job->error) != SHARDPLAN_OK ||
         (call.training &&
          shardplan_dense_backward(layers, &grads, &call, &job->error) != SHARDPLAN_OK)))
        job->subject = batch->path;
    return !job->error;
}

static bool end_training_step(tool_job *job, model_handles *model, const batch_file *batch)
{
    const model_controls *controls = &model->controls;
    const shardplan_call call = {.size = sizeof call, .max_grad_norm = controls->max_grad_norm};
    model->trained++;
    const bool ends_group =
        model->trained % controls->accumulate == 0 || model->trained == model->training_steps;
    if (ends_group && model_defers(controls) &&
        shardplan_runtime_update(job->runtime, &call, &job->error) != SHARDPLAN_OK)
        job->subject = batch->path;
    return !job->error;
}

bool model_run(tool_job *job, model_handles *model, const batch_file *batch, step_arrays *arrays)
{
    return (!model->tables || run_tables(job, model, batch, arrays)) &&
           (!model->layers || run_layers(job, model, batch, arrays)) &&
           (!batch->training || end_training_step(job, model, batch));
}
