/* Applies a file of changes. All that can fail comes first, where no lookup sees it. */
#include "base/alloc.h"
#include "checkpoint/changes.h"
#include "checkpoint/names.h"
#include "serve/model.h"

#include <time.h>

enum { PIECE_BYTES = 64 << 10 };

typedef struct {
    sp_served_table *served;
    sp_table_changes changes;
    uint32_t *rows;     /* where the changed rows go */
    size_t reused;      /* of those, so many were vacant */
    sp_index larger[2]; /* by side */
} staged_table;

static shardplan_status read_rows(const staged_table *staged, shardplan_error **error)
{
    const sp_cell *cell = &staged->served->cell;
    const sp_origin *origin = &staged->changes.origins[SP_WEIGHTS];
    const int64_t most = sp_divide_up(PIECE_BYTES, cell->row_bytes), count = staged->changes.count;
    char *piece = SP_NEW(char, most * cell->row_bytes);
    shardplan_status status = piece ? SHARDPLAN_OK : sp_out_of_memory(error, "changed rows");
    uint64_t sum = 0;
    for (int64_t first = 0; status == SHARDPLAN_OK && first < count; first += most) {
        const sp_range run = {first, SP_MIN(most, count - first)};
        status =
            sp_read_rows(origin, run, sp_row_formats[cell->dtype].file_type, piece, &sum, error);
        for (int64_t i = 0; status == SHARDPLAN_OK && i < run.size; i++)
            memcpy((char *)cell->weights + (size_t)staged->rows[first + i] * cell->row_bytes,
                   piece + i * cell->row_bytes, cell->row_bytes);
    }
    free(piece);
    return status == SHARDPLAN_OK ? sp_compare_checksum(origin, sum, 1, error) : status;
}

static uint64_t key_of(const int64_t *ids, int64_t index)
{
    return sp_mix((uint64_t)ids[index]);
}

/* So that files that touch the same rows never make an index grow. */
static size_t new_keys(const sp_index *index, const int64_t *ids, int64_t count)
{
    size_t found = 0;
    for (int64_t i = 0; index->entries && i < count; i++)
        found += sp_index_find(index, key_of(ids, i))->row != 0;
    return (size_t)count - found;
}

static shardplan_status stage(staged_table *staged, shardplan_error **error)
{
    sp_served_table *served = staged->served;
    const sp_table_changes *changes = &staged->changes;
    shardplan_status status = SHARDPLAN_OK;
    sp_base base = served->base;
    if (!base.version.weights && (status = sp_base_of(served->origins, NULL, &base, error)))
        return status;
    served->base = base;
    const size_t count = (size_t)changes->count;
    staged->reused = SP_MIN(count, served->vacant_count);
    if ((status = sp_check_order(changes, &base, served->table->name, false, error)) ||
        (status =
             sp_make_room_for_rows(served, count - staged->reused, changes->file->path, error)))
        return status;
    const size_t more = new_keys(served->indexes, changes->ids, changes->count) +
                        new_keys(served->indexes, changes->dropped, changes->dropped_count);
    if (!(staged->rows = SP_NEW(uint32_t, count)) ||
        !sp_reserve(&served->vacant, &served->vacant_capacity,
                    served->next_row - served->zero_row + count - staged->reused,
                    sizeof *served->vacant) ||
        !sp_index_prepare(&served->indexes[0], more, &staged->larger[0]) ||
        !sp_index_prepare(&served->indexes[1], more, &staged->larger[1]))
        return sp_out_of_memory(error, "changed rows");
    for (size_t i = 0; i < count; i++)
        staged->rows[i] = i < staged->reused
                              ? served->vacant[served->vacant_count - staged->reused + i]
                              : served->next_row + (uint32_t)(i - staged->reused);
    return read_rows(staged, error);
}

/* With `frees`, no lookup can still read the rows that it replaces. */
static void enter_rows(staged_table *staged, unsigned side, bool frees)
{
    sp_served_table *served = staged->served;
    const sp_table_changes *changes = &staged->changes;
    /* Copies, as lookups read the cache lines that these lie in. */
    sp_index index = served->indexes[side];
    size_t vacant = served->vacant_count;
    sp_index_grow(&index, &staged->larger[side]);
    for (int64_t i = -changes->dropped_count; i < changes->count; i++) {
        const uint64_t key = i < 0 ? key_of(changes->dropped, -1 - i) : key_of(changes->ids, i);
        const uint32_t row = i >= 0                                            ? staged->rows[i]
                             : sp_row_in_file(served, key) != served->zero_row ? served->zero_row
                                                                               : 0;
        const uint32_t before = sp_index_set(&index, key, row);
        if (frees && before > served->zero_row)
            served->vacant[vacant++] = before;
    }
    served->indexes[side] = index;
    served->vacant_count = vacant;
}

static void wait_for_readers(const shardplan_model *model, unsigned side)
{
    for (size_t stripe = 0; stripe < SP_READER_STRIPES; stripe++) {
        while (atomic_load(&model->turns->readers[stripe].sides[side]) != 0)
            nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
}

static void publish(shardplan_model *model, staged_table *tables)
{
    const unsigned side = atomic_load(&model->side);
    for (size_t t = 0; t < model->plan->table_count; t++)
        enter_rows(&tables[t], !side, false);
    atomic_store(&model->side, !side);
    wait_for_readers(model, side);
    for (staged_table *staged = tables; staged < tables + model->plan->table_count; staged++) {
        sp_served_table *served = staged->served;
        served->vacant_count -= staged->reused;
        served->next_row += (uint32_t)((size_t)staged->changes.count - staged->reused);
        if (staged->changes.file)
            served->base = (sp_base){.version = staged->changes.result};
        enter_rows(staged, side, true);
    }
}

static shardplan_status apply_file(shardplan_model *model, const shardplan_tensors *file,
                                   staged_table *tables, shardplan_error **error)
{
    shardplan_status status = sp_check_format_version(file, error);
    if (status == SHARDPLAN_OK && !sp_holds_changes(file))
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "%s holds no changes, as --save-changes writes them; open a whole checkpoint "
            "as a new model",
            file->path);
    if (status == SHARDPLAN_OK)
        status = sp_check_seal(file, error);
    bool has_any = false;
    for (size_t t = 0; status == SHARDPLAN_OK && t < model->plan->table_count; t++) {
        tables[t].served = &model->tables[t];
        status = sp_read_table_changes(&tables[t].changes, file, &model->match.contents, t, error);
        has_any |= tables[t].changes.file != NULL;
        if (status == SHARDPLAN_OK && tables[t].changes.file)
            status = stage(&tables[t], error);
    }
    if (status == SHARDPLAN_OK && !has_any)
        return sp_fail(error, SHARDPLAN_INVALID, "%s has changes for none of the tables of %s",
                       file->path, model->weights->sources->path);
    /* What serving does not need may still tell of damage. */
    sp_text scratch = {0};
    for (size_t i = 0; status == SHARDPLAN_OK && i < file->count; i++) {
        const sp_origin origin = sp_origin_of(&scratch, &file->tensors[i], true);
        status = scratch.failed ? sp_out_of_memory(error, "a checkpoint's names")
                 : sp_text_about(&scratch, SP_FOLLOWS_OF, origin.tensor)
                     ? SHARDPLAN_OK
                     : sp_verify_alone(&origin, error);
    }
    free(scratch.data);
    if (status == SHARDPLAN_OK)
        publish(model, tables);
    return status;
}

shardplan_status shardplan_model_apply(shardplan_model *model, const char *path,
                                       shardplan_error **error)
{
    if (!model)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the model is NULL", __func__);
    shardplan_tensors *file;
    shardplan_status status = shardplan_tensors_open(path, &file, error);
    if (status != SHARDPLAN_OK)
        return status;
    staged_table *tables = SP_NEW(staged_table, model->plan->table_count);
    pthread_mutex_lock(&model->turns->applying);
    if (atomic_exchange(&model->is_half_applied, true)) {
        status = sp_fail(
            error, SHARDPLAN_INVALID,
            "%s: this process was forked while a file was being applied; open the model anew",
            path);
    } else {
        status = tables ? apply_file(model, file, tables, error)
                        : sp_out_of_memory(error, "changed rows");
        model->is_half_applied = false;
    }
    pthread_mutex_unlock(&model->turns->applying);
    for (size_t t = 0; tables && t < model->plan->table_count; t++) {
        sp_table_changes_destroy(&tables[t].changes);
        free(tables[t].rows);
        free(tables[t].larger[0].entries);
        free(tables[t].larger[1].entries);
    }
    free(tables);
    shardplan_tensors_close(file);
    return status;
}
