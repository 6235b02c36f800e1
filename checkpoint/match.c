#include "checkpoint/match.h"

#include "base/alloc.h"
#include "checkpoint/description.h"
#include "checkpoint/names.h"
#include "checkpoint/search.h"

#include <inttypes.h>
#include <string.h>

/* The wrong file has a fault for every table; a few tell enough. */
enum { MOST_FAULTS = 10, MOST_LISTED = 8 };

typedef struct {
    sp_found found;
    size_t source;
} choice;

typedef struct {
    sp_match *match;
    const shardplan_weights *weights;
    const shardplan_checkpoint_options *options;
    sp_text scratch;
    shardplan_error *faults;
    /* The parameter in hand. */
    size_t index;
    const sp_parameter *parameter;
    const sp_weight_source *source;
} matcher;

#define WARN(at, format, ...)                                                                      \
    sp_add_fault(&(at)->match->warnings, SHARDPLAN_OK, "%s \"%s\"" format,                         \
                 sp_kind_of((at)->parameter), (at)->parameter->owner, __VA_ARGS__)
#define REFUSE(at, ...) sp_fail(&(at)->faults, SHARDPLAN_INVALID, __VA_ARGS__)

static void note_use(const matcher *at, const sp_tensor_entry *tensor)
{
    sp_source_use *use = &at->match->uses[at->source - at->weights->sources];
    use->are_spread |= use->file && use->file != tensor->file;
    use->file = tensor->file;
}

static sp_origin origin_of(matcher *at, const sp_tensor_entry *tensor)
{
    return sp_origin_of(&at->scratch, tensor, !at->options->no_verify);
}

static bool is_float(const sp_tensor_entry *tensor)
{
    return sp_tensor_type_of(tensor->type) && sp_tensor_type_of(tensor->type)->is_float;
}

static shardplan_status require_float(matcher *at, const sp_tensor_entry *tensor)
{
    return is_float(tensor)
               ? SHARDPLAN_OK
               : REFUSE(at,
                        "%s: tensor \"%s\" is %s; allowed: F64, F32, F16, BF16, F8_E4M3 or F8_E5M2",
                        tensor->file->path, tensor->name, tensor->type_name);
}

static bool has_shape(const sp_tensor_entry *tensor, size_t axes, int64_t rows, int64_t columns)
{
    return tensor->axes == axes && tensor->shape[0] == rows &&
           (axes == 1 || tensor->shape[1] == columns);
}

static shardplan_status refuse_shape(matcher *at, const sp_tensor_entry *tensor, size_t axes,
                                     const int64_t *shape, const char *advice)
{
    return REFUSE(at, "%s: tensor \"%s\" has shape %s; expected %s%s", tensor->file->path,
                  tensor->name, sp_describe_shape(tensor->axes, tensor->shape).text,
                  sp_describe_shape(axes, shape).text, advice);
}

static shardplan_status match_scale(matcher *at, sp_origin *origin)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const sp_tensor_entry *scale =
        sp_source_tensor(at->source, sp_join(&at->scratch, tensor->name, SP_SCALE_SUFFIX "_inv"));
    if (scale)
        return REFUSE(at,
                      "%s: tensor \"%s\" is %s, and \"%s\" is a form of scale that shardplan does "
                      "not read; allowed: \"%s" SP_SCALE_SUFFIX "\", which multiplies it",
                      tensor->file->path, tensor->name, tensor->type_name, scale->name,
                      tensor->name);
    scale = sp_source_tensor(at->source, sp_join(&at->scratch, tensor->name, SP_SCALE_SUFFIX));
    if (!scale)
        return SHARDPLAN_OK;
    const int64_t rows = tensor->shape[0], columns = tensor->axes == 2 ? tensor->shape[1] : 1;
    const bool is_whole = has_shape(scale, 2, rows, columns);
    origin->scale = scale;
    origin->scales_rows = is_whole || has_shape(scale, 1, rows, 1) || has_shape(scale, 2, rows, 1);
    origin->scales_columns = is_whole || has_shape(scale, 2, 1, columns) ||
                             (!origin->scales_rows && has_shape(scale, 1, columns, 1));
    if (scale->elements != 1 && !origin->scales_rows && !origin->scales_columns)
        return refuse_shape(at, scale, 2, (int64_t[]){rows, 1},
                            ", or one number for all, for each column or for each element");
    if (require_float(at, scale) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    const sp_origin scales = origin_of(at, scale);
    return sp_verify_alone(&scales, &at->faults);
}

/* Takes a tensor whose shape fits. */
static shardplan_status take(matcher *at, size_t index, const sp_tensor_entry *tensor)
{
    sp_origin *origin = &at->match->origins[index];
    *origin = origin_of(at, tensor);
    origin->dtype = at->match->contents.tensors[index].dtype;
    at->match->contents.tensors[index].rows = tensor->shape[0];
    note_use(at, tensor);
    if (!sp_is_quantized(origin->dtype) && require_float(at, tensor) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    return sp_is_8_bit_float(tensor->type) ? match_scale(at, origin) : SHARDPLAN_OK;
}

static void list_candidates(sp_text *out, const shardplan_weights *weights,
                            const sp_parameter *parameter, const sp_checkpoint_tensor *wanted)
{
    size_t count = 0;
    const shardplan_tensors *file;
    for (size_t f = 0; (file = shardplan_weights_file(weights, f)); f++) {
        for (size_t i = 0; i < file->count; i++) {
            const int64_t width = sp_width_in(&file->tensors[i], parameter);
            if (has_shape(&file->tensors[i], wanted->axes, wanted->shape[0], width) &&
                count++ < MOST_LISTED)
                sp_text_printf(out, "%s\"%s\"", count > 1 ? ", " : "", file->tensors[i].name);
        }
    }
    if (count > MOST_LISTED)
        sp_text_printf(out, " and %zu more", count - MOST_LISTED);
    sp_put(out, count ? "" : "no other tensor");
}

static shardplan_status start_from_seed(matcher *at, size_t index)
{
    const sp_checkpoint_contents *contents = &at->match->contents;
    const sp_checkpoint_tensor *wanted = &contents->tensors[index];
    const char *key = sp_weight_key(contents, at->index);
    const char *name = key ? key : contents->names[at->index];
    if (at->options->warm_start) {
        WARN(at, " starts %s, as the weights lack \"%s\"",
             at->parameter->ids == SHARDPLAN_IDS_DYNAMIC ? "empty" : "from the seed", name);
        return SHARDPLAN_OK;
    }
    at->scratch.length = 0;
    for (size_t s = 0; s < at->weights->count; s++)
        sp_text_printf(&at->scratch, "%s%s", s ? ", " : "", at->weights->sources[s].path);
    sp_text_printf(
        &at->scratch, ": tensor \"%s\" is missing; expected shape %s, which fits ", name,
        sp_describe_shape(wanted->axes, (int64_t[]){wanted->shape[0], at->parameter->columns})
            .text);
    list_candidates(&at->scratch, at->weights, at->parameter, wanted);
    return REFUSE(at, "%s; %sstart %s \"%s\" from the seed with " SP_WARM_START,
                  at->scratch.failed ? "" : at->scratch.data,
                  at->parameter->layer < 0 ? "name its tensor in the plan's weight_key, or " : "",
                  sp_kind_of(at->parameter), at->parameter->owner);
}

static shardplan_status match_kind(matcher *at, const sp_tensor_entry *tensor)
{
    const char *wanted = shardplan_id_kind_name(at->parameter->ids);
    const char *saved = sp_text_about(&at->scratch, SP_IDS_OF, tensor);
    if (!saved && at->parameter->ids != SHARDPLAN_IDS_ROWS &&
        sp_text_about(&at->scratch, SP_CHECKSUM_OF, tensor) &&
        sp_saved_name(&at->scratch, tensor, true))
        saved = shardplan_id_kind_name(SHARDPLAN_IDS_ROWS);
    if (saved && strcmp(saved, wanted) != 0)
        return REFUSE(at, SP_OTHER_IDS, tensor->file->path, tensor->name, saved,
                      sp_kind_of(at->parameter), at->parameter->owner, wanted);
    return SHARDPLAN_OK;
}

/* A dynamic table's ids or last steps. */
static shardplan_status match_numbers(matcher *at, size_t index, const sp_tensor_entry *weights)
{
    const sp_checkpoint_tensor *wanted = &at->match->contents.tensors[index];
    const char *key = sp_key_beside(&at->scratch, at->parameter, weights->name, wanted->state);
    const sp_tensor_entry *tensor = sp_source_tensor(at->source, key);
    if (!tensor)
        return wanted->part == SP_LAST_STEPS
                   ? SHARDPLAN_OK
                   : REFUSE(at,
                            "%s: tensor \"%s\" is missing, which gives the id of each row of the "
                            "dynamic table \"%s\"; expected I64 of shape %s",
                            at->source->path, key, at->parameter->owner,
                            sp_describe_shape(1, weights->shape).text);
    if (!has_shape(tensor, 1, weights->shape[0], 1))
        return refuse_shape(at, tensor, 1, weights->shape, "");
    if (!sp_can_convert(tensor->type, SHARDPLAN_TENSOR_I64))
        return REFUSE(at, "%s: tensor \"%s\" is %s; allowed: I64, or another integer type",
                      tensor->file->path, tensor->name, tensor->type_name);
    at->match->origins[index] = origin_of(at, tensor);
    note_use(at, tensor);
    return SHARDPLAN_OK;
}

static shardplan_status match_dynamic(matcher *at, size_t index, const sp_tensor_entry *tensor)
{
    const sp_checkpoint_tensor *wanted = &at->match->contents.tensors[index];
    const size_t ids = at->match->contents.first[at->index + 1] - 2;
    if (tensor->axes != 2 || tensor->shape[1] != wanted->shape[1])
        return refuse_shape(at, tensor, 2, wanted->shape, ", or fewer rows");
    if (tensor->shape[0] > wanted->shape[0])
        return REFUSE(at,
                      "%s: tensor \"%s\" has %" PRId64
                      " rows; allowed in table \"%s\": up to its num_embeddings, %" PRId64,
                      tensor->file->path, tensor->name, tensor->shape[0], at->parameter->owner,
                      wanted->shape[0]);
    if (match_numbers(at, ids, tensor) != SHARDPLAN_OK ||
        match_numbers(at, ids + 1, tensor) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    return take(at, index, tensor);
}

static shardplan_status match_weights(matcher *at, size_t index, const sp_found *found)
{
    const sp_tensor_entry *tensor = found->tensor;
    sp_checkpoint_tensor *wanted = &at->match->contents.tensors[index];
    if (found->rival)
        return REFUSE(at, "%s: both \"%s\" and \"%s\" could be tensor \"%s\"; %s", at->source->path,
                      tensor->name, found->rival->name, at->match->contents.names[at->index],
                      at->parameter->layer < 0 ? "name one in the table's weight_key"
                                               : "keep one, or give it that name");
    if (match_kind(at, tensor) != SHARDPLAN_OK ||
        sp_check_row_format(&at->scratch, tensor, at->parameter, &at->faults) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    wanted->shape[1] = sp_width_in(tensor, at->parameter);
    if (at->parameter->ids == SHARDPLAN_IDS_DYNAMIC)
        return match_dynamic(at, index, tensor);
    /* A hashed table's slots all move with its size. */
    const bool has_grown = at->parameter->layer < 0 && at->parameter->ids == SHARDPLAN_IDS_ROWS &&
                           tensor->axes == 2 && tensor->shape[0] < wanted->shape[0] &&
                           tensor->shape[1] == wanted->shape[1];
    if (has_grown && at->options->warm_start)
        WARN(at,
             " has %" PRId64 " rows: the first %" PRId64
             " come from %s, and the rest from the seed",
             wanted->shape[0], tensor->shape[0], tensor->file->path);
    else if (!has_shape(tensor, wanted->axes, wanted->shape[0], wanted->shape[1]))
        return refuse_shape(at, tensor, wanted->axes, wanted->shape,
                            has_grown ? "; to keep these rows and start the rest from the seed, "
                                        "give " SP_WARM_START
                                      : "");
    return take(at, index, tensor);
}

static const sp_tensor_entry *state_beside(matcher *at, const sp_tensor_entry *weights,
                                           const char *state)
{
    return sp_source_tensor(at->source,
                            sp_state_key(&at->scratch, at->parameter, weights->name, state));
}

static shardplan_status read_steps(matcher *at, size_t index, const sp_tensor_entry *tensor)
{
    if (tensor->axes > 1 || tensor->elements != 1)
        return refuse_shape(at, tensor, 0, NULL, "");
    at->match->origins[index] = origin_of(at, tensor);
    return sp_read_steps(&at->match->origins[index], sp_most_steps(at->parameter),
                         &at->match->steps[at->index], &at->faults);
}

static shardplan_status match_state_tensor(matcher *at, size_t index,
                                           const sp_tensor_entry *weights)
{
    const sp_checkpoint_tensor *wanted = &at->match->contents.tensors[index];
    const int64_t shape[] = {weights->shape[0], wanted->shape[1]};
    const bool is_step = wanted->part == SP_STEP_COUNT;
    const sp_tensor_entry *tensor = state_beside(at, weights, wanted->state);
    if (!tensor && is_step && !sp_optimizer_kinds[at->parameter->optimizer.type].needs_step_count)
        return SHARDPLAN_OK;
    if (!tensor)
        return REFUSE(at, "%s: tensor \"%s\" is missing; expected shape %s", at->source->path,
                      sp_state_key(&at->scratch, at->parameter, weights->name, wanted->state),
                      sp_describe_shape(wanted->axes, shape).text);
    if (is_step)
        return read_steps(at, index, tensor);
    return has_shape(tensor, wanted->axes, shape[0], shape[1])
               ? take(at, index, tensor)
               : refuse_shape(at, tensor, wanted->axes, shape, "");
}

static bool is_expected(const matcher *at, const char *state, const sp_tensor_entry *tensor)
{
    const sp_checkpoint_contents *contents = &at->match->contents;
    for (size_t i = contents->first[at->index] + 1; i < contents->first[at->index + 1]; i++) {
        const sp_checkpoint_tensor *wanted = &contents->tensors[i];
        /* Only the axes tell the two Adagrads apart. */
        if (strcmp(wanted->state, state) == 0)
            return wanted->part == SP_STEP_COUNT || tensor->axes == wanted->axes;
    }
    return false;
}

static shardplan_status leave_other_state(matcher *at, const char *what, const char *name)
{
    const char *optimizer = shardplan_optimizer_name(at->parameter->optimizer.type);
    if (!at->options->warm_start)
        return REFUSE(at, SP_OTHER_OPTIMIZER, at->source->path, sp_kind_of(at->parameter),
                      at->parameter->owner, optimizer, what, name);
    WARN(at, " starts its %s state afresh, as %s holds %s \"%s\"", optimizer, at->source->path,
         what, name);
    return SHARDPLAN_OK;
}

/* A parameter's state is there whole or not at all. */
static shardplan_status match_state(matcher *at, const sp_tensor_entry *weights)
{
    const shardplan_optimizer_type type = at->parameter->optimizer.type;
    const char *saved = shardplan_tensors_metadata(
        weights->file, sp_optimizer_key(&at->scratch, at->parameter, weights->name));
    bool any = false;
    for (int i = 0; sp_any_state(i); i++) {
        const sp_tensor_entry *tensor = state_beside(at, weights, sp_any_state(i));
        if (tensor && saved && strcmp(saved, shardplan_optimizer_name(type)) != 0)
            return leave_other_state(at, "the state of", saved);
        if (tensor && !is_expected(at, sp_any_state(i), tensor))
            return leave_other_state(at, "another optimizer's", tensor->name);
        any |= tensor != NULL;
    }
    if (!any && sp_state_count(type) > 0)
        WARN(at, " starts its %s state afresh, as %s has none for \"%s\"",
             shardplan_optimizer_name(type), at->source->path, weights->name);
    const size_t *first = &at->match->contents.first[at->index];
    shardplan_status status = SHARDPLAN_OK;
    for (size_t i = first[0] + 1; any && status == SHARDPLAN_OK && i < first[1]; i++) {
        if (sp_is_state(at->match->contents.tensors[i].part))
            status = match_state_tensor(at, i, weights);
    }
    return status;
}

static bool holds_changes(const sp_weight_source *source)
{
    return source->count > 0 && sp_holds_changes(source->files[0]);
}

static shardplan_status match_parameter(matcher *at, size_t index, const choice *chosen)
{
    sp_checkpoint_contents *contents = &at->match->contents;
    at->index = index;
    at->parameter = &contents->parameters[index];
    at->source = &at->weights->sources[chosen->source];
    const size_t first = contents->first[index], end = contents->first[index + 1];
    for (size_t i = first; i < end; i++)
        contents->tensors[i].rows = 0;
    at->match->steps[index] = -1;
    at->match->sources[index] = chosen->found.tensor ? chosen->source : at->weights->count;
    at->match->stays[index] =
        !chosen->found.tensor && at->parameter->layer < 0 && holds_changes(at->weights->sources);
    if (!chosen->found.tensor)
        return at->match->stays[index] ? SHARDPLAN_OK : start_from_seed(at, first);
    const shardplan_status status = match_weights(at, first, &chosen->found);
    return status != SHARDPLAN_OK || at->parameter->optimizer.type == SHARDPLAN_NO_OPTIMIZER ||
                   at->options->weights_only
               ? status
               : match_state(at, chosen->found.tensor);
}

/* A source with half of a layer replaces all of one that an earlier source has whole. */
static void keep_layers_whole(const sp_checkpoint_contents *contents, const sp_found *found,
                              choice *chosen)
{
    for (size_t p = contents->plan->table_count + 1; p < contents->parameter_count; p++) {
        if (contents->parameters[p - 1].layer == contents->parameters[p].layer &&
            (found[p - 1].tensor || found[p].tensor) && chosen[p - 1].found.tensor &&
            chosen[p].found.tensor && chosen[p - 1].source == chosen[p].source)
            chosen[p - 1] = chosen[p] = (choice){0};
    }
}

/* Each parameter comes from the last source that has it. */
static void choose_sources(matcher *at, sp_found *found, choice *chosen)
{
    const sp_checkpoint_contents *contents = &at->match->contents;
    for (size_t s = 0; s < at->weights->count; s++) {
        at->source = &at->weights->sources[s];
        sp_search_source(contents, at->source, found, &at->scratch);
        keep_layers_whole(contents, found, chosen);
        for (size_t p = 0; p < contents->parameter_count; p++) {
            if (!found[p].tensor || (p < contents->plan->table_count && holds_changes(at->source)))
                continue;
            chosen[p] = (choice){found[p], s};
            note_use(at, found[p].tensor);
        }
        if (!at->match->uses[s].file && !holds_changes(at->source))
            sp_add_fault(&at->match->warnings, SHARDPLAN_OK,
                         "%s has none of the plan's tables and layers", at->source->path);
    }
}

static shardplan_status match_parameters(matcher *at, sp_found *found, choice *chosen)
{
    const shardplan_tensors *file;
    for (size_t f = 0; (file = shardplan_weights_file(at->weights, f)); f++) {
        if (sp_check_format_version(file, &at->faults) != SHARDPLAN_OK)
            return SHARDPLAN_INVALID;
    }
    choose_sources(at, found, chosen);
    shardplan_status status = SHARDPLAN_OK;
    for (size_t p = 0, faults = 0; p < at->match->contents.parameter_count && faults < MOST_FAULTS;
         p++) {
        const shardplan_status matched = match_parameter(at, p, &chosen[p]);
        faults += matched != SHARDPLAN_OK;
        status = status == SHARDPLAN_OK ? matched : status;
    }
    return status;
}

shardplan_status sp_match_create(sp_match *match, sp_checkpoint_contents contents,
                                 const shardplan_weights *weights,
                                 const shardplan_checkpoint_options *options,
                                 shardplan_error **error)
{
    const size_t parameters = contents.parameter_count;
    *match = (sp_match){.contents = contents,
                        .sources = SP_NEW(size_t, parameters),
                        .stays = SP_NEW(bool, parameters),
                        .origins = SP_NEW(sp_origin, parameters * SP_PARTS),
                        .steps = SP_NEW(int64_t, parameters),
                        .latest = SP_NEW(int64_t, parameters),
                        .uses = SP_NEW(sp_source_use, weights->count)};
    sp_found *found = SP_NEW(sp_found, parameters);
    choice *chosen = SP_NEW(choice, parameters);
    matcher at = {.match = match, .weights = weights, .options = options};
    const bool allocated = sp_list_contents(&match->contents, true) && match->sources &&
                           match->stays && match->origins && match->steps && match->latest &&
                           match->uses && found && chosen;
    shardplan_status status = allocated ? match_parameters(&at, found, chosen) : SHARDPLAN_OK;
    /* Without memory for a name a tensor seems to be missing, so those faults mean nothing. */
    if (!allocated || at.scratch.failed ||
        shardplan_error_status(match->warnings) != SHARDPLAN_OK) {
        shardplan_error_destroy(at.faults);
        status = sp_out_of_memory(error, "a checkpoint's names");
    } else {
        sp_error_move(error, at.faults);
    }
    free(at.scratch.data);
    free(found);
    free(chosen);
    return status;
}

void sp_match_destroy(sp_match *match)
{
    sp_checkpoint_contents_destroy(&match->contents);
    free(match->origins);
    free(match->steps);
    free(match->latest);
    free(match->sources);
    free(match->stays);
    free(match->uses);
    shardplan_error_destroy(match->warnings);
}

void sp_leave_state(sp_match *match, size_t parameter)
{
    match->steps[parameter] = -1;
    for (size_t i = match->contents.first[parameter]; i < match->contents.first[parameter + 1];
         i++) {
        if (sp_is_state(match->contents.tensors[i].part)) {
            match->contents.tensors[i].rows = 0;
            match->origins[i] = (sp_origin){0};
        }
    }
}

bool sp_origins_of(const sp_match *match, size_t parameter, sp_origin origins[SP_PARTS])
{
    memset(origins, 0, SP_PARTS * sizeof *origins);
    for (size_t i = match->contents.first[parameter]; i < match->contents.first[parameter + 1]; i++)
        origins[match->contents.tensors[i].part] = match->origins[i];
    return origins[SP_WEIGHTS].tensor != NULL;
}
