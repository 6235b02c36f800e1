#include "checkpoint/selection.h"

#include "base/alloc.h"
#include "exchange/agree.h"
#include "runtime/store.h"
#include "runtime/tracking.h"

static int by_key(const void *a, const void *b)
{
    const uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* Leaves out the vacant slots, and sorts the others by key. */
static bool order_slots(sp_shard_selection *out, sp_store *store)
{
    sp_entry *entries = SP_NEW(sp_entry, out->own.changed);
    if (!entries || !(out->last_steps = SP_NEW(int64_t, out->own.changed))) {
        free(entries);
        return false;
    }
    sp_move_rows(store->runtime->queue, store->piece, store->map.entries, sizeof *entries,
                 out->rows, (size_t)out->own.changed, entries, false);
    size_t count = 0;
    for (int64_t i = 0; i < out->own.changed; i++) {
        entries[i].next = (uint32_t)out->rows[i];
        if (entries[i].stamp != SP_VACANT && out->rows[i] != 0)
            entries[count++] = entries[i];
    }
    qsort(entries, count, sizeof *entries, by_key);
    for (size_t i = 0; i < count; i++) {
        out->rows[i] = entries[i].next;
        out->ids[i] = (int64_t)sp_unmix(entries[i].key);
        out->last_steps[i] = sp_step_of(entries[i].stamp);
    }
    out->own.changed = (int64_t)count;
    if (store->lost_count > 0)
        qsort(store->lost_keys, store->lost_count, sizeof *store->lost_keys, by_key);
    free(entries);
    return true;
}

/* False when out of memory. */
static bool select_in_shard(sp_selection *selection, shardplan_runtime *runtime, size_t index)
{
    const sp_stored_shard *shard = &runtime->shards[index];
    sp_shard_selection *out = &selection->shards[index];
    sp_store *store = shard->store;
    out->speaks = shard->columns.offset == 0 &&
                  (!runtime->layout->tables[shard->parameter].replicated || runtime->rank == 0);
    out->own.held = store ? store->held : shard->rows.size;
    if (!sp_has_base(runtime, shard->parameter))
        return true;
    out->own.dropped = store ? store->lost_count : 0;
    out->own.changed = sp_changed_rows(runtime, shard, NULL);
    if (!selection->changes_only)
        return true;
    out->rows = SP_NEW(int64_t, out->own.changed);
    out->ids = SP_NEW(int64_t, out->own.changed);
    if (!out->rows || !out->ids)
        return false;
    (void)sp_changed_rows(runtime, shard, out->rows);
    for (int64_t i = 0; i < out->own.changed; i++)
        out->ids[i] = shard->rows.offset + out->rows[i];
    return !store || order_slots(out, store);
}

static shardplan_status select_here(sp_selection *selection, shardplan_runtime *runtime,
                                    shardplan_error **error)
{
    for (size_t t = 0; selection->changes_only && t < runtime->plan->table_count; t++) {
        if (!sp_has_base(runtime, t))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "--save-changes (from C, changes_only) needs a base, but table \"%s\" "
                           "has not been loaded whole from a file or saved to one, or has been "
                           "overwritten since; first save a whole checkpoint",
                           runtime->plan->tables[t].name);
    }
    const shardplan_status status = sp_runtime_wait(runtime, error);
    if (status != SHARDPLAN_OK)
        return status;
    bool allocated = true;
    runtime->device->ops->begin(runtime->queue, NULL);
    for (size_t s = 0; allocated && s < selection->shard_count; s++)
        allocated = select_in_shard(selection, runtime, s);
    const shardplan_status ended = runtime->device->ops->end(runtime->queue, error);
    return allocated ? ended : sp_out_of_memory(error, "the list of changed rows");
}

/* Before `bands` are added up over the ranks it fills them in; afterwards it reads them. */
static void walk_bands(sp_selection *selection, const shardplan_runtime *runtime,
                       sp_row_tally *bands, bool are_added)
{
    for (size_t t = 0; t < runtime->plan->table_count; t++) {
        const sp_table_layout *table = &runtime->layout->tables[t];
        const sp_parameter_state *state = &runtime->states[t];
        sp_row_tally *sum = &selection->tables[t];
        for (uint32_t band = 0; are_added && band < table->bands; band++) {
            const sp_row_tally own = bands[band];
            bands[band] = *sum;
            *sum = (sp_row_tally){sum->held + own.held, sum->changed + own.changed,
                                  sum->dropped + own.dropped};
        }
        for (size_t s = state->first_shard; s < state->first_shard + state->shard_count; s++) {
            sp_shard_selection *shard = &selection->shards[s];
            sp_row_tally *band = &bands[sp_band_with(table, runtime->shards[s].rows.offset)];
            if (are_added)
                shard->before = *band;
            else if (shard->speaks)
                *band = shard->own;
        }
        bands += table->bands;
    }
}

shardplan_status sp_select_rows(sp_selection *selection, shardplan_runtime *runtime,
                                bool changes_only, const char *call, shardplan_error **error)
{
    const size_t tables = runtime->plan->table_count;
    size_t band_count = 0;
    for (size_t t = 0; t < tables; t++)
        band_count += runtime->layout->tables[t].bands;
    *selection = (sp_selection){changes_only, shardplan_runtime_shard_count(runtime),
                                SP_NEW(sp_shard_selection, runtime->shard_count),
                                SP_NEW(sp_row_tally, tables + band_count)};
    shardplan_error *local = NULL;
    const bool allocated = selection->shards && selection->tables;
    shardplan_status status = allocated ? select_here(selection, runtime, &local)
                                        : sp_out_of_memory(&local, "a checkpoint's header");
    status = sp_comm_agree(runtime->comm, &(sp_intent){.call = call}, status, local, error);
    if (status != SHARDPLAN_OK || !allocated)
        return status;
    sp_row_tally *bands = selection->tables + tables;
    walk_bands(selection, runtime, bands, false);
    status = sp_comm_add(runtime->comm, (uint64_t *)bands,
                         band_count * sizeof *bands / sizeof(uint64_t), error);
    walk_bands(selection, runtime, bands, true);
    return status;
}

void sp_selection_destroy(sp_selection *selection)
{
    for (size_t s = 0; selection->shards && s < selection->shard_count; s++) {
        free(selection->shards[s].rows);
        free(selection->shards[s].ids);
        free(selection->shards[s].last_steps);
    }
    free(selection->shards);
    free(selection->tables);
}
