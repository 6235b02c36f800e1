/* Proving that tables cannot fit, and saying by how much. */
#include "planner/search/state.h"

#include "planner/plan/memory.h"

#include <math.h>
#include <stdlib.h>

/* Ends the sentence in `text` with advice for one rank or all, reports it and takes it over. */
static shardplan_status refuse(const sp_search *search, shardplan_status status, sp_text *text,
                               double short_bytes, int rank, shardplan_error **error)
{
    shardplan_plan *plan = search->plan;
    sp_put_remedies(search, rank, short_bytes, text);
    if (text->failed)
        status = sp_out_of_memory(error, "a message");
    else
        sp_add_fault(error, status, "%s: %s", plan->source ? plan->source : "plan", text->data);
    if (plan->refusal)
        free(text->data);
    else
        plan->refusal = text->data;
    return status;
}

/* The bytes by which a table alone fails to fit under a type. */
static double shortage_alone(const sp_search *search, const sp_item *item, shardplan_sharding type)
{
    double count;
    const double piece = sp_smallest_piece(search->plan, item->table, type, &count);
    double least_free = INFINITY, widest_gap = 0;
    for (int rank = 0; rank < search->plan->world_size; rank++) {
        /* What is kept free for the table may hold it. */
        const double bytes = sp_free_bytes(&search->tally, rank) + item->least_common_bytes;
        const double pieces = floor(bytes / piece);
        count -= pieces;
        if (count <= 0 && type != SHARDPLAN_DATA_PARALLEL)
            return 0;
        least_free = SP_MIN(least_free, bytes);
        widest_gap = SP_MAX(widest_gap, bytes - pieces * piece);
    }
    return type == SHARDPLAN_DATA_PARALLEL ? piece - least_free : count * (piece - widest_gap);
}

static shardplan_status check_alone(const sp_search *search, const sp_item *item,
                                    shardplan_error **error)
{
    const sp_table *table = item->table;
    double shortage = INFINITY;
    for (int type = SHARDPLAN_GRID; type > SHARDPLAN_AUTO && shortage > 0; type--) {
        if (sp_allows(table, type))
            shortage = fmin(shortage, shortage_alone(search, item, type));
    }
    if (shortage <= 0)
        return SHARDPLAN_OK;
    sp_text text = {0};
    sp_text_printf(&text, "table ");
    sp_put_table_name(&text, table);
    sp_text_printf(&text,
                   " cannot fit memory_per_rank under any directive that it allows: it "
                   "takes %s, and is at least %s short",
                   sp_format_size(sp_table_bytes(table)).text, sp_format_size(shortage).text);
    return refuse(search, SHARDPLAN_DOES_NOT_FIT, &text, shortage, SP_ALL_RANKS, error);
}

shardplan_status sp_check_room(const sp_search *search, shardplan_error **error)
{
    const shardplan_plan *plan = search->plan;
    double limits = 0, shortage = 0;
    int fullest = 0;
    if (!search->tally.has_limits)
        return SHARDPLAN_OK;
    for (int rank = 0; rank < plan->world_size; rank++) {
        limits += (double)plan->memory_limits[rank];
        shortage -= sp_free_bytes(&search->tally, rank);
        if (sp_free_bytes(&search->tally, rank) < sp_free_bytes(&search->tally, fullest))
            fullest = rank;
    }
    for (const sp_item *item = search->items; item < search->items + search->count; item++)
        shortage += item->least_bytes - plan->world_size * item->least_common_bytes;
    sp_text text = {0};
    if (shortage > 0) {
        sp_text_printf(&text,
                       "the tables%s cannot fit memory_per_rank: with their state and buffers they "
                       "need at least %s, and %d rank%s %s: %s (%.0f bytes) short",
                       plan->dense.layer_count ? " and dense layers" : "",
                       sp_format_size(limits + shortage).text, plan->world_size,
                       plan->world_size == 1 ? " has" : "s have", sp_format_size(limits).text,
                       sp_format_size(shortage).text, shortage);
        return refuse(search, SHARDPLAN_DOES_NOT_FIT, &text, shortage, SP_ALL_RANKS, error);
    }
    if (sp_free_bytes(&search->tally, fullest) < 0) {
        sp_text_printf(&text,
                       "rank %d cannot fit its memory_per_rank of %s: its pinned shards and what "
                       "every rank must hold leave it %s short",
                       fullest, sp_format_bytes(plan->memory_limits[fullest]).text,
                       sp_format_size(-sp_free_bytes(&search->tally, fullest)).text);
        return refuse(search, SHARDPLAN_DOES_NOT_FIT, &text,
                      -sp_free_bytes(&search->tally, fullest), fullest, error);
    }
    shardplan_status status = SHARDPLAN_OK;
    for (size_t i = 0; i < search->count && status == SHARDPLAN_OK; i++)
        status = check_alone(search, &search->items[i], error);
    return status;
}

shardplan_status sp_report_overflow(const sp_search *search, sp_packing packing, double overflow,
                                    shardplan_error **error)
{
    sp_text text = {0};
    sp_text_printf(&text, "%s; the closest plan found is %s short",
                   packing == SP_UNPACKABLE
                       ? "the tables that must stay whole cannot fit memory_per_rank in any packing"
                       : "found no plan within memory_per_rank, though one may exist",
                   sp_format_size(overflow).text);
    return refuse(search,
                  packing == SP_UNPACKABLE ? SHARDPLAN_DOES_NOT_FIT : SHARDPLAN_NO_PLAN_FOUND,
                  &text, overflow, SP_ALL_RANKS, error);
}
