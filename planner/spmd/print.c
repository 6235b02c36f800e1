/* A plan's schedule, for people. */
#include "base/unicode.h"
#include "planner/spmd/lower.h"
#include "planner/spmd/moves.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FORMULA_TEXT(name, expression) [name] = #expression,
static const char *const formula_texts[] = {SP_FORMULAS(FORMULA_TEXT)};

static const char *const action_names[] = {[SP_GEMM] = "gemm",
                                           [SP_MAP] = "map",
                                           [SP_FOLD] = "fold",
                                           [SP_UPDATE] = "update",
                                           [SP_COPY] = "copy",
                                           [SP_VIEW] = "reshape",
                                           [SP_BARRIER] = "barrier",
                                           [SP_SLICE] = "slice",
                                           [SP_KEEP_ONCE] = "keep_once",
                                           [SP_ALL_REDUCE] = "all_reduce",
                                           [SP_ALL_GATHER] = "all_gather",
                                           [SP_REDUCE_SCATTER] = "reduce_scatter",
                                           [SP_ALL_TO_ALL] = "all_to_all"};
static const char *const slot_names[SP_PARAMETERS] = {[SP_INPUT] = "input",
                                                      [SP_OUTPUT] = "output",
                                                      [SP_INPUT_GRAD] = "input_grad",
                                                      [SP_OUTPUT_GRAD] = "grad"};
static const char *const axis_names[] = {"data", "model"};

typedef struct {
    sp_text text;
    const sp_dense *dense;
    sp_schedule schedule;
} printer;

static void print_value(printer *to, const sp_instruction *at, int value)
{
    const int slot = to->schedule.values[value].slot;
    if (slot == SP_OWN) {
        sp_text_printf(&to->text, "t%d", value);
    } else if (slot < SP_PARAMETERS) {
        sp_text_printf(&to->text, "%s", slot_names[slot]);
    } else {
        const bool is_weight = to->schedule.nodes[at->layer - 1].inputs[SP_W] == value;
        const char *name = to->dense->layers[at->layer - 1].name;
        sp_put_escaped(&to->text, name, strlen(name), SIZE_MAX, false);
        sp_put(&to->text, is_weight ? ".weight" : ".bias");
    }
}

static void print_layout(printer *to, const shardplan_dtensor *tensor)
{
    sp_text_printf(&to->text, "  %s", sp_format_shape(tensor).text);
    for (int axis = SP_DATA_AXIS; axis <= SP_MODEL_AXIS; axis++) {
        if (tensor->placements[axis] == SHARDPLAN_PARTIAL)
            sp_text_printf(&to->text, " %s:partial", axis_names[axis]);
        else if (tensor->placements[axis] != SHARDPLAN_REPLICATED)
            sp_text_printf(&to->text, " %s:split(%d)", axis_names[axis],
                           sp_split_dim(tensor, axis));
    }
}

static void print_arguments(printer *to, const sp_instruction *at)
{
    for (int k = 0; k < SP_MAX_OPERANDS && at->in[k]; k++) {
        sp_text_printf(&to->text, "%s", k ? ", " : "");
        print_value(to, at, at->in[k]);
        sp_text_printf(&to->text, "%s", k < 2 && at->transpose[k] ? "^T" : "");
    }
    if (at->action == SP_MAP || at->action == SP_FOLD)
        sp_text_printf(&to->text, "; %s", formula_texts[at->formula]);
    if (at->is_max)
        sp_text_printf(&to->text, "; max");
    else if (at->action == SP_FOLD)
        sp_text_printf(&to->text, "; %s", at->constant == 1 ? "sum" : "mean");
    for (int axis = SP_DATA_AXIS; axis <= SP_MODEL_AXIS; axis++) {
        if (at->axes >> axis & 1)
            sp_text_printf(&to->text, "; over %s", axis_names[axis]);
    }
}

static void print_instruction(printer *to, const sp_instruction *at)
{
    const bool continues = at > to->schedule.instructions && at[-1].joins_next;
    sp_text_printf(&to->text, "    ");
    if (at->out) {
        print_value(to, at, at->out);
        sp_text_printf(&to->text, " = ");
    }
    sp_text_printf(&to->text, "%s(", continues ? "same_message" : action_names[at->action]);
    print_arguments(to, at);
    sp_text_printf(&to->text, ")");
    if (at->out)
        print_layout(to, sp_tensor_of(&to->schedule, at->out));
    sp_text_printf(&to->text, "%s\n", at->in_place ? ", in place" : "");
}

static void print_pass(printer *to, bool backward)
{
    const sp_schedule *schedule = &to->schedule;
    const sp_traffic traffic = sp_schedule_traffic(schedule, &schedule->mesh, backward);
    sp_text_printf(&to->text, "  %s: %" PRId64 " collective%s; rank 0 sends %s and copies %s\n",
                   backward ? "backward" : "forward", traffic.collectives,
                   traffic.collectives == 1 ? "" : "s", sp_format_bytes(traffic.sent_bytes).text,
                   sp_format_bytes(traffic.copied_bytes).text);
    for (size_t i = 0; i < schedule->count; i++) {
        if (schedule->instructions[i].backward == backward)
            print_instruction(to, &schedule->instructions[i]);
    }
}

static void print_schedule(printer *to, const char *title, bool training)
{
    sp_text_printf(&to->text, "\n%s schedule\n", title);
    print_pass(to, false);
    if (training)
        print_pass(to, true);
}

shardplan_status shardplan_schedule_explain(const shardplan_plan *plan, char **text,
                                            shardplan_error **error)
{
    if (!plan || !text)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_schedule_explain needs a plan and a place for the text");
    *text = NULL;
    if (plan->dense.layer_count == 0)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s has no dense layers, and so no schedule; add a \"dense\" key",
                       plan->source ? plan->source : "the plan");
    printer to = {.dense = &plan->dense};
    const sp_batch_form form = sp_planned_batch(plan, false);
    const bool lowered = sp_lower_layers(&to.schedule, to.dense, &form);
    if (lowered) {
        sp_text_printf(&to.text,
                       "Dense layers: %" PRId64 " samples on a mesh of %d data x %d model\n",
                       form.samples, to.dense->mesh_data, to.dense->mesh_model);
        print_schedule(&to, "Plain", form.training);
        sp_simplify(&to.schedule, SP_FORWARD_SLOTS);
        print_schedule(&to, "Simplified", form.training);
    }
    sp_schedule_destroy(&to.schedule);
    to.text.failed |= !lowered;
    return sp_hand_over(&to.text, "the schedule", text, error);
}
