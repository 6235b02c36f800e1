#include "embedding/row_updates.h"

#include <inttypes.h>

void sp_row_updates_init(sp_row_updates *updates, sp_context *step, sp_arena *host,
                         bool (*takes_part)(const sp_table *table))
{
    size_t cells = 0, row_sums = 0, most_bands = 0;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        const size_t own = takes_part(table->table) ? table->cell_count : 0;
        cells += own;
        if (table->columns > 1 && sp_needs_whole_rows(table->table))
            row_sums += own * table->columns;
        most_bands = SP_MAX(most_bands, table->held_band_count);
    }
    updates->step = step;
    updates->jobs = SP_TAKE(host, sp_row_update, cells);
    updates->cells = SP_TAKE(host, const sp_cell *, cells);
    updates->sends.jobs = SP_TAKE(host, sp_copy, row_sums);
    updates->sums.jobs = SP_TAKE(host, sp_reduction, row_sums ? cells : 0);
    updates->sums.arrays = SP_TAKE(host, const float *, row_sums);
    updates->band_bytes = SP_TAKE(host, size_t, row_sums ? most_bands : 0);
    sp_exchanges_add(&step->exchanges, host, &updates->row_sums, 16);
}

void sp_add_row_update(sp_row_updates *updates, const sp_table_layout *table,
                       const sp_local_cell *cell, sp_row_update job)
{
    job.cell = cell->cell;
    if (sp_is_dynamic(table->table))
        job.cell.rows = (uint32_t)SP_MIN(table->table->rows + 1, SP_MAX_IDS);
    updates->cells[updates->count] = &cell->cell;
    updates->jobs[updates->count++] = job;
}

size_t sp_listed_ids(const sp_row_updates *updates, const sp_row_update *update)
{
    size_t ids = 0;
    for (uint32_t i = 0; i < update->lookups; i++)
        ids += updates->lookups[update->first_lookup + i].list.count;
    return ids;
}

void sp_lay_out_row_sums(sp_row_updates *updates, const sp_table_layout *table, bool is_max)
{
    sp_row_update *jobs = &updates->jobs[updates->count - table->cell_count];
    sp_reductions *sums = &updates->sums;
    size_t *band_bytes = updates->band_bytes;
    for (uint32_t i = 0; i < table->cell_count; i++) {
        const sp_local_cell *cell = &table->cells[i];
        const sp_rank_set *peers = &table->receivers[cell->band];
        const size_t ids = sp_listed_ids(updates, &jobs[i]);
        const size_t count = SP_MIN(ids, jobs[i].cell.rows), bytes = count * sizeof(float);
        band_bytes[cell->held_band] = bytes;
        jobs[i].row_sums = SP_TAKE(&updates->step->scratch, float, SP_MAX(count, 1));
        for (int peer = 0; peer < peers->count; peer++)
            updates->sends.jobs[updates->sends.count++] =
                (sp_copy){sp_segment_to(&updates->row_sums, peers->ranks[peer], bytes),
                          jobs[i].row_sums, bytes};
        sums->jobs[sums->count++] = (sp_reduction){.out = jobs[i].row_sums,
                                                   .count = count,
                                                   .first_array = (uint32_t)sums->array_count +
                                                                  cell->held_band * table->columns,
                                                   .arrays = table->columns,
                                                   .is_max = is_max};
    }
    for (uint32_t column = 0; column < table->columns; column++) {
        for (uint32_t held = 0; held < table->held_band_count; held++)
            sums->arrays[sums->array_count + (size_t)held * table->columns + column] =
                sp_segment_from(&updates->row_sums,
                                sp_owner_of(table, table->held_bands[held], column)->rank,
                                band_bytes[held]);
    }
    sums->array_count += (size_t)table->held_band_count * table->columns;
}

void sp_clear_row_updates(sp_row_updates *updates)
{
    updates->count = updates->sends.count = updates->sums.count = updates->sums.array_count = 0;
}

size_t sp_row_update_workspace(const sp_row_updates *updates, shardplan_error **error)
{
    const sp_context *step = updates->step;
    if (updates->count == 0)
        return 0;
    int64_t ids = 0, bags = 0;
    for (size_t i = 0; i < updates->lookup_count; i++) {
        ids += updates->lookups[i].list.count;
        bags += updates->lookups[i].list.bags;
    }
    if (SP_MAX(ids, bags) <= SP_MAX_IDS)
        return step->ops->update_workspace(step->runtime->device, updates->jobs, updates->count,
                                           updates->lookups);
    sp_add_fault(error, SHARDPLAN_INVALID,
                 "rank %d would sort %" PRId64 " ids of %" PRId64 " bags; allowed: up to %d of "
                 "each in a step; use a smaller batch",
                 step->rank, ids, bags, SP_MAX_IDS);
    return 0;
}

static void follow_stores(const sp_row_updates *updates)
{
    for (size_t j = 0; j < updates->count; j++) {
        sp_row_update *job = &updates->jobs[j];
        job->cell = *updates->cells[j];
        for (uint32_t i = 0; i < job->lookups; i++)
            updates->lookups[job->first_lookup + i].cell = job->cell;
    }
}

shardplan_status sp_run_row_updates(const sp_row_updates *updates, sp_stage stage,
                                    shardplan_error **error)
{
    sp_context *step = updates->step;
    const sp_device_ops *ops = step->ops;
    const sp_reductions *sums = &updates->sums;
    shardplan_status status = SHARDPLAN_OK;
    if (updates->count == 0)
        return status;
    if (step->layout->has_stores)
        follow_stores(updates);
    for (size_t j = 0; j < updates->count; j++) /* a save may have come since the layout */
        updates->jobs[j].cell.changed = updates->cells[j]->changed;
    ops->update_rows(step->queue, updates->jobs, updates->count, updates->lookups,
                     updates->lookup_count, false);
    if (sums->count > 0) {
        ops->copy(step->queue, updates->sends.jobs, updates->sends.count);
        status = sp_send(step, stage, &updates->row_sums, SP_HAND_OVER, error);
        if (status != SHARDPLAN_OK)
            return status;
        ops->reduce(step->queue, sums->jobs, sums->count, sums->arrays, sums->array_count);
        ops->update_rows(step->queue, updates->jobs, updates->count, updates->lookups,
                         updates->lookup_count, true);
    }
    sp_end_stage(step, stage);
    return status;
}
