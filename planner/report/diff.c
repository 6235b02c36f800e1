/* What changes from one plan to another. */
#include "base/alloc.h"
#include "base/json/write.h"
#include "base/sized.h"
#include "planner/cost/dense.h"
#include "planner/cost/fit.h"
#include "planner/cost/tally.h"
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

/* How many of the ascending values are less than `limit`. */
static int64_t count_below(const int64_t *values, int64_t count, int64_t limit)
{
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (values[middle] < limit)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The bands from the first to the last that a range meets. It must not be empty. */
static sp_range bands_under(const int64_t *cuts, int64_t bands, sp_range range)
{
    const int64_t first = count_below(cuts + 1, bands, range.offset + 1);
    return (sp_range){first, count_below(cuts, bands, range.offset + range.size) - first};
}

static int64_t overlap(const int64_t *cut, sp_range range)
{
    return SP_MIN(cut[1], range.offset + range.size) - SP_MAX(cut[0], range.offset);
}

/* A grid's cells, ordered by rank, row band and column band. */
typedef struct {
    const sp_grid *grid;
    int64_t *keys;
    int64_t count;
} holdings;

static int64_t key_of(const sp_grid *grid, int rank, int64_t row_band, int64_t column_band)
{
    return (rank * grid->row_bands + row_band) * grid->column_bands + column_band;
}

static int by_key(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* Its keys are NULL when out of memory. */
static holdings list_holdings(const sp_grid *grid)
{
    const int64_t count = grid->row_bands * grid->column_bands;
    const holdings held = {grid, SP_NEW(int64_t, count), count};
    if (!held.keys)
        return held;
    for (int64_t i = 0; i < count; i++)
        held.keys[i] = key_of(grid, grid->ranks[i], i % grid->row_bands, i / grid->row_bands);
    qsort(held.keys, (size_t)count, sizeof *held.keys, by_key);
    return held;
}

/* The first key that is no less than `key`, or the end of the keys. */
static const int64_t *seek(const holdings *held, int64_t key)
{
    return held->keys + count_below(held->keys, held->count, key);
}

/* The bytes of a shard that its rank does not hold under the old grid. */
static double bytes_to_receive(const sp_table *table, shardplan_optimizer_type state,
                               const holdings *held, sp_shard shard)
{
    const sp_grid *old = held->grid;
    if (shard.rows.size == 0 || shard.columns.size == 0 ||
        (old->copies > 1 && shard.rank < old->copies))
        return 0;
    const sp_range rows = bands_under(old->row_cuts, old->row_bands, shard.rows);
    const sp_range columns = bands_under(old->column_cuts, old->column_bands, shard.columns);
    const int64_t *end = seek(held, key_of(old, shard.rank, rows.offset + rows.size, 0));
    int64_t new_elements = shard.rows.size * shard.columns.size, new_rows = shard.rows.size;
    for (const int64_t *key = seek(held, key_of(old, shard.rank, rows.offset, 0)); key < end;) {
        const int64_t band = *key / old->column_bands % old->row_bands;
        const int64_t first = key_of(old, shard.rank, band, columns.offset);
        int64_t width = 0;
        for (key = seek(held, first); key < end && *key < first + columns.size; key++)
            width += overlap(&old->column_cuts[*key % old->column_bands], shard.columns);
        const int64_t height = width > 0 ? overlap(&old->row_cuts[band], shard.rows) : 0;
        new_elements -= height * width;
        new_rows -= height;
        key = seek(held, key_of(old, shard.rank, band + 1, 0));
    }
    const sp_state_bytes bytes = sp_state_bytes_of(state);
    const double width = (double)shard.columns.size;
    const double element =
        sp_mean_row_bytes(table->dtype, width) / width + (double)bytes.per_element;
    return (double)new_elements * element + (double)new_rows * (double)bytes.per_row;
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
        old->dtype != table->dtype) {
        add_change(diff, table, old ? SHARDPLAN_TABLE_RESHAPED : SHARDPLAN_TABLE_ADDED, 0,
                   new_optimizer);
        return true;
    }
    /* Another optimizer starts afresh, so only the weights move. */
    const shardplan_optimizer_type state =
        new_optimizer ? SHARDPLAN_NO_OPTIMIZER : table->optimizer.type;
    const holdings held = list_holdings(&old->grid);
    if (!held.keys)
        return false;
    double bytes = 0;
    for (int64_t i = 0; i < sp_grid_shard_count(&table->grid); i++)
        bytes += bytes_to_receive(table, state, &held, sp_grid_shard(&table->grid, i));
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
    sp_tally tally = {0};
    if (sp_model_with_layers(plan, &hardware, &model) && sp_tally_plan(&model, &tally))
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
