/* Dynamic tables show their rows only to steps, so small steps create and read them. */
#include "tools/bench/batch.h"

#include <stdlib.h>

typedef enum { READ, CREATE, CREATE_AND_UPDATE } purpose;

/* A step on one feature, with one id per bag. `rows` is NULL, or receives the output. */
static bool run_alone(const bench_batch *batch, size_t feature, purpose why, const int64_t *ids,
                      int64_t count, float *rows)
{
    tool_job *job = batch->job;
    shardplan_error **error = &job->error;
    const size_t features = batch->feature_count, id_bytes = (size_t)count * sizeof *ids;
    const size_t bytes = (size_t)(count * batch->features[feature].table.embedding_dim) * 4;
    shardplan_input *inputs = job_alloc(job, features, sizeof *inputs);
    shardplan_matrix *matrices = job_alloc(job, features, sizeof *matrices);
    shardplan_step *step = NULL;
    void *memory = NULL;
    if (inputs && matrices &&
        !shardplan_runtime_alloc(job->runtime, id_bytes + bytes + 1, &memory, error) &&
        !shardplan_runtime_upload(job->runtime, memory, ids, id_bytes, error)) {
        for (size_t f = 0; f < features; f++)
            inputs[f] = (shardplan_input){.ids = memory, .id_count = count, .absent = f != feature};
        matrices[feature].data = (char *)memory + id_bytes;
    }
    const shardplan_inputs bags = {sizeof bags, count, inputs, features, sizeof *inputs, 0};
    const shardplan_matrices both = {sizeof both, matrices, features, sizeof *matrices};
    const shardplan_call call = {
        .size = sizeof call, .training = why != READ, .has_gradient_scale = true};
    if (job_agree(job) && matrices && !shardplan_step_create(job->runtime, &step, error) &&
        !shardplan_route(step, &bags, &call, error) &&
        !shardplan_forward(step, &both, &call, error) &&
        (why != CREATE_AND_UPDATE || !shardplan_backward(step, &both, &call, error)) && rows)
        shardplan_runtime_download(job->runtime, rows, matrices[feature].data, bytes, error);
    shardplan_step_destroy(step);
    shardplan_runtime_free(job->runtime, memory);
    free(inputs);
    free(matrices);
    return job_agree(job);
}

bool bench_read_rows(const bench_batch *batch, size_t feature, const int64_t *ids, int64_t count,
                     float *rows)
{
    return run_alone(batch, feature, READ, ids, count, rows);
}

static bool gets_rows(const bench_feature *feature)
{
    return feature->table.ids == SHARDPLAN_IDS_DYNAMIC && feature->table.optimizer;
}

/* Updates give the rows different ages, as training would, but are too few to expire any. */
static bool create_fixed_ids(const bench_batch *batch, size_t f)
{
    tool_job *job = batch->job;
    const bench_feature *feature = &batch->features[f];
    const int64_t rows = feature->table.num_embeddings, life = feature->table.expire_after;
    const int64_t steps = (rows - 1) / ((int64_t)BENCH_IDS_AT_ONCE * job->size) + 1;
    const int64_t period = life > 0 ? 2 * steps / life + 1 : 1;
    int64_t ids[BENCH_IDS_AT_ONCE], next = job->rank;
    bool ok = true;
    for (int64_t step = 1; ok && step <= steps; step++) {
        int64_t count = 0;
        for (; count < BENCH_IDS_AT_ONCE && next < rows; next += job->size)
            ids[count++] = bench_fixed_id(feature, bench_scatter(feature, next));
        ok = run_alone(batch, f, step % period ? CREATE : CREATE_AND_UPDATE, ids, count, NULL);
        job_progress(job, "creating rows", step, steps);
    }
    return ok;
}

static bool create_loaded_ids(const bench_batch *batch, size_t f)
{
    tool_job *job = batch->job;
    const bench_bags *own = &batch->bags[f];
    int64_t *counts = job_all_gather(job, &own->ids, sizeof *counts), most = 0, done = 0;
    bool ok = counts != NULL;
    for (int rank = 0; ok && rank < job->size; rank++)
        most = counts[rank] > most ? counts[rank] : most;
    for (; ok && most > 0; most -= BENCH_IDS_AT_ONCE) {
        const int64_t left = own->ids - done;
        const int64_t count = left < BENCH_IDS_AT_ONCE ? left : BENCH_IDS_AT_ONCE;
        ok = run_alone(batch, f, most > BENCH_IDS_AT_ONCE ? CREATE : CREATE_AND_UPDATE,
                       (const int64_t *)batch->ids.host + own->first_id + done, count, NULL);
        done += count;
    }
    free(counts);
    return ok;
}

bool bench_create_rows(bench_batch *batch)
{
    tool_job *job = batch->job;
    const bench_settings *settings = batch->settings;
    const size_t files = settings->inputs.count;
    bool ok = true, any = false;
    for (size_t f = 0; ok && f < batch->feature_count; f++) {
        const bench_feature *feature = &batch->features[f];
        if (feature->table.ids != SHARDPLAN_IDS_DYNAMIC ||
            (f > 0 && feature->table_index == feature[-1].table_index))
            continue;
        any |= gets_rows(feature);
        if (!gets_rows(feature) && job->rank == 0)
            (void)fprintf(stderr,
                          "%s: warning: dynamic table \"%s\" has no optimizer, so it stays empty "
                          "and reads as zeros\n",
                          job->command.name, feature->table.name);
        ok = files > 0 || !gets_rows(feature) || create_fixed_ids(batch, f);
    }
    for (int file = 0; ok && any && (size_t)file < files && file < settings->steps; file++) {
        bench_batch_load(batch, file);
        ok = job_agree(job);
        for (size_t f = 0; ok && f < batch->feature_count; f++)
            ok = !gets_rows(&batch->features[f]) || create_loaded_ids(batch, f);
        if (!ok)
            job->subject = bench_input_path(settings, file);
    }
    return ok;
}
