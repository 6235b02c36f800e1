/* A report as a picture: a row per rank, grouped by host, with its memory on the left and its time
 * on the right. Shards are blocks, in the colour of their directive. Lengths are whole pixels. */
#include "planner/report/report.h"

#include "base/alloc.h"
#include "base/json/write.h"
#include "base/unicode.h"
#include "planner/spmd/dense_memory.h"

#include <math.h>
#include <string.h>

enum {
    WIDTH = 1040,
    MEMORY_X = 110,
    MEMORY_WIDTH = 500,
    TIME_X = 690,
    TIME_WIDTH = 270,
    TOP = 92,
    LEGEND_HEIGHT = 112,
    HOST_GAP = 8,
    CHARACTER_WIDTH = 7,
    LABELLED_HEIGHT = 14,
    SMALLEST_BLOCK = 3,
    NAMED_TABLES = 5,
    NAMED_CHARACTERS = 32,
    LINE_HEIGHT = 18,
};

static const char *const sharding_colors[] = {[SHARDPLAN_AUTO] =
                                                  "#b8bec6", /* shards too small to draw */
                                              [SHARDPLAN_DATA_PARALLEL] = "#f2d16b",
                                              [SHARDPLAN_TABLE_WISE] = "#8fb8e0",
                                              [SHARDPLAN_ROW_WISE] = "#93cf9b",
                                              [SHARDPLAN_COLUMN_WISE] = "#f0a875",
                                              [SHARDPLAN_TABLE_ROW_WISE] = "#7fd0c9",
                                              [SHARDPLAN_TABLE_COLUMN_WISE] = "#eda0b4",
                                              [SHARDPLAN_GRID] = "#bfa6de"};
static const char buffer_color[] = "#e2e5e9", dense_color[] = "#c9b18f";
static const char *const stage_colors[SP_STAGES] = {
    [SP_COST_ROUTE] = "#9aa5b1",          [SP_COST_SEND_IDS] = "#e8a33d",
    [SP_COST_POOL] = "#2f6fb0",           [SP_COST_SEND_BAGS] = "#d1603d",
    [SP_COST_COMBINE] = "#8cb4d9",        [SP_COST_DENSE_FORWARD] = dense_color,
    [SP_COST_DENSE_BACKWARD] = "#8f7655", [SP_COST_SPREAD] = "#b5d3a8",
    [SP_COST_SEND_GRADIENTS] = "#9c3f2e", [SP_COST_UPDATE] = "#3f8f5b",
    [SP_COST_ALL_REDUCE] = "#7d5ba6"};

typedef struct {
    const shardplan_report *report;
    sp_text *out;
    int row_height;
    double pixels_per_byte, pixels_per_ms;
    bool shows_limits;
    double *drawn_bytes; /* per rank */
    sp_memory *dense;    /* likewise */
} canvas;

static int row_y(const canvas *page, int rank)
{
    const int local_size = page->report->plan->local_size;
    return TOP + rank * page->row_height + (local_size > 1 ? rank / local_size * HOST_GAP : 0);
}

/* At most `limit` characters, none of which XML would refuse or read as markup. */
static void put_escaped(sp_text *out, const char *text, int limit)
{
    for (; *text && limit > 0; limit--) {
        const char *start = text;
        text = sp_next_character(text);
        if (limit == 1 && *text)
            sp_put(out, "&#8230;");
        else if (sp_steers_terminal(start) || sp_is_between(start, "\ufffe", "\uffff"))
            sp_put(out, "?");
        else if (strchr("<>&\"'", *start))
            sp_text_printf(out, "&#%d;", *start);
        else
            sp_text_append(out, start, (size_t)(text - start));
    }
}

static void put_label(sp_text *out, int x, int y, const char *style, const char *text, int limit)
{
    sp_text_printf(out, "<text x=\"%d\" y=\"%d\"%s>", x, y, style);
    put_escaped(out, text, limit);
    sp_put(out, "</text>\n");
}

static void put_box(sp_text *out, int x, int y, int width, int height, const char *color,
                    const char *title)
{
    sp_text_printf(out, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"%s\"><title>", x,
                   y, width, height, color);
    put_escaped(out, title, SP_SHOWN_BYTES);
    sp_put(out, "</title></rect>\n");
}

/* Adds a block to the right of a rank's others. */
static void put_block(canvas *page, int rank, double bytes, const char *color, const char *name)
{
    const int x = (int)(page->drawn_bytes[rank] * page->pixels_per_byte), y = row_y(page, rank);
    page->drawn_bytes[rank] += bytes;
    const int width = (int)(page->drawn_bytes[rank] * page->pixels_per_byte) - x;
    if (width <= 0)
        return;
    put_box(page->out, MEMORY_X + x, y, width - (width > 1), page->row_height - 1, color, name);
    const int characters = (width - 5) / CHARACTER_WIDTH;
    if (page->row_height >= LABELLED_HEIGHT && characters >= SP_MIN(sp_widen_for(0, name), 4))
        put_label(page->out, MEMORY_X + x + 3, y + page->row_height / 2 + 4, "", name, characters);
}

static void put_shards(canvas *page, const sp_table *table)
{
    for (int64_t i = 0; i < sp_grid_shard_count(&table->grid); i++) {
        const sp_shard shard = sp_grid_shard(&table->grid, i);
        const double bytes = (double)sp_memory_total(sp_storage_memory(
            table->dtype, table->optimizer.type, shard.rows.size, shard.columns.size));
        if (shard.columns.size > 0 && bytes * page->pixels_per_byte >= SMALLEST_BLOCK)
            put_block(page, shard.rank, bytes, sharding_colors[table->directive.type], table->name);
    }
}

static void put_time(canvas *page, int rank)
{
    const shardplan_report *report = page->report;
    double ms = 0;
    for (size_t i = 0; i < report->summary.stage_count; i++) {
        const int stage = (int)report->order[i], x = (int)(ms * page->pixels_per_ms);
        ms += 1e3 * report->common.seconds[stage];
        ms += stage < SP_SHARD_STAGES ? 1e3 * report->tally.ranks[rank].seconds[stage] : 0;
        const int width = (int)(ms * page->pixels_per_ms) - x;
        if (width > 0)
            put_box(page->out, TIME_X + x, row_y(page, rank), width, page->row_height - 1,
                    stage_colors[stage], report->stages[i].name);
    }
}

static void put_rank(canvas *page, int rank)
{
    const shardplan_plan *plan = page->report->plan;
    const shardplan_load *load = &page->report->ranks[rank];
    const sp_memory *memory = &plan->memory[rank];
    const int y = row_y(page, rank), middle = y + page->row_height / 2 + 4;
    sp_text *out = page->out;
    put_block(page, rank, (double)page->dense[rank].weights + (double)page->dense[rank].state,
              dense_color, "dense layers");
    put_block(page, rank, (double)memory->weights + (double)memory->state - page->drawn_bytes[rank],
              sharding_colors[SHARDPLAN_AUTO], "small shards");
    put_block(page, rank, (double)memory->buffers, buffer_color, "buffers");
    put_time(page, rank);
    if (page->shows_limits)
        put_box(out, MEMORY_X + (int)((double)plan->memory_limits[rank] * page->pixels_per_byte), y,
                1, page->row_height, "#c0392b", "memory_per_rank");
    const bool is_labelled = page->row_height >= LABELLED_HEIGHT;
    if (rank % plan->local_size == 0 &&
        (is_labelled || plan->local_size * page->row_height >= LABELLED_HEIGHT))
        sp_text_printf(out, "<text x=\"12\" y=\"%d\" font-weight=\"bold\">host %d</text>\n",
                       is_labelled ? middle : y + 10, rank / plan->local_size);
    if (!is_labelled)
        return;
    sp_text_printf(
        out,
        "<g text-anchor=\"end\"><text x=\"%d\" y=\"%d\">%d</text><text x=\"%d\" y=\"%d\">%s"
        "</text><text x=\"%d\" y=\"%d\">%.3f ms</text></g>\n",
        MEMORY_X - 6, middle, rank, TIME_X - 10, middle, sp_format_bytes(load->memory_bytes).text,
        WIDTH - 8, middle, load->busy_ms);
}

static void put_key(sp_text *out, int x, int y, int columns, int index, const char *color,
                    const char *name)
{
    x += index % columns * 132;
    y += index / columns * LINE_HEIGHT;
    put_box(out, x, y, 11, 11, color, name);
    put_label(out, x + 15, y + 10, "", name, SP_SHOWN_BYTES);
}

static void put_legend(canvas *page, int y)
{
    const shardplan_report *report = page->report;
    unsigned used = 0;
    int index = 0;
    for (size_t t = 0; t < report->plan->table_count; t++)
        used |= 1U << report->plan->tables[t].directive.type;
    for (int type = SHARDPLAN_DATA_PARALLEL; type <= SHARDPLAN_GRID; type++) {
        if (used & 1U << type)
            put_key(page->out, MEMORY_X, y, 4, index++, sharding_colors[type],
                    shardplan_sharding_name(type));
    }
    if (report->plan->dense.layer_count > 0)
        put_key(page->out, MEMORY_X, y, 4, index++, dense_color, "dense layers");
    put_key(page->out, MEMORY_X, y, 4, index++, sharding_colors[SHARDPLAN_AUTO], "small shards");
    put_key(page->out, MEMORY_X, y, 4, index, buffer_color, "buffers");
    for (int i = 0; i < (int)report->summary.stage_count; i++)
        put_key(page->out, TIME_X, y, 2, i, stage_colors[report->order[i]], report->stages[i].name);
}

/* The next table after `last` in falling time, and for equals in the plan's order; -1 starts. */
static int64_t next_slowest(const shardplan_report *report, int64_t last)
{
    const double *ms = report->alone_ms;
    int64_t next = -1;
    for (int64_t t = 0; t < (int64_t)report->plan->table_count; t++) {
        const bool follows = last < 0 || ms[t] < ms[last] || (ms[t] == ms[last] && t > last);
        if (follows && (next < 0 || ms[t] > ms[next]))
            next = t;
    }
    return next;
}

static void put_slowest_tables(canvas *page, int y, int count)
{
    const shardplan_report *report = page->report;
    sp_text *out = page->out;
    if (count > 0)
        put_label(out, MEMORY_X, y + 10, " font-weight=\"bold\"",
                  "The tables that take the most of the step, each on its busiest rank",
                  SP_SHOWN_BYTES);
    for (int64_t t = next_slowest(report, -1); t >= 0 && count-- > 0; t = next_slowest(report, t)) {
        const sp_table *table = &report->plan->tables[t];
        const double ms = report->alone_ms[t];
        y += LINE_HEIGHT;
        put_label(out, MEMORY_X, y + 10, "", table->name, NAMED_CHARACTERS);
        sp_text_printf(out, "<text x=\"%d\" y=\"%d\">",
                       MEMORY_X + NAMED_CHARACTERS * CHARACTER_WIDTH, y + 10);
        sp_put_placement(out, report->plan, table);
        sp_text_printf(out, "</text>\n<text x=\"%d\" y=\"%d\" text-anchor=\"end\">%.3f ms</text>\n",
                       WIDTH - 8, y + 10, ms);
        put_box(out, TIME_X, y, SP_MAX((int)(ms * page->pixels_per_ms), 1), LINE_HEIGHT - 5,
                sharding_colors[table->directive.type], table->name);
    }
}

/* The bytes that the memory panel spans: up to the limit, unless that would dwarf the shards. */
static double memory_span(const shardplan_report *report, bool *shows_limits)
{
    double used = 1, limit = 0;
    for (int rank = 0; rank < report->plan->world_size; rank++) {
        used = SP_MAX(used, (double)report->ranks[rank].memory_bytes);
        if (report->plan->memory_limits)
            limit = SP_MAX(limit, (double)report->plan->memory_limits[rank]);
    }
    *shows_limits = limit > 0 && limit <= 2 * used;
    return *shows_limits ? SP_MAX(used, limit) : used;
}

static void put_page(canvas *page, double span)
{
    const shardplan_report *report = page->report;
    const shardplan_plan *plan = report->plan;
    const shardplan_summary *summary = &report->summary;
    const int ranks = plan->world_size;
    sp_text *out = page->out;
    const int named = (int)SP_MIN(plan->table_count, NAMED_TABLES);
    const int bottom = row_y(page, ranks - 1) + page->row_height;
    const int below_legend = bottom + 16 + LEGEND_HEIGHT;
    const int height = below_legend + (named > 0 ? (named + 1) * LINE_HEIGHT + 8 : 0);
    sp_text_printf(out,
                   "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
                   "viewBox=\"0 0 %d %d\" "
                   "font-family=\"sans-serif\" font-size=\"11\" fill=\"#1f2933\">\n"
                   "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
                   WIDTH, height, WIDTH, height);
    sp_text_printf(
        out,
        "<text x=\"12\" y=\"26\" font-size=\"16\" font-weight=\"bold\">%zu table%s on %d rank%s: "
        "%.3f ms per %s, predicted</text>\n<text x=\"12\" y=\"46\" font-size=\"12\">%.1f%% above "
        "the lower bound. Longest stage: %s. Hardware: ",
        plan->table_count, plan->table_count == 1 ? "" : "s", ranks, ranks == 1 ? "" : "s",
        summary->predicted_ms, summary->training ? "training step" : "forward",
        sp_gap_percent(summary), report->stages[summary->bottleneck].name);
    put_escaped(out, summary->hardware, 40);
    sp_text_printf(out,
                   " (%s).</text>\n<g font-weight=\"bold\"><text x=\"%d\" y=\"%d\">Memory by rank, "
                   "0 to %s%s</text>"
                   "<text x=\"%d\" y=\"%d\">Time by rank, 0 to %.3f ms</text></g>\n",
                   report->model.hardware.origin, MEMORY_X, TOP - 10, sp_format_size(span).text,
                   page->shows_limits ? " (red: the limit)" : "", TIME_X, TOP - 10,
                   summary->predicted_ms);
    for (size_t t = 0; t < plan->table_count; t++)
        put_shards(page, &plan->tables[t]);
    for (int rank = 0; rank < ranks; rank++)
        put_rank(page, rank);
    put_legend(page, bottom + 16);
    put_slowest_tables(page, below_legend, named);
    sp_put(out, "</svg>\n");
}

void sp_render_svg(const shardplan_report *report, sp_text *out)
{
    const shardplan_plan *plan = report->plan;
    const shardplan_summary *summary = &report->summary;
    const int ranks = plan->world_size;
    bool shows_limits;
    const double span = memory_span(report, &shows_limits);
    canvas page = {report,
                   out,
                   ranks <= 8     ? 30
                   : ranks <= 128 ? 16
                                  : 5,
                   MEMORY_WIDTH / span,
                   TIME_WIDTH / summary->predicted_ms,
                   shows_limits,
                   SP_NEW(double, ranks),
                   SP_NEW(sp_memory, ranks)};
    if (page.drawn_bytes && page.dense && sp_add_dense_memory(plan, page.dense))
        put_page(&page, span);
    else
        out->failed = true;
    free(page.drawn_bytes);
    free(page.dense);
}
