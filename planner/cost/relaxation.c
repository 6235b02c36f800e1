#include "planner/cost/relaxation.h"

#include "base/alloc.h"
#include "planner/plan/memory.h"

#include <math.h>

enum {
    FINEST_PART = 64,     /* of a step: a piece below it is too small to matter */
    ALL_STEPS = 1 << 17,  /* counts of pieces, over all tables */
    SPELLED_FEATURES = 3, /* have each mix of routes listed; the others take the best of all */
};

typedef enum { ROWS, COLUMNS, GRID, FAMILY_COUNT } family;

static const int group_of[SP_SHARD_STAGES] = {[SP_COST_SEND_IDS] = SP_GROUP_IDS,
                                              [SP_COST_POOL] = SP_GROUP_ROWS,
                                              [SP_COST_UPDATE] = SP_GROUP_ROWS,
                                              [SP_COST_SEND_BAGS] = SP_GROUP_BAGS,
                                              [SP_COST_SEND_GRADIENTS] = SP_GROUP_BAGS};

/* The cuts whose largest piece is 1 / `coarsest` to 1 / `finest` of the table's rows. They do the
 * work of the one, and have the small pieces of the other. */
typedef struct {
    sp_shape shape; /* with the fewest pieces, on the fewest hosts */
    double coarsest, finest;
    double width;  /* the least that the widest piece has */
    bool is_final; /* it also stands for all finer cuts */
} cut_range;

static sp_cost part_cost(const sp_model *model, const sp_table *table, const sp_shape *shape,
                         double part, double width)
{
    const sp_band band = sp_typical_band(table, part);
    return sp_shard_cost(model, table, shape, &band, width);
}

static sp_relaxed_cut price(const sp_model *model, const sp_table *table, const cut_range *range,
                            sp_route route)
{
    sp_shape shape = range->shape;
    shape.has_route =
        shape.cut.row_bands > 1 || table->rows <= SP_MAX_BAND_ROWS || route == SP_ROUTE_DISTINCT;
    shape.route = route;
    const sp_cost common = sp_common_cost(model, table, &shape);
    sp_relaxed_cut cut = {.common = sp_cost_seconds(&common), .extras = common.extras};
    if (shape.cut.replicated)
        return cut;
    /* Uneven bands return fewer bags: the fewest if all but one are as large as they may be. */
    const double fewest = table->id_profile ? 1 : range->coarsest;
    const double bands = route == SP_ROUTE_MASKED ? (double)shape.cut.row_bands : fewest;
    const double columns = (double)shape.cut.column_bands, width = (double)table->columns / columns;
    const sp_cost full = part_cost(model, table, &shape, 1 / bands, width);
    sp_cost all = {0};
    if (bands > floor(bands))
        all = part_cost(model, table, &shape, 1 - floor(bands) / bands, width);
    sp_cost_add(&all, &full, floor(bands));
    sp_cost largest = {0};
    /* Under skew, the band with the most ids need not be the one with the most rows to fetch. */
    if (!range->is_final && table->id_profile && shape.cut.row_bands > 1)
        sp_cost_add(&largest, &all, fmin(range->width / width, 1) / ceil(range->finest));
    else if (!range->is_final)
        largest = part_cost(model, table, &shape, 1 / range->finest, range->width);
    for (int stage = 0; stage < SP_SHARD_STAGES; stage++) {
        cut.mean[group_of[stage]] += columns * all.seconds[stage] / model->plan->world_size;
        cut.largest[group_of[stage]] += largest.seconds[stage];
    }
    return cut;
}

/* Changes a feature's route; with `if_quicker`, each figure only for the better. */
static void reroute(sp_relaxed_cut *cut, const sp_relaxed_cut *from, const sp_relaxed_cut *to,
                    bool if_quicker)
{
    const double most = if_quicker ? 0 : INFINITY;
    cut->common += fmin(to->common - from->common, most);
    for (int group = 0; group < SP_GROUPS; group++) {
        cut->mean[group] += fmin(to->mean[group] - from->mean[group], most);
        cut->largest[group] += fmin(to->largest[group] - from->largest[group], most);
    }
    cut->extras |= if_quicker ? 0 : to->extras;
}

static void add(sp_relaxation *list, sp_relaxed_cut cut)
{
    list->failed = list->failed ||
                   !sp_reserve(&list->cuts, &list->capacity, list->count + 1, sizeof *list->cuts);
    if (!list->failed)
        list->cuts[list->count++] = cut;
}

/* More bands, even slivers, can change any feature's route, so each may take any. */
static void add_routes(sp_relaxation *list, const sp_model *model, const sp_table *table,
                       const cut_range *range)
{
    const size_t first = list->count;
    const sp_route usual = range->shape.cut.row_bands > 1 ? SP_ROUTE_BUCKETIZED : SP_ROUTE_MASKED;
    add(list, price(model, table, range, usual));
    sp_table alone = *table;
    alone.feature_count = 1;
    for (size_t f = 0; f < table->feature_count; f++) {
        alone.first_feature = table->first_feature + f;
        const size_t end = list->count;
        for (sp_route other = SP_ROUTE_MASKED; other <= SP_ROUTE_DISTINCT; other++) {
            if (other == SP_ROUTE_DISTINCT ? !sp_repeats_ids(model->plan, alone.first_feature)
                                           : other >= usual)
                continue;
            const sp_relaxed_cut from = price(model, &alone, range, usual);
            const sp_relaxed_cut to = price(model, &alone, range, other);
            for (size_t i = first; i < end; i++) {
                sp_relaxed_cut changed = list->cuts[i];
                reroute(&changed, &from, &to, f >= SPELLED_FEATURES);
                if (f < SPELLED_FEATURES)
                    add(list, changed);
                else
                    list->cuts[i] = changed;
            }
        }
    }
}

static void add_range(sp_relaxation *list, const sp_model *model, const sp_table *table,
                      cut_range range)
{
    const shardplan_plan *plan = model->plan;
    sp_cut *cut = &range.shape.cut;
    add_routes(list, model, table, &range);
    /* A masked feature needs no relay if each band has its own host, which a grid's never do. */
    if (cut->column_bands == 1 && cut->hosts < cut->row_bands &&
        cut->row_bands <= plan->world_size / plan->local_size) {
        cut->hosts = cut->row_bands;
        add_routes(list, model, table, &range);
    }
}

/* Into over `fewer` pieces, and at most `most`. A grid that names a host again only adds work to
 * the cut that names it once, so it needs no range of its own. */
static cut_range range_of(const shardplan_plan *plan, const sp_table *table, family kind,
                          double fewer, double most)
{
    const int64_t pieces = (int64_t)fewer + 1, hosts = sp_divide_up(pieces, plan->local_size);
    const double columns = (double)table->columns;
    if (kind == ROWS)
        return (cut_range){
            {.cut = {false, pieces, 1, hosts}, .column_hosts = 1}, fewer, most, .width = columns};
    if (kind == COLUMNS)
        return (cut_range){{.cut = {false, 1, pieces, 1}, .column_hosts = hosts},
                           1,
                           1,
                           .width = ceil(columns / most)};
    const int64_t height = sp_divide_up(table->rows, plan->local_size);
    const double bands = (double)table->rows / (double)height;
    return (cut_range){
        {.cut = {false, sp_divide_up(table->rows, height), pieces, 1}, .column_hosts = pieces},
        bands,
        bands,
        .width = ceil(columns / most)};
}

/* How finely to list a table's cuts. */
typedef struct {
    double least_pieces, enough_pieces, steps;
} detail;

static void add_family(sp_relaxation *list, const sp_model *model, const sp_table *table,
                       family kind, detail wanted)
{
    const shardplan_plan *plan = model->plan;
    const int ranks_each = kind == GRID ? plan->local_size : 1;
    const int places = plan->world_size / ranks_each;
    const double last = (double)SP_MIN(places, kind == ROWS ? table->rows : table->columns);
    double fewer = fmax(ceil(wanted.least_pieces / ranks_each) - 1, kind == COLUMNS ? 0 : 1);
    for (int step = 1; fewer < last; step++) {
        /* Rows can be cut anywhere, so there a count need not be whole. */
        const double more = kind == ROWS && !table->id_profile
                                ? fmin(fewer / 16, floor(fewer) + 1 - fewer + floor(fewer / 16))
                                : 1 + floor(fewer / 16);
        const double most = fmin(fewer + more, last);
        cut_range range = range_of(plan, table, kind, fewer, most);
        range.is_final = most * ranks_each >= wanted.enough_pieces || step >= wanted.steps;
        add_range(list, model, table, range);
        fewer = range.is_final ? last : most;
    }
}

static sp_relaxed_cut uncut(const sp_model *model, const sp_table *table, bool replicated)
{
    const cut_range range = {
        {.cut = {replicated, 1, 1, 1}, .column_hosts = 1}, 1, 1, .width = (double)table->columns};
    return price(model, table, &range, SP_ROUTE_MASKED);
}

static double mean_seconds(sp_relaxed_cut cut)
{
    for (int group = 0; group < SP_GROUPS; group++)
        cut.common += cut.mean[group];
    return cut.common;
}

/* Past this many, pieces are too small to lengthen any group of a step like `ideal`. */
static double enough_pieces(const sp_relaxed_cut *whole, const sp_relaxed_cut *ideal)
{
    double pieces = 0;
    for (int group = 0; group < SP_GROUPS; group++)
        pieces = fmax(pieces, whole->largest[group] /
                                  fmax(ideal->mean[group] / 2, mean_seconds(*ideal) / FINEST_PART));
    return pieces;
}

sp_relaxation sp_relax_tables(const sp_model *model, double most_bytes)
{
    const shardplan_plan *plan = model->plan;
    const sp_table *end = plan->tables + plan->table_count;
    sp_relaxed_cut ideal = {0}; /* each table whole or replicated, and all in balance */
    double work = 0;
    for (const sp_table *table = plan->tables; table < end; table++) {
        const sp_relaxed_cut whole = uncut(model, table, false), copies = uncut(model, table, true);
        const sp_relaxed_cut *best = mean_seconds(whole) < copies.common ? &whole : &copies;
        ideal.common += best->common;
        for (int group = 0; group < SP_GROUPS; group++)
            ideal.mean[group] += best->mean[group];
        work += mean_seconds(whole);
    }
    sp_relaxation list = {0};
    for (const sp_table *table = plan->tables; table < end && !list.failed; table++) {
        const sp_relaxed_cut whole = uncut(model, table, false);
        const detail wanted = {
            .least_pieces = fmin(sp_table_bytes(table) / most_bytes, plan->world_size),
            .enough_pieces = enough_pieces(&whole, &ideal),
            .steps = ALL_STEPS * (1 / (double)plan->table_count + mean_seconds(whole) / work) /
                     FAMILY_COUNT};
        if (wanted.least_pieces <= 1 && plan->world_size > 1)
            add(&list, uncut(model, table, true));
        const size_t first = list.count;
        for (int kind = 0; kind < FAMILY_COUNT; kind++)
            add_family(&list, model, table, (family)kind, wanted);
        if (list.count == first) /* no cut fits */
            add(&list, (sp_relaxed_cut){0});
        if (!list.failed)
            list.cuts[list.count - 1].ends_table = true;
    }
    return list;
}
