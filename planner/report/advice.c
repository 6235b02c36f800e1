/* Why tables lie where they do, and what is unwise. A reason is what the plain alternatives would
 * do to the step, with every other table left in place. */
#include "planner/report/report.h"

#include "base/json/write.h"
#include "planner/plan/memory.h"

#include <inttypes.h>
#include <math.h>

enum { LISTED = 8, GPUS_IN_A_HOST = 8 };
#define HUGE_COPY_BYTES 0x1p30
#define FAR_FROM_BOUND_PERCENT 25
#define NEARLY_FULL 0.98

/* The step's time with a table that the tally lacks put whole on its best rank, or replicated. It
 * is infinite where that does not fit. */
static double seconds_if(const sp_tally *tally, const sp_balance *without, const sp_table *table,
                         bool replicated)
{
    const sp_model *model = tally->model;
    const sp_shape shape = {.cut = {replicated, 1, 1, 1}, .column_hosts = 1};
    const sp_cost common = sp_common_cost(model, table, &shape);
    const sp_cost before = sp_fixed_cost(model, sp_tally_extras(tally));
    const sp_cost after = sp_fixed_cost(model, sp_tally_extras(tally) | common.extras);
    const double common_bytes = sp_common_bytes(model->plan, table, &shape.cut);
    const sp_band whole = sp_typical_band(table, 1);
    const sp_priced_shard cell = replicated
                                     ? (sp_priced_shard){0}
                                     : sp_price_cell(model, table, &shape, &whole, table->columns);
    double least = INFINITY;
    for (int rank = 0; rank < model->plan->world_size; rank++) {
        const double room =
            tally->has_limits ? sp_free_bytes(tally, rank) - common_bytes : INFINITY;
        double added = 0;
        if (room < 0)
            return INFINITY;
        for (int stage = 0; stage < SP_SHARD_STAGES; stage++)
            added += SP_MAX(
                tally->ranks[rank].seconds[stage] + cell.seconds[stage] - without->peak[stage], 0);
        if (room >= cell.bytes)
            least = SP_MIN(least, added);
    }
    return without->step_seconds + least + sp_cost_seconds(&common) + sp_cost_seconds(&after) -
           sp_cost_seconds(&before);
}

static void compare(shardplan_report *report, const sp_table *table, bool replicated,
                    double seconds)
{
    sp_text *out = &report->reasons;
    sp_put(out, replicated ? "; replicated, " : "; whole, ");
    if (!sp_allows(table, replicated ? SHARDPLAN_DATA_PARALLEL : SHARDPLAN_TABLE_WISE)) {
        sp_put(out, "it is not allowed");
        return;
    }
    const double percent = 100 * (seconds / report->balance.step_seconds - 1);
    if (isinf(seconds))
        sp_put(out, "it would not fit");
    else if (fabs(percent) < 0.05)
        sp_put(out, "about the same");
    else
        sp_text_printf(out, "%s%% %s", sp_format_decimal(fabs(percent), 1).text,
                       percent > 0 ? "slower" : "faster");
}

void sp_give_reason(shardplan_report *report, const sp_table *table, const sp_placement *placement)
{
    sp_text *out = &report->reasons;
    const bool replicated = placement->shape.cut.replicated, is_whole = placement->count == 1;
    if (report->plan->world_size == 1) {
        sp_put(out, "there is only one rank");
    } else {
        sp_tally_add(&report->tally, placement, -1);
        const sp_balance without = sp_tally_balance(&report->tally);
        const double whole = is_whole ? 0 : seconds_if(&report->tally, &without, table, false);
        if (replicated)
            sp_put(out, "copies send no ids or bags");
        else if (is_whole)
            sp_put(out, "one shard is the least work");
        else if (isinf(whole))
            sp_put(out, "cut to fit");
        else
            sp_put(out, "cut to share its load");
        if (!is_whole)
            compare(report, table, false, whole);
        if (!replicated)
            compare(report, table, true, seconds_if(&report->tally, &without, table, true));
        sp_tally_add(&report->tally, placement, 1);
    }
    sp_text_append(out, "", 1);
}

static SP_PRINTF(3, 4) void warn(shardplan_report *report, const sp_table *table,
                                 const char *format, ...)
{
    if (table) {
        sp_put(&report->warnings, "table ");
        sp_put_table_name(&report->warnings, table);
    }
    va_list arguments;
    va_start(arguments, format);
    sp_text_vprintf(&report->warnings, format, arguments);
    va_end(arguments);
    sp_text_append(&report->warnings, "", 1);
    report->summary.warning_count++;
}

static void warn_of_memory(shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    int over = 0, full = 0, fullest = 0;
    if (plan->refusal) {
        warn(report, NULL, "%s", plan->refusal);
        warn(report, NULL, "the auto tables are placed as if the ranks had more memory");
    }
    const char *name = plan->memory_limits ? "memory_per_rank" : "card's memory";
    for (int rank = 0; report->tally.has_limits && rank < plan->world_size; rank++) {
        const int64_t bytes = report->ranks[rank].memory_bytes;
        const int64_t limit = plan->memory_limits
                                  ? plan->memory_limits[rank]
                                  : sp_whole_bytes(report->model.hardware.memory_bytes);
        if (bytes > limit && ++over <= LISTED)
            warn(report, NULL, "rank %d needs %s, which is %s past its %s of %s", rank,
                 sp_format_bytes(bytes).text, sp_format_bytes(bytes - limit).text, name,
                 sp_format_bytes(limit).text);
        if (bytes <= limit && (double)bytes > NEARLY_FULL * (double)limit && full++ == 0)
            fullest = rank;
    }
    if (over > LISTED)
        warn(report, NULL, "%d more ranks are past their %s", over - LISTED, name);
    if (full > 0)
        warn(report, NULL,
             "memory is over 98%% full on %d of the ranks, first on rank %d: a batch with more ids "
             "than pooling_factor says may fail",
             full, fullest);
}

static void warn_of_ranks(shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    int idle = 0, first = 0;
    for (int rank = plan->world_size - 1; plan->table_count > 0 && rank >= 0; rank--) {
        if (report->ranks[rank].shards == 0) {
            idle++;
            first = rank;
        }
    }
    const bool has_gpus =
        plan->device == SHARDPLAN_CUDA || report->model.hardware.device == SHARDPLAN_CUDA;
    if (has_gpus && !plan->has_local_size && plan->world_size > GPUS_IN_A_HOST)
        warn(report, NULL,
             "topology.local_size is missing, so all %d GPUs are taken to share one host, and no "
             "time is counted for a network",
             plan->world_size);
    if (idle == 1)
        warn(report, NULL, "rank %d is idle: it holds no shard", first);
    if (idle > 1)
        warn(report, NULL, "rank %d and %d more are idle: they hold no shard", first, idle - 1);
}

static double most_ids(const shardplan_plan *plan, const sp_table *table)
{
    double factor = 0;
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++)
        factor = SP_MAX(factor, plan->pooling_factors[f]);
    return (double)plan->batch_size * factor;
}

static void warn_of_tables(shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    int found = 0;
    for (size_t t = 0; t < plan->table_count; t++) {
        const sp_table *table = &plan->tables[t];
        const shardplan_load *load = &report->tables[t];
        const double copy = sp_table_bytes(table);
        const bool is_slow = !table->was_auto && table->optimizer.type != SHARDPLAN_NO_OPTIMIZER &&
                             copy > HUGE_COPY_BYTES / 16 &&
                             load->busy_ms > report->summary.predicted_ms / 4;
        const int64_t empty = sp_grid_shard_count(&table->grid) - load->shards;
        if (table->grid.copies > 1 && (copy > HUGE_COPY_BYTES || is_slow) && ++found <= LISTED)
            warn(report, table,
                 " is large to be replicated: it takes %s on every rank, and %s ms of each step",
                 sp_format_size(copy).text, sp_format_decimal(load->busy_ms, 3).text);
        if (most_ids(plan, table) > INT32_MAX && ++found <= LISTED)
            warn(report, table,
                 " cannot run at batch_size: a rank would bring %.0f ids of a feature; allowed: up "
                 "to %d",
                 most_ids(plan, table), INT32_MAX);
        if (empty > 0 && !table->was_auto && ++found <= LISTED)
            warn(report, table,
                 " is cut finer than its size: empty shards: %" PRId64 " of %" PRId64, empty,
                 empty + load->shards);
    }
    if (found > LISTED)
        warn(report, NULL, "%d more warnings about tables are left out", found - LISTED);
}

void sp_find_warnings(shardplan_report *report)
{
    const shardplan_plan *plan = report->plan;
    bool any_pinned = false;
    for (size_t t = 0; t < plan->table_count; t++)
        any_pinned |= !plan->tables[t].was_auto;
    warn_of_memory(report);
    warn_of_ranks(report);
    warn_of_tables(report);
    if (any_pinned && sp_gap_percent(&report->summary) > FAR_FROM_BOUND_PERCENT)
        warn(report, NULL,
             "the step is %.0f%% above its lower bound; \"auto\" on the pinned tables may shorten "
             "it",
             sp_gap_percent(&report->summary));
    if (report->model.hardware.device != plan->device)
        warn(report, NULL, "the hardware profile is for %s, but topology.device is %s",
             shardplan_device_name(report->model.hardware.device),
             shardplan_device_name(plan->device));
}
