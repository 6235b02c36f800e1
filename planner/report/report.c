#include "planner/report/report.h"

#include "base/alloc.h"
#include "base/atomic_file.h"
#include "base/sized.h"
#include "planner/cost/bound.h"
#include "planner/cost/dense.h"
#include "planner/plan/memory.h"

#include <math.h>
#include <string.h>

static void add_load(shardplan_load *load, const sp_cost *cost, double times, double ms_per_second)
{
    load->busy_ms += sp_cost_seconds(cost) * ms_per_second;
    load->gathered_bytes += times * cost->gathered_bytes;
    load->updated_bytes += times * cost->updated_bytes;
    load->host_bytes += times * cost->host_bytes;
    load->network_bytes += times * cost->network_bytes;
}

static double colliding_share(const sp_table *table)
{
    const int64_t ids = table->id_profile ? table->id_profile->given.distinct_ids : 0;
    if (table->ids != SHARDPLAN_IDS_HASHED || ids == 0)
        return -1;
    return ids == 1 ? 0 : -expm1((double)(ids - 1) * log1p(-1 / (double)table->rows));
}

/* `own` has zeros for each rank, before and after. */
static void weigh_table(shardplan_report *report, size_t t, const sp_placement *placement,
                        sp_rank_load *own)
{
    const sp_table *table = &report->plan->tables[t];
    const int world_size = report->plan->world_size;
    shardplan_load *load = &report->tables[t];
    double bytes = world_size * placement->common_bytes, peak[SP_SHARD_STAGES] = {0};
    add_load(load, &placement->common, world_size, 1e3);
    for (size_t i = 0; i < placement->count; i++) {
        const sp_priced_shard *cell = &placement->cells[i];
        const sp_band band = sp_band_at(table, (sp_range){cell->first_row, cell->rows});
        const sp_cost cost =
            sp_shard_cost(&report->model, table, &placement->shape, &band, (double)cell->columns);
        add_load(load, &cost, 1, 1e3 / world_size);
        add_load(&report->ranks[cell->rank], &cost, 1, 1e3);
        report->ranks[cell->rank].shards++;
        bytes += cell->bytes;
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
            own[cell->rank].seconds[stage] += cell->seconds[stage];
            peak[stage] = SP_MAX(peak[stage], own[cell->rank].seconds[stage]);
        }
    }
    for (size_t i = 0; i < placement->count; i++)
        own[placement->cells[i].rank] = (sp_rank_load){0};
    report->alone_ms[t] = 1e3 * sp_cost_seconds(&placement->common);
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
        report->alone_ms[t] += 1e3 * peak[stage];
    load->memory_bytes = sp_whole_bytes(bytes);
    load->colliding_share = colliding_share(table);
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++)
        load->distinct_features +=
            sp_choose_route(report->plan, f, &placement->shape.cut) == SP_ROUTE_DISTINCT;
    load->shards = placement->shape.cut.replicated ? world_size : (int64_t)placement->count;
}

static bool weigh_tables_and_ranks(shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    sp_placement placement = {0};
    int64_t replicated = 0;
    sp_rank_load *own = SP_NEW(sp_rank_load, plan->world_size);
    bool done = own != NULL;
    for (size_t t = 0; done && t < plan->table_count; t++) {
        done = sp_price_grid(&report->model, &plan->tables[t], &plan->tables[t].grid, &placement);
        if (done)
            weigh_table(report, t, &placement, own);
        if (done && plan->tables[t].was_auto)
            sp_give_reason(report, &plan->tables[t], &placement);
        replicated += placement.shape.cut.replicated;
    }
    free(placement.cells);
    free(own);
    for (int rank = 0; rank < plan->world_size; rank++) {
        add_load(&report->ranks[rank], &report->common, 1, 1e3);
        report->ranks[rank].shards += replicated;
        report->ranks[rank].colliding_share = -1;
        report->ranks[rank].memory_bytes = sp_memory_total(plan->memory[rank]);
    }
    const char *reason = report->reasons.data;
    for (size_t t = 0; done && !report->reasons.failed && t < plan->table_count; t++) {
        if (plan->tables[t].was_auto) {
            report->tables[t].reason = reason;
            reason += strlen(reason) + 1;
        }
    }
    return done && !report->reasons.failed;
}

static void list_stages(shardplan_report *report)
{
    const sp_balance *balance = &report->balance;
    shardplan_summary *summary = &report->summary;
    summary->stage_count = sp_list_stages(&report->model, report->order);
    for (size_t i = 0; i < summary->stage_count; i++) {
        const sp_cost_stage stage = report->order[i];
        const double ms = 1e3 * report->common.seconds[stage];
        shardplan_stage_cost *cost = &report->stages[i];
        *cost = (shardplan_stage_cost){0, sp_cost_stage_name(stage), ms, ms, -1};
        if ((int)stage < SP_SHARD_STAGES) {
            cost->predicted_ms += 1e3 * balance->peak[stage];
            cost->mean_ms += 1e3 * balance->mean[stage];
            if (cost->predicted_ms > cost->mean_ms * 1.0001)
                cost->slowest_rank = balance->slowest[stage];
        }
        if (cost->predicted_ms > report->stages[summary->bottleneck].predicted_ms)
            summary->bottleneck = i;
    }
}

/* A plan past its limits is held against those that go as far past. */
static double most_bytes_on_a_rank(const shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    double most = report->tally.has_limits ? 0 : INFINITY;
    for (int rank = 0; rank < plan->world_size; rank++)
        most = fmax(most, fmax(sp_rank_limit(&report->model, rank),
                               (double)sp_memory_total(plan->memory[rank])));
    return most;
}

static shardplan_status fill_report(shardplan_report *report, shardplan_error **error)
{
    const shardplan_plan *plan = report->plan;
    sp_hardware hardware;
    const shardplan_status status = sp_load_hardware(plan, &hardware, error);
    if (status != SHARDPLAN_OK)
        return status;
    report->ranks = SP_NEW(shardplan_load, plan->world_size);
    report->tables = SP_NEW(shardplan_load, plan->table_count);
    report->alone_ms = SP_NEW(double, plan->table_count);
    if (!report->ranks || !report->tables || !report->alone_ms ||
        !sp_tally_step(plan, &hardware, &report->model, &report->tally))
        return sp_out_of_memory(error, "the report");
    report->balance = sp_tally_balance(&report->tally);
    report->common = sp_tally_common(&report->tally);
    const double seconds = report->balance.step_seconds;
    double bound;
    if (!sp_lower_bound(&report->model, most_bytes_on_a_rank(report), &bound))
        return sp_out_of_memory(error, "the report");
    report->summary = (shardplan_summary){.predicted_ms = 1e3 * seconds,
                                          .lower_bound_ms = 1e3 * SP_MIN(bound, seconds),
                                          .hardware = hardware.name,
                                          .training = report->model.trains};
    list_stages(report);
    if (!weigh_tables_and_ranks(report))
        return sp_out_of_memory(error, "the report");
    sp_find_warnings(report);
    return report->warnings.failed ? sp_out_of_memory(error, "the report") : SHARDPLAN_OK;
}

shardplan_status shardplan_report_create(const shardplan_plan *plan, shardplan_report **out,
                                         shardplan_error **error)
{
    *out = NULL;
    shardplan_report *report = SP_NEW(shardplan_report, 1);
    if (!report)
        return sp_out_of_memory(error, "the report");
    shardplan_plan_copy(plan, &report->plan, NULL); /* which cannot fail */
    const shardplan_status status = fill_report(report, error);
    if (status == SHARDPLAN_OK)
        *out = report;
    else
        shardplan_report_destroy(report);
    return status;
}

void shardplan_report_destroy(shardplan_report *report)
{
    if (!report)
        return;
    free(report->tally.ranks);
    free(report->ranks);
    free(report->tables);
    free(report->alone_ms);
    free(report->reasons.data);
    free(report->warnings.data);
    shardplan_plan_destroy(report->plan);
    free(report);
}

shardplan_status shardplan_report_summary(const shardplan_report *report, shardplan_summary *out)
{
    return sp_write_sized(out, &report->summary, sizeof *out);
}

shardplan_status shardplan_report_stage(const shardplan_report *report, size_t stage,
                                        shardplan_stage_cost *out)
{
    if (stage >= report->summary.stage_count)
        return SHARDPLAN_INVALID;
    return sp_write_sized(out, &report->stages[stage], sizeof *out);
}

shardplan_status shardplan_report_rank(const shardplan_report *report, int rank,
                                       shardplan_load *out)
{
    if (rank < 0 || rank >= report->plan->world_size)
        return SHARDPLAN_INVALID;
    return sp_write_sized(out, &report->ranks[rank], sizeof *out);
}

shardplan_status shardplan_report_table(const shardplan_report *report, size_t table,
                                        shardplan_load *out)
{
    if (table >= report->plan->table_count)
        return SHARDPLAN_INVALID;
    return sp_write_sized(out, &report->tables[table], sizeof *out);
}

const char *shardplan_report_warning(const shardplan_report *report, size_t index)
{
    if (index >= report->summary.warning_count)
        return NULL;
    const char *warning = report->warnings.data;
    for (; index > 0; index--)
        warning += strlen(warning) + 1;
    return warning;
}

shardplan_status shardplan_report_render(const shardplan_report *report, shardplan_format format,
                                         char **text, shardplan_error **error)
{
    static void (*const renderers[])(const shardplan_report *,
                                     sp_text *) = {sp_render_text, sp_render_json, sp_render_svg};
    *text = NULL;
    if ((size_t)format >= SP_COUNT(renderers))
        return sp_fail(error, SHARDPLAN_INVALID, "the format is %d; allowed: text, JSON or SVG",
                       (int)format);
    sp_text out = {0};
    renderers[format](report, &out);
    return sp_hand_over(&out, "a text", text, error);
}

shardplan_status shardplan_report_save(const shardplan_report *report, shardplan_format format,
                                       const char *path, shardplan_error **error)
{
    char *text;
    shardplan_status status = shardplan_report_render(report, format, &text, error);
    if (status == SHARDPLAN_OK)
        status = sp_write_whole_file(path, text, strlen(text), error);
    free(text);
    return status;
}
