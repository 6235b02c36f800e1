#include "checkpoint/contents.h"

#include "base/alloc.h"
#include "base/safetensors/types.h"
#include "base/text.h"

#include <string.h>

static char *join(const char *prefix, const sp_parameter *parameter, bool with_role,
                  const char *state)
{
    sp_text text = {0};
    sp_text_printf(&text, "%s%s%s%s", prefix, parameter->owner, with_role ? "." : "",
                   with_role ? parameter->role : "");
    if (state)
        sp_text_printf(&text, ".optimizer.%s", state);
    char *name;
    (void)sp_hand_over(&text, "a name", &name, NULL);
    return name;
}

char *sp_optimizer_key(const sp_parameter *parameter)
{
    return join(SP_OPTIMIZER_KEY, parameter, parameter->layer >= 0, NULL);
}

static bool keeps(shardplan_optimizer_type optimizer, sp_part part)
{
    if (part == SP_STEP_COUNT)
        return optimizer != SHARDPLAN_NO_OPTIMIZER;
    return (int)part < SP_STATE + sp_state_count(optimizer);
}

static sp_checkpoint_tensor describe(const sp_parameter *parameter, size_t index, sp_part part)
{
    sp_checkpoint_tensor tensor = {.parameter = index, .part = part, .source = -1};
    if (part == SP_STEP_COUNT) {
        tensor.state = SP_STEP_NAME;
        tensor.type = SHARDPLAN_TENSOR_I64;
        return tensor;
    }
    const sp_state_array *state =
        part == SP_WEIGHTS ? NULL
                           : &sp_optimizer_kinds[parameter->optimizer.type].state[part - SP_STATE];
    tensor.state = state ? state->name : NULL;
    tensor.dtype = state ? SHARDPLAN_FP32 : parameter->dtype;
    tensor.type = sp_row_formats[tensor.dtype].file_type;
    tensor.axes = parameter->is_vector || (state && state->per_row) ? 1 : 2;
    tensor.shape[0] = parameter->rows;
    tensor.shape[1] = sp_row_bytes(tensor.dtype, parameter->columns) /
                      (int64_t)sp_tensor_type_of(tensor.type)->bytes;
    return tensor;
}

static int by_text(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

shardplan_status sp_checkpoint_contents_create(sp_checkpoint_contents *contents,
                                               const shardplan_runtime *runtime, bool with_state,
                                               shardplan_error **error)
{
    const size_t most = runtime->parameter_count * SP_PARTS;
    *contents = (sp_checkpoint_contents){.tensors = SP_NEW(sp_checkpoint_tensor, most),
                                         .sorted_names = SP_NEW(const char *, most)};
    const char **names = contents->sorted_names;
    bool ok = contents->tensors && names;
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        const sp_parameter *parameter = &runtime->parameters[p];
        for (sp_part part = SP_WEIGHTS; ok && part < SP_PARTS; part++) {
            if (!keeps(with_state ? parameter->optimizer.type : SHARDPLAN_NO_OPTIMIZER, part))
                continue;
            const size_t i = contents->count++;
            contents->tensors[i] = describe(parameter, p, part);
            const char *state = contents->tensors[i].state;
            names[i] = contents->tensors[i].name =
                join("", parameter, !state || parameter->layer >= 0, state);
            ok = names[i] != NULL;
        }
    }
    if (!ok)
        return sp_out_of_memory(error, "a checkpoint's names");
    qsort(names, contents->count, sizeof *names, by_text);
    return SHARDPLAN_OK;
}

void sp_checkpoint_contents_destroy(sp_checkpoint_contents *contents)
{
    for (size_t i = 0; i < contents->count; i++)
        free(contents->tensors[i].name);
    free(contents->tensors);
    free(contents->sorted_names);
    *contents = (sp_checkpoint_contents){0};
}

bool sp_checkpoint_has_name(const sp_checkpoint_contents *contents, const char *name)
{
    return bsearch(&name, contents->sorted_names, contents->count, sizeof name, by_text) != NULL;
}
