#include "tools/batch/file.h"

#include "tools/batch/bags.h"
#include "tools/batch/misnamed.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { ANY = -1 };

typedef struct {
    batch_file *batch;
    const shardplan_plan *plan;
    shardplan_error **error;
} reader;

/* Notes the tensor START.END if the file has it, whatever its shape and type. */
static bool look_up(const reader *in, const char *start, const char *end, batch_tensor *out)
{
    static const int64_t empty[2];
    char *name;
    *out = (batch_tensor){.about = {.size = sizeof out->about, .shape = empty}};
    if (asprintf(&name, "%s%s", start, end) < 0)
        return tool_fail(in->error, "out of memory for a tensor's name");
    out->index = (size_t)shardplan_tensors_find(in->batch->file, name);
    shardplan_tensors_describe(in->batch->file, out->index, &out->about);
    free(name);
    return true;
}

static bool require_shape(const reader *in, const char *name, size_t axes, const int64_t *shape)
{
    size_t index;
    return shardplan_tensors_require(in->batch->file, name, axes, shape, &index, in->error) ==
           SHARDPLAN_OK;
}

static bool require_integers(const reader *in, const batch_tensor *tensor)
{
    switch (tensor->about.type) {
    case SHARDPLAN_TENSOR_I64:
    case SHARDPLAN_TENSOR_I32:
    case SHARDPLAN_TENSOR_I16:
    case SHARDPLAN_TENSOR_I8:
    case SHARDPLAN_TENSOR_U64:
    case SHARDPLAN_TENSOR_U32:
    case SHARDPLAN_TENSOR_U16:
    case SHARDPLAN_TENSOR_U8:
        return true;
    default:
        return tool_fail(in->error, "%s: tensor \"%s\" is %s; allowed: any integer type",
                         in->batch->path, tensor->about.name, tensor->about.type_name);
    }
}

static bool require_floats(const reader *in, const batch_tensor *tensor)
{
    batch_tensor scale;
    switch (tensor->about.type) {
    case SHARDPLAN_TENSOR_F64:
    case SHARDPLAN_TENSOR_F32:
    case SHARDPLAN_TENSOR_F16:
    case SHARDPLAN_TENSOR_BF16:
        return true;
    case SHARDPLAN_TENSOR_F8_E4M3:
    case SHARDPLAN_TENSOR_F8_E5M2:
        return look_up(in, tensor->about.name, "_scale", &scale) &&
               (!batch_has(&scale) ||
                tool_fail(in->error,
                          "%s: a batch takes no scale, so multiply \"%s\" by \"%s\" beforehand",
                          in->batch->path, tensor->about.name, scale.about.name));
    default:
        return tool_fail(in->error, "%s: tensor \"%s\" is %s; allowed: any float type",
                         in->batch->path, tensor->about.name, tensor->about.type_name);
    }
}

static bool require_list(const reader *in, const batch_tensor *tensor)
{
    return require_shape(in, tensor->about.name, 1, (int64_t[]){ANY}) &&
           require_integers(in, tensor);
}

static bool count_bags(const reader *in, batch_feature *feature)
{
    const shardplan_tensor *ids = &feature->ids.about;
    const bool by_offsets = batch_has(&feature->offsets), by_lengths = batch_has(&feature->lengths);
    if (!by_offsets && !by_lengths) {
        if (ids->axes != 1 && !require_shape(in, ids->name, 2, (int64_t[]){ANY, ANY}))
            return false;
        feature->bags = ids->shape[0];
        feature->bag_length = ids->axes == 1 ? 1 : ids->shape[1];
        return require_integers(in, &feature->ids);
    }
    if (!require_list(in, &feature->ids) ||
        !require_list(in, by_offsets ? &feature->offsets : &feature->lengths))
        return false;
    feature->bag_length = -1;
    feature->bags =
        by_offsets ? feature->offsets.about.elements - 1 : feature->lengths.about.elements;
    if (feature->bags < 0)
        return tool_fail(in->error,
                         "%s: tensor \"%s\" has shape [0]; expected [bags + 1], at least [1]",
                         in->batch->path, feature->offsets.about.name);
    if (by_offsets && !batch_check_last_offset(in->batch, feature, in->error))
        return false;
    if (by_offsets && by_lengths && feature->lengths.about.elements != feature->bags)
        return tool_fail(in->error,
                         "%s: \"%s\" gives %" PRId64 " bags, but \"%s\" gives %" PRId64
                         "; both may be given only if they agree",
                         in->batch->path, feature->offsets.about.name, feature->bags,
                         feature->lengths.about.name, feature->lengths.about.elements);
    return !by_lengths || require_list(in, &feature->lengths);
}

static bool check_weights(const reader *in, const batch_feature *feature)
{
    const shardplan_tensor *ids = &feature->ids.about, *weights = &feature->weights.about;
    if (feature->pooling != SHARDPLAN_POOL_SUM)
        return tool_fail(
            in->error,
            "%s has \"%s\", but the pooling of feature \"%s\" is %s; per-id weights go with "
            "sum only",
            in->batch->path, weights->name, feature->name,
            shardplan_pooling_name(feature->pooling));
    return require_shape(in, weights->name, ids->axes, ids->shape) &&
           require_floats(in, &feature->weights);
}

static bool check_grad(const reader *in, const batch_feature *feature)
{
    const shardplan_tensor *grad = &feature->grad.about;
    if (batch_fits_grad(feature, grad))
        return require_floats(in, &feature->grad);
    require_shape(in, grad->name, 2, (int64_t[]){batch_output_rows(feature), feature->dim});
    /* Where the last bag is empty, such offsets do reach the number of ids. */
    if (batch_has(&feature->offsets) && grad->axes == 2 && grad->shape[0] == feature->bags + 1)
        tool_fail(in->error, "%s: \"%s\" may lack its last entry" BATCH_LAST_OFFSET_HINT,
                  in->batch->path, feature->offsets.about.name);
    return false;
}

static bool look_up_inputs(const reader *in, const char *name, batch_feature *feature)
{
    return look_up(in, name, ".ids", &feature->ids) &&
           look_up(in, name, ".offsets", &feature->offsets) &&
           look_up(in, name, ".lengths", &feature->lengths) &&
           look_up(in, name, ".weights", &feature->weights);
}

/* What FEATURE@TABLE lacks comes from FEATURE, unless that belongs to other ids than its own. */
static bool take_shared_inputs(const reader *in, const char *plain_name, batch_feature *feature)
{
    batch_feature shared;
    if (!look_up_inputs(in, plain_name, &shared))
        return false;
    if (batch_has(&feature->ids) && batch_has(&shared.ids))
        return true;
    feature->shared_name = plain_name;
    if (!batch_has(&feature->ids))
        feature->ids = shared.ids;
    if (!batch_has(&feature->offsets) && !batch_has(&feature->lengths)) {
        feature->offsets = shared.offsets;
        feature->lengths = shared.lengths;
    }
    if (!batch_has(&feature->weights))
        feature->weights = shared.weights;
    return true;
}

static bool open_feature(const reader *in, size_t index)
{
    shardplan_feature about = {.size = sizeof about};
    shardplan_table table = {.size = sizeof table};
    shardplan_plan_feature(in->plan, index, &about);
    shardplan_plan_table(in->plan, about.table, &table);
    batch_feature *feature = &in->batch->features[index];
    *feature = (batch_feature){.name = about.name,
                               .trains = table.optimizer != NULL,
                               .has_raw_ids = table.ids != SHARDPLAN_IDS_ROWS,
                               .table_rows = table.num_embeddings,
                               .dim = table.embedding_dim,
                               .pooling = table.pooling};
    return look_up_inputs(in, about.name, feature) &&
           (strcmp(about.name, about.plain_name) == 0 ||
            take_shared_inputs(in, about.plain_name, feature)) &&
           look_up(in, about.name, ".grad", &feature->grad) &&
           (!batch_has(&feature->ids) || count_bags(in, feature));
}

static bool check_inputs(const reader *in, const batch_feature *feature)
{
    if (!batch_has(&feature->ids))
        return tool_fail(
            in->error, "%s: tensor \"%s.ids\" is missing; expected shape [ids], or [bags, length]",
            in->batch->path, feature->shared_name ? feature->shared_name : feature->name);
    return !batch_has(&feature->weights) || check_weights(in, feature);
}

static bool open_dense(const reader *in, bool is_needed)
{
    batch_file *batch = in->batch;
    int64_t in_features;
    shardplan_layer last = {.size = sizeof last};
    if (shardplan_plan_dense(in->plan, &in_features, NULL, NULL) != SHARDPLAN_OK)
        return true;
    shardplan_plan_layer(in->plan, shardplan_plan_layer_count(in->plan) - 1, &last);
    batch->dense_out_features = last.out_features;
    batch_tensor *input = &batch->dense_input;
    return look_up(in, "dense", ".input", input) &&
           look_up(in, "dense", ".grad", &batch->dense_grad) &&
           ((!is_needed && !batch_has(input)) ||
            (require_shape(in, "dense.input", 2, (int64_t[]){ANY, in_features}) &&
             require_floats(in, input)));
}

static bool has_own_optimizer(const shardplan_plan *plan)
{
    shardplan_optimizer optimizer = {.size = sizeof optimizer};
    shardplan_plan_optimizer(plan, &optimizer);
    return optimizer.type != SHARDPLAN_NO_OPTIMIZER;
}

bool batch_plan_trains(const shardplan_plan *plan)
{
    shardplan_table table = {.size = sizeof table};
    for (size_t t = 0; !table.optimizer && t < shardplan_plan_table_count(plan); t++)
        shardplan_plan_table(plan, t, &table);
    return has_own_optimizer(plan) || table.optimizer;
}

static bool check_dense_grad(const reader *in)
{
    const batch_file *batch = in->batch;
    const int64_t shape[] = {batch->dense_input.about.shape[0], batch->dense_out_features};
    return require_shape(in, "dense.grad", 2, shape) && require_floats(in, &batch->dense_grad);
}

static bool check_gradients(const reader *in)
{
    batch_file *batch = in->batch;
    const char *with = NULL, *without = NULL;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const batch_feature *feature = &batch->features[f];
        if (!batch_has(&feature->grad))
            without = without || !feature->trains ? without : feature->name;
        else if (check_grad(in, feature))
            with = with ? with : feature->name;
        else
            return false;
    }
    batch->trains_features = with != NULL;
    const bool layers_train = batch_has(&batch->dense_input) && has_own_optimizer(in->plan);
    if (batch_has(&batch->dense_grad)) {
        if (!check_dense_grad(in))
            return false;
        with = with ? with : "dense";
    } else if (layers_train && !without) {
        without = "dense";
    }
    batch->training = with != NULL;
    if (with && !batch_plan_trains(in->plan))
        return tool_fail(in->error,
                         "%s has \"%s.grad\", but the plan has no optimizer; add one, or leave the "
                         "gradients out",
                         batch->path, with);
    if (with && without)
        return tool_fail(
            in->error,
            "%s has \"%s.grad\" but not \"%s.grad\"; give a gradient for all that is not "
            "frozen, or none",
            batch->path, with, without);
    return true;
}

static bool open_inputs(const reader *in, const char *path, bool needs_dense)
{
    batch_file *batch = in->batch;
    const size_t count = shardplan_plan_feature_count(in->plan);
    *batch = (batch_file){.path = path, .features = calloc(count + 1, sizeof *batch->features)};
    if (!batch->features)
        return tool_fail(in->error, "out of memory for %zu features", count);
    batch->feature_count = count;
    bool ok = shardplan_tensors_open(path, &batch->file, in->error) == SHARDPLAN_OK;
    for (size_t f = 0; ok && f < count; f++)
        ok = open_feature(in, f);
    /* Before the shapes, since misnamed lengths would make each of them look wrong. */
    ok = ok && open_dense(in, needs_dense) && batch_refuse_misnamed(batch, in->error);
    for (size_t f = 0; ok && f < count; f++)
        ok = check_inputs(in, &batch->features[f]);
    return ok;
}

bool batch_open(batch_file *batch, const shardplan_plan *plan, const char *path,
                shardplan_error **error)
{
    const reader in = {batch, plan, error};
    return open_inputs(&in, path, true) && check_gradients(&in);
}

bool batch_open_ids(batch_file *batch, const shardplan_plan *plan, const char *path,
                    shardplan_error **error)
{
    return open_inputs(&(reader){batch, plan, error}, path, false);
}

void batch_close(batch_file *batch)
{
    free(batch->features);
    shardplan_tensors_close(batch->file);
}
