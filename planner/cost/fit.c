#include "planner/cost/fit.h"

#include "base/alloc.h"
#include "planner/cost/hardware.h"
#include "planner/spmd/dense_memory.h"

#include <inttypes.h>

enum { LISTED_RANKS = 8 };

bool sp_plan_memory(const shardplan_plan *plan, sp_memory *ranks)
{
    sp_tables_memory(plan, ranks);
    return sp_add_dense_memory(plan, ranks);
}

static int64_t table_bytes_on(const shardplan_plan *plan, const sp_table *table, int rank)
{
    const sp_cut cut = sp_cut_of(plan, &table->grid);
    int64_t bytes = sp_asking_bytes(plan, table, &cut);
    for (int64_t i = 0; i < (cut.replicated ? 1 : sp_grid_shard_count(&table->grid)); i++) {
        if (!cut.replicated && table->grid.ranks[i] != rank)
            continue;
        const sp_shard shard = sp_grid_shard(&table->grid, i);
        const sp_band band = sp_band_at(table, shard.rows);
        bytes = sp_add(
            bytes, sp_memory_total(sp_shard_memory(plan, table, &cut, &band, shard.columns.size)));
    }
    return bytes;
}

void sp_note_largest(sp_largest *largest, const sp_table *table, double bytes)
{
    int at = SP_LARGEST_NAMED;
    for (; at > 0 && largest->tables[at - 1].bytes < bytes; at--)
        largest->tables[at] = largest->tables[at - 1];
    largest->tables[at] = (sp_holding){table, bytes};
}

void sp_put_largest(sp_text *out, const char *heading, const sp_largest *largest)
{
    for (int i = 0; i < SP_LARGEST_NAMED && largest->tables[i].table; i++) {
        sp_put(out, i == 0 ? heading : ", ");
        sp_put_table_name(out, largest->tables[i].table);
        sp_text_printf(out, " (%s)", sp_format_size(largest->tables[i].bytes).text);
    }
}

/* `card` names the hardware that sets the limit; NULL where memory_per_rank does. */
static shardplan_status refuse_rank(const shardplan_plan *plan, int rank, int64_t limit,
                                    const char *card, shardplan_error **error)
{
    const sp_memory memory = plan->memory[rank];
    const int64_t total = sp_memory_total(memory);
    sp_text line = {0};
    if (plan->source)
        sp_text_printf(&line, "%s: ", plan->source);
    if (total == SP_TOO_LARGE)
        sp_text_printf(&line, "the memory of rank %d passes the limit of 2^63 bytes", rank);
    else if (card)
        sp_text_printf(&line,
                       "rank %d needs %s, but a card of the hardware profile \"%s\" holds %s", rank,
                       sp_format_bytes(total).text, card, sp_format_bytes(limit).text);
    else
        sp_text_printf(&line,
                       "rank %d needs %" PRId64 " bytes (%s), but topology.memory_per_rank allows "
                       "%" PRId64 " (%s)",
                       rank, total, sp_format_bytes(total).text, limit,
                       sp_format_bytes(limit).text);
    sp_text_printf(&line,
                   ": %s of weights, %s of optimizer state, %s of buffers at batch_size %" PRId64,
                   sp_format_bytes(memory.weights).text, sp_format_bytes(memory.state).text,
                   sp_format_bytes(memory.buffers).text, plan->batch_size);
    sp_largest largest = {0};
    for (const sp_table *table = plan->tables; table < plan->tables + plan->table_count; table++)
        sp_note_largest(&largest, table,
                        table->grid.ranks ? (double)table_bytes_on(plan, table, rank) : 0);
    sp_put_largest(&line, "; its largest tables: ", &largest);
    shardplan_status status = total == SP_TOO_LARGE ? SHARDPLAN_INVALID : SHARDPLAN_DOES_NOT_FIT;
    if (line.failed)
        status = sp_out_of_memory(error, "a message");
    else
        sp_add_fault(error, status, "%s", line.data);
    free(line.data);
    return status;
}

bool sp_overflows(const shardplan_plan *plan)
{
    for (int rank = 0; plan->memory_limits && rank < plan->world_size; rank++) {
        if (sp_memory_total(plan->memory[rank]) > plan->memory_limits[rank])
            return true;
    }
    return false;
}

/* Against `limits` if there are any, or else against the card if there is one. */
static shardplan_status check_ranks(const shardplan_plan *plan, const int64_t *limits,
                                    const sp_hardware *card, shardplan_error **error)
{
    const int64_t otherwise = card ? sp_whole_bytes(card->memory_bytes) : SP_TOO_LARGE;
    shardplan_status status = SHARDPLAN_OK;
    int over = 0;
    for (int rank = 0; rank < plan->world_size; rank++) {
        const int64_t total = sp_memory_total(plan->memory[rank]);
        const int64_t limit = limits ? limits[rank] : otherwise;
        if (total < SP_TOO_LARGE && total <= limit)
            continue;
        if (++over > LISTED_RANKS)
            continue;
        const shardplan_status refused =
            refuse_rank(plan, rank, limit, card ? card->name : NULL, error);
        status = status == SHARDPLAN_OK ? refused : status;
    }
    if (over > LISTED_RANKS)
        sp_add_fault(error, status, "%s%s%d more ranks need too much memory",
                     plan->source ? plan->source : "", plan->source ? ": " : "",
                     over - LISTED_RANKS);
    return status;
}

shardplan_status sp_check_fit(const shardplan_plan *plan, bool within_limits,
                              shardplan_error **error)
{
    return check_ranks(plan, within_limits ? plan->memory_limits : NULL, NULL, error);
}

shardplan_status shardplan_plan_check_card(const shardplan_plan *plan, shardplan_error **error)
{
    if (plan->memory_limits)
        return SHARDPLAN_OK;
    sp_hardware card;
    const shardplan_status status = sp_load_hardware(plan, &card, error);
    return status == SHARDPLAN_OK && card.memory_bytes > 0 ? check_ranks(plan, NULL, &card, error)
                                                           : status;
}
