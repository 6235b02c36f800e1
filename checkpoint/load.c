/* Matches a file's tensors to the runtime's parameters, and only then reads them. */
#include "base/alloc.h"
#include "base/random.h"
#include "base/safetensors/file.h"
#include "base/sized.h"
#include "checkpoint/transfer.h"
#include "exchange/comm.h"

#include <inttypes.h>
#include <string.h>

/* The wrong file has a fault for every table; a few tell enough. */
enum { MOST_FAULTS = 10 };

typedef struct {
    shardplan_runtime *runtime;
    shardplan_checkpoint_options options;
    shardplan_tensors *file;
    sp_checkpoint_contents contents;
    int64_t *steps; /* by parameter */
} loader;

static shardplan_status check_version(const shardplan_tensors *file, shardplan_error **error)
{
    const char *version = shardplan_tensors_metadata(file, SP_VERSION_KEY);
    if (!version || strcmp(version, SP_FORMAT_VERSION) == 0)
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s has checkpoint format version %.32s, but shardplan %s reads only "
                   "version " SP_FORMAT_VERSION "; upgrade shardplan",
                   file->path, version, shardplan_version());
}

/* Whether `key` is some prefix, a dot and `name`, and no longer name of the plan claims it. */
static bool serves_for(const loader *in, const sp_tensor_entry *key, const char *name)
{
    const char *ending = key->name + key->name_length - strlen(name);
    for (const char *start = key->name; start < ending; start++) {
        if ((start == key->name || start[-1] == '.') &&
            sp_checkpoint_has_name(&in->contents, start))
            return false;
    }
    return ending[-1] == '.';
}

/* The weights' key: their own name, else the only one that ends in it, as in TorchRec's files. */
static shardplan_status find_key(const loader *in, const char *name, const char **key,
                                 shardplan_error **error)
{
    *key = name;
    if (shardplan_tensors_find(in->file, name) >= 0)
        return SHARDPLAN_OK;
    size_t first;
    const size_t count = sp_tensors_ending_in(in->file, name, &first);
    for (size_t i = first; i < first + count; i++) {
        const sp_tensor_entry *candidate = &in->file->tensors[i];
        if (!serves_for(in, candidate, name))
            continue;
        if (*key != name)
            return sp_fail(error, SHARDPLAN_INVALID,
                           "%s: both \"%s\" and \"%s\" could be tensor \"%s\"; keep one, or give "
                           "it that name",
                           in->file->path, *key, candidate->name, name);
        *key = candidate->name;
    }
    return SHARDPLAN_OK;
}

static shardplan_status match_array(const loader *in, sp_checkpoint_tensor *tensor, const char *key,
                                    shardplan_error **error)
{
    size_t index;
    const shardplan_status status =
        shardplan_tensors_require(in->file, key, tensor->axes, tensor->shape, &index, error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_tensor_entry *entry = &in->file->tensors[index];
    const sp_tensor_type *type = sp_tensor_type_of(entry->type);
    if (!type || !type->is_float)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensor \"%s\" is %s; allowed: F64, F32, F16, BF16, F8_E4M3 or F8_E5M2",
                       in->file->path, key, entry->type_name);
    tensor->source = (int64_t)index;
    return SHARDPLAN_OK;
}

static shardplan_status read_steps(const loader *in, size_t parameter, const char *key,
                                   shardplan_error **error)
{
    const int64_t found = shardplan_tensors_find(in->file, key), one = 1;
    const shardplan_optimizer_type type = in->runtime->parameters[parameter].optimizer.type;
    if (found < 0 && !sp_optimizer_kinds[type].needs_step_count)
        return SHARDPLAN_OK;
    size_t index;
    int64_t *steps = &in->steps[parameter];
    const size_t axes = found >= 0 && in->file->tensors[found].axes == 1 ? 1 : 0;
    shardplan_status status = shardplan_tensors_require(in->file, key, axes, &one, &index, error);
    if (status == SHARDPLAN_OK)
        status = shardplan_tensors_read(in->file, index, 0, 1, SHARDPLAN_TENSOR_I64, steps, error);
    if (status == SHARDPLAN_OK && (*steps < 0 || *steps > INT64_MAX / 2))
        status = sp_fail(error, SHARDPLAN_INVALID,
                         "%s: tensor \"%s\" is %" PRId64 "; allowed: 0 to 2^62 - 1", in->file->path,
                         key, *steps);
    return status;
}

static shardplan_status refuse_state(const loader *in, const sp_parameter *parameter,
                                     const char *what, const char *found, shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s: %s \"%s\" has the optimizer %s in the plan, but the file holds %s \"%s\"; "
                   "use the file's optimizer, or load the weights only (shardplan-run's "
                   "--weights-only, or the option weights_only)",
                   in->file->path, parameter->layer < 0 ? "table" : "layer", parameter->owner,
                   shardplan_optimizer_name(parameter->optimizer.type), what, found);
}

/* The name of a parameter's state in the file, which has the same prefix as its weights. */
typedef struct {
    sp_text text;
    size_t stem_length; /* up to the state's own name */
} state_key;

/* "" when out of memory. */
static const char *key_of(state_key *key, const char *state)
{
    key->text.length = key->stem_length;
    sp_put(&key->text, state);
    return key->text.failed ? "" : key->text.data;
}

/* A parameter's state is there whole or not at all. `saved` is the optimizer that the file names.
 */
static shardplan_status match_state(const loader *in, sp_checkpoint_tensor *tensors, size_t count,
                                    state_key *key, const char *saved, shardplan_error **error)
{
    const sp_parameter *parameter = &in->runtime->parameters[tensors->parameter];
    const int arrays = sp_optimizer_kind_count * SP_MAX_STATES;
    bool any = false;
    for (int a = 0; a <= arrays; a++) { /* those of every type, and then the step count */
        const char *state =
            a < arrays ? sp_optimizer_kinds[a / SP_MAX_STATES].state[a % SP_MAX_STATES].name
                       : SP_STEP_NAME;
        if (!state || shardplan_tensors_find(in->file, key_of(key, state)) < 0 || key->text.failed)
            continue;
        bool expected = false;
        for (size_t i = 1; i < count; i++)
            expected |= strcmp(tensors[i].state, state) == 0;
        if (saved && strcmp(saved, shardplan_optimizer_name(parameter->optimizer.type)) != 0)
            return refuse_state(in, parameter, "the state of", saved, error);
        if (!expected)
            return refuse_state(in, parameter, "another optimizer's", key->text.data, error);
        any = true;
    }
    /* Each name has been tried, so the key needs no more memory. */
    shardplan_status status =
        key->text.failed ? sp_out_of_memory(error, "a checkpoint's names") : SHARDPLAN_OK;
    for (sp_checkpoint_tensor *tensor = tensors + 1;
         any && status == SHARDPLAN_OK && tensor < tensors + count; tensor++)
        status = tensor->part == SP_STEP_COUNT
                     ? read_steps(in, tensor->parameter, key_of(key, tensor->state), error)
                     : match_array(in, tensor, key_of(key, tensor->state), error);
    return status;
}

/* `tensors` are one parameter's. */
static shardplan_status match_parameter(const loader *in, sp_checkpoint_tensor *tensors,
                                        size_t count, shardplan_error **error)
{
    const char *name;
    shardplan_status status = find_key(in, tensors->name, &name, error);
    if (status == SHARDPLAN_OK)
        status = match_array(in, tensors, name, error);
    if (status != SHARDPLAN_OK || count == 1 || in->options.weights_only)
        return status;
    state_key key = {0};
    sp_text_append(&key.text, name, strlen(name) - strlen(tensors->name));
    sp_text_append(&key.text, tensors[1].name, strlen(tensors[1].name) - strlen(tensors[1].state));
    key.stem_length = key.text.length;
    char *optimizer_key = sp_optimizer_key(&in->runtime->parameters[tensors->parameter]);
    status = optimizer_key ? match_state(in, tensors, count, &key,
                                         shardplan_tensors_metadata(in->file, optimizer_key), error)
                           : sp_out_of_memory(error, "a checkpoint's names");
    free(key.text.data);
    free(optimizer_key);
    return status;
}

static shardplan_status match_parameters(const loader *in, shardplan_error **error)
{
    sp_checkpoint_tensor *first = in->contents.tensors, *end = first + in->contents.count;
    shardplan_status status = SHARDPLAN_OK;
    for (int faults = 0; first < end && faults < MOST_FAULTS;) {
        size_t count = 1;
        while (first + count < end && first[count].parameter == first->parameter)
            count++;
        const shardplan_status matched = match_parameter(in, first, count, error);
        faults += matched != SHARDPLAN_OK;
        status = status == SHARDPLAN_OK ? matched : status;
        first += count;
    }
    return status;
}

static shardplan_status prepare(loader *in, const char *path,
                                const shardplan_checkpoint_options *options,
                                shardplan_error **error)
{
    in->steps = SP_NEW(int64_t, in->runtime->parameter_count);
    if (!in->steps)
        return sp_out_of_memory(error, "a checkpoint's step counts");
    shardplan_status status = sp_read_sized(&in->options, sizeof in->options, options,
                                            "shardplan_checkpoint_options", error);
    if (status == SHARDPLAN_OK)
        status = shardplan_tensors_open(path, &in->file, error);
    if (status == SHARDPLAN_OK)
        status = check_version(in->file, error);
    if (status == SHARDPLAN_OK)
        status = sp_checkpoint_contents_create(&in->contents, in->runtime, true, error);
    if (status == SHARDPLAN_OK)
        status = match_parameters(in, error);
    return status == SHARDPLAN_OK ? sp_runtime_wait(in->runtime, error) : status;
}

/* Ranks that found different tensors would make different exchanges. */
static uint64_t fingerprint(const loader *in)
{
    uint64_t hash = sp_hash((uint64_t)in->file->bytes, in->steps,
                            in->runtime->parameter_count * sizeof *in->steps);
    for (size_t i = 0; i < in->contents.count; i++)
        hash = sp_random_at(hash, (uint64_t)in->contents.tensors[i].source);
    return hash;
}

shardplan_status shardplan_checkpoint_load(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error)
{
    sp_intent intent = {.call = "shardplan_checkpoint_load",
                        .mismatch = "they must load the same file, with the same options"};
    shardplan_status status = sp_runtime_check(runtime, intent.call, error);
    if (status != SHARDPLAN_OK)
        return status;
    loader in = {.runtime = runtime};
    shardplan_error *local = NULL;
    status = prepare(&in, path, options, &local);
    intent.detail = status == SHARDPLAN_OK ? fingerprint(&in) : 0;
    status = sp_comm_agree(runtime->comm, &intent, status, local, error);
    if (status == SHARDPLAN_OK)
        status = sp_read_shards(runtime, &in.contents, in.file, error);
    for (size_t p = 0; status == SHARDPLAN_OK && p < runtime->parameter_count; p++)
        runtime->states[p].steps = in.steps[p];
    sp_checkpoint_contents_destroy(&in.contents);
    shardplan_tensors_close(in.file);
    free(in.steps);
    return sp_runtime_note(runtime, status);
}
