/* Times a plan through the public API. */
#ifndef SP_TOOLS_BENCH_BENCH_H
#define SP_TOOLS_BENCH_BENCH_H

#include "tools/bench/ids.h"
#include "tools/job.h"

typedef struct {
    shardplan_options options;
    int steps;
    bench_ids ids;
    tool_list inputs;                /* batch files, in place of generated ids */
    const shardplan_plan *full_plan; /* before --max-rows; or NULL */
    shardplan_dtype output_dtype;    /* and of the gradients */
    double max_grad_norm;
    bool train, deferred;
    bool bare_gather; /* also time that, on the CPU */
} bench_settings;

/* Milliseconds of the slowest rank, over the steps. */
typedef struct {
    double median, lower_quartile, upper_quartile;
} bench_time;

/* Sorts them. */
bench_time bench_time_of(double *seconds, size_t count);

typedef struct {
    const char *name;
    double ms, predicted_ms;
    int64_t sent_bytes, sent_off_host_bytes; /* per step, over all ranks */
    bool backward;
} bench_stage;

enum { BENCH_MAX_STAGES = 32 };

/* The same on every rank. */
typedef struct {
    bench_time forward, step;                       /* step: with train */
    bench_time gather, step_floor;                  /* the same, with bare_gather */
    double predicted_forward_ms, predicted_step_ms; /* on rank 0, by bench_predict(); else 0 */
    bench_stage stages[BENCH_MAX_STAGES];
    size_t stage_count;
    int64_t lookups, row_bytes;           /* per step, over all ranks */
    int64_t most_bags;                    /* of a feature on a rank */
    int64_t checked, wrong;               /* sampled outputs */
    int64_t memory_bytes, resident_bytes; /* the most on any rank */
    /* NULL without raw ids; else by table, to free(): over the timed steps, and at their end */
    shardplan_row_counts *rows;
    int slowest_rank; /* the busiest, not counting its waits in exchanges */
    int threads;
    char kernels[32], transport[32];
} bench_result;

size_t bench_count_tables(const shardplan_plan *plan, shardplan_id_kind kind);
static inline bool bench_has_raw_ids(const shardplan_plan *plan)
{
    return bench_count_tables(plan, SHARDPLAN_IDS_ROWS) < shardplan_plan_table_count(plan);
}

/* The file of a step; NULL where batches are generated. */
const char *bench_input_path(const bench_settings *settings, int64_t number);
/* Holds each file's header against the job's plan. Collective. */
bool bench_check_inputs(tool_job *job, const bench_settings *settings);

/* Times the job's plan, on a runtime that it creates and destroys. Collective. */
bool bench_run(tool_job *job, const bench_settings *settings, bench_result *out);

/* Times plans of its own, and prints on rank 0 the hardware profile that fits them. Collective. */
void bench_calibrate(tool_job *job, bench_settings settings);

/* Adds what the cost model predicts, or else warns why it cannot. */
void bench_predict(const tool_job *job, bench_result *result);
void bench_print_table(const shardplan_plan *plan, const bench_settings *settings,
                       const bench_result *result);
/* False when out of memory, or where it cannot write. */
bool bench_print_json(const shardplan_plan *plan, const bench_settings *settings,
                      const bench_result *result);

#endif
