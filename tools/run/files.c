#include "tools/run/files.h"

#include "tools/paths.h"
#include "tools/run/signals.h"
#include "tools/share.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool spare_plan_and_batches(tool_job *job, const run_files *files, tool_result result)
{
    const char *plan = job->arguments.operands[0];
    return tool_spare_plan(result, plan, &job->error) &&
           tool_spare_profile(result, plan, job->plan, &job->error) &&
           tool_spare_batches(result, &files->inputs, &job->error);
}

/* Only --save may replace a file of tensors, and nothing an index. */
static bool spare_weights(tool_job *job, run_files *files)
{
    const tool_result output = {"--output", files->output}, save = {"--save", files->save};
    const tool_result changes = {"--save-changes", files->save_changes};
    const shardplan_tensors *file;
    bool ok = true;
    for (size_t f = 0; ok && (file = shardplan_weights_file(files->weights, f)); f++) {
        ok = tool_spare_file(output, "the weights", shardplan_tensors_path(file), &job->error) &&
             tool_spare_file(changes, "the weights", shardplan_tensors_path(file), &job->error);
        files->saves_over_weights |= tool_same_file(files->save, shardplan_tensors_path(file));
    }
    for (size_t i = 0; ok && i < files->weight_paths.count; i++) {
        const char *path = files->weight_paths.items[i];
        ok = tool_spare_file(output, "the index", path, &job->error) &&
             tool_spare_file(changes, "the index", path, &job->error) &&
             (files->saves_over_weights || tool_spare_file(save, "the index", path, &job->error));
    }
    return ok;
}

static bool check_batches(tool_job *job, run_files *files)
{
    for (size_t i = 0; !job->error && i < files->inputs.count; i++) {
        batch_file batch;
        if (batch_open(&batch, job->plan, files->inputs.items[i], &job->error))
            share_check_limits(job, &batch);
        files->training_steps += batch.training;
        batch_close(&batch);
    }
    return !job->error;
}

/* The greatest step count in a checkpoint; 0 for any other file. */
static int64_t count_updates(const char *path)
{
    static const char ending[] = ".optimizer.step";
    shardplan_tensors *file;
    shardplan_tensor tensor = {.size = sizeof tensor};
    int64_t most = 0, steps;
    shardplan_tensors_open(path, &file, NULL);
    for (size_t i = 0; file && shardplan_tensors_describe(file, i, &tensor) == SHARDPLAN_OK; i++) {
        const size_t length = strlen(tensor.name);
        if (length > strlen(ending) && strcmp(tensor.name + length - strlen(ending), ending) == 0 &&
            shardplan_tensors_read(file, i, 0, 1, SHARDPLAN_TENSOR_I64, &steps, NULL) ==
                SHARDPLAN_OK)
            most = steps > most ? steps : most;
    }
    shardplan_tensors_close(file);
    return most;
}

static bool spare_trained_checkpoint(tool_job *job, const run_files *files)
{
    const bool applies = job->rank == 0 && files->save && files->weight_paths.count == 0;
    const int64_t updates = applies ? count_updates(files->save) : 0;
    const int64_t made = (files->training_steps + files->accumulate - 1) / files->accumulate;
    return updates <= made ||
           job_fail(job,
                    "--save %s would replace a checkpoint of %" PRId64 " updates with new weights "
                    "after %" PRId64
                    "; to resume add --weights %s, and to start over remove the file",
                    files->save, updates, made, files->save);
}

static bool try_writing(tool_job *job, const char *path)
{
    const shardplan_contents nothing = {.size = sizeof nothing, .partial_path = partial_output};
    shardplan_writer *writer = NULL;
    if (path)
        shardplan_writer_create(job->comm, path, &nothing, &writer, &job->error);
    shardplan_writer_destroy(writer);
    return !job->error;
}

static bool is_overruled(const shardplan_weights *weights, size_t file, const char *key)
{
    static const char reserved[] = "shardplan.";
    const shardplan_tensors *later;
    while ((later = shardplan_weights_file(weights, ++file))) {
        if (shardplan_tensors_metadata(later, key))
            return true;
    }
    return strncmp(key, reserved, strlen(reserved)) == 0;
}

/* Before the arrays are allocated, it only counts. */
static void list_metadata(run_files *files)
{
    const shardplan_tensors *file;
    const char *key;
    files->metadata_count = 0;
    for (size_t f = 0; (file = shardplan_weights_file(files->weights, f)); f++) {
        for (size_t k = 0; (key = shardplan_tensors_metadata_key(file, k)); k++) {
            if (is_overruled(files->weights, f, key))
                continue;
            if (files->metadata_keys && files->metadata_values) {
                files->metadata_keys[files->metadata_count] = key;
                files->metadata_values[files->metadata_count] =
                    shardplan_tensors_metadata(file, key);
            }
            files->metadata_count++;
        }
    }
}

static void open_weights(tool_job *job, run_files *files)
{
    const tool_list *paths = &files->weight_paths;
    if (paths->count == 0 ||
        shardplan_weights_open(paths->items, paths->count, &files->weights, &job->error) ||
        !spare_weights(job, files))
        return;
    list_metadata(files);
    files->metadata_keys = job_alloc(job, files->metadata_count, sizeof *files->metadata_keys);
    files->metadata_values = job_alloc(job, files->metadata_count, sizeof *files->metadata_values);
    list_metadata(files);
}

bool files_check(tool_job *job, run_files *files)
{
    const tool_result results[] = {{"--output", files->output},
                                   {"--save", files->save},
                                   {"--save-changes", files->save_changes}};
    const size_t count = sizeof results / sizeof *results;
    for (size_t i = 0; !job->error && i < count; i++) {
        for (size_t other = 0; other < i; other++) {
            if (tool_same_file(results[other].path, results[i].path))
                job_fail(job, "%s and %s both name %s; give each its own file", results[other].flag,
                         results[i].flag, results[i].path);
        }
        if (!job->error)
            spare_plan_and_batches(job, files, results[i]);
    }
    if (!job->error && check_batches(job, files))
        spare_trained_checkpoint(job, files);
    if (!job_agree(job))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (!try_writing(job, results[i].path))
            return false;
    }
    open_weights(job, files);
    return job_agree(job);
}

/* Unless it `writes`, it only checks. */
static bool save_to(tool_job *job, const run_files *files, bool changes_only, bool writes)
{
    const char *path = changes_only ? files->save_changes : files->save;
    shardplan_error *warnings = NULL;
    const shardplan_checkpoint_options options = {.size = sizeof options,
                                                  .metadata_keys = files->metadata_keys,
                                                  .metadata_values = files->metadata_values,
                                                  .metadata_count = files->metadata_count,
                                                  .warnings = &warnings,
                                                  .partial_path = partial_checkpoint,
                                                  .keep_other_tensors = files->saves_over_weights,
                                                  .changes_only = changes_only};
    if (!path)
        return true;
    if ((writes ? shardplan_checkpoint_save
                : shardplan_checkpoint_check_save)(job->runtime, path, &options, &job->error))
        return false;
    if (writes && files->inputs.count > 0 && files->training_steps == 0 &&
        batch_plan_trains(job->plan))
        tool_fail(
            &warnings,
            "%s was saved, but nothing was trained: the plan has an optimizer, and no --input "
            "has gradients (FEATURE.grad)",
            path);
    job_warn(job, warnings);
    return true;
}

bool files_load(tool_job *job, const run_files *files)
{
    shardplan_error *warnings = NULL;
    const shardplan_checkpoint_options options = {.size = sizeof options,
                                                  .weights_only = files->weights_only,
                                                  .warnings = &warnings,
                                                  .warm_start = files->warm_start,
                                                  .no_verify = files->no_verify};
    if (save_to(job, files, false, false) && files->weights)
        shardplan_checkpoint_load_weights(job->runtime, files->weights, &options, &job->error);
    job_warn(job, warnings);
    /* Only now is it known whether other files of an index hold some of the tables. */
    return !job->error && (!files->saves_over_weights || save_to(job, files, false, false)) &&
           save_to(job, files, true, false);
}

/* The changes go first, as they count from the last save. */
bool files_save(tool_job *job, const run_files *files)
{
    return save_to(job, files, true, true) && save_to(job, files, false, true);
}

void files_close(run_files *files)
{
    shardplan_weights_close(files->weights);
    free((void *)files->metadata_keys);
    free((void *)files->metadata_values);
    free((void *)files->inputs.items);
    free((void *)files->weight_paths.items);
}
