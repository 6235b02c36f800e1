#include "tools/bench/bench.h"

#include <inttypes.h>
#include <string.h>

static bool read_ids(const char *ids, double *zipf)
{
    static const char prefix[] = "zipf:";
    return strcmp(ids, "uniform") == 0 ||
           (strncmp(ids, prefix, strlen(prefix)) == 0 &&
            tool_parse_real(ids + strlen(prefix), zipf) && *zipf >= 0 && *zipf <= 20);
}

static void measure(tool_job *job, const bench_settings *settings, bool json)
{
    bench_result result;
    if (!job_load_plan(job) || !bench_run(job, settings, &result))
        return;
    if (job->rank == 0 && !json)
        bench_print_table(job->plan, settings, &result);
    else if (job->rank == 0 && !bench_print_json(job->plan, settings, &result))
        job_fail(job, "cannot print the results");
    if (result.wrong > 0)
        job_fail(job, "%" PRId64 " of %" PRId64 " sampled outputs differ from the scalar reference",
                 result.wrong, result.checked);
}

int main(int argc, char **argv)
{
    bench_settings settings = {.bare_gather = true};
    const char *ids = "uniform";
    int64_t max_rows = 0, threads = 0, steps = 20, seed = 0;
    bool json = false, calibrate = false;
    const tool_flag flags[] = {
        {"train", .help = "also time the backward and the update", .on = &settings.train},
        {"ids", "KIND", "uniform (the default), or zipf:S with exponent S", .text = &ids},
        {"max-rows", "N", "shrink every table to at most N rows", .number = &max_rows, .min = 1,
         .max = INT64_MAX},
        {"threads", "N", "threads per rank", .number = &threads, .min = 1, .max = 4096},
        {"steps", "N", "steps to time (default 20)", .number = &steps, .min = 1, .max = 1000000},
        {"seed", "N", "of the weights and the ids (default 0)", .number = &seed, .max = INT64_MAX},
        {"json", .help = "print one JSON object", .on = &json},
        {"calibrate", .help = "time plans of its own instead of PLAN, and print a hardware profile",
         .on = &calibrate},
        {0}};
    const tool_command command = {.name = "shardplan-bench",
                                  .usage = "PLAN [OPTION]... | --calibrate [OPTION]...",
                                  .summary = "Times a plan on generated batches, under mpirun or "
                                             "alone.",
                                  .flags = flags,
                                  .max_operands = 1};
    tool_job job;
    int status = job_start(&job, &command, argc, argv);
    const bool has_ids = read_ids(ids, &settings.zipf);
    job.arguments.max_rows = max_rows;
    settings.steps = (int)steps;
    settings.options = (shardplan_options){.seed = (uint64_t)seed, .threads = (int)threads};
    const job_setting shared[] = {
        {"a PLAN", JOB_SWITCH, .whole = job.arguments.operand_count > 0},
        {"--calibrate", JOB_SWITCH, .whole = calibrate},
        {"--train", JOB_SWITCH, .whole = settings.train},
        {"a valid --ids", JOB_SWITCH, .whole = has_ids},
        {"the exponent of --ids (0 is uniform)", JOB_REAL, .real = has_ids ? settings.zipf : 0},
        {"--max-rows", JOB_WHOLE, .whole = max_rows},
        {"--steps", JOB_WHOLE, .whole = steps},
        {"--seed", JOB_WHOLE, .whole = seed}};
    if (status == TOOL_CONTINUE && job_compare(&job, shared, sizeof shared / sizeof *shared)) {
        if (job.arguments.operand_count != (calibrate ? 0 : 1))
            status = tool_wrong_usage(&job.command, "give either a PLAN or --calibrate");
        else if (!has_ids)
            status = tool_wrong_usage(
                &job.command, "--ids is \"%s\"; allowed: uniform, or zipf:S with S from 0 to 20",
                ids);
        else if (calibrate)
            bench_calibrate(&job, settings);
        else
            measure(&job, &settings, json);
    }
    return job_finish(&job, status);
}
