/* A report as text for people, and as JSON for programs. */
#include "planner/report/report.h"

#include "base/json/write.h"
#include "planner/plan/memory.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void put_heading(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    const shardplan_summary *summary = &report->summary;
    const shardplan_stage_cost *longest = &report->stages[summary->bottleneck];
    sp_text_printf(
        out, "Plan:        tables %zu, ranks %d, hosts %d, batch_size %" PRId64 "\nHardware:    ",
        plan->table_count, plan->world_size, plan->world_size / plan->local_size, plan->batch_size);
    sp_put_padded(out, summary->hardware, sp_widen_for(0, summary->hardware));
    sp_text_printf(out,
                   " (%s)\nPredicted:   %.3f ms per %s, %.1f%% above the lower bound of %.3f ms\n",
                   report->model.hardware.origin, summary->predicted_ms,
                   summary->training ? "training step" : "forward", sp_gap_percent(summary),
                   summary->lower_bound_ms);
    sp_text_printf(out, "Bottleneck:  %s, %.0f%% of the step", longest->name,
                   100 * longest->predicted_ms / summary->predicted_ms);
    if (longest->slowest_rank >= 0)
        sp_text_printf(out, ", slowest on rank %d", longest->slowest_rank);
    sp_put(out, "\n");
    for (size_t i = 0; i < summary->warning_count; i++)
        sp_text_printf(out, "Warning:     %s\n", shardplan_report_warning(report, i));
}

static void put_stages(const shardplan_report *report, sp_text *out)
{
    sp_text_printf(out, "\n%-18s %10s %10s %13s\n", "stage", "ms", "mean ms", "slowest rank");
    for (size_t i = 0; i < report->summary.stage_count; i++) {
        const shardplan_stage_cost *stage = &report->stages[i];
        sp_text_printf(out, "%-18s %10.3f %10.3f", stage->name, stage->predicted_ms,
                       stage->mean_ms);
        if (stage->slowest_rank >= 0)
            sp_text_printf(out, " %13d", stage->slowest_rank);
        sp_put(out, "\n");
    }
}

static void put_load_heading(sp_text *out)
{
    sp_text_printf(out, " %6s %11s %11s %11s %11s %9s", "shards", "memory", "gathered", "in host",
                   "network", "busy ms");
}

static void put_load(sp_text *out, const shardplan_load *load)
{
    sp_text_printf(out, " %6" PRId64 " %11s %11s %11s %11s %9.3f", load->shards,
                   sp_format_bytes(load->memory_bytes).text,
                   sp_format_size(load->gathered_bytes).text, sp_format_size(load->host_bytes).text,
                   sp_format_size(load->network_bytes).text, load->busy_ms);
}

static void put_ranks(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    sp_put(out, "\n rank  host");
    put_load_heading(out);
    sp_put(out, plan->memory_limits ? "  memory used\n" : "\n");
    for (int rank = 0; rank < plan->world_size; rank++) {
        sp_text_printf(out, "%5d %5d", rank, rank / plan->local_size);
        put_load(out, &report->ranks[rank]);
        if (plan->memory_limits)
            sp_text_printf(out, " %11.1f%%",
                           100 * (double)report->ranks[rank].memory_bytes /
                               (double)plan->memory_limits[rank]);
        sp_put(out, "\n");
    }
}

static void put_id_notes(sp_text *out, const sp_table *table, const shardplan_load *load)
{
    if (load->distinct_features > 0)
        sp_put(out, "; distinct route");
    if (load->distinct_features > 0 && (size_t)load->distinct_features < table->feature_count)
        sp_text_printf(out, " for %" PRId64 " of %zu features", load->distinct_features,
                       table->feature_count);
    if (table->ids != SHARDPLAN_IDS_ROWS)
        sp_text_printf(out, "; %s", shardplan_id_kind_name(table->ids));
    if (load->colliding_share >= 0)
        sp_text_printf(out, ", %.2f%% of %" PRId64 " ids collide", 100 * load->colliding_share,
                       table->id_profile->given.distinct_ids);
}

static void put_tables(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    int width = (int)strlen("table");
    for (size_t t = 0; t < plan->table_count; t++)
        width = sp_widen_for(width, plan->tables[t].name);
    sp_text_printf(out, "\n%-*s", width, "table");
    put_load_heading(out);
    sp_put(out, "  sharding\n");
    for (size_t t = 0; t < plan->table_count; t++) {
        sp_put_padded(out, plan->tables[t].name, width);
        put_load(out, &report->tables[t]);
        sp_put(out, "  ");
        sp_put_placement(out, plan, &plan->tables[t]);
        put_id_notes(out, &plan->tables[t], &report->tables[t]);
        sp_put(out, "\n");
    }
    if (report->reasons.length > 0)
        sp_put(out, "\nWhy each auto table lies there, and what the step would be otherwise:\n");
    for (size_t t = 0; t < plan->table_count; t++) {
        if (!report->tables[t].reason)
            continue;
        sp_put_padded(out, plan->tables[t].name, width);
        sp_text_printf(out, "  %s\n", report->tables[t].reason);
    }
}

void sp_render_text(const shardplan_report *report, sp_text *out)
{
    put_heading(report, out);
    put_stages(report, out);
    put_ranks(report, out);
    if (report->plan->table_count > 0)
        put_tables(report, out);
}

static json_t *bytes_json(double bytes)
{
    return bytes < 0x1p63 ? json_integer(llrint(bytes)) : json_real(bytes);
}

static bool set_load(json_t *object, const shardplan_load *load)
{
    return sp_set(object, "shards", json_integer(load->shards)) &&
           sp_set(object, "memory_bytes", json_integer(load->memory_bytes)) &&
           sp_set(object, "busy_ms", json_real(load->busy_ms)) &&
           sp_set(object, "gathered_bytes", bytes_json(load->gathered_bytes)) &&
           sp_set(object, "updated_bytes", bytes_json(load->updated_bytes)) &&
           sp_set(object, "host_bytes", bytes_json(load->host_bytes)) &&
           sp_set(object, "network_bytes", bytes_json(load->network_bytes));
}

static json_t *stage_json(const shardplan_stage_cost *stage)
{
    return json_pack("{ss sf sf so}", "name", stage->name, "predicted_ms", stage->predicted_ms,
                     "mean_ms", stage->mean_ms, "slowest_rank",
                     stage->slowest_rank >= 0 ? json_integer(stage->slowest_rank) : json_null());
}

static json_t *rank_json(const shardplan_report *report, int rank)
{
    const shardplan_plan *plan = report->plan;
    json_t *object = json_pack("{si si}", "rank", rank, "host", rank / plan->local_size);
    const bool ok =
        set_load(object, &report->ranks[rank]) &&
        sp_set(object, "weight_bytes", json_integer(plan->memory[rank].weights)) &&
        sp_set(object, "state_bytes", json_integer(plan->memory[rank].state)) &&
        sp_set(object, "buffer_bytes", json_integer(plan->memory[rank].buffers)) &&
        sp_set(object, "limit_bytes",
               plan->memory_limits ? json_integer(plan->memory_limits[rank]) : json_null());
    return sp_keep_if(ok, object);
}

static json_t *table_json(const sp_table *table, const shardplan_load *load)
{
    json_t *object = json_pack("{ss ss}", "name", table->name, "sharding",
                               shardplan_sharding_name(table->directive.type));
    const bool ok =
        set_load(object, load) &&
        sp_set(object, "distinct_features", json_integer(load->distinct_features)) &&
        sp_set(object, "colliding_share",
               load->colliding_share >= 0 ? json_real(load->colliding_share) : json_null()) &&
        sp_set(object, "reason", load->reason ? json_string(load->reason) : json_null());
    return sp_keep_if(ok, object);
}

void sp_render_json(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    const shardplan_summary *summary = &report->summary;
    json_t *root =
        json_pack("{sf sf sb ss ss s[] s[] s[] s[]}", "predicted_ms", summary->predicted_ms,
                  "lower_bound_ms", summary->lower_bound_ms, "training", summary->training,
                  "bottleneck", report->stages[summary->bottleneck].name, "hardware",
                  summary->hardware, "warnings", "stages", "ranks", "tables");
    bool ok = true;
    for (size_t i = 0; ok && i < summary->warning_count; i++)
        ok = sp_append(json_object_get(root, "warnings"),
                       json_string(shardplan_report_warning(report, i)));
    for (size_t i = 0; ok && i < summary->stage_count; i++)
        ok = sp_append(json_object_get(root, "stages"), stage_json(&report->stages[i]));
    for (int rank = 0; ok && rank < plan->world_size; rank++)
        ok = sp_append(json_object_get(root, "ranks"), rank_json(report, rank));
    for (size_t t = 0; ok && t < plan->table_count; t++)
        ok = sp_append(json_object_get(root, "tables"),
                       table_json(&plan->tables[t], &report->tables[t]));
    sp_put_json_lines(out, sp_keep_if(ok, root));
}
