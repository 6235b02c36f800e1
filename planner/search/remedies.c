/* Saying what takes the memory that is short, and what would help. */
#include "planner/search/state.h"

#include "base/alloc.h"
#include "planner/cost/fit.h"
#include "planner/plan/keys.h"
#include "planner/spmd/dense_memory.h"

#include <math.h>

#define NEGLIGIBLE_PART 0.1 /* of a shortage */

/* Bytes on the ranks in question, at the least. */
typedef struct {
    const sp_search *search;
    int rank; /* or SP_ALL_RANKS */
    double limits, needed, dense;
    double shared; /* the tables that are not replicated: all that more ranks would share */
    double by_batch, by_dtype, by_optimizer, by_sharding; /* what each change would save */
    double by_int8, by_int4;
    shardplan_optimizer_type leaner;
    sp_largest largest;
    sp_holding largest_replica;
} account;

static bool must_replicate(const sp_table *table)
{
    return table->directive.type == SHARDPLAN_AUTO
               ? table->directive.allow == 1U << SHARDPLAN_DATA_PARALLEL
               : table->grid.copies > 1;
}

static double rank_count(const account *sum)
{
    return sum->rank < 0 ? sum->search->plan->world_size : 1;
}

/* The weights and state that a table would put on those ranks with this dtype and optimizer. */
static double storage_bytes(const account *sum, const sp_table *table, shardplan_dtype dtype,
                            shardplan_optimizer_type optimizer)
{
    const sp_memory whole = sp_storage_memory(dtype, optimizer, table->rows, table->columns);
    if (must_replicate(table))
        return rank_count(sum) * (double)sp_memory_total(whole);
    if (sum->rank < 0)
        return (double)sp_memory_total(whole);
    double bytes = 0;
    for (int64_t i = 0; table->grid.ranks && i < sp_grid_shard_count(&table->grid); i++) {
        const sp_shard shard = sp_grid_shard(&table->grid, i);
        if (shard.rank == sum->rank && shard.columns.size > 0)
            bytes += (double)sp_memory_total(
                sp_storage_memory(dtype, optimizer, shard.rows.size, shard.columns.size));
    }
    return bytes;
}

static void count_replica(account *sum, const shardplan_plan *one_sample, const sp_table *table)
{
    const sp_cut copies = {.replicated = true, .row_bands = 1, .column_bands = 1, .hosts = 1};
    const sp_band whole = sp_typical_band(table, 1);
    const sp_memory copy = sp_shard_memory(one_sample, table, &copies, &whole, table->columns);
    const double share = sp_table_bytes(table) / one_sample->world_size;
    const double saved = rank_count(sum) * ((double)sp_memory_total(copy) - share);
    sum->by_sharding += saved;
    if (saved > sum->largest_replica.bytes)
        sum->largest_replica = (sp_holding){table, saved};
}

static void count_table(account *sum, const shardplan_plan *one_sample, const sp_table *table)
{
    const shardplan_optimizer_type optimizer = table->optimizer.type;
    const double bytes = storage_bytes(sum, table, table->dtype, optimizer);
    const shardplan_optimizer_type leaner = sp_optimizer_kinds[optimizer].leaner;
    sum->by_dtype += fmax(bytes - storage_bytes(sum, table, SHARDPLAN_BF16, optimizer), 0);
    if (!optimizer && table->max_norm == 0) {
        sum->by_int8 += fmax(bytes - storage_bytes(sum, table, SHARDPLAN_INT8, optimizer), 0);
        sum->by_int4 += fmax(bytes - storage_bytes(sum, table, SHARDPLAN_INT4, optimizer), 0);
    }
    if (leaner) {
        sum->by_optimizer += bytes - storage_bytes(sum, table, table->dtype, leaner);
        sum->leaner = leaner;
    }
    if (must_replicate(table) && one_sample->world_size > 1)
        count_replica(sum, one_sample, table);
    else
        sum->shared += bytes;
    sp_note_largest(&sum->largest, table, bytes);
}

/* What `fill` puts on those ranks; NAN when out of memory. */
static double measure(const account *sum, const shardplan_plan *plan,
                      bool (*fill)(const shardplan_plan *, sp_memory *))
{
    sp_memory *ranks = SP_NEW(sp_memory, plan->world_size);
    const bool done = ranks && fill(plan, ranks);
    double bytes = done ? 0 : NAN;
    for (int rank = 0; done && rank < plan->world_size; rank++)
        bytes += sum->rank < 0 || sum->rank == rank ? (double)sp_memory_total(ranks[rank]) : 0;
    free(ranks);
    return bytes;
}

/* `plan` is the search's, at any batch size. One rank need only ask for the auto tables. */
static double needed_bytes(const account *sum, const shardplan_plan *plan)
{
    const sp_search *search = sum->search;
    double bytes = measure(sum, plan, sp_plan_memory);
    for (const sp_item *item = search->items; item < search->items + search->count; item++) {
        double least = INFINITY;
        for (size_t i = 0; i < item->option_count; i++) {
            const sp_cut *cut = &item->options[i].shape.cut;
            least = fmin(least, sum->rank < 0 ? sp_cut_bytes(plan, item->table, cut)
                                              : sp_common_bytes(plan, item->table, cut));
        }
        bytes += least;
    }
    return bytes;
}

/* False when out of memory. */
static bool add_up(account *sum)
{
    const shardplan_plan *plan = sum->search->plan;
    shardplan_plan one_sample = *plan;
    one_sample.batch_size = 1;
    for (int rank = 0; rank < plan->world_size; rank++)
        sum->limits += sum->rank < 0 || sum->rank == rank ? (double)plan->memory_limits[rank] : 0;
    sum->dense = measure(sum, plan, sp_add_dense_memory);
    sum->needed = needed_bytes(sum, plan);
    sum->by_batch = sum->needed - needed_bytes(sum, &one_sample);
    for (size_t t = 0; t < plan->table_count; t++)
        count_table(sum, &one_sample, &plan->tables[t]);
    return !isnan(sum->dense + sum->by_batch);
}

/* Whether the shards that stay where they are, however many ranks join, fit there. */
static bool fixed_shards_fit(const shardplan_plan *plan, double unshared, sp_text *text)
{
    double *bytes = SP_NEW(double, plan->world_size);
    text->failed |= !bytes;
    bool fits = bytes != NULL;
    for (size_t t = 0; fits && t < plan->table_count; t++) {
        const sp_table *table = &plan->tables[t];
        const bool is_fixed = table->grid.ranks && table->directive.places;
        for (int64_t i = 0; is_fixed && i < sp_grid_shard_count(&table->grid); i++) {
            const sp_shard shard = sp_grid_shard(&table->grid, i);
            bytes[shard.rank] += (double)sp_memory_total(sp_storage_memory(
                table->dtype, table->optimizer.type, shard.rows.size, shard.columns.size));
            fits &= bytes[shard.rank] + unshared <= (double)plan->memory_limits[shard.rank];
        }
    }
    free(bytes);
    return fits;
}

/* Whether each auto table can be cut into pieces that an empty rank holds. */
static bool pieces_fit(const sp_search *search, double unshared)
{
    double room = 0, ignored;
    for (int rank = 0; rank < search->plan->world_size; rank++)
        room = fmax(room, (double)search->plan->memory_limits[rank] - unshared);
    for (const sp_item *item = search->items; item < search->items + search->count; item++) {
        bool fits = must_replicate(item->table);
        for (int type = SHARDPLAN_GRID; type > SHARDPLAN_DATA_PARALLEL; type--)
            fits |= sp_allows(item->table, type) &&
                    sp_smallest_piece(search->plan, item->table, type, &ignored) <= room;
        if (!fits)
            return false;
    }
    return true;
}

/* Each rank brings its own batch, so spreading the tables helps only if that leaves it room. */
static void suggest_spreading(const account *sum, sp_text *text)
{
    const sp_search *search = sum->search;
    const shardplan_plan *plan = search->plan;
    const double room = sum->limits - (sum->needed - sum->shared);
    if (room <= 0)
        return;
    const double unshared = (sum->needed - sum->shared) / plan->world_size;
    const int unit = plan->has_local_size ? plan->local_size : 1;
    const double ranks = ceil(sum->shared / room * plan->world_size / unit) * unit;
    const bool pins_fit = fixed_shards_fit(plan, unshared, text);
    if (ranks <= SP_MAX_RANKS && pins_fit && pieces_fit(search, unshared)) {
        sp_text_printf(text, "; more ranks");
        if (ranks > plan->world_size)
            sp_text_printf(text, " (at least %.0f)", ranks);
    }
    if (!pins_fit)
        sp_text_printf(text, "; moving or cutting the pinned shards that overflow their ranks");
    bool any_rigid = false;
    for (const sp_item *item = search->items; item < search->items + search->count; item++)
        any_rigid |= !sp_allows(item->table, SHARDPLAN_ROW_WISE) && !must_replicate(item->table);
    if (any_rigid)
        sp_text_printf(text, "; row_wise in every \"allow\"");
}

static void suggest_savings(const account *sum, double least, sp_text *text)
{
    if (sum->dense > least)
        sp_text_printf(text, "; dense layers that are smaller, or cut over dense.mesh");
    if (sum->largest_replica.table && sum->by_sharding > least) {
        sp_text_printf(text, "; row_wise in place of data_parallel, first for ");
        sp_put_table_name(text, sum->largest_replica.table);
        sp_text_printf(text, " (saves %s)", sp_format_size(sum->largest_replica.bytes).text);
    }
    if (sum->by_dtype > least)
        sp_text_printf(text, "; dtype fp16 or bf16 (saves %s)", sp_format_size(sum->by_dtype).text);
    if (sum->by_int8 > least)
        sp_text_printf(text, "; dtype int8 for the tables that only look up (saves %s)",
                       sp_format_size(sum->by_int8).text);
    if (sum->by_int4 > least)
        sp_text_printf(text, "; dtype int4 for %s (saves %s)",
                       sum->by_int8 > least ? "those" : "the tables that only look up",
                       sp_format_size(sum->by_int4).text);
    if (sum->by_optimizer > least)
        sp_text_printf(text, "; optimizer %s (saves %s)", shardplan_optimizer_name(sum->leaner),
                       sp_format_size(sum->by_optimizer).text);
    if (sum->by_batch > least)
        sp_text_printf(text, "; a smaller batch_size (saves up to %s)",
                       sp_format_size(sum->by_batch).text);
}

void sp_put_remedies(const sp_search *search, int rank, double short_bytes, sp_text *text)
{
    account sum = {.search = search, .rank = rank};
    if (!add_up(&sum)) {
        text->failed = true;
        return;
    }
    const double least = NEGLIGIBLE_PART * short_bytes;
    if (sum.dense > 0)
        sp_text_printf(text, "; the dense layers take %s", sp_format_size(sum.dense).text);
    sp_put_largest(text,
                   rank < 0 ? "; the largest tables: " : "; its largest tables: ", &sum.largest);
    sp_text_printf(text, ". What would help: a larger memory_per_rank");
    if (rank < 0)
        suggest_spreading(&sum, text);
    else if (sum.shared > least)
        sp_text_printf(text, "; moving pinned shards off rank %d, or leaving their tables on auto",
                       rank);
    suggest_savings(&sum, least, text);
}
