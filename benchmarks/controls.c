/* Times a deferred backward with its update, and with clipping too, against a plain backward. The
 * three take turns, each on a batch of its own.
 *
 *     build/benchmarks/controls benchmarks/plans/dlrm.json
 */
#include "tools/bench/batch.h"

#include <stdio.h>

enum { PLAIN, DEFERRED, CLIPPED, WAYS };
enum { WARM_UP_ROUNDS = 2, ROUNDS = 31 };

static double time_backward(bench_batch *batch, shardplan_step *step, int way)
{
    tool_job *job = batch->job;
    const shardplan_call call = {.size = sizeof call,
                                 .training = true,
                                 .deferred = way != PLAIN,
                                 .max_grad_norm = way == CLIPPED};
    int64_t first;
    bench_batch_load(batch, batch->number + 1);
    if (!job_agree(job) || shardplan_route(step, &batch->inputs, &call, &job->error) ||
        shardplan_forward(step, &batch->outputs, &call, &job->error) ||
        /* A copy follows all work on the default stream. */
        shardplan_runtime_download(job->runtime, &first, batch->offsets.device, sizeof first,
                                   &job->error))
        return 0;
    const double start = job_now();
    if (shardplan_backward(step, &batch->gradients, &call, &job->error) ||
        (call.deferred && shardplan_runtime_update(job->runtime, &call, &job->error)) ||
        shardplan_runtime_download(job->runtime, &first, batch->offsets.device, sizeof first,
                                   &job->error))
        return 0;
    return job_now() - start;
}

static void compare(bench_batch *batch, shardplan_step *step)
{
    static const char *const names[WAYS] = {"plain", "deferred, and update", "the same, clipped"};
    static const double targets[WAYS] = {1, 1.15, 1.5};
    tool_job *job = batch->job;
    double seconds[WAYS][WARM_UP_ROUNDS + ROUNDS], medians[WAYS];
    for (int round = 0; round < WARM_UP_ROUNDS + ROUNDS; round++) {
        for (int way = 0; way < WAYS; way++)
            seconds[way][round] = time_backward(batch, step, way);
    }
    for (int way = 0; way < WAYS && !job->error && job->rank == 0; way++) {
        medians[way] = bench_time_of(seconds[way] + WARM_UP_ROUNDS, ROUNDS).median;
        const double ratio = medians[way] / medians[PLAIN];
        printf("%-22s %8.2f ms  %4.2fx (at most %.2fx)\n", names[way], medians[way], ratio,
               targets[way]);
    }
    for (int way = 0; way < WAYS && !job->error && job->rank == 0; way++) {
        if (medians[way] > targets[way] * medians[PLAIN])
            job_fail(job, "missed the target for \"%s\"", names[way]);
    }
}

int main(int argc, char **argv)
{
    const tool_command command = {.name = "controls",
                                  .usage = "PLAN",
                                  .summary = "Times deferred updates against a plain backward.",
                                  .flags = (const tool_flag[]){{0}},
                                  .min_operands = 1,
                                  .max_operands = 1};
    tool_job job;
    bench_batch batch = {.job = &job, .settings = &(bench_settings){.train = true}};
    shardplan_step *step = NULL;
    const int status = job_start(&job, &command, argc, argv);
    if (status == TOOL_CONTINUE && job_load_plan(&job) &&
        job_create_runtime(&job, (shardplan_options){0})) {
        const bool created = bench_batch_create(&batch);
        if (job_agree(&job) && created &&
            shardplan_step_create(job.runtime, &step, &job.error) == SHARDPLAN_OK)
            compare(&batch, step);
        shardplan_step_destroy(step);
        bench_batch_destroy(&batch);
    }
    return job_finish(&job, status);
}
