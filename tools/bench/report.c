#include "tools/bench/bench.h"

#include <shardplan/explain.h>

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    int64_t all, off_host;
} traffic;

static traffic exchanged(const bench_result *result, bool backward)
{
    traffic sum = {0};
    for (const bench_stage *s = result->stages; s < result->stages + result->stage_count; s++) {
        sum.all += s->backward == backward ? s->sent_bytes : 0;
        sum.off_host += s->backward == backward ? s->sent_off_host_bytes : 0;
    }
    return sum;
}

static shardplan_topology topology_of(const shardplan_plan *plan)
{
    shardplan_topology topology = {.size = sizeof topology};
    (void)shardplan_plan_topology(plan, &topology);
    return topology;
}

static int64_t batch_size(const shardplan_plan *plan, const bench_settings *settings,
                          const bench_result *result)
{
    return settings->inputs.count > 0 ? result->most_bags : shardplan_plan_batch_size(plan);
}

void bench_predict(const tool_job *job, bench_result *result)
{
    shardplan_report *report;
    shardplan_error *error = NULL;
    if (shardplan_report_create(job->plan, &report, &error) != SHARDPLAN_OK) {
        (void)fprintf(stderr, "%s: warning: no time is predicted: %s\n", job->command.name,
                      shardplan_error_fault(error, 0));
        shardplan_error_destroy(error);
        return;
    }
    shardplan_stage_cost cost = {.size = sizeof cost};
    bool backward = false;
    for (size_t i = 0; shardplan_report_stage(report, i, &cost) == SHARDPLAN_OK; i++) {
        backward |= strcmp(cost.name, "dense_backward") == 0 || strcmp(cost.name, "spread") == 0;
        result->predicted_forward_ms += backward ? 0 : cost.predicted_ms;
        result->predicted_step_ms += cost.predicted_ms;
        for (size_t s = 0; s < result->stage_count; s++) {
            if (strcmp(result->stages[s].name, cost.name) == 0)
                result->stages[s].predicted_ms = cost.predicted_ms;
        }
    }
    shardplan_report_destroy(report);
}

static void print_prediction(double ms)
{
    if (ms > 0)
        printf(" %10.4f", ms);
    else
        printf(" %10s", "-");
}

static void print_time(const char *name, const bench_time *time, double predicted_ms)
{
    printf("%-20s %10.4f", name, time->median);
    print_prediction(predicted_ms);
    printf("   (quartiles %.4f to %.4f)\n", time->lower_quartile, time->upper_quartile);
}

static void print_basis(const shardplan_topology *topology, const bench_settings *settings)
{
    printf("predicted     ");
    if (topology->hardware) {
        printf("for hardware ");
        tool_print_text(stdout, topology->hardware);
    } else {
        printf("for typical hardware; --calibrate measures yours");
    }
    if (settings->inputs.count > 0)
        printf("; for the plan's batches, not these");
    else if (settings->ids.kind != BENCH_PROFILED || settings->ids.new_share > 0)
        printf("; for the plan's ids, not these");
    puts(settings->output_dtype == SHARDPLAN_FP32 ? "" : "; for fp32 outputs");
}

static void print_rows(const shardplan_plan *plan, const shardplan_row_counts *rows)
{
    shardplan_table table = {.size = sizeof table};
    printf("\n%14s %12s %12s   over the timed steps\n", "rows held", "created", "dropped");
    for (size_t t = 0; shardplan_plan_table(plan, t, &table) == SHARDPLAN_OK; t++) {
        if (table.ids == SHARDPLAN_IDS_ROWS)
            continue;
        printf("%14" PRId64 " %12" PRId64 " %12" PRId64 "   ", rows[t].held, rows[t].created,
               rows[t].dropped);
        tool_print_text(stdout, table.name);
        printf(" (%s)\n", shardplan_id_kind_name(table.ids));
    }
}

void bench_print_table(const shardplan_plan *plan, const bench_settings *settings,
                       const bench_result *result)
{
    const shardplan_topology topology = topology_of(plan);
    const double seconds = result->forward.median / 1000;
    printf("%zu tables, %s%" PRId64 " bags per rank, %d steps\n", shardplan_plan_table_count(plan),
           settings->inputs.count > 0 ? "up to " : "", batch_size(plan, settings, result),
           settings->steps);
    printf("ranks: %d, threads per rank: %d, kernels: %s, transport: %s\n\n", topology.world_size,
           result->threads, result->kernels, result->transport);
    printf("%-20s %10s %10s %10s\n", "stage", "ms", "predicted", "MB sent");
    for (const bench_stage *s = result->stages; s < result->stages + result->stage_count; s++) {
        if (s->ms <= 0)
            continue;
        printf("  %-18s %10.4f", s->name, s->ms);
        print_prediction(s->predicted_ms);
        printf(" %10.2f\n", (double)s->sent_bytes / 1e6);
    }
    print_time("forward", &result->forward, result->predicted_forward_ms);
    if (settings->train)
        print_time("training step", &result->step, result->predicted_step_ms);
    printf("\nlookups       %.1f million/s, %.2f GB/s of rows\n",
           (double)result->lookups / seconds / 1e6, (double)result->row_bytes / seconds / 1e9);
    if (result->gather.median > 0)
        printf("bare gather   %.4f ms; the forward reaches %.0f%% of its speed\n",
               result->gather.median, 100 * result->gather.median / result->forward.median);
    if (result->step_floor.median > 0)
        printf("bare step     %.4f ms; the step reaches %.0f%% of its speed\n",
               result->step_floor.median, 100 * result->step_floor.median / result->step.median);
    if (result->predicted_step_ms > 0)
        print_basis(&topology, settings);
    printf("slowest rank  %d\n", result->slowest_rank);
    printf("memory        %.1f MiB held, %.1f MiB resident, on the fullest rank\n",
           (double)result->memory_bytes / (1 << 20), (double)result->resident_bytes / (1 << 20));
    printf("wrong         %" PRId64 " of %" PRId64 " sampled outputs\n", result->wrong,
           result->checked);
    if (result->rows)
        print_rows(plan, result->rows);
}

/* Adds the members of `more`, and releases it. */
static bool add(json_t *object, json_t *more)
{
    const bool ok = json_object_update(object, more) == 0;
    json_decref(more);
    return ok;
}

static bool add_time(json_t *object, const char *name, const bench_time *time)
{
    return add(object, json_pack("{s+f s+[ff]}", name, "_ms", time->median, name, "_quartiles_ms",
                                 time->lower_quartile, time->upper_quartile));
}

static bool add_traffic(json_t *object, const char *name, traffic bytes)
{
    return add(object, json_pack("{s+I s+I}", name, "_exchange_bytes", (json_int_t)bytes.all, name,
                                 "_off_host_bytes", (json_int_t)bytes.off_host));
}

static bool add_rows(json_t *object, const shardplan_plan *plan, const shardplan_row_counts *rows)
{
    shardplan_table table = {.size = sizeof table};
    bool ok = add(object, json_pack("{s{}}", "rows"));
    for (size_t t = 0; ok && shardplan_plan_table(plan, t, &table) == SHARDPLAN_OK; t++)
        ok = table.ids == SHARDPLAN_IDS_ROWS ||
             add(json_object_get(object, "rows"),
                 json_pack("{s{sI sI sI}}", table.name, "held", (json_int_t)rows[t].held, "created",
                           (json_int_t)rows[t].created, "dropped", (json_int_t)rows[t].dropped));
    return ok;
}

bool bench_print_json(const shardplan_plan *plan, const bench_settings *settings,
                      const bench_result *result)
{
    const shardplan_topology topology = topology_of(plan);
    json_t *root = json_object();
    bool ok =
        add_time(root, "forward", &result->forward) &&
        (!settings->train || add_time(root, "step", &result->step)) &&
        (result->predicted_step_ms <= 0 ||
         add(root,
             json_pack("{sf sf}", "predicted_ms",
                       settings->train ? result->predicted_step_ms : result->predicted_forward_ms,
                       "predicted_forward_ms", result->predicted_forward_ms))) &&
        (result->gather.median <= 0 || add_time(root, "gather", &result->gather)) &&
        (result->step_floor.median <= 0 || add_time(root, "step_floor", &result->step_floor)) &&
        add(root, json_pack("{sI sI}", "wrong", (json_int_t)result->wrong, "checked",
                            (json_int_t)result->checked)) &&
        add_traffic(root, "forward", exchanged(result, false)) &&
        (!settings->train || add_traffic(root, "backward", exchanged(result, true))) &&
        add(root,
            json_pack("{sI sI sI sI}", "memory_bytes", (json_int_t)result->memory_bytes,
                      "resident_bytes", (json_int_t)result->resident_bytes, "lookups",
                      (json_int_t)result->lookups, "row_bytes", (json_int_t)result->row_bytes)) &&
        add(root, json_pack("{si si sI si si}", "slowest_rank", result->slowest_rank, "world_size",
                            topology.world_size, "batch_size",
                            (json_int_t)batch_size(plan, settings, result), "steps",
                            settings->steps, "threads", result->threads)) &&
        add(root,
            json_pack("{ss ss ss s{}}", "device", shardplan_device_name(topology.device), "kernels",
                      result->kernels, "transport", result->transport, "stages_ms"));
    for (const bench_stage *s = result->stages; ok && s < result->stages + result->stage_count; s++)
        ok = add(json_object_get(root, "stages_ms"), json_pack("{sf}", s->name, s->ms));
    ok = ok && (!result->rows || add_rows(root, plan, result->rows)) &&
         json_dumpf(root, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) == 0 && puts("") >= 0;
    json_decref(root);
    return ok;
}
