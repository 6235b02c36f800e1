#include "tools/run/batch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ANY = -1, MOST_BAGS_PER_RANK = INT32_MAX - 1 };

typedef struct {
    const char *owner, *role;
    bool is_index; /* I32 or I64; else F32 */
    size_t axes;
    int64_t shape[2];
} wanted;

char *tensor_name(tool_job *job, const char *owner, const char *role)
{
    char *name = job_alloc(job, strlen(owner) + strlen(role) + 2, 1);
    if (name)
        sprintf(name, "%s.%s", owner, role);
    return name;
}

/* Notes the tensor if the file has it, whatever its shape and type. */
static bool look_up(tool_job *job, const batch_file *batch, const char *owner, const char *role,
                    batch_tensor *out)
{
    static const int64_t empty[2];
    char *name = tensor_name(job, owner, role);
    const int64_t index = name ? shardplan_tensors_find(batch->file, name) : -1;
    *out = (batch_tensor){(size_t)index, {.size = sizeof out->about, .shape = empty}};
    if (index >= 0)
        shardplan_tensors_describe(batch->file, out->index, &out->about);
    free(name);
    return !job->error;
}

static bool require(tool_job *job, const batch_file *batch, const batch_tensor *tensor, wanted want)
{
    char *name = tensor_name(job, want.owner, want.role);
    size_t index;
    const shardplan_tensor_type type = tensor->about.type;
    const bool typed = want.is_index ? type == SHARDPLAN_TENSOR_I32 || type == SHARDPLAN_TENSOR_I64
                                     : type == SHARDPLAN_TENSOR_F32;
    if (name &&
        shardplan_tensors_require(batch->file, name, want.axes, want.shape, &index, &job->error) ==
            SHARDPLAN_OK &&
        !typed)
        job_fail(job, "%s: tensor \"%s\" is %s; allowed: %s", batch->path, name,
                 tensor->about.type_name, want.is_index ? "I32 or I64" : "F32");
    free(name);
    return !job->error;
}

static bool check_ids(tool_job *job, const batch_file *batch, const batch_feature *feature)
{
    const char *name = feature->name;
    const shardplan_tensor *ids = &feature->ids.about;
    const bool by_offsets = feature->offsets.about.name, by_lengths = feature->lengths.about.name;
    if (!ids->name)
        return job_fail(job,
                        "%s: tensor \"%s.ids\" is missing; expected shape [ids] with offsets or "
                        "lengths, else [bags, length]",
                        batch->path, name);
    if (by_offsets && by_lengths)
        job_fail(job, "%s has both \"%s.offsets\" and \"%s.lengths\"; give one of them",
                 batch->path, name, name);
    if (!by_offsets && !by_lengths && ids->axes == 1)
        job_fail(job,
                 "%s: tensor \"%s.ids\" has shape [%" PRId64 "], so it needs \"%s.offsets\" "
                 "or \"%s.lengths\" beside it; without them, expected [bags, length]",
                 batch->path, name, ids->elements, name, name);
    return require(job, batch, &feature->ids,
                   (wanted){name, "ids", true, by_offsets || by_lengths ? 1 : 2, {ANY, ANY}});
}

/* The first feature sets the number of bags. */
static bool check_bags(tool_job *job, batch_file *batch, const batch_feature *feature)
{
    const bool by_offsets = feature->offsets.about.name;
    const batch_tensor *cuts = by_offsets ? &feature->offsets : &feature->lengths;
    if (!cuts->about.name)
        cuts = &feature->ids;
    else if (!require(job, batch, cuts,
                      (wanted){feature->name, by_offsets ? "offsets" : "lengths", true, 1, {ANY}}))
        return false;
    const int64_t length = cuts->about.shape[0], bags = length - by_offsets;
    if (bags < 0)
        return job_fail(job, "%s: tensor \"%s\" has shape [0]; expected [bags + 1], at least [1]",
                        batch->path, cuts->about.name);
    if (bags > (int64_t)MOST_BAGS_PER_RANK * job->size)
        return job_fail(job, "%s: tensor \"%s\" has %" PRId64 " bags; allowed: up to %d per rank",
                        batch->path, cuts->about.name, bags, MOST_BAGS_PER_RANK);
    if (feature == batch->features)
        batch->bags = bags;
    if (bags != batch->bags)
        return job_fail(job,
                        "%s: tensor \"%s\" has %" PRId64 " bags (length %" PRId64
                        "), but feature \"%s\" has %" PRId64 " (so expected length %" PRId64
                        "); every feature must have the same number of bags",
                        batch->path, cuts->about.name, bags, length, batch->features->name,
                        batch->bags, batch->bags + by_offsets);
    return true;
}

static bool check_floats(tool_job *job, const batch_file *batch, const batch_feature *feature,
                         shardplan_pooling pooling)
{
    const shardplan_tensor *ids = &feature->ids.about;
    const wanted weights = {
        feature->name, "weights", false, ids->axes, {ids->shape[0], ids->shape[ids->axes - 1]}};
    const wanted grad = {feature->name,
                         "grad",
                         false,
                         2,
                         {feature->pooled ? batch->bags : ids->elements, feature->dim}};
    if (feature->weights.about.name && pooling != SHARDPLAN_POOL_SUM)
        return job_fail(job,
                        "%s has \"%s.weights\", but that feature's pooling is %s; per-id weights "
                        "go with sum only",
                        batch->path, feature->name, shardplan_pooling_name(pooling));
    return (!feature->weights.about.name || require(job, batch, &feature->weights, weights)) &&
           (!feature->grad.about.name || require(job, batch, &feature->grad, grad));
}

static bool open_feature(tool_job *job, batch_file *batch, size_t index)
{
    shardplan_feature about = {.size = sizeof about};
    shardplan_table table = {.size = sizeof table};
    shardplan_plan_feature(job->plan, index, &about);
    shardplan_plan_table(job->plan, about.table, &table);
    batch_feature *feature = &batch->features[index];
    *feature = (batch_feature){.name = about.name,
                               .dim = table.embedding_dim,
                               .pooled = table.pooling != SHARDPLAN_POOL_NONE};
    return look_up(job, batch, about.name, "ids", &feature->ids) &&
           look_up(job, batch, about.name, "offsets", &feature->offsets) &&
           look_up(job, batch, about.name, "lengths", &feature->lengths) &&
           look_up(job, batch, about.name, "weights", &feature->weights) &&
           look_up(job, batch, about.name, "grad", &feature->grad) &&
           check_ids(job, batch, feature) && check_bags(job, batch, feature) &&
           check_floats(job, batch, feature, table.pooling);
}

static bool open_dense(tool_job *job, batch_file *batch)
{
    int64_t in_features;
    shardplan_layer last = {.size = sizeof last};
    if (shardplan_plan_dense(job->plan, &in_features, NULL, NULL) != SHARDPLAN_OK)
        return true;
    shardplan_plan_layer(job->plan, shardplan_plan_layer_count(job->plan) - 1, &last);
    batch->dense_out_features = last.out_features;
    batch_tensor *input = &batch->dense_input, *grad = &batch->dense_grad;
    return look_up(job, batch, "dense", "input", input) &&
           look_up(job, batch, "dense", "grad", grad) &&
           require(job, batch, input, (wanted){"dense", "input", false, 2, {ANY, in_features}}) &&
           (!grad->about.name ||
            require(
                job, batch, grad,
                (wanted){"dense", "grad", false, 2, {input->about.shape[0], last.out_features}}));
}

static bool has_optimizer(const shardplan_plan *plan)
{
    shardplan_optimizer optimizer = {.size = sizeof optimizer};
    shardplan_table table = {.size = sizeof table};
    shardplan_plan_optimizer(plan, &optimizer);
    for (size_t t = 0; !table.optimizer && t < shardplan_plan_table_count(plan); t++)
        shardplan_plan_table(plan, t, &table);
    return optimizer.type != SHARDPLAN_NO_OPTIMIZER || table.optimizer;
}

static bool check_training(tool_job *job, batch_file *batch)
{
    const char *with = NULL, *without = NULL;
    if (batch->dense_input.about.name)
        *(batch->dense_grad.about.name ? &with : &without) = "dense";
    for (size_t f = batch->feature_count; f-- > 0;)
        *(batch->features[f].grad.about.name ? &with : &without) = batch->features[f].name;
    batch->training = with != NULL;
    if (with && !has_optimizer(job->plan))
        return job_fail(job,
                        "%s has \"%s.grad\", but the plan has no optimizer; add one, or leave the "
                        "gradients out",
                        batch->path, with);
    if (with && without)
        return job_fail(job, "%s has \"%s.grad\" but not \"%s.grad\"; give every gradient, or none",
                        batch->path, with, without);
    return true;
}

bool batch_open(tool_job *job, batch_file *batch, const char *path)
{
    const size_t count = shardplan_plan_feature_count(job->plan);
    memset(batch, 0, sizeof *batch);
    batch->path = path;
    batch->features = job_alloc(job, count, sizeof *batch->features);
    if (!batch->features || shardplan_tensors_open(path, &batch->file, &job->error) != SHARDPLAN_OK)
        return false;
    batch->feature_count = count;
    for (size_t f = 0; f < count; f++) {
        if (!open_feature(job, batch, f))
            return false;
    }
    return open_dense(job, batch) && check_training(job, batch);
}

bool batch_compare(tool_job *job, const batch_file *batch)
{
    struct sizes {
        int64_t bags, ids, dense_inputs, training;
    } own = {batch->bags, 0, batch->dense_input.about.elements, batch->training};
    for (size_t f = 0; f < batch->feature_count; f++)
        own.ids += batch->features[f].ids.about.elements;
    struct sizes *all = job_all_gather(job, &own, sizeof own);
    for (int rank = 1; all && !job->error && rank < job->size; rank++) {
        if (memcmp(&all[0], &all[rank], sizeof own) != 0)
            job_fail(job,
                     "%s: ranks 0 and %d read different batches; give every rank the same file, "
                     "which holds the whole batch",
                     batch->path, rank);
    }
    free(all);
    return !job->error;
}

void batch_close(batch_file *batch)
{
    for (size_t f = 0; f < batch->feature_count; f++)
        free(batch->features[f].own_offsets);
    free(batch->features);
    shardplan_tensors_close(batch->file);
}
