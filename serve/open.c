#include "base/alloc.h"
#include "base/sized.h"
#include "checkpoint/description.h"
#include "checkpoint/names.h"
#include "kernels/cpu/cpu.h"
#include "serve/model.h"

#include <sys/mman.h>

static shardplan_status read_plan(shardplan_model *model, const char *path,
                                  const shardplan_plan *given, shardplan_error **error)
{
    shardplan_status status = shardplan_weights_open(&path, 1, &model->weights, error);
    if (status != SHARDPLAN_OK)
        return status;
    const shardplan_tensors *file = shardplan_weights_file(model->weights, 0);
    if (sp_check_format_version(file, error) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    if (sp_holds_changes(file))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s holds only changes; open the file that they follow, and apply them",
                       path);
    return given ? shardplan_plan_copy(given, &model->plan, error)
                 : sp_described_plan(model->weights->sources, &model->plan, error);
}

static shardplan_status open_tables(shardplan_model *model, bool verifies, shardplan_error **error)
{
    const shardplan_plan *plan = model->plan;
    model->tables = SP_NEW(sp_served_table, plan->table_count);
    model->by_name = SP_NEW(sp_named_feature, plan->feature_count);
    sp_turns *turns =
        mmap(NULL, sizeof *turns, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (turns != MAP_FAILED) {
        (void)madvise(model->turns = turns, sizeof *turns, MADV_WIPEONFORK);
        pthread_mutex_init(&turns->applying, NULL);
    }
    if (!model->tables || !model->by_name || !model->turns ||
        !sp_list_parameters(plan, &model->parameters, &model->parameter_count))
        return sp_out_of_memory(error, "a model");
    for (size_t f = 0; f < plan->feature_count; f++)
        model->by_name[f] = (sp_named_feature){plan->feature_names[f], f};
    sp_sort_by_name(model->by_name, plan->feature_count, sizeof *model->by_name);

    const sp_checkpoint_contents tables = {plan, model->parameters,
                                           .parameter_count = plan->table_count};
    const shardplan_checkpoint_options options = {.weights_only = true};
    shardplan_status status =
        sp_match_create(&model->match, tables, model->weights, &options, error);
    for (size_t t = 0; status == SHARDPLAN_OK && t < plan->table_count; t++) {
        sp_served_table *served = &model->tables[t];
        served->table = &plan->tables[t];
        (void)sp_origins_of(&model->match, t, served->origins);
        status = verifies ? sp_verify_alone(&served->origins[SP_WEIGHTS], error) : SHARDPLAN_OK;
        if (status == SHARDPLAN_OK && verifies)
            status = sp_verify_alone(&served->origins[SP_IDS], error);
        if (status == SHARDPLAN_OK)
            status = sp_served_table_open(served, plan->table_count, error);
    }
    return status;
}

shardplan_status shardplan_model_open(const char *path, const shardplan_model_options *options,
                                      shardplan_model **out, shardplan_error **error)
{
    *out = NULL;
    shardplan_model_options own;
    if (sp_read_sized(&own, sizeof own, options, "shardplan_model_options", error) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    shardplan_model *model = SP_NEW(shardplan_model, 1);
    if (!model)
        return sp_out_of_memory(error, "a model");
    const char *kernels = getenv("SHARDPLAN_KERNELS");
    shardplan_status status =
        sp_cpu_device_create(kernels && *kernels ? kernels : NULL, 1, &model->device, error);
    if (status == SHARDPLAN_OK)
        status = read_plan(model, path, own.plan, error);
    if (status == SHARDPLAN_OK)
        status = open_tables(model, own.verify, error);
    if (status == SHARDPLAN_OK)
        *out = model;
    else
        shardplan_model_close(model);
    return status;
}

void shardplan_model_close(shardplan_model *model)
{
    if (!model)
        return;
    for (size_t t = 0; model->tables && t < model->plan->table_count; t++)
        sp_served_table_close(&model->tables[t]);
    sp_match_destroy(&model->match);
    sp_parameters_destroy(model->parameters, model->parameter_count);
    shardplan_weights_close(model->weights);
    shardplan_plan_destroy(model->plan);
    if (model->device)
        model->device->ops->destroy(model->device);
    if (model->turns)
        (void)munmap(model->turns, sizeof *model->turns);
    free(model->tables);
    free(model->by_name);
    free(model);
}

const shardplan_plan *shardplan_model_plan(const shardplan_model *model)
{
    return model ? model->plan : NULL;
}

int64_t shardplan_model_find_feature(const shardplan_model *model, const char *name)
{
    const sp_named_feature *found =
        model && name
            ? sp_find_by_name(name, model->by_name, model->plan->feature_count, sizeof *found)
            : NULL;
    return found ? (int64_t)found->number : -1;
}
