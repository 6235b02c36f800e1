#include "checkpoint/contents.h"

#include "base/alloc.h"
#include "checkpoint/names.h"

static bool keeps(const sp_parameter *parameter, bool with_state, bool is_changes, sp_part part)
{
    const shardplan_optimizer_type optimizer =
        with_state ? parameter->optimizer.type : SHARDPLAN_NO_OPTIMIZER;
    if (part >= SP_IDS && parameter->ids == SHARDPLAN_IDS_DYNAMIC)
        return part != SP_DROPPED || is_changes;
    if (part >= SP_IDS)
        return part == SP_IDS && is_changes;
    if (part == SP_STEP_COUNT)
        return optimizer != SHARDPLAN_NO_OPTIMIZER;
    return (int)part < SP_STATE + sp_state_count(optimizer);
}

static sp_checkpoint_tensor describe(const sp_parameter *parameter, size_t index, sp_part part,
                                     int64_t rows)
{
    sp_checkpoint_tensor tensor = {.parameter = index, .part = part};
    if (part == SP_STEP_COUNT) {
        tensor.state = SP_STEP_NAME;
        tensor.type = SHARDPLAN_TENSOR_I64;
        return tensor;
    }
    tensor.rows = tensor.shape[0] = rows;
    if (part >= SP_IDS) {
        tensor.state = part == SP_IDS       ? SP_IDS_NAME
                       : part == SP_DROPPED ? SP_DROPPED_NAME
                                            : SP_LAST_STEP_NAME;
        tensor.type = SHARDPLAN_TENSOR_I64;
        tensor.axes = 1;
        return tensor;
    }
    const sp_state_array *state =
        part == SP_WEIGHTS ? NULL
                           : &sp_optimizer_kinds[parameter->optimizer.type].state[part - SP_STATE];
    tensor.state = state ? state->name : NULL;
    tensor.dtype = state ? SHARDPLAN_FP32 : parameter->dtype;
    tensor.type = sp_row_formats[tensor.dtype].file_type;
    tensor.axes = parameter->is_vector || (state && state->per_row) ? 1 : 2;
    tensor.shape[1] = sp_row_bytes(tensor.dtype, parameter->columns) /
                      (int64_t)sp_tensor_type_of(tensor.type)->bytes;
    return tensor;
}

bool sp_list_contents(sp_checkpoint_contents *contents, bool with_state)
{
    const size_t parameters = contents->parameter_count;
    contents->tensors = SP_NEW(sp_checkpoint_tensor, parameters * SP_PARTS);
    contents->first = SP_NEW(size_t, parameters + 1);
    contents->names = SP_NEW(char *, parameters);
    contents->by_name = SP_NEW(sp_named_parameter, parameters);
    if (!contents->tensors || !contents->first || !contents->names || !contents->by_name)
        return false;
    for (size_t p = 0; p < parameters; p++) {
        const sp_parameter *parameter = &contents->parameters[p];
        sp_text name = {0};
        sp_text_printf(&name, "%s.%s", parameter->owner, parameter->role);
        if (sp_hand_over(&name, "a name", &contents->names[p], NULL) != SHARDPLAN_OK)
            return false;
        contents->by_name[p] = (sp_named_parameter){contents->names[p], p};
        const bool is_selected = contents->selection && parameter->layer < 0;
        const bool is_changes = is_selected && contents->selection->changes_only;
        const sp_row_tally rows =
            is_selected ? contents->selection->tables[p] : (sp_row_tally){.held = parameter->rows};
        for (sp_part part = SP_WEIGHTS; part < SP_PARTS; part++) {
            if (keeps(parameter, with_state, is_changes, part))
                contents->tensors[contents->count++] = describe(parameter, p, part,
                                                                part == SP_DROPPED ? rows.dropped
                                                                : is_changes       ? rows.changed
                                                                                   : rows.held);
        }
        contents->first[p + 1] = contents->count;
    }
    sp_sort_by_name(contents->by_name, parameters, sizeof *contents->by_name);
    return true;
}

void sp_checkpoint_contents_destroy(sp_checkpoint_contents *contents)
{
    for (size_t p = 0; contents->names && p < contents->parameter_count; p++)
        free(contents->names[p]);
    free(contents->tensors);
    free(contents->first);
    free((void *)contents->names);
    free(contents->by_name);
    *contents = (sp_checkpoint_contents){0};
}

const char *sp_weight_key(const sp_checkpoint_contents *contents, size_t parameter)
{
    return parameter < contents->plan->table_count ? contents->plan->tables[parameter].weight_key
                                                   : NULL;
}
