#include "embedding/kept.h"

#include "base/alloc.h"

#include <string.h>

static const char what[] = "kept gradients";

enum { ARRAYS_PER_LOOKUP = 5 };

static void init(sp_context *context, sp_arena *host)
{
    sp_kept *kept = (sp_kept *)context;
    const sp_layout *layout = context->layout;
    size_t cells = 0;
    for (size_t t = 0; t < context->plan->table_count; t++)
        cells += layout->tables[t].cell_count;
    sp_update_init(&kept->update, context, host);
    kept->measures = SP_TAKE(host, sp_row_update, cells);
    kept->copies.jobs = SP_TAKE(host, sp_copy, (ARRAYS_PER_LOOKUP * layout->lookups));
    kept->spreads = SP_TAKE(host, sp_merge, layout->lookups);
    kept->parts = SP_TAKE(host, sp_bag_matrix, layout->lookups);
}

/* A backward's own, and its share of the merged ones. */
static int64_t lookup_bytes(const sp_kept *kept)
{
    return (int64_t)(2 * kept->context.layout->lookups * sizeof(sp_lookup));
}

static void release_from(sp_kept *kept, size_t first)
{
    sp_budget *budget = &kept->context.runtime->budget;
    while (kept->made > first) {
        sp_kept_backward *backward = &kept->backwards[--kept->made];
        sp_buffer_release(budget, &backward->buffer);
        sp_budget_refund(budget, lookup_bytes(kept));
        free(backward->lookups);
    }
}

static void destroy(sp_kept *kept)
{
    sp_context_close(&kept->context);
    sp_replicas_release(&kept->update.replicas);
    release_from(kept, 0);
    free(kept->backwards);
    free(kept->merged);
    free(kept);
}

shardplan_status sp_open_kept(shardplan_runtime *runtime, shardplan_error **error)
{
    if (runtime->kept)
        return SHARDPLAN_OK;
    sp_kept *kept = SP_NEW(sp_kept, 1);
    if (!kept)
        return sp_out_of_memory(error, what);
    const shardplan_status status = sp_context_open(&kept->context, runtime, init, error);
    if (status != SHARDPLAN_OK) {
        destroy(kept);
        return status;
    }
    runtime->kept = kept;
    runtime->destroy_kept = destroy;
    return SHARDPLAN_OK;
}

static shardplan_status add_backward(sp_kept *kept, shardplan_error **error)
{
    const size_t lookups = kept->context.layout->lookups, count = kept->made + 1;
    sp_budget *budget = &kept->context.runtime->budget;
    const shardplan_status status = sp_budget_charge(budget, lookup_bytes(kept), what, error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_lookup *own = SP_NEW(sp_lookup, lookups);
    if (!own || !sp_reserve(&kept->backwards, &kept->capacity, count, sizeof *kept->backwards) ||
        !sp_reserve(&kept->merged, &kept->merged_capacity, count * lookups + 1, sizeof *own)) {
        free(own);
        sp_budget_refund(budget, lookup_bytes(kept));
        return sp_out_of_memory(error, what);
    }
    kept->backwards[kept->made++] = (sp_kept_backward){.lookups = own};
    return SHARDPLAN_OK;
}

static void *copy_of(sp_kept *kept, sp_arena *memory, const void *array, size_t words)
{
    if (!array)
        return NULL;
    void *copy = SP_TAKE(memory, uint32_t, words);
    kept->copies.jobs[kept->copies.count++] = (sp_copy){copy, array, words * sizeof(uint32_t)};
    return copy;
}

static void lay_out_copy(sp_kept *kept, sp_arena *memory, const sp_lookup *from, sp_lookup *to)
{
    const sp_list *list = &from->list;
    const uint32_t width = from->cell.width;
    const size_t values = (size_t)list->bags * width;
    *to = *from;
    to->list.ids = copy_of(kept, memory, list->ids, list->count);
    to->list.offsets = copy_of(kept, memory, list->offsets, list->bags + (size_t)1);
    to->list.weights = copy_of(kept, memory, list->weights, list->count);
    to->list.positions = copy_of(kept, memory, list->positions, list->count);
    to->scales = copy_of(kept, memory, from->scales, list->bags);
    to->matrix = (sp_bag_matrix){
        .values = SP_TAKE(memory, char, (values * sp_float_bytes(from->matrix.dtype))),
        .winners = from->is_max ? SP_TAKE(memory, uint32_t, values) : NULL,
        .stride = width,
        .winner_stride = width,
        .dtype = from->matrix.dtype};
    kept->parts[kept->spread_count] = to->matrix;
    kept->spreads[kept->spread_count] = (sp_merge){.whole = from->matrix,
                                                   .bags = list->bags,
                                                   .width = width,
                                                   .first_part = (uint32_t)kept->spread_count,
                                                   .parts = 1,
                                                   .is_max = from->is_max};
    kept->spread_count++;
}

static size_t lay_out(sp_kept *kept, const sp_row_updates *rows)
{
    const sp_kept_backward *backward = &kept->backwards[kept->count];
    sp_arena memory = {.base = backward->buffer.data};
    kept->copies.count = kept->spread_count = 0;
    for (size_t i = 0; i < rows->lookup_count; i++) {
        const sp_lookup *from = &rows->lookups[i];
        backward->lookups[i] = (sp_lookup){.cell = from->cell,
                                           .first_row = from->first_row,
                                           .padding = from->padding,
                                           .is_max = from->is_max,
                                           .all_inside = from->all_inside};
    }
    for (const sp_row_update *job = rows->jobs; job < rows->jobs + rows->count; job++) {
        for (size_t i = job->first_lookup; i < job->first_lookup + job->lookups; i++) {
            if (rows->lookups[i].list.count > 0)
                lay_out_copy(kept, &memory, &rows->lookups[i], &backward->lookups[i]);
        }
    }
    return memory.used;
}

shardplan_status sp_make_room_to_keep(const sp_update *update, shardplan_error **error)
{
    shardplan_runtime *runtime = update->rows.step->runtime;
    shardplan_status status = sp_open_kept(runtime, error);
    sp_kept *kept = runtime->kept;
    if (status == SHARDPLAN_OK && kept->count == kept->made)
        status = add_backward(kept, error);
    if (status != SHARDPLAN_OK)
        return status;
    return sp_buffer_reserve(&runtime->budget, &kept->backwards[kept->count].buffer,
                             (int64_t)lay_out(kept, &update->rows), what, error);
}

void sp_keep(const sp_update *update, double gradient_scale)
{
    sp_context *step = update->rows.step;
    sp_kept *kept = step->runtime->kept;
    lay_out(kept, &update->rows);
    step->ops->copy(step->queue, kept->copies.jobs, kept->copies.count);
    step->ops->spread(step->queue, kept->spreads, kept->spread_count, kept->parts,
                      kept->spread_count);
    for (size_t i = 0; i < step->layout->lookups; i++)
        kept->backwards[kept->count].lookups[i].factor = (float)gradient_scale;
    for (size_t t = 0; t < step->plan->table_count; t++)
        step->runtime->states[t].is_kept |= update->takes_part[t];
    kept->count++;
    sp_end_stage(step, SP_STAGE_UPDATE);
}

void sp_merge_kept(sp_kept *kept)
{
    const sp_context *context = &kept->context;
    sp_lookup *next = kept->merged;
    for (size_t t = 0; t < context->plan->table_count; t++) {
        const sp_table_layout *table = &context->layout->tables[t];
        const size_t per_cell = sp_lookups_per_cell(table);
        kept->update.takes_part[t] = context->runtime->states[t].is_kept;
        for (size_t cell = 0; cell < table->cell_count; cell++) {
            for (size_t i = 0; i < kept->count; i++, next += per_cell)
                memcpy(next, &kept->backwards[i].lookups[table->first_lookup + cell * per_cell],
                       per_cell * sizeof *next);
        }
    }
}

void shardplan_runtime_drop_gradients(shardplan_runtime *runtime)
{
    if (!runtime)
        return;
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        runtime->states[p].epoch += runtime->states[p].is_kept;
        runtime->states[p].is_kept = false;
    }
    if (sp_kept_backwards(runtime) > 0) {
        /* One long accumulation shall not hold its memory for ever. */
        if (runtime->kept->made > 2 * runtime->kept->count)
            release_from(runtime->kept, runtime->kept->count);
        runtime->kept->count = 0;
    }
}
