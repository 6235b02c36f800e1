/* The public calls on a plan's layers. */
#include "base/alloc.h"
#include "base/sized.h"
#include "dense/mesh.h"
#include "planner/spmd/lower.h"
#include "runtime/layer_gradients.h"

#include <inttypes.h>
#include <string.h>

struct shardplan_dense {
    shardplan_mesh *mesh;
    const sp_dense *layers;
    sp_batch_form form; /* of the last forward */
    unsigned usable;
    bool may_train;
    bool prepared;        /* the mesh's schedule is for that form and those slots */
    bool awaits_backward; /* the same on every rank */
    uint64_t forward_at;  /* by the runtime's clock */
};

shardplan_status shardplan_dense_create(shardplan_runtime *runtime,
                                        const shardplan_dense_options *options,
                                        shardplan_dense **out, shardplan_error **error)
{
    sp_intent intent = {.call = "shardplan_dense_create",
                        .mismatch = "they must pass the same options"};
    *out = NULL;
    shardplan_status status = sp_runtime_check(runtime, intent.call, error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_dense *layers = &runtime->plan->dense;
    shardplan_error *local = NULL;
    shardplan_dense_options ours;
    shardplan_dense *dense = SP_NEW(shardplan_dense, 1);
    status = sp_read_sized(&ours, sizeof ours, options, "shardplan_dense_options", &local);
    if (status == SHARDPLAN_OK && layers->layer_count == 0)
        status =
            sp_fail(&local, SHARDPLAN_INVALID, "the plan has no dense layers; add a \"dense\" key");
    if (status == SHARDPLAN_OK && !dense)
        status = sp_out_of_memory(&local, "dense layers");
    intent.detail = 2U * ours.split_samples + ours.no_input_grad;
    status = sp_runtime_note(runtime, sp_comm_agree(runtime->comm, &intent, status, local, error));
    if (status == SHARDPLAN_OK && dense) {
        const sp_position mesh = sp_layers_mesh(layers);
        dense->layers = layers;
        dense->form = sp_planned_batch(runtime->plan, ours.split_samples);
        dense->may_train = dense->form.training;
        dense->form.input_grad = !ours.no_input_grad;
        status = shardplan_mesh_create(runtime, mesh.axes, mesh.sizes, NULL, &dense->mesh, error);
    }
    if (status == SHARDPLAN_OK)
        *out = dense;
    else
        free(dense);
    return status;
}

void shardplan_dense_destroy(shardplan_dense *dense)
{
    if (dense)
        shardplan_mesh_destroy(dense->mesh);
    free(dense);
}

int64_t shardplan_dense_samples(const shardplan_dense *dense, int64_t samples, int64_t *first)
{
    sp_piece piece = {0};
    if (dense && samples > 0) {
        const sp_batch_form form = {.samples = samples, .split_samples = dense->form.split_samples};
        const shardplan_dtensor rows = sp_whole_rows(&form, 1);
        piece = sp_piece_of(&rows, &dense->mesh->position);
    }
    if (first)
        *first = piece.offsets[0];
    return piece.sizes[0];
}

typedef struct {
    const char *name;
    float *data;
    int64_t stride, width;
    bool optional;
} matrix;

static shardplan_status bind_matrix(sp_device *device, sp_binding *binding, matrix from,
                                    int64_t rows, const char *call, shardplan_error **error)
{
    const int64_t stride = from.stride ? from.stride : from.width;
    if (!from.data && rows > 0 && !from.optional)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %s is NULL, but a rank has %" PRId64 " samples", call, from.name, rows);
    if (stride < from.width)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %s_stride is %" PRId64 "; allowed: 0, or at least %" PRId64, call,
                       from.name, stride, from.width);
    if (sp_multiply(rows, stride) > PTRDIFF_MAX / (int64_t)sizeof(float))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %s has %" PRId64 " rows of stride %" PRId64 ", which no memory holds",
                       call, from.name, rows, stride);
    const char *place =
        sp_foreign_memory(device, rows > 0 ? from.data : NULL, &(sp_known_memory){0});
    if (place)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: " SP_FOREIGN_MEMORY, call, from.name, place);
    *binding = (sp_binding){.data = from.data,
                            .stride = stride == from.width ? 0 : stride,
                            .extent = rows > 0 ? (rows - 1) * stride + from.width : 0};
    return SHARDPLAN_OK;
}

/* A forward's or a backward's arguments. */
typedef struct {
    sp_intent intent;
    bool backward;
    shardplan_dense_batch batch;
    shardplan_call call;
    sp_binding bindings[SP_PARAMETERS];
} request;

static shardplan_status read_request(const shardplan_dense *dense, request *ours,
                                     const shardplan_dense_batch *theirs,
                                     const shardplan_call *call, shardplan_error **error)
{
    const char *name = ours->intent.call;
    shardplan_dense_batch *batch = &ours->batch;
    if (!theirs)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the batch is NULL", name);
    shardplan_status status =
        sp_read_sized(batch, sizeof *batch, theirs, "shardplan_dense_batch", error);
    if (status == SHARDPLAN_OK)
        status = sp_read_sized(&ours->call, sizeof ours->call, call, "shardplan_call", error);
    if (status != SHARDPLAN_OK)
        return status;
    if (batch->samples < 0)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: samples is %" PRId64 "; allowed: 0 or more",
                       name, batch->samples);

    const sp_dense *layers = dense->layers;
    const int64_t rows = shardplan_dense_samples(dense, batch->samples, NULL);
    const matrix input = {"input", batch->input, batch->input_stride, layers->in_features,
                          ours->backward};
    const matrix output = {"output", batch->output, batch->output_stride,
                           layers->layers[layers->layer_count - 1].out_features, false};
    sp_device *device = dense->mesh->runtime->device;
    status = bind_matrix(device, &ours->bindings[ours->backward ? SP_INPUT_GRAD : SP_INPUT], input,
                         rows, name, error);
    if (status != SHARDPLAN_OK)
        return status;
    return bind_matrix(device, &ours->bindings[ours->backward ? SP_OUTPUT_GRAD : SP_OUTPUT], output,
                       rows, name, error);
}

static shardplan_status prepare_forward(shardplan_dense *dense, request *ours,
                                        shardplan_error **error)
{
    const bool training = ours->call.training;
    const unsigned usable = sp_usable_slots(ours->bindings) & SP_FORWARD_SLOTS;
    ours->intent.detail = (uint64_t)ours->batch.samples << 1 | training;
    if (training && !dense->may_train)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: a training step needs an optimizer, and the plan has none",
                       ours->intent.call);
    if (dense->prepared && dense->form.samples == ours->batch.samples &&
        dense->form.training == training && dense->usable == usable)
        return SHARDPLAN_OK;

    dense->prepared = false;
    dense->form.samples = ours->batch.samples;
    dense->form.training = training;
    dense->usable = usable;
    if (!sp_lower_layers(&dense->mesh->schedule, dense->layers, &dense->form))
        return sp_out_of_memory(error, "the schedule");
    sp_simplify(&dense->mesh->schedule, usable);
    const shardplan_status status = sp_mesh_prepare(dense->mesh, error);
    dense->prepared = status == SHARDPLAN_OK;
    return status;
}

static shardplan_status check_backward(const shardplan_dense *dense, request *ours,
                                       shardplan_error **error)
{
    shardplan_runtime *runtime = dense->mesh->runtime;
    const sp_range parameters = sp_layer_parameters(runtime);
    const char *name = ours->intent.call;
    if (!dense->awaits_backward)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s must follow a forward with call.training set, and only once", name);
    if (ours->batch.samples != dense->form.samples)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: samples is %" PRId64 ", but the forward had %" PRId64, name,
                       ours->batch.samples, dense->form.samples);
    if (ours->batch.input && !dense->form.input_grad)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: input must be NULL, as no_input_grad is set",
                       name);
    ours->intent.detail = sp_check_backward(runtime, name, &ours->call, parameters, error);
    /* Layers change together. Without the input's gradient, a first layer's weights are not read.
     */
    const sp_parameter *first = &runtime->parameters[parameters.offset];
    if (!*error && parameters.size > 0 &&
        runtime->states[parameters.offset].changed_at > dense->forward_at &&
        (ours->batch.input || strcmp(first->owner, first[parameters.size - 1].owner) != 0))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s needs the layers' weights, but an update or a load has changed them "
                       "since its forward; with several batches in flight, set call.deferred and "
                       "update after the last",
                       name);
    if (!*error && ours->call.deferred)
        return sp_reserve_layer_gradients(runtime, error);
    return shardplan_error_status(*error);
}

static shardplan_status serve(shardplan_dense *dense, request *ours,
                              const shardplan_dense_batch *batch, const shardplan_call *call,
                              shardplan_error **error)
{
    shardplan_status status = sp_mesh_check(dense ? dense->mesh : NULL, ours->intent.call, error);
    if (status != SHARDPLAN_OK || !dense)
        return status;
    shardplan_error *local = NULL;
    status = read_request(dense, ours, batch, call, &local);
    if (ours->backward) {
        status = status == SHARDPLAN_OK ? check_backward(dense, ours, &local) : status;
    } else {
        dense->awaits_backward = false;
        dense->forward_at = dense->mesh->runtime->clock;
        status = status == SHARDPLAN_OK ? prepare_forward(dense, ours, &local) : status;
    }
    status = sp_mesh_agree(dense->mesh, ours->intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    dense->awaits_backward = !ours->backward && ours->call.training;
    return sp_mesh_run(dense->mesh, ours->bindings, ours->backward, &ours->call, error);
}

shardplan_status shardplan_dense_forward(shardplan_dense *dense, const shardplan_dense_batch *batch,
                                         const shardplan_call *call, shardplan_error **error)
{
    request ours = {
        .intent = {.call = "shardplan_dense_forward",
                   .mismatch = "they must pass the same handle, samples and call.training"}};
    return serve(dense, &ours, batch, call, error);
}

shardplan_status shardplan_dense_backward(shardplan_dense *dense,
                                          const shardplan_dense_batch *gradients,
                                          const shardplan_call *call, shardplan_error **error)
{
    request ours = {.intent = {.call = "shardplan_dense_backward",
                               .mismatch = "they must have the same handle, gradient scale, "
                                           "call.deferred, kept gradients and learning rates"},
                    .backward = true};
    return serve(dense, &ours, gradients, call, error);
}
