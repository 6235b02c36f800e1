/* Runs a schedule, one instruction after another. A value's tensor.data is where it lies. */
#include "dense/mesh.h"
#include "planner/spmd/moves.h"
#include "runtime/layer_gradients.h"
#include "runtime/shards.h"

typedef struct {
    shardplan_mesh *mesh;
    sp_schedule *schedule;
    const sp_position *position;
    sp_queue *queue;
    const sp_binding *bindings;
    float *scratch;
    const shardplan_call *call;
} executor;

static float *data_of(const executor *run, int value)
{
    return sp_tensor_of(run->schedule, value)->data;
}

static sp_piece piece_of(const executor *run, int value)
{
    return sp_piece_of(sp_tensor_of(run->schedule, value), run->position);
}

static int64_t elements_of(const executor *run, int value)
{
    return sp_piece_elements(sp_tensor_of(run->schedule, value), run->position);
}

/* The leading dimensions are rows. */
static sp_block as_matrix(const executor *run, int value)
{
    const sp_piece piece = piece_of(run, value);
    const int last = SP_MAX(piece.dims - 1, 0);
    const int64_t columns = sp_product(piece.sizes, last, piece.dims);
    return (sp_block){.rows = sp_product(piece.sizes, 0, last), .columns = columns};
}

/* A stride of 0 is packed, and `from` may be NULL for zeros. */
static void copy_rows(const executor *run, float *to, int64_t to_stride, const float *from,
                      int64_t from_stride, sp_block size)
{
    if (!to_stride && !from_stride)
        size = (sp_block){.rows = 1, .columns = size.rows * size.columns};
    const sp_sweep job = {
        .formula = SP_SAME,
        .outer = size.rows,
        .middle = size.columns,
        .inner = 1,
        .in = {{.data = from, .outer = from_stride ? from_stride : size.columns, .middle = 1}},
        .out = to,
        .out_stride = to_stride ? to_stride : size.columns};
    if (size.rows > 0 && size.columns > 0)
        run->mesh->kernels->map(run->queue, &job);
}

static void copy_value(const executor *run, float *to, const float *from, int value)
{
    copy_rows(run, to, 0, from, 0, as_matrix(run, value));
}

static void gemm(const executor *run, const sp_instruction *at)
{
    const sp_block a = as_matrix(run, at->in[0]), out = as_matrix(run, at->out);
    const sp_gemm job = {.out = data_of(run, at->out),
                         .a = data_of(run, at->in[0]),
                         .b = data_of(run, at->in[1]),
                         .bias = data_of(run, at->in[2]),
                         .rows = (int)out.rows,
                         .columns = (int)out.columns,
                         .inner = (int)(at->transpose[0] ? a.rows : a.columns),
                         .transpose_a = at->transpose[0],
                         .transpose_b = at->transpose[1]};
    if (job.rows > 0 && job.columns > 0)
        run->mesh->kernels->gemm(run->queue, &job);
}

static void sweep(const executor *run, const sp_instruction *at)
{
    const sp_piece space = piece_of(run, at->in[0]);
    sp_sweep job = {.formula = at->formula,
                    .constant = at->constant,
                    .outer = sp_product(space.sizes, 0, at->first),
                    .middle = sp_product(space.sizes, at->first, at->last),
                    .inner = sp_product(space.sizes, at->last, space.dims),
                    .out = data_of(run, at->out),
                    .is_max = at->is_max};
    for (int k = 0; k < SP_MAX_OPERANDS && at->in[k]; k++) {
        const sp_piece piece = piece_of(run, at->in[k]);
        const float *data = data_of(run, at->in[k]);
        if (piece.dims < space.dims)
            job.in[k] = (sp_operand){data, 0, 1, 0};
        else if (sp_product(piece.sizes, at->first, at->last) != job.middle)
            job.in[k] = (sp_operand){data, job.inner, 0, 1};
        else
            job.in[k] = (sp_operand){data, job.middle * job.inner, job.inner, 1};
    }
    const sp_dense_ops *kernels = run->mesh->kernels;
    job.out_stride = at->action == SP_MAP ? job.middle * job.inner : job.inner;
    if (elements_of(run, at->out) > 0)
        (at->action == SP_MAP ? kernels->map : kernels->fold)(run->queue, &job);
}

static size_t parameter_in(const executor *run, const sp_value *value)
{
    return run->mesh->runtime->plan->table_count + (size_t)(value->slot - SP_PARAMETERS);
}

static int64_t stride_of(const executor *run, int value)
{
    const int slot = run->schedule->values[value].slot;
    return slot == SP_OWN || slot >= SP_PARAMETERS ? 0 : run->bindings[slot].stride;
}

static void copy(const executor *run, const sp_instruction *at)
{
    const int slot = run->schedule->values[at->out].slot;
    if (slot != SP_OWN && !run->bindings[slot].data)
        return; /* the caller does not want it */
    copy_rows(run, data_of(run, at->out), stride_of(run, at->out), data_of(run, at->in[0]),
              stride_of(run, at->in[0]), as_matrix(run, at->out));
}

static int own_coordinate(const executor *run, const sp_instruction *at)
{
    return run->position->coordinates[sp_axis_of(at)];
}

static void slice(const executor *run, const sp_instruction *at)
{
    const sp_block block =
        sp_peer_block(run->schedule, at, SP_SENDING, run->position, own_coordinate(run, at));
    float *from = data_of(run, at->in[0]) + block.offset;
    if (at->in_place)
        run->schedule->values[at->out].tensor.data = from;
    else
        copy_rows(run, data_of(run, at->out), 0, from, block.stride, block);
}

/* Runs at the last of the all-reduces that share a message. */
static shardplan_status all_reduce(const executor *run, const sp_instruction *last,
                                   shardplan_error **error)
{
    const sp_instruction *first = last;
    while (first > run->schedule->instructions && first[-1].joins_next)
        first--;
    float *message = first == last ? data_of(run, last->out) : run->scratch;
    int64_t count = 0;
    for (const sp_instruction *at = first; at <= last; at++) {
        if (first != last || !at->in_place)
            copy_value(run, message + count, data_of(run, at->in[0]), at->out);
        count += elements_of(run, at->out);
    }
    sp_transport *transport = run->mesh->groups[last->axes].transport;
    const sp_reduce_op op = last->is_max ? SP_REDUCE_MAX : SP_REDUCE_SUM;
    const shardplan_status status =
        count ? transport->ops->all_reduce(transport, run->queue, message, (size_t)count, op, error)
              : SHARDPLAN_OK;
    for (const sp_instruction *at = first; first != last && at <= last; at++) {
        copy_value(run, data_of(run, at->out), message, at->out);
        message += elements_of(run, at->out);
    }
    return status;
}

/* Finds each peer's span: in the tensor itself, or else one after another from `stage`. */
static void find_spans(const executor *run, const sp_instruction *at, sp_side side, float *stage,
                       sp_span *spans)
{
    float *tensor = data_of(run, side == SP_SENDING ? at->in[0] : at->out);
    const bool staged = sp_staged_floats(run->schedule, at, side) > 0;
    for (int peer = 0; peer < run->position->sizes[sp_axis_of(at)]; peer++) {
        const sp_block block = sp_peer_block(run->schedule, at, side, run->position, peer);
        const int64_t floats = block.rows * block.columns;
        spans[peer] =
            (sp_span){staged ? stage : tensor + block.offset, (size_t)floats * sizeof(float)};
        stage += staged ? floats : 0;
    }
}

/* Copies between a tensor and its staged spans, where its blocks are not contiguous. */
static void restage(const executor *run, const sp_instruction *at, sp_side side,
                    const sp_span *spans)
{
    if (sp_is_contiguous(run->schedule, at, side))
        return;
    for (int peer = 0; peer < run->position->sizes[sp_axis_of(at)]; peer++) {
        const sp_block block = sp_peer_block(run->schedule, at, side, run->position, peer);
        if (side == SP_SENDING)
            copy_rows(run, spans[peer].data, 0, data_of(run, at->in[0]) + block.offset,
                      block.stride, block);
        else
            copy_rows(run, data_of(run, at->out) + block.offset, block.stride, spans[peer].data, 0,
                      block);
    }
}

/* All-gather, all-to-all and reduce-scatter differ only in their blocks, and in a final sum. */
static shardplan_status exchange(const executor *run, const sp_instruction *at,
                                 shardplan_error **error)
{
    const int ranks = run->position->sizes[sp_axis_of(at)];
    sp_span *send = run->mesh->spans, *receive = send + ranks;
    float *arrivals = run->scratch + sp_staged_floats(run->schedule, at, SP_SENDING);
    find_spans(run, at, SP_SENDING, run->scratch, send);
    find_spans(run, at, SP_RECEIVING, arrivals, receive);
    restage(run, at, SP_SENDING, send);
    sp_transport *transport = run->mesh->groups[at->axes].transport;
    const shardplan_status status =
        transport->ops->all_to_all(transport, run->queue, send, receive, error);
    restage(run, at, SP_RECEIVING, receive);

    const int64_t count = elements_of(run, at->out);
    const sp_sweep sum = {.formula = SP_SAME,
                          .constant = 1,
                          .outer = 1,
                          .middle = ranks,
                          .inner = count,
                          .in = {{arrivals, 0, count, 1}},
                          .out = data_of(run, at->out)};
    if (at->action == SP_REDUCE_SCATTER && count > 0)
        run->mesh->kernels->fold(run->queue, &sum);
    return status;
}

static shardplan_status execute(const executor *run, const sp_instruction *at,
                                shardplan_error **error)
{
    sp_value *out = &run->schedule->values[at->out];
    if (at->in_place)
        out->tensor.data = data_of(run, at->in[0]);
    else if (at->out && out->slot == SP_OWN)
        out->tensor.data = (float *)run->mesh->memory.data + out->offset;
    switch (at->action) {
    case SP_GEMM:
        gemm(run, at);
        break;
    case SP_MAP:
    case SP_FOLD:
        sweep(run, at);
        break;
    case SP_UPDATE:
        sp_take_layer_gradient(run->mesh->runtime, run->queue,
                               parameter_in(run, &run->schedule->values[at->in[0]]),
                               data_of(run, at->in[1]), run->call);
        break;
    case SP_NOTHING:
    case SP_COPY:
    case SP_VIEW:
    case SP_BARRIER: /* the queue already keeps the order */
        if (!at->in_place)
            copy(run, at);
        break;
    case SP_SLICE:
        slice(run, at);
        break;
    case SP_KEEP_ONCE:
        copy_value(run, out->tensor.data,
                   own_coordinate(run, at) == 0 ? data_of(run, at->in[0]) : NULL, at->out);
        break;
    case SP_ALL_REDUCE:
        return at->joins_next ? SHARDPLAN_OK : all_reduce(run, at, error);
    case SP_ALL_GATHER:
    case SP_REDUCE_SCATTER:
    case SP_ALL_TO_ALL:
        return exchange(run, at, error);
    }
    return SHARDPLAN_OK;
}

/* An empty piece gets an address too, which nothing reads. */
static void bind_slots(const executor *run)
{
    for (size_t v = 1; v < run->schedule->value_count; v++) {
        sp_value *value = &run->schedule->values[v];
        if (value->slot == SP_OWN)
            continue;
        if (value->slot < SP_PARAMETERS) {
            value->tensor.data = run->bindings[value->slot].data;
        } else {
            const sp_stored_shard *shard =
                sp_layer_shard(run->mesh->runtime, parameter_in(run, value));
            value->tensor.data = shard ? shard->weights : NULL;
        }
        if (!value->tensor.data)
            value->tensor.data = run->mesh->memory.data;
    }
}

shardplan_status sp_mesh_run(shardplan_mesh *mesh, const sp_binding *bindings, bool backward,
                             const shardplan_call *call, shardplan_error **error)
{
    const executor run = {.mesh = mesh,
                          .schedule = &mesh->schedule,
                          .position = &mesh->position,
                          .queue = mesh->link.queue,
                          .bindings = bindings,
                          .scratch = (float *)mesh->memory.data + mesh->schedule.scratch_offset,
                          .call = call};
    const sp_device_ops *device = mesh->runtime->device->ops;
    shardplan_status status = SHARDPLAN_OK;
    bind_slots(&run);
    device->begin(run.queue, call->stream);
    for (size_t i = 0; status == SHARDPLAN_OK && i < run.schedule->count; i++) {
        if (run.schedule->instructions[i].backward == backward)
            status = execute(&run, &run.schedule->instructions[i], error);
    }
    const shardplan_status ended = device->end(run.queue, status == SHARDPLAN_OK ? error : NULL);
    return sp_runtime_note(mesh->runtime, status == SHARDPLAN_OK ? ended : status);
}
