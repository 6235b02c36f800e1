/* Times plans that strain different parts of the machine, and fits a profile to them. */
#include "tools/bench/bench.h"
#include "tools/plan_file.h"

#include <shardplan/explain.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A plan of like tables, which loads every rank the same. */
typedef struct {
    shardplan_sharding sharding;
    int64_t table_bytes, width;
    double pooling_factor;
    int64_t tables, batch_size;
} probe;

enum { VAST = 512 << 20, LARGE = 64 << 20, SMALL = 256 << 10 };
/* A GPU needs larger tables to pass its cache, and larger batches to be busy. */
enum { CUDA_SCALE = 4 };

/* Counts and sizes are per rank. */
static const probe probes[] = {
    {SHARDPLAN_TABLE_WISE, VAST, 16, 1, 2, 16384},
    {SHARDPLAN_TABLE_WISE, VAST, 64, 8, 1, 8192},
    {SHARDPLAN_TABLE_WISE, LARGE, 128, 1, 8, 4096},
    {SHARDPLAN_TABLE_WISE, LARGE, 128, 16, 8, 2048},
    {SHARDPLAN_TABLE_WISE, LARGE, 128, 1, 4, 256},
    {SHARDPLAN_TABLE_WISE, LARGE, 32, 2, 4, 1024},
    {SHARDPLAN_TABLE_WISE, LARGE, 16, 1, 8, 4096},
    {SHARDPLAN_TABLE_WISE, LARGE, 16, 16, 8, 2048},
    {SHARDPLAN_TABLE_WISE, LARGE, 64, 40, 4, 2048},
    {SHARDPLAN_TABLE_WISE, SMALL, 128, 8, 8, 2048},
    {SHARDPLAN_TABLE_WISE, SMALL, 16, 1, 12, 4096},
    {SHARDPLAN_TABLE_WISE, SMALL, 16, 16, 8, 2048},
    {SHARDPLAN_TABLE_WISE, SMALL, 16, 1, 1, 8},
    {SHARDPLAN_TABLE_WISE, SMALL, 16, 1, 32, 8},
    {SHARDPLAN_ROW_WISE, LARGE, 16, 1, 8, 4096},
    {SHARDPLAN_ROW_WISE, LARGE, 128, 1, 8, 4096},
    {SHARDPLAN_ROW_WISE, LARGE, 64, 32, 4, 2048},
    {SHARDPLAN_ROW_WISE, LARGE, 32, 1, 4, 2048},
    {SHARDPLAN_COLUMN_WISE, LARGE, 16, 1, 8, 4096},
    {SHARDPLAN_COLUMN_WISE, LARGE, 128, 4, 4, 2048},
    {SHARDPLAN_DATA_PARALLEL, SMALL, 16, 1, 8, 4096},
    {SHARDPLAN_DATA_PARALLEL, SMALL, 128, 4, 8, 2048},
};
enum { PROBE_COUNT = sizeof probes / sizeof probes[0] };

static void add_table(shardplan_builder *builder, const probe *shape, int64_t scale, int64_t index,
                      int ranks)
{
    char name[24];
    (void)snprintf(name, sizeof name, "t%" PRId64, index);
    const shardplan_table table = {.size = sizeof table,
                                   .name = name,
                                   .num_embeddings =
                                       scale * shape->table_bytes / (4 * shape->width),
                                   .embedding_dim = shape->width,
                                   .pooling_factor = shape->pooling_factor};
    shardplan_builder_add_table(builder, &table);
    if (shape->sharding == SHARDPLAN_TABLE_WISE)
        shardplan_table_wise(builder, name, (int)(index % ranks));
    else if (shape->sharding == SHARDPLAN_ROW_WISE)
        shardplan_row_wise(builder, name, 0, NULL, NULL);
    else if (shape->sharding == SHARDPLAN_COLUMN_WISE)
        shardplan_column_wise(builder, name, 0, NULL, NULL);
    else
        shardplan_data_parallel(builder, name);
}

static void build_plan(tool_job *job, const probe *shape, shardplan_plan **out)
{
    const tool_arguments *given = &job->arguments;
    const shardplan_topology topology = {
        .size = sizeof topology,
        .world_size = given->world_size > 0 ? (int)given->world_size : job->size};
    const shardplan_optimizer optimizer = {.size = sizeof optimizer, .type = SHARDPLAN_SGD};
    const int64_t scale = given->device == SHARDPLAN_CUDA ? CUDA_SCALE : 1;
    const int64_t tables =
        shape->tables * (shape->sharding == SHARDPLAN_DATA_PARALLEL ? 1 : job->size);
    /* With more ranks each brings fewer bags, so that a rank's work stays the same. */
    const int64_t batch_size = 2 * scale * shape->batch_size / job->size;
    shardplan_builder *builder;
    if (shardplan_builder_create(&builder, &job->error) != SHARDPLAN_OK)
        return;
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_set_batch_size(builder, batch_size > 0 ? batch_size : 1);
    shardplan_builder_set_optimizer(builder, &optimizer);
    for (int64_t t = 0; t < tables; t++)
        add_table(builder, shape, scale, t, topology.world_size);
    tool_override(given, builder);
    if (shardplan_construct_plan(builder, out, &job->error) == SHARDPLAN_DOES_NOT_FIT)
        job_fail(job, "the plans of --calibrate pass --memory-per-rank; --max-rows and "
                      "--batch-size shrink them");
    shardplan_builder_destroy(builder);
}

/* Each stage is the slowest rank's, waits included, so together they pass the step. They are scaled
 * to add up to it. */
static size_t list_timings(const shardplan_plan *plan, const bench_result *result,
                           shardplan_timing *timings)
{
    double sum = 0;
    for (size_t s = 0; s < result->stage_count; s++)
        sum += result->stages[s].ms;
    for (size_t s = 0; s < result->stage_count; s++)
        timings[s] = (shardplan_timing){plan, result->stages[s].name,
                                        result->stages[s].ms / sum * result->step.median / 1e3};
    return result->stage_count;
}

void bench_calibrate(tool_job *job, bench_settings settings)
{
    shardplan_plan *plans[PROBE_COUNT] = {0};
    shardplan_timing timings[PROBE_COUNT * BENCH_MAX_STAGES];
    size_t count = 0;
    settings.train = true;
    settings.bare_gather = false;
    bool ok = true;
    for (size_t i = 0; ok && i < PROBE_COUNT; i++) {
        bench_result result;
        build_plan(job, &probes[i], &plans[i]);
        job->plan = plans[i];
        ok = job_agree(job) && bench_run(job, &settings, &result);
        if (ok && result.wrong > 0)
            ok = job_fail(job, "sampled outputs differ from the scalar reference");
        if (ok)
            count += list_timings(plans[i], &result, &timings[count]);
    }
    job->plan = NULL;
    char *profile = NULL;
    if (ok && job->rank == 0)
        shardplan_fit_hardware(timings, count, sizeof *timings, &profile, &job->error);
    tool_print_result(profile);
    for (size_t i = 0; i < PROBE_COUNT; i++)
        shardplan_plan_destroy(plans[i]);
}
