/* One rank's batch, laid out as TorchRec's: one array of 64-bit ids and one of offsets for all
 * features, and one matrix for all pooled outputs. */
#ifndef SP_TOOLS_BENCH_BATCH_H
#define SP_TOOLS_BENCH_BATCH_H

#include "tools/bench/bench.h"
#include "tools/bench/ids.h"

#include <shardplan/dense.h>

/* This rank's bags of one feature. */
typedef struct {
    int64_t count, ids;
    bool weighted;
    int64_t first_in_file, first_id_in_file; /* for messages */
    int64_t first, first_id;                 /* in the batch's arrays */
} bench_bags;

/* It only grows. On the CPU, `host` is `device`. */
typedef struct {
    void *device, *host;
    size_t bytes;
} bench_array;

typedef struct {
    tool_job *job;
    const bench_settings *settings;
    bool on_host;
    bool tables_train, layers_train;
    int64_t number; /* of the batch that it holds now */
    size_t feature_count;
    bench_feature *features;
    bench_bags *bags; /* by feature */
    int64_t bag_count, id_count, most_bags;

    shardplan_inputs inputs;
    shardplan_matrices outputs, gradients;

    /* Where the plan has dense layers. They take generated samples, not the tables' outputs. */
    shardplan_dense *dense;
    shardplan_dense_batch samples, sample_gradients;

    shardplan_input *input_list;
    shardplan_matrix *matrix_list; /* outputs, then gradients */
    bench_array ids, offsets, weights;
    /* On the device alone. */
    bench_array output, gradient, weights_grad, dense_inputs[2], dense_outputs[2];
} bench_batch;

/* Set `job` and `settings` first. Collective. Release it with bench_batch_destroy(), also after a
 * failure. */
bool bench_batch_create(bench_batch *batch);
void bench_batch_destroy(bench_batch *batch);

/* Makes room for batch->bags, and for so many dense samples over all ranks. The caller then fills
 * the host's offsets, ids and weights, and uploads them. */
bool bench_batch_lay_out(bench_batch *batch, int64_t samples);
bool bench_batch_upload(bench_batch *batch);

/* source.c: replaces the batch with another, generated or from a file. Files repeat every
 * settings->steps numbers. Collective; a failure may be this rank's alone. */
void bench_batch_load(bench_batch *batch, int64_t number);

/* dynamic.c: gives a row to each id that a dynamic table will be asked for. Collective. */
bool bench_create_rows(bench_batch *batch);
/* Looks up each id alone, into host memory. Collective. Up to BENCH_IDS_AT_ONCE ids take little
 * memory beside a real step's. */
bool bench_read_rows(const bench_batch *batch, size_t feature, const int64_t *ids, int64_t count,
                     float *rows);
enum { BENCH_IDS_AT_ONCE = 4096 };

/* verify.c: holds sampled outputs of the last forward against the shards' rows. Collective. */
bool bench_verify(const bench_batch *batch, bench_result *result);
int64_t bench_row_bytes(shardplan_dtype dtype, int64_t width);

/* gather.c: adds the time of a bare read, or update, of the rows that this rank pools for the
 * batch. Collective. */
bool bench_bare_pass(const bench_batch *batch, bool updates, int threads, double *seconds);

#endif
