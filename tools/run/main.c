/* shardplan-run: runs a plan on batch files, and writes the results and a checkpoint. */
#include "tools/run/files.h"
#include "tools/run/model.h"
#include "tools/run/signals.h"
#include "tools/share.h"

#include <string.h>

static bool is_dash(const char *path)
{
    return path && strcmp(path, "-") == 0;
}

static const char *dashed_flag(const run_files *files)
{
    return is_dash(files->output)         ? "--output"
           : is_dash(files->save)         ? "--save"
           : is_dash(files->save_changes) ? "--save-changes"
                                          : NULL;
}

static bool compare_requests(tool_job *job, const run_files *files, const model_controls *controls,
                             int64_t seed)
{
    const job_setting settings[] = {
        {"the number of --input steps", JOB_WHOLE, .whole = (int64_t)files->inputs.count},
        {"--seed", JOB_WHOLE, .whole = seed},
        {"--accumulate", JOB_WHOLE, .whole = controls->accumulate},
        {"--max-grad-norm (0 is none)", JOB_REAL, .real = controls->max_grad_norm},
        {"--output-dtype fp16", JOB_SWITCH, .whole = controls->output_dtype == SHARDPLAN_FP16},
        {"--output-dtype bf16", JOB_SWITCH, .whole = controls->output_dtype == SHARDPLAN_BF16},
        {"the number of --weights", JOB_WHOLE, .whole = (int64_t)files->weight_paths.count},
        {"--weights-only", JOB_SWITCH, .whole = files->weights_only},
        {"--warm-start", JOB_SWITCH, .whole = files->warm_start},
        {"--no-verify", JOB_SWITCH, .whole = files->no_verify},
        {"--output", JOB_SWITCH, .whole = files->output != NULL},
        {"--save", JOB_SWITCH, .whole = files->save != NULL},
        {"--save-changes", JOB_SWITCH, .whole = files->save_changes != NULL},
        {"- as a file to write", JOB_SWITCH, .whole = dashed_flag(files) != NULL}};
    return job_compare(job, settings, sizeof settings / sizeof *settings);
}

static int check_usage(const tool_command *command, const run_files *files)
{
    const char *loading = files->weights_only   ? "--weights-only"
                          : files->warm_start   ? "--warm-start"
                          : files->no_verify    ? "--no-verify"
                          : files->save_changes ? "--save-changes"
                                                : NULL;
    if (files->inputs.count == 0 && (files->output || !(files->save || files->save_changes)))
        return tool_wrong_usage(command, "--input is missing");
    if (loading && files->weight_paths.count == 0)
        return tool_wrong_usage(command, "%s needs --weights", loading);
    if (dashed_flag(files))
        return tool_wrong_usage(command, "%s needs a file: tensors cannot go to standard output",
                                dashed_flag(files));
    return TOOL_CONTINUE;
}

/* Leaves the last step's results in *output, written but not committed. */
static bool run_steps(tool_job *job, const run_files *files, const model_controls *controls,
                      shardplan_writer **output)
{
    const size_t steps = files->inputs.count;
    model_handles model = {.controls = *controls, .training_steps = files->training_steps};
    bool ok = model_create(job, &model);
    for (size_t step = 0; ok && step < steps; step++) {
        batch_file batch;
        step_arrays arrays = {0};
        batch_open(&batch, job->plan, files->inputs.items[step], &job->error);
        ok = share_agree_on_batch(job, &batch) && model_run(job, &model, &batch, &arrays);
        if (ok && files->output && step == steps - 1)
            ok = arrays_write_results(job, &arrays, files->output, output);
        arrays_release(job, &arrays);
        batch_close(&batch);
        job_progress(job, "running", (int64_t)step + 1, (int64_t)steps);
    }
    model_destroy(&model);
    return ok;
}

static void run(tool_job *job, run_files *files, const model_controls *controls, int64_t seed)
{
    const shardplan_options options = {.seed = (uint64_t)seed,
                                       .skip_init = files->weight_paths.count > 0};
    shardplan_writer *output = NULL;
    const int64_t steps = (int64_t)files->inputs.count;
    files->accumulate = controls->accumulate;
    if (model_defers(controls))
        job->arguments.accumulate = controls->accumulate < steps ? controls->accumulate : steps;
    remove_partial_files_on_signals();
    /* The output goes last, so that a failed save leaves the older output as it was, too. */
    if (job_load_plan(job) && files_check(job, files) && job_create_runtime(job, options) &&
        files_load(job, files) && run_steps(job, files, controls, &output) &&
        files_save(job, files) && output)
        shardplan_writer_commit(output, &job->error);
    shardplan_writer_destroy(output);
}

int main(int argc, char **argv)
{
    run_files files = {0};
    model_controls controls = {.accumulate = 1};
    int64_t seed = 0;
    const tool_flag flags[] = {
        {"input", "BATCH...", "one step per batch file, in order", .list = &files.inputs},
        {"weights", "FILE...", "start from these weights, checkpoints or changes, in order",
         .list = &files.weight_paths},
        {"weights-only", .help = "ignore the optimizer state in --weights",
         .on = &files.weights_only},
        {"warm-start", .help = "start what --weights lack from the seed", .on = &files.warm_start},
        {"no-verify", .help = "skip the checksums of --weights", .on = &files.no_verify},
        {"seed", "N", "of the first weights (default 0)", .number = &seed, .min = INT64_MIN,
         .max = INT64_MAX},
        {"accumulate", "N", "training inputs to an update (default 1)",
         .number = &controls.accumulate, .min = 1, .max = INT32_MAX},
        {"max-grad-norm", "X", "clip each update's gradients to this 2-norm",
         .positive = &controls.max_grad_norm},
        {"output-dtype", "T", "of the tables' outputs: fp32 (the default), fp16 or bf16",
         .dtype = &controls.output_dtype},
        {"output", "FILE", "write the last step's results", .text = &files.output},
        {"save", "FILE", "write a checkpoint after the last step", .text = &files.save},
        {"save-changes", "FILE", "write only the rows that changed, to follow the --weights",
         .text = &files.save_changes},
        {0}};
    const tool_command command = {
        .name = "shardplan-run",
        .usage = "PLAN --input BATCH... [--weights FILE...] [--output FILE] [--save FILE]",
        .summary = "Runs a plan on safetensors files, under mpirun or alone as one rank.\n"
                   "A batch with gradients is a training step.",
        .flags = flags,
        .min_operands = 1,
        .max_operands = 1};
    tool_job job;
    int status = job_start(&job, &command, argc, argv);
    if (status == TOOL_CONTINUE && compare_requests(&job, &files, &controls, seed)) {
        status = check_usage(&job.command, &files);
        if (status == TOOL_CONTINUE)
            run(&job, &files, &controls, seed);
    }
    files_close(&files);
    return job_finish(&job, status);
}
