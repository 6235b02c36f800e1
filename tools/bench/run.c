#include "tools/bench/batch.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { WARM_UP_STEPS = 3, MOST_EXTRA_STEPS = 9 };

/* What a rank measures in one step: the series that medians are taken of. */
enum { FORWARD, STEP, GATHER, STEP_FLOOR, FIRST_STAGE, SERIES = FIRST_STAGE + BENCH_MAX_STAGES };

typedef struct {
    double busy_seconds;
    int64_t memory_bytes, resident_bytes, most_bags, lookups, row_bytes;
    int64_t sent_bytes[BENCH_MAX_STAGES], sent_off_host_bytes[BENCH_MAX_STAGES];
} rank_totals;

/* The parts of a step that are no stages of its tables. */
enum { DENSE_FORWARD, DENSE_BACKWARD, DEFERRED_UPDATE, OTHER_PARTS };

typedef struct {
    tool_job *job;
    const bench_settings *settings;
    bench_result *result;
    bench_batch batch;
    shardplan_step *step;
    int extra_steps; /* timed by stage, which costs time itself, and for the bare gather */
    double *seconds; /* [SERIES][steps] */
    double part_seconds[OTHER_PARTS]; /* of the last step */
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
           shardplan_runtime_download(batch->job->runtime, &first, batch->offsets.device,
                                      sizeof first, &batch->job->error) == SHARDPLAN_OK;
}

typedef enum { WHOLE, BY_STAGE, VERIFIED } step_kind;

static bool has_part(const trial *t, size_t part)
{
    if (part == DEFERRED_UPDATE)
        return t->settings->deferred;
    return part == DENSE_FORWARD ? t->batch.dense != NULL : t->batch.layers_train;
}

static bool run_part(trial *t, size_t part, shardplan_call call)
{
    bench_batch *batch = &t->batch;
    shardplan_error **error = &t->job->error;
    if (!has_part(t, part))
        return true;
    const double start = job_now();
    call.training = batch->layers_train;
    if (part == DENSE_FORWARD) {
        shardplan_dense_forward(batch->dense, &batch->samples, &call, error);
    } else if (part == DENSE_BACKWARD) {
        shardplan_dense_backward(batch->dense, &batch->sample_gradients, &call, error);
    } else {
        call.max_grad_norm = t->settings->max_grad_norm;
        shardplan_runtime_update(t->job->runtime, &call, error);
    }
    const bool ok = !*error && (!call.timing || await_device(batch));
    t->part_seconds[part] = job_now() - start;
    return ok;
}

static bool run_step(trial *t, step_kind kind, int64_t number, double seconds[2])
{
    bench_batch *batch = &t->batch;
    shardplan_error **error = &t->job->error;
    const shardplan_call call = {.size = sizeof call,
                                 .training = batch->tables_train,
                                 .timing = kind == BY_STAGE,
                                 .deferred = t->settings->deferred};
    bench_batch_load(batch, number);
    if (!job_agree(t->job)) /* all start together */
        return false;
    const double start = job_now();
    bool ok = batch->feature_count == 0 ||
              (shardplan_route(t->step, &batch->inputs, &call, error) == SHARDPLAN_OK &&
               shardplan_forward(t->step, &batch->outputs, &call, error) == SHARDPLAN_OK);
    ok = ok && run_part(t, DENSE_FORWARD, call) && await_device(batch);
    seconds[FORWARD] = job_now() - start;
    if (kind == VERIFIED)
        ok = ok && bench_verify(batch, t->result);
    if (t->settings->train)
        ok = ok && run_part(t, DENSE_BACKWARD, call) &&
             (!batch->tables_train ||
              shardplan_backward(t->step, &batch->gradients, &call, error) == SHARDPLAN_OK) &&
             run_part(t, DEFERRED_UPDATE, call) && await_device(batch);
    seconds[STEP] = job_now() - start;
    if (!ok)
        t->job->subject = bench_input_path(t->settings, number);
    return ok;
}

/* The step's stages, and then the other parts. */
static bool find_stage(const trial *t, size_t index, shardplan_stage *stage)
{
    static const char *const names[] = {"dense_forward", "dense_backward", "deferred_update"};
    size_t count = shardplan_step_stage_count(t->step);
    if (index < count)
        return shardplan_step_stage(t->step, index, stage) == SHARDPLAN_OK;
    for (size_t part = 0; part < OTHER_PARTS; part++) {
        if (has_part(t, part) && count++ == index)
            *stage = (shardplan_stage){.name = names[part],
                                       .seconds = t->part_seconds[part],
                                       .backward = part != DENSE_FORWARD};
    }
    return index < count;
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
    for (size_t f = 0; f < t->batch.feature_count; f++) {
        const shardplan_table *table = &t->batch.features[f].table;
        const int64_t ids = t->batch.bags[f].ids;
        t->totals.lookups += ids;
        t->totals.row_bytes += ids * bench_row_bytes(table->dtype, table->embedding_dim);
    }
    if (t->batch.most_bags > t->totals.most_bags)
        t->totals.most_bags = t->batch.most_bags;
}

size_t bench_count_tables(const shardplan_plan *plan, shardplan_id_kind kind)
{
    shardplan_table table = {.size = sizeof table};
    size_t count = 0;
    for (size_t i = 0; shardplan_plan_table(plan, i, &table) == SHARDPLAN_OK; i++)
        count += table.ids == kind;
    return count;
}

/* A second call leaves what has happened since the first. */
static bool count_rows(trial *t)
{
    shardplan_row_counts *rows = t->result->rows, now = {.size = sizeof now};
    for (size_t i = 0; rows && i < shardplan_plan_table_count(t->job->plan); i++) {
        if (shardplan_runtime_row_counts(t->job->runtime, i, &now, &t->job->error) != SHARDPLAN_OK)
            return false;
        rows[i].held = now.held;
        rows[i].created = now.created - rows[i].created;
        rows[i].dropped = now.dropped - rows[i].dropped;
    }
    return true;
}

static bool run_steps(trial *t)
{
    const bench_settings *settings = t->settings;
    /* The timed batches are those from 0. No other step takes a generated one again. */
    const int64_t first_by_stage = settings->steps, first_untimed = 2 * first_by_stage;
    double seconds[2] = {0};
    bool ok = bench_create_rows(&t->batch);
    for (int i = 0; ok && i <= WARM_UP_STEPS; i++)
        ok = run_step(t, i == 0 ? VERIFIED : WHOLE, first_untimed + i, seconds);
    ok = ok && count_rows(t);
    for (int i = 0; ok && i < settings->steps; i++) {
        ok = run_step(t, WHOLE, i, seconds);
        series(t, FORWARD)[i] = seconds[FORWARD];
        series(t, STEP)[i] = seconds[STEP];
        job_progress(t->job, "timing steps", i + 1, settings->steps);
    }
    ok = ok && count_rows(t);
    for (int i = 0; ok && i < t->extra_steps; i++) {
        ok = run_step(t, BY_STAGE, first_by_stage + i, seconds);
        record_stages(t, i);
    }
    ok = ok && run_step(t, VERIFIED, first_untimed + WARM_UP_STEPS + 1, seconds);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    t->totals.resident_bytes = (int64_t)usage.ru_maxrss * 1024;
    const bool gathers = settings->bare_gather && t->batch.on_host && t->batch.feature_count > 0 &&
                         bench_count_tables(t->job->plan, SHARDPLAN_IDS_DYNAMIC) == 0;
    /* The first timed batches again: their rows have had the longest to leave the cache. */
    for (int i = 0; ok && gathers && i < t->extra_steps; i++) {
        bench_batch_load(&t->batch, i);
        ok = bench_bare_pass(&t->batch, false, t->result->threads, &series(t, GATHER)[i]);
        if (ok && t->batch.tables_train) {
            series(t, STEP_FLOOR)[i] = series(t, GATHER)[i];
            ok = bench_bare_pass(&t->batch, true, t->result->threads, &series(t, STEP_FLOOR)[i]);
        }
    }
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
        if (totals->most_bags > result->most_bags)
            result->most_bags = totals->most_bags;
        result->lookups += totals->lookups / t->extra_steps;
        result->row_bytes += totals->row_bytes / t->extra_steps;
        for (size_t s = 0; s < result->stage_count; s++) {
            result->stages[s].sent_bytes += totals->sent_bytes[s] / t->extra_steps;
            result->stages[s].sent_off_host_bytes +=
                totals->sent_off_host_bytes[s] / t->extra_steps;
        }
    }
    free(all);
}

static bool gather_results(trial *t)
{
    bench_result *result = t->result;
    shardplan_runtime_info info = {.size = sizeof info};
    (void)shardplan_runtime_describe(t->job->runtime, &info);
    t->totals.memory_bytes = info.peak_memory_bytes;
    add_up_ranks(t);
    bool ok = summarize(t, FORWARD, &result->forward) && summarize(t, STEP, &result->step) &&
              summarize(t, GATHER, &result->gather) &&
              summarize(t, STEP_FLOOR, &result->step_floor);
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
    /* Files may differ in size, so what is counted must cover the timed steps. */
    const bool repeats_all = steps < MOST_EXTRA_STEPS || t->settings->inputs.count > 0;
    t->extra_steps = repeats_all ? (int)steps : MOST_EXTRA_STEPS;
    t->seconds = job_alloc(job, SERIES * steps, sizeof(double));
    if (bench_has_raw_ids(job->plan))
        t->result->rows =
            job_alloc(job, shardplan_plan_table_count(job->plan), sizeof *t->result->rows);
    const bool created = job_agree(job) && bench_batch_create(&t->batch);
    return job_agree(job) && created &&
           shardplan_step_create(job->runtime, &t->step, &job->error) == SHARDPLAN_OK;
}

bool bench_run(tool_job *job, const bench_settings *settings, bench_result *out)
{
    *out = (bench_result){0};
    trial t = {.job = job,
               .settings = settings,
               .result = out,
               .batch = {.job = job, .settings = settings}};
    const bool ok = job_create_runtime(job, settings->options) && set_up(&t) && run_steps(&t) &&
                    gather_results(&t);
    free(t.seconds);
    if (!ok)
        free(out->rows);
    shardplan_step_destroy(t.step);
    bench_batch_destroy(&t.batch);
    shardplan_runtime_destroy(job->runtime);
    job->runtime = NULL;
    return ok;
}
