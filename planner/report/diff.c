/* What changes from one plan to another. */
#include "base/alloc.h"
#include "base/json/write.h"
#include "base/sized.h"
#include "planner/cost/dense.h"
#include "planner/cost/fit.h"
#include "planner/cost/transfer.h"
#include "planner/report/format.h"

#include <shardplan/explain.h>

#include <inttypes.h>

struct shardplan_diff {
    shardplan_plan *plans[2]; /* before and after */
    shardplan_diff_totals totals;
    shardplan_change *changes;
    const char *warnings[3];
};

static const char *const kind_names[] = {"moved", "added", "removed", "reshaped", "optimizer"};

static const sp_table *find_table(const shardplan_plan *plan, const char *name)
{
    const int64_t index = shardplan_plan_find_table(plan, name);
    return index < 0 ? NULL : &plan->tables[index];
}

static void add_change(shardplan_diff *diff, const sp_table *table, shardplan_change_kind kind,
                       double bytes, bool new_optimizer)
{
    diff->changes[diff->totals.change_count++] =
        (shardplan_change){.table = table->name,
                           .moved_bytes = sp_whole_bytes(bytes),
                           .kind = kind,
                           .new_optimizer = new_optimizer};
    diff->totals.moved_bytes = sp_add(diff->totals.moved_bytes, sp_whole_bytes(bytes));
}

/* False when out of memory. */
static bool compare_table(shardplan_diff *diff, const sp_table *old, const sp_table *table)
{
    const bool new_optimizer = old && old->optimizer.type != table->optimizer.type;
    if (!old || old->rows != table->rows || old->columns != table->columns ||
        old->dtype != table->dtype || old->ids != table->ids) {
        add_change(diff, table, old ? SHARDPLAN_TABLE_RESHAPED : SHARDPLAN_TABLE_ADDED, 0,
                   new_optimizer);
        return true;
    }
    /* Another optimizer starts afresh, so only the weights move. */
    const shardplan_optimizer_type state =
        new_optimizer ? SHARDPLAN_NO_OPTIMIZER : table->optimizer.type;
    const sp_holdings held = sp_list_holdings(&old->grid);
    if (!held.keys)
        return false;
    const double bytes = sp_transfer_bytes(table, state, &held, &table->grid);
    free(held.keys);
    /* Giving up copies moves nothing, but is a change. */
    if (bytes > 0 || old->grid.copies != table->grid.copies)
        add_change(diff, table, SHARDPLAN_TABLE_MOVED, bytes, new_optimizer);
    else if (new_optimizer)
        add_change(diff, table, SHARDPLAN_TABLE_NEW_OPTIMIZER, 0, true);
    return true;
}

static shardplan_status predict(const shardplan_plan *plan, double *ms, shardplan_error **error)
{
    sp_hardware hardware;
    shardplan_status status = sp_load_hardware(plan, &hardware, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_model model;
    sp_tally tally;
    if (sp_tally_step(plan, &hardware, &model, &tally))
        *ms = 1e3 * sp_tally_balance(&tally).step_seconds;
    else
        status = sp_out_of_memory(error, "the difference");
    free(tally.ranks);
    return status;
}

static void find_warnings(shardplan_diff *diff)
{
    static const char *const overflows[] = {
        "the old plan is past its memory_per_rank, and cannot run; explain it to see why",
        "the new plan is past its memory_per_rank, and cannot run; explain it to see why"};
    size_t *count = &diff->totals.warning_count;
    for (size_t i = 0; i < SP_COUNT(overflows); i++) {
        if (sp_overflows(diff->plans[i]))
            diff->warnings[(*count)++] = overflows[i];
    }
    if (diff->plans[0]->dense.layer_count > 0 || diff->plans[1]->dense.layer_count > 0)
        diff->warnings[(*count)++] = "the bytes to move leave out the dense layers";
}

static shardplan_status fill_diff(shardplan_diff *diff, shardplan_error **error)
{
    const shardplan_plan *before = diff->plans[0], *after = diff->plans[1];
    diff->changes = SP_NEW(shardplan_change, before->table_count + after->table_count);
    if (!diff->changes)
        return sp_out_of_memory(error, "the difference");
    for (size_t t = 0; t < after->table_count; t++) {
        if (!compare_table(diff, find_table(before, after->tables[t].name), &after->tables[t]))
            return sp_out_of_memory(error, "the difference");
    }
    for (size_t t = 0; t < before->table_count; t++) {
        if (!find_table(after, before->tables[t].name))
            add_change(diff, &before->tables[t], SHARDPLAN_TABLE_REMOVED, 0, false);
    }
    find_warnings(diff);
    const shardplan_status status = predict(before, &diff->totals.before_ms, error);
    return status == SHARDPLAN_OK ? predict(after, &diff->totals.after_ms, error) : status;
}

shardplan_status shardplan_diff_create(const shardplan_plan *before, const shardplan_plan *after,
                                       shardplan_diff **out, shardplan_error **error)
{
    *out = NULL;
    shardplan_diff *diff = SP_NEW(shardplan_diff, 1);
    if (!diff)
        return sp_out_of_memory(error, "the difference");
    shardplan_plan_copy(before, &diff->plans[0], NULL); /* which cannot fail */
    shardplan_plan_copy(after, &diff->plans[1], NULL);
    const shardplan_status status = fill_diff(diff, error);
    if (status == SHARDPLAN_OK)
        *out = diff;
    else
        shardplan_diff_destroy(diff);
    return status;
}

void shardplan_diff_destroy(shardplan_diff *diff)
{
    if (!diff)
        return;
    shardplan_plan_destroy(diff->plans[0]);
    shardplan_plan_destroy(diff->plans[1]);
    free(diff->changes);
    free(diff);
}

shardplan_status shardplan_diff_summary(const shardplan_diff *diff, shardplan_diff_totals *out)
{
    return sp_write_sized(out, &diff->totals, sizeof *out);
}

shardplan_status shardplan_diff_change(const shardplan_diff *diff, size_t index,
                                       shardplan_change *out)
{
    if (index >= diff->totals.change_count)
        return SHARDPLAN_INVALID;
    return sp_write_sized(out, &diff->changes[index], sizeof *out);
}

const char *shardplan_diff_warning(const shardplan_diff *diff, size_t index)
{
    return index < diff->totals.warning_count ? diff->warnings[index] : NULL;
}

static const char *optimizer_name(const sp_table *table)
{
    const shardplan_optimizer_type type = table->optimizer.type;
    return type == SHARDPLAN_NO_OPTIMIZER ? "none" : shardplan_optimizer_name(type);
}

static void render_text(const shardplan_diff *diff, sp_text *out)
{
    const shardplan_diff_totals *totals = &diff->totals;
    int width = 0;
    for (size_t i = 0; i < totals->change_count; i++)
        width = sp_widen_for(width, diff->changes[i].table);
    for (const shardplan_change *change = diff->changes;
         change < diff->changes + totals->change_count; change++) {
        sp_put_padded(out, change->table, width);
        sp_text_printf(
            out, "  %-9s %11s  ", kind_names[change->kind],
            change->kind == SHARDPLAN_TABLE_MOVED ? sp_format_bytes(change->moved_bytes).text : "");
        const sp_table *before = find_table(diff->plans[0], change->table);
        const sp_table *after = find_table(diff->plans[1], change->table);
        if (before)
            sp_put_placement(out, diff->plans[0], before);
        sp_put(out, before && after ? " -> " : "");
        if (after)
            sp_put_placement(out, diff->plans[1], after);
        if (before && after && change->new_optimizer)
            sp_text_printf(out, "; optimizer %s -> %s", optimizer_name(before),
                           optimizer_name(after));
        sp_put(out, "\n");
    }
    sp_text_printf(out,
                   "%sTables changed:  %zu\nBytes to move:   %" PRId64 " (%s)\n"
                   "Predicted time:  %.3f ms -> %.3f ms (%+.1f%%)\n",
                   totals->change_count ? "\n" : "", totals->change_count, totals->moved_bytes,
                   sp_format_bytes(totals->moved_bytes).text, totals->before_ms, totals->after_ms,
                   100 * (totals->after_ms / totals->before_ms - 1));
    for (size_t i = 0; i < totals->warning_count; i++)
        sp_text_printf(out, "Warning:         %s\n", diff->warnings[i]);
}

static void render_json(const shardplan_diff *diff, sp_text *out)
{
    const shardplan_diff_totals *totals = &diff->totals;
    json_t *root = json_pack("{sf sf sI s[] s[]}", "before_ms", totals->before_ms, "after_ms",
                             totals->after_ms, "moved_bytes", (json_int_t)totals->moved_bytes,
                             "warnings", "tables");
    bool ok = true;
    for (size_t i = 0; ok && i < totals->warning_count; i++)
        ok = sp_append(json_object_get(root, "warnings"), json_string(diff->warnings[i]));
    for (const shardplan_change *change = diff->changes;
         ok && change < diff->changes + totals->change_count; change++)
        ok = sp_append(json_object_get(root, "tables"),
                       json_pack("{ss ss sI sb}", "name", change->table, "change",
                                 kind_names[change->kind], "moved_bytes",
                                 (json_int_t)change->moved_bytes, "new_optimizer",
                                 change->new_optimizer));
    sp_put_json_lines(out, sp_keep_if(ok, root));
}

shardplan_status shardplan_diff_render(const shardplan_diff *diff, shardplan_format format,
                                       char **text, shardplan_error **error)
{
    *text = NULL;
    if (format != SHARDPLAN_FORMAT_TEXT && format != SHARDPLAN_FORMAT_JSON)
        return sp_fail(error, SHARDPLAN_INVALID, "the format is %d; allowed: text or JSON",
                       (int)format);
    sp_text out = {0};
    (format == SHARDPLAN_FORMAT_JSON ? render_json : render_text)(diff, &out);
    return sp_hand_over(&out, "a text", text, error);
}
