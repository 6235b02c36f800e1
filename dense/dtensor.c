/* The public calls on distributed tensors. Each lowers, simplifies and runs a schedule. */
#include "base/random.h"
#include "base/sized.h"
#include "dense/mesh.h"
#include "planner/spmd/lower.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* One call's arguments. It keeps the first fault, and then the steps below do nothing. */
typedef struct {
    shardplan_mesh *mesh;
    sp_intent intent;
    shardplan_status status;
    shardplan_error *faults;
    shardplan_call call;
    shardplan_dtensor copies[SP_PARAMETERS];
    const shardplan_dtensor *tensors[SP_PARAMETERS];
    sp_binding bindings[SP_PARAMETERS];
} request;

static SP_PRINTF(2, 3) void refuse(request *ours, const char *format, ...)
{
    if (ours->status != SHARDPLAN_OK)
        return;
    char reason[2 * sizeof(sp_shape_text) + 128];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    ours->status = sp_fail(&ours->faults, SHARDPLAN_INVALID, "%s: %s", ours->intent.call, reason);
}

static void read_struct(request *ours, void *to, size_t size, const void *theirs, const char *what)
{
    if (ours->status == SHARDPLAN_OK)
        ours->status = sp_read_sized(to, size, theirs, what, &ours->faults);
}

static void must_match(request *ours, const void *bytes, size_t count)
{
    ours->intent.detail = sp_hash(ours->intent.detail, bytes, count);
}

static shardplan_status start(request *ours, shardplan_mesh *mesh, const char *name,
                              const shardplan_call *call, shardplan_error **error)
{
    *ours = (request){
        .mesh = mesh,
        .intent = {.call = name,
                   .mismatch = "they must pass the same mesh, operator, shapes and placements"}};
    const shardplan_status status = sp_mesh_check(mesh, name, error);
    if (status != SHARDPLAN_OK)
        return status;
    read_struct(ours, &ours->call, sizeof ours->call, call, "shardplan_call");
    if (ours->status == SHARDPLAN_OK && !sp_schedule_start(&mesh->schedule, &mesh->position))
        ours->status = sp_out_of_memory(&ours->faults, "the schedule");
    return SHARDPLAN_OK;
}

static void bind(request *ours, sp_slot slot, float *data, int64_t floats, const char *name)
{
    if (!data && floats > 0)
        refuse(ours, "%s has no data on rank %d, whose piece is not empty", name,
               ours->mesh->runtime->rank);
    const char *place = sp_foreign_memory(ours->mesh->runtime->device, floats > 0 ? data : NULL,
                                          &(sp_known_memory){0});
    if (place)
        refuse(ours, SP_FOREIGN_MEMORY, name, place);
    ours->bindings[slot] = (sp_binding){.data = data, .extent = floats};
}

static void add_tensor(request *ours, sp_slot slot, const shardplan_dtensor *theirs,
                       const char *name)
{
    shardplan_dtensor *copy = &ours->copies[slot];
    const sp_position *position = &ours->mesh->position;
    if (ours->status == SHARDPLAN_OK)
        ours->status = sp_read_dtensor(copy, theirs, position->axes, name, &ours->faults);
    if (ours->status != SHARDPLAN_OK)
        return;
    ours->tensors[slot] = copy;
    bind(ours, slot, copy->data, sp_piece_elements(copy, position), name);
    must_match(ours, &slot, sizeof slot);
    must_match(ours, copy->shape, (size_t)copy->dims * sizeof *copy->shape);
    must_match(ours, copy->placements, sizeof copy->placements);
}

static void check_shape(request *ours, sp_slot slot, const shardplan_dtensor *wanted,
                        const char *name)
{
    if (ours->tensors[slot] && !sp_same_shape(ours->tensors[slot], wanted))
        refuse(ours, "%s has shape %s, but must have %s", name,
               sp_format_shape(ours->tensors[slot]).text, sp_format_shape(wanted).text);
}

static shardplan_status finish(request *ours, shardplan_error **error)
{
    shardplan_mesh *mesh = ours->mesh;
    if (ours->status == SHARDPLAN_OK) {
        sp_simplify(&mesh->schedule, sp_usable_slots(ours->bindings));
        ours->status = sp_mesh_prepare(mesh, &ours->faults);
    }
    const shardplan_status status =
        sp_mesh_agree(mesh, ours->intent, ours->status, ours->faults, error);
    if (status != SHARDPLAN_OK)
        return status;
    return sp_mesh_run(mesh, ours->bindings, false, &ours->call, error);
}

shardplan_status shardplan_dtensor_piece(const shardplan_mesh *mesh,
                                         const shardplan_dtensor *tensor, int64_t *offsets,
                                         int64_t *sizes, shardplan_error **error)
{
    shardplan_dtensor ours;
    shardplan_status status = sp_mesh_check(mesh, __func__, error);
    if (status == SHARDPLAN_OK)
        status = sp_read_dtensor(&ours, tensor, mesh->position.axes, "tensor", error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_piece piece = sp_piece_of(&ours, &mesh->position);
    if (offsets)
        memcpy(offsets, piece.offsets, (size_t)piece.dims * sizeof *offsets);
    if (sizes)
        memcpy(sizes, piece.sizes, (size_t)piece.dims * sizeof *sizes);
    return SHARDPLAN_OK;
}

shardplan_status shardplan_dtensor_reshard(shardplan_mesh *mesh, const shardplan_dtensor *from,
                                           const shardplan_dtensor *to, const shardplan_call *call,
                                           shardplan_error **error)
{
    request ours;
    const shardplan_status status = start(&ours, mesh, __func__, call, error);
    if (status != SHARDPLAN_OK)
        return status;
    add_tensor(&ours, SP_INPUT, from, "from");
    add_tensor(&ours, SP_OUTPUT, to, "to");
    check_shape(&ours, SP_OUTPUT, &ours.copies[SP_INPUT], "to");
    if (ours.status == SHARDPLAN_OK)
        sp_give(&mesh->schedule, sp_take(&mesh->schedule, SP_INPUT, &ours.copies[SP_INPUT]),
                SP_OUTPUT, &ours.copies[SP_OUTPUT]);
    return finish(&ours, error);
}

shardplan_status shardplan_dtensor_gather_flat(shardplan_mesh *mesh, int axis, const float *piece,
                                               const shardplan_dtensor *whole,
                                               const shardplan_call *call, shardplan_error **error)
{
    request ours;
    const shardplan_status status = start(&ours, mesh, __func__, call, error);
    if (status != SHARDPLAN_OK)
        return status;
    const shardplan_dtensor *copy = &ours.copies[SP_OUTPUT];
    add_tensor(&ours, SP_OUTPUT, whole, "whole");
    must_match(&ours, &axis, sizeof axis);
    if (axis < 0 || axis >= mesh->position.axes)
        refuse(&ours, "axis is %d; allowed: 0 to %d", axis, mesh->position.axes - 1);
    for (int each = 0; each < mesh->position.axes; each++) {
        if (copy->placements[each] != SHARDPLAN_REPLICATED)
            refuse(&ours, "whole.placements[%d] is %d; allowed: SHARDPLAN_REPLICATED", each,
                   copy->placements[each]);
    }
    if (ours.status == SHARDPLAN_OK) {
        const int ranks = mesh->position.sizes[axis];
        const int64_t each = sp_divide_up(ours.bindings[SP_OUTPUT].extent, ranks);
        ours.bindings[SP_OUTPUT].extent = each * ranks;
        bind(&ours, SP_INPUT, (float *)piece, each, "piece");
        sp_lower_flat_gather(&mesh->schedule, axis, copy);
    }
    return finish(&ours, error);
}

static const char *const slot_names[SP_PARAMETERS] = {
    [SP_INPUT] = "operands.input",       [SP_WEIGHT] = "operands.weight",
    [SP_BIAS] = "operands.bias",         [SP_OUTPUT] = "operands.output",
    [SP_INPUT_GRAD] = "gradients.input", [SP_WEIGHT_GRAD] = "gradients.weight",
    [SP_BIAS_GRAD] = "gradients.bias",   [SP_OUTPUT_GRAD] = "gradients.output"};

/* The four tensors go to the slots from `first` on. Only x and an output must be there. */
static void add_operands(request *ours, const shardplan_operands *theirs, sp_slot first,
                         bool with_output)
{
    shardplan_operands operands = {0};
    read_struct(ours, &operands, sizeof operands, theirs, "shardplan_operands");
    const shardplan_dtensor *tensors[] = {operands.input, operands.weight, operands.bias};
    for (int i = 0; i < SP_NODE_INPUTS; i++) {
        if (tensors[i] || first + i == SP_INPUT)
            add_tensor(ours, first + i, tensors[i], slot_names[first + i]);
    }
    if (with_output)
        add_tensor(ours, first + SP_NODE_INPUTS, operands.output,
                   slot_names[first + SP_NODE_INPUTS]);
}

static void read_operator(request *ours, shardplan_operator *op, const shardplan_operator *theirs)
{
    read_struct(ours, op, sizeof *op, theirs, "shardplan_operator");
    if ((unsigned)op->type > SHARDPLAN_OP_LOG_SOFTMAX)
        refuse(ours,
               "the operator's type is %d; allowed: linear, relu, layer norm, softmax or "
               "log-softmax",
               (int)op->type);
    if (!(op->eps >= 0) || isinf(op->eps))
        refuse(ours, "eps is %g; allowed: a finite number, 0 or more", op->eps);
    const double values[] = {op->type, op->dim, op->has_dim, op->eps, op->has_eps};
    must_match(ours, values, sizeof values);
    op->size = sizeof *op;
    if (op->type == SHARDPLAN_OP_LINEAR || op->type == SHARDPLAN_OP_RELU)
        op->dim = -1; /* lowering takes the dimensions before it as samples */
}

/* The rule checks the inputs' shapes, and gives the output's. */
static void check_shapes(request *ours, const shardplan_operator *op)
{
    shardplan_dtensor copies[SP_NODE_INPUTS], output = {.size = sizeof output};
    shardplan_dtensor *inputs[SP_NODE_INPUTS] = {NULL}, *outputs[] = {&output};
    size_t count = 0;
    for (size_t i = 0; i < SP_NODE_INPUTS; i++) {
        const sp_slot gradient = SP_INPUT_GRAD + i;
        copies[i] = ours->copies[SP_INPUT + i];
        copies[i].size = sizeof copies[i];
        if (ours->tensors[SP_INPUT + i]) {
            inputs[i] = &copies[i];
            count = i + 1;
        } else if (ours->tensors[gradient]) {
            refuse(ours, "%s is given, but %s is NULL", slot_names[gradient],
                   slot_names[SP_INPUT + i]);
        }
        check_shape(ours, gradient, &copies[i], slot_names[gradient]);
    }
    if (ours->status == SHARDPLAN_OK)
        ours->status = shardplan_spmd_forward(op, inputs, count, outputs, 1, &ours->faults);
    check_shape(ours, SP_OUTPUT, &output, slot_names[SP_OUTPUT]);
    check_shape(ours, SP_OUTPUT_GRAD, &output, slot_names[SP_OUTPUT_GRAD]);
}

static shardplan_status run_operator(request *ours, const shardplan_operator *theirs,
                                     shardplan_error **error)
{
    shardplan_operator op = {0};
    read_operator(ours, &op, theirs);
    check_shapes(ours, &op);
    if (ours->status == SHARDPLAN_OK)
        sp_lower_operator(&ours->mesh->schedule, &op, ours->tensors);
    return finish(ours, error);
}

shardplan_status shardplan_dtensor_forward(shardplan_mesh *mesh, const shardplan_operator *op,
                                           const shardplan_operands *operands,
                                           const shardplan_call *call, shardplan_error **error)
{
    request ours;
    const shardplan_status status = start(&ours, mesh, __func__, call, error);
    if (status != SHARDPLAN_OK)
        return status;
    add_operands(&ours, operands, SP_INPUT, true);
    return run_operator(&ours, op, error);
}

shardplan_status shardplan_dtensor_backward(shardplan_mesh *mesh, const shardplan_operator *op,
                                            const shardplan_operands *operands,
                                            const shardplan_operands *gradients,
                                            const shardplan_call *call, shardplan_error **error)
{
    request ours;
    const shardplan_status status = start(&ours, mesh, __func__, call, error);
    if (status != SHARDPLAN_OK)
        return status;
    add_operands(&ours, operands, SP_INPUT, false);
    add_operands(&ours, gradients, SP_INPUT_GRAD, true);
    return run_operator(&ours, op, error);
}
