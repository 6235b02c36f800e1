#include "tools/bench/batch.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { WARM_UP_STEPS = 3, MOST_EXTRA_STEPS = 9 };

/* What a rank measures in one step: the series that medians are taken of. */
enum { FORWARD, STEP, GATHER, FIRST_STAGE, SERIES = FIRST_STAGE + BENCH_MAX_STAGES };

typedef struct {
    double busy_seconds;
    int64_t memory_bytes, resident_bytes;
    int64_t sent_bytes[BENCH_MAX_STAGES], sent_off_host_bytes[BENCH_MAX_STAGES];
} rank_totals;

typedef struct {
    tool_job *job;
    const bench_settings *settings;
    bench_result *result;
    bench_batch batch;
    shardplan_step *step;
    int extra_steps;         /* timed by stage, which costs time itself, and for the bare gather */
    double *seconds;         /* [SERIES][steps] */
    double layer_seconds[2]; /* of the last step: forward, backward */
    rank_totals totals;
} trial;

static double *series(const trial *t, size_t which)
{
    return t->seconds + which * (size_t)t->settings->steps;
}

/* A copy follows all work on the default stream. */
static bool await_device(const bench_batch *batch)
{
    int64_t first;
    return batch->on_host ||
           shardplan_runtime_download(batch->job->runtime, &first, batch->offsets, sizeof first,
                                      &batch->job->error) == SHARDPLAN_OK;
}

typedef enum { WHOLE, BY_STAGE, VERIFIED } step_kind;

static bool run_layers(trial *t, const shardplan_call *call, bool backward)
{
    bench_batch *batch = &t->batch;
    if (!batch->dense)
        return true;
    const double start = job_now();
    const shardplan_status status =
        backward
            ? shardplan_dense_backward(batch->dense, &batch->sample_gradients, call, &t->job->error)
            : shardplan_dense_forward(batch->dense, &batch->samples, call, &t->job->error);
    const bool ok = status == SHARDPLAN_OK && (!call->timing || await_device(batch));
    t->layer_seconds[backward] = job_now() - start;
    return ok;
}

static bool run_step(trial *t, step_kind kind, double seconds[2])
{
    bench_batch *batch = &t->batch;
    shardplan_error **error = &t->job->error;
    const bool has_tables = batch->feature_count > 0;
    const shardplan_call call = {
        .size = sizeof call, .training = t->settings->train, .timing = kind == BY_STAGE};
    bench_batch_advance(batch);
    bool ok = job_agree(t->job); /* all start together */
    const double start = job_now();
    if (has_tables)
        ok = ok && shardplan_route(t->step, &batch->inputs, &call, error) == SHARDPLAN_OK &&
             shardplan_forward(t->step, &batch->outputs, &call, error) == SHARDPLAN_OK;
    ok = ok && run_layers(t, &call, false) && await_device(batch);
    seconds[FORWARD] = job_now() - start;
    if (kind == VERIFIED)
        ok = ok && bench_verify(batch, t->result);
    if (call.training)
        ok = ok && run_layers(t, &call, true) &&
             (!has_tables ||
              shardplan_backward(t->step, &batch->gradients, &call, error) == SHARDPLAN_OK) &&
             await_device(batch);
    seconds[STEP] = job_now() - start;
    return ok;
}

/* The step's stages, and then the layers' two. */
static bool find_stage(const trial *t, size_t index, shardplan_stage *stage)
{
    const size_t count = shardplan_step_stage_count(t->step);
    if (index < count)
        return shardplan_step_stage(t->step, index, stage) == SHARDPLAN_OK;
    const bool backward = index > count;
    *stage = (shardplan_stage){.name = backward ? "dense_backward" : "dense_forward",
                               .seconds = t->layer_seconds[backward],
                               .backward = backward};
    return t->batch.dense && index < count + 2;
}

static void record_stages(trial *t, int step)
{
    shardplan_stage stage = {.size = sizeof stage};
    size_t s = 0;
    for (; s < BENCH_MAX_STAGES && find_stage(t, s, &stage); s++) {
        t->result->stages[s] = (bench_stage){.name = stage.name, .backward = stage.backward};
        series(t, FIRST_STAGE + s)[step] = stage.seconds;
        t->totals.sent_bytes[s] += stage.sent_bytes;
        t->totals.sent_off_host_bytes[s] += stage.sent_off_host_bytes;
        if (!strstr(stage.name, "exchange") && !strstr(stage.name, "all_reduce"))
            t->totals.busy_seconds += stage.seconds;
    }
    t->result->stage_count = s;
}

static bool run_steps(trial *t)
{
    const bench_settings *settings = t->settings;
    double seconds[2];
    bool ok = run_step(t, VERIFIED, seconds);
    for (int i = 0; ok && i < WARM_UP_STEPS; i++)
        ok = run_step(t, WHOLE, seconds);
    const int64_t first_timed = t->batch.number + 1;
    for (int i = 0; ok && i < settings->steps; i++) {
        ok = run_step(t, WHOLE, seconds);
        series(t, FORWARD)[i] = seconds[FORWARD];
        series(t, STEP)[i] = seconds[STEP];
        job_progress(t->job, "timing steps", i + 1, settings->steps);
    }
    for (int i = 0; ok && i < t->extra_steps; i++) {
        ok = run_step(t, BY_STAGE, seconds);
        record_stages(t, i);
    }
    ok = ok && run_step(t, VERIFIED, seconds);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    t->totals.resident_bytes = (int64_t)usage.ru_maxrss * 1024;
    const bool gathers = settings->bare_gather && t->batch.on_host && t->batch.id_count > 0;
    /* The first timed batches again: their rows have had the longest to leave the cache. */
    for (int i = 0; ok && gathers && i < t->extra_steps; i++)
        ok = bench_bare_gather(&t->batch, first_timed + i, t->result->threads,
                               &series(t, GATHER)[i]);
    return ok;
}

static bool summarize(trial *t, size_t which, bench_time *out)
{
    const size_t count = (size_t)(which <= STEP ? t->settings->steps : t->extra_steps);
    double *slowest = series(t, which);
    double *all = job_all_gather(t->job, slowest, count * sizeof *all);
    if (!all)
        return false;
    for (size_t i = 0; i < count * (size_t)t->job->size; i++)
        slowest[i % count] = fmax(slowest[i % count], all[i]);
    free(all);
    *out = bench_time_of(slowest, count);
    return true;
}

static void add_up_ranks(const trial *t)
{
    rank_totals *all = job_all_gather(t->job, &t->totals, sizeof *all);
    bench_result *result = t->result;
    for (int rank = 0; all && rank < t->job->size; rank++) {
        const rank_totals *totals = &all[rank];
        if (totals->busy_seconds > all[result->slowest_rank].busy_seconds)
            result->slowest_rank = rank;
        if (totals->memory_bytes > result->memory_bytes)
            result->memory_bytes = totals->memory_bytes;
        if (totals->resident_bytes > result->resident_bytes)
            result->resident_bytes = totals->resident_bytes;
        for (size_t s = 0; s < result->stage_count; s++) {
            result->stages[s].sent_bytes += totals->sent_bytes[s] / t->extra_steps;
            result->stages[s].sent_off_host_bytes +=
                totals->sent_off_host_bytes[s] / t->extra_steps;
        }
    }
    free(all);
    for (size_t f = 0; f < t->batch.feature_count; f++) {
        const bench_feature *feature = &t->batch.features[f];
        const int64_t ids = bench_bag_start(feature, t->batch.bags) * t->job->size;
        result->lookups += ids;
        result->row_bytes +=
            ids * bench_row_bytes(feature->table.dtype, feature->table.embedding_dim);
    }
}

static bool gather_results(trial *t)
{
    bench_result *result = t->result;
    shardplan_runtime_info info = {.size = sizeof info};
    (void)shardplan_runtime_describe(t->job->runtime, &info);
    t->totals.memory_bytes = info.peak_memory_bytes;
    add_up_ranks(t);
    bool ok = summarize(t, FORWARD, &result->forward) && summarize(t, STEP, &result->step) &&
              summarize(t, GATHER, &result->gather);
    for (size_t s = 0; ok && s < result->stage_count; s++) {
        bench_time time = {0};
        ok = summarize(t, FIRST_STAGE + s, &time);
        result->stages[s].ms = time.median;
    }
    return ok;
}

static bool set_up(trial *t)
{
    tool_job *job = t->job;
    shardplan_runtime_info info = {.size = sizeof info};
    (void)shardplan_runtime_describe(job->runtime, &info);
    t->result->threads = info.threads;
    (void)snprintf(t->result->kernels, sizeof t->result->kernels, "%s", info.kernels);
    (void)snprintf(t->result->transport, sizeof t->result->transport, "%s", info.transport);

    const size_t steps = (size_t)t->settings->steps;
    t->extra_steps = steps < MOST_EXTRA_STEPS ? (int)steps : MOST_EXTRA_STEPS;
    t->seconds = job_alloc(job, SERIES * steps, sizeof(double));
    const bool created = job_agree(job) && bench_batch_create(&t->batch, t->settings);
    return job_agree(job) && created &&
           shardplan_step_create(job->runtime, &t->step, &job->error) == SHARDPLAN_OK;
}

bool bench_run(tool_job *job, const bench_settings *settings, bench_result *out)
{
    *out = (bench_result){0};
    trial t = {.job = job, .settings = settings, .result = out, .batch = {.job = job}};
    const bool ok = job_create_runtime(job, settings->options) && set_up(&t) && run_steps(&t) &&
                    gather_results(&t);
    free(t.seconds);
    shardplan_step_destroy(t.step);
    bench_batch_destroy(&t.batch);
    shardplan_runtime_destroy(job->runtime);
    job->runtime = NULL;
    return ok;
}
