#include "tools/bench/bench.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_STEPS = 20, MOST_STEPS = 1000000 };

static bool read_ids(const char *text, bench_ids *ids)
{
    static const char *const kinds[] = {[BENCH_PROFILED] = "profile",
                                        [BENCH_UNIFORM] = "uniform",
                                        [BENCH_ZIPF] = "zipf:",
                                        [BENCH_RANKED] = "ranked:"};
    for (ids->kind = BENCH_PROFILED; ids->kind <= BENCH_RANKED; ids->kind++) {
        const size_t length = strlen(kinds[ids->kind]);
        if (strncmp(text, kinds[ids->kind], length) != 0)
            continue;
        return ids->kind < BENCH_ZIPF ? text[length] == '\0'
                                      : tool_parse_real(text + length, &ids->exponent) &&
                                            ids->exponent >= 0 && ids->exponent <= 20;
    }
    return false;
}

static bool overflows(const shardplan_plan *plan)
{
    shardplan_memory memory = {.size = sizeof memory};
    for (int rank = 0; shardplan_plan_rank_memory(plan, rank, &memory) == SHARDPLAN_OK; rank++) {
        if (memory.limit_bytes > 0 && memory.total_bytes > memory.limit_bytes)
            return true;
    }
    return false;
}

/* The tables are placed at their full size, and only then shrunk. Collective. */
static bool load_shrunken_plan(tool_job *job, shardplan_plan **full)
{
    const int64_t max_rows = job->arguments.max_rows;
    job->arguments.max_rows = 0;
    job->arguments.allow_overflow = true;
    if (!job_load_plan(job))
        return false;
    *full = job->plan;
    job->plan = NULL;
    if (job->rank == 0 && overflows(*full))
        (void)fprintf(stderr,
                      "%s: warning: at full size the plan passes memory_per_rank; its auto "
                      "tables are placed as if the ranks had more\n",
                      job->command.name);
    shardplan_builder *builder;
    if (shardplan_builder_from_plan(*full, &builder, &job->error) == SHARDPLAN_OK) {
        shardplan_builder_limit_rows(builder, max_rows);
        shardplan_construct_plan(builder, &job->plan, &job->error);
    }
    shardplan_builder_destroy(builder);
    return job_agree(job);
}

static void measure(tool_job *job, const bench_settings *settings, bool json)
{
    bench_result result;
    if (settings->ids.new_share > 0 && !bench_has_raw_ids(job->plan)) {
        job_fail(job, "--new-ids needs a table with \"ids\": \"hashed\" or \"dynamic\", and the "
                      "plan has none");
        return;
    }
    if (!bench_check_inputs(job, settings) || !bench_run(job, settings, &result))
        return;
    if (job->rank == 0)
        bench_predict(job, &result);
    if (job->rank == 0 && !json)
        bench_print_table(job->plan, settings, &result);
    else if (job->rank == 0 && !bench_print_json(job->plan, settings, &result))
        job_fail(job, "cannot print the results");
    if (result.wrong > 0)
        job_fail(job, "%" PRId64 " of %" PRId64 " sampled outputs differ from the scalar reference",
                 result.wrong, result.checked);
    free(result.rows);
}

static void load_and_measure(tool_job *job, bench_settings settings, bool json)
{
    shardplan_plan *full = NULL;
    if (job->arguments.max_rows > 0 ? load_shrunken_plan(job, &full) : job_load_plan(job)) {
        settings.full_plan = full;
        measure(job, &settings, json);
    }
    shardplan_plan_destroy(full);
}

int main(int argc, char **argv)
{
    bench_settings settings = {.bare_gather = true};
    const char *ids = NULL, *new_ids = NULL;
    int64_t max_rows = 0, threads = 0, steps = 0, seed = 0;
    bool json = false, calibrate = false;
    const tool_flag flags[] = {
        {"train", .help = "also time the backward and the update", .on = &settings.train},
        {"deferred", .help = "with --train: keep the gradients, then update",
         .on = &settings.deferred},
        {"max-grad-norm", "X", "the same, and clip them to this 2-norm",
         .positive = &settings.max_grad_norm},
        {"output-dtype", "T", "of outputs and gradients: fp32 (the default), fp16 or bf16",
         .dtype = &settings.output_dtype},
        {"input", "BATCH...", "time these batch files, in turn", .list = &settings.inputs},
        {"ids", "KIND", "profile (the plan's; the default), uniform, zipf:S or ranked:S",
         .text = &ids},
        {"new-ids", "SHARE", "of raw ids, the part that has never come before (default 0)",
         .text = &new_ids},
        {"max-rows", "N", "place the tables, then shrink them to N rows", .number = &max_rows,
         .min = 1, .max = INT64_MAX},
        {"threads", "N", "threads per rank", .number = &threads, .min = 1, .max = 4096},
        {"steps", "N", "steps to time (default 20, or one per file if more)", .number = &steps,
         .min = 1, .max = MOST_STEPS},
        {"seed", "N", "of the weights and the ids (default 0)", .number = &seed, .max = INT64_MAX},
        {"json", .help = "print one JSON object", .on = &json},
        {"calibrate", .help = "time plans of its own instead of PLAN, and print a hardware profile",
         .on = &calibrate},
        {0}};
    const tool_command command = {
        .name = "shardplan-bench",
        .usage = "PLAN [OPTION]... | --calibrate [OPTION]...",
        .summary = "Times a plan on generated batches or on files, under mpirun or alone.",
        .flags = flags,
        .max_operands = 1};
    tool_job job;
    int status = job_start(&job, &command, argc, argv);
    const bool has_ids = !ids || read_ids(ids, &settings.ids);
    double *new_share = &settings.ids.new_share;
    const bool has_share =
        !new_ids || (tool_parse_real(new_ids, new_share) && *new_share >= 0 && *new_share <= 1);
    const int64_t files = (int64_t)settings.inputs.count;
    if (steps == 0)
        steps = files > DEFAULT_STEPS ? files : DEFAULT_STEPS;
    settings.deferred |= settings.max_grad_norm > 0;
    job.arguments.accumulate = settings.deferred;
    job.arguments.max_rows = max_rows;
    settings.steps = (int)steps;
    settings.options = (shardplan_options){.seed = (uint64_t)seed, .threads = (int)threads};
    const job_setting shared[] = {
        {"a PLAN", JOB_SWITCH, .whole = job.arguments.operand_count > 0},
        {"--calibrate", JOB_SWITCH, .whole = calibrate},
        {"--train", JOB_SWITCH, .whole = settings.train},
        {"--max-grad-norm (0 is none)", JOB_REAL, .real = settings.max_grad_norm},
        {"--deferred", JOB_SWITCH, .whole = settings.deferred},
        {"--output-dtype fp16", JOB_SWITCH, .whole = settings.output_dtype == SHARDPLAN_FP16},
        {"--output-dtype bf16", JOB_SWITCH, .whole = settings.output_dtype == SHARDPLAN_BF16},
        {"the number of --input files", JOB_WHOLE, .whole = files},
        {"--ids beside --input", JOB_SWITCH, .whole = ids && files > 0},
        {"a valid --ids", JOB_SWITCH, .whole = has_ids},
        {"the exponent of --ids (0 is uniform)", JOB_REAL,
         .real = has_ids ? settings.ids.exponent : 0},
        {"--ids uniform", JOB_SWITCH, .whole = settings.ids.kind == BENCH_UNIFORM},
        {"--ids ranked", JOB_SWITCH, .whole = settings.ids.kind == BENCH_RANKED},
        {"--ids zipf", JOB_SWITCH, .whole = settings.ids.kind == BENCH_ZIPF},
        {"--new-ids (-1 is invalid)", JOB_REAL, .real = has_share ? *new_share : -1},
        {"--max-rows", JOB_WHOLE, .whole = max_rows},
        {"--steps", JOB_WHOLE, .whole = steps},
        {"--seed", JOB_WHOLE, .whole = seed}};
    if (status == TOOL_CONTINUE && job_compare(&job, shared, sizeof shared / sizeof *shared)) {
        if (job.arguments.operand_count != (calibrate ? 0 : 1))
            status = tool_wrong_usage(&job.command, "give either a PLAN or --calibrate");
        else if (!has_ids)
            status = tool_wrong_usage(&job.command,
                                      "--ids is \"%s\"; allowed: profile, uniform, or zipf:S or "
                                      "ranked:S with S from 0 to 20",
                                      ids);
        else if (!has_share)
            status = tool_wrong_usage(
                &job.command, "--new-ids is \"%s\"; allowed: a number from 0 to 1", new_ids);
        else if (*new_share > 0 && (files > 0 || calibrate))
            status = tool_wrong_usage(&job.command,
                                      "--new-ids goes with neither --input nor --calibrate");
        else if (ids && files > 0)
            status = tool_wrong_usage(&job.command, "give either --ids or --input");
        else if (calibrate &&
                 (files > 0 || settings.deferred || settings.output_dtype != SHARDPLAN_FP32))
            status =
                tool_wrong_usage(&job.command, "--calibrate takes none of --input, --deferred, "
                                               "--max-grad-norm and --output-dtype");
        else if (settings.deferred && !settings.train)
            status = tool_wrong_usage(&job.command, "--deferred and --max-grad-norm need --train");
        else if (calibrate)
            bench_calibrate(&job, settings);
        else
            load_and_measure(&job, settings, json);
    }
    free((void *)settings.inputs.items);
    return job_finish(&job, status);
}
