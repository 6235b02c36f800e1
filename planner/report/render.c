/* A report as text for people, and as JSON for programs. */
#include "planner/report/report.h"

#include "base/json/scalar.h"
#include "planner/plan/memory.h"

#include <inttypes.h>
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

static sp_figure ms_json(double ms)
{
    return sp_format_decimal(ms, 6);
}

static void put_load_json(sp_text *out, const shardplan_load *load)
{
    sp_text_printf(out,
                   ", \"shards\": %" PRId64 ", \"memory_bytes\": %" PRId64 ", \"busy_ms\": %s, "
                   "\"gathered_bytes\": %.0f, \"updated_bytes\": %.0f, \"host_bytes\": %.0f, "
                   "\"network_bytes\": %.0f",
                   load->shards, load->memory_bytes, ms_json(load->busy_ms).text,
                   load->gathered_bytes, load->updated_bytes, load->host_bytes,
                   load->network_bytes);
}

/* Starts element `index` of a list, on a line of its own. */
static void put_element(sp_text *out, size_t index, const char *start)
{
    sp_text_printf(out, "%s\n    %s", index ? "," : "", start);
}

static void put_ranks_json(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    for (int rank = 0; rank < plan->world_size; rank++) {
        const sp_memory *memory = &plan->memory[rank];
        put_element(out, (size_t)rank, "{");
        sp_text_printf(out, "\"rank\": %d, \"host\": %d", rank, rank / plan->local_size);
        put_load_json(out, &report->ranks[rank]);
        sp_text_printf(out,
                       ", \"weight_bytes\": %" PRId64 ", \"state_bytes\": %" PRId64
                       ", \"buffer_bytes\": %" PRId64 ", \"limit_bytes\": ",
                       memory->weights, memory->state, memory->buffers);
        if (plan->memory_limits)
            sp_text_printf(out, "%" PRId64 "}", plan->memory_limits[rank]);
        else
            sp_put(out, "null}");
    }
}

void sp_render_json(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    const shardplan_summary *summary = &report->summary;
    sp_text_printf(out,
                   "{\n  \"predicted_ms\": %s,\n  \"lower_bound_ms\": %s,\n  \"training\": %s,\n"
                   "  \"bottleneck\": \"%s\",\n  \"hardware\": ",
                   ms_json(summary->predicted_ms).text, ms_json(summary->lower_bound_ms).text,
                   summary->training ? "true" : "false", report->stages[summary->bottleneck].name);
    sp_put_json_string(out, summary->hardware);
    sp_put(out, ",\n  \"warnings\": [");
    for (size_t i = 0; i < summary->warning_count; i++) {
        put_element(out, i, "");
        sp_put_json_string(out, shardplan_report_warning(report, i));
    }
    sp_put(out, "\n  ],\n  \"stages\": [");
    for (size_t i = 0; i < summary->stage_count; i++) {
        const shardplan_stage_cost *stage = &report->stages[i];
        put_element(out, i, "{");
        sp_text_printf(
            out, "\"name\": \"%s\", \"predicted_ms\": %s, \"mean_ms\": %s, \"slowest_rank\": ",
            stage->name, ms_json(stage->predicted_ms).text, ms_json(stage->mean_ms).text);
        if (stage->slowest_rank >= 0)
            sp_text_printf(out, "%d}", stage->slowest_rank);
        else
            sp_put(out, "null}");
    }
    sp_put(out, "\n  ],\n  \"ranks\": [");
    put_ranks_json(report, out);
    sp_put(out, "\n  ],\n  \"tables\": [");
    for (size_t t = 0; t < plan->table_count; t++) {
        put_element(out, t, "{\"name\": ");
        sp_put_json_string(out, plan->tables[t].name);
        sp_text_printf(out, ", \"sharding\": \"%s\"",
                       shardplan_sharding_name(plan->tables[t].directive.type));
        put_load_json(out, &report->tables[t]);
        sp_put(out, ", \"reason\": ");
        sp_put_json_string(out, report->tables[t].reason);
        sp_put(out, "}");
    }
    sp_put(out, "\n  ]\n}\n");
}
