/* One rank's batch, laid out as TorchRec's: one array of 64-bit ids and one of offsets for all
 * features, and one matrix for all pooled outputs. */
#ifndef SP_TOOLS_BENCH_BATCH_H
#define SP_TOOLS_BENCH_BATCH_H

#include "tools/bench/bench.h"
#include "tools/bench/ids.h"

#include <shardplan/dense.h>

typedef struct {
    tool_job *job;
    bool on_host;
    int64_t bags, id_count, number; /* number: of the batch that it holds now */
    size_t feature_count;
    bench_feature *features;

    shardplan_inputs inputs;
    shardplan_matrices outputs, gradients;

    /* Where the plan has dense layers. They take generated samples, not the tables' outputs. */
    shardplan_dense *dense;
    shardplan_dense_batch samples, sample_gradients;

    shardplan_input *input_list;
    shardplan_matrix *matrix_list; /* outputs, then gradients */
    int64_t *host_ids;
    void *ids, *offsets; /* on the device, as are the next two */
    float *output, *gradient;
} bench_batch;

/* Collective. Release it with bench_batch_destroy(), also after a failure. */
bool bench_batch_create(bench_batch *batch, const bench_settings *settings);
void bench_batch_destroy(bench_batch *batch);

/* Replaces the ids with those of the next batch. */
void bench_batch_advance(bench_batch *batch);

/* verify.c: holds sampled outputs of the last forward against the shards' rows. Collective. */
bool bench_verify(const bench_batch *batch, bench_result *result);
int64_t bench_row_bytes(shardplan_dtype dtype, int64_t width);

/* gather.c: times a bare read of the rows that this rank pools for batch `number`. Collective. */
bool bench_bare_gather(const bench_batch *batch, int64_t number, int threads, double *seconds);

/* Whether the rank `asker` has its bags of a table pooled by this rank's shards of it. */
static inline bool bench_serves(const bench_batch *batch, const bench_feature *feature, int asker)
{
    return !feature->replicated || asker == batch->job->rank;
}

#endif
