/* Changes each named row once: finds the runs in a block of sorted ids, and acts on their rows. */
#include "kernels/cpu/fused_update.h"
#include "kernels/cpu/marks.h"
#include "kernels/cpu/rules.h"
#include "kernels/cpu/workspace.h"

/* Few rows go from sum to update at a time, so that memory stays busy through both. */
enum { MOST_BATCH_ROWS = 32, BATCH_FLOATS = 512 };

typedef struct {
    const sp_row_update *jobs;
    const sp_lookup *lookups;
    sp_update_memory memory;
    bool second_pass;
} update_call;

/* The runs that start in a block. */
typedef struct {
    uint32_t rows[SP_BLOCK_IDS], starts[SP_BLOCK_IDS + 1];
    size_t count;
} block_runs;

static void find_runs(const sp_sorted_ids *sorted, uint32_t block, block_runs *runs)
{
    const sp_sorted_id *ids = sorted->ids;
    const uint32_t first = block * SP_BLOCK_IDS;
    uint32_t end = SP_MIN(first + SP_BLOCK_IDS, sorted->count);
    uint32_t row = first > 0 ? sp_row_of(ids[first - 1]) : SP_NONE;
    size_t count = 0;
    for (uint32_t i = first; i < end; i++) {
        runs->rows[count] = sp_row_of(ids[i]);
        runs->starts[count] = i;
        count += sp_row_of(ids[i]) != row;
        row = sp_row_of(ids[i]);
    }
    while (count > 0 && end < sorted->count && sp_row_of(ids[end]) == row)
        end += end % SP_BLOCK_IDS == 0 && sp_one_row_fills(sorted, end / SP_BLOCK_IDS)
                   ? SP_BLOCK_IDS
                   : 1;
    runs->starts[count] = end;
    runs->count = count;
}

/* Both places are the same in every cell of the band, and within min(rows, ids). */
static float *row_sum(const sp_row_update *job, const sp_sorted_ids *sorted, const block_runs *runs,
                      size_t run)
{
    return &job->row_sums[job->cell.rows <= sorted->listed ? runs->rows[run] : runs->starts[run]];
}

static void renorm_rows(const sp_row_update *job, const sp_sorted_ids *sorted,
                        const block_runs *runs, bool second_pass)
{
    const sp_cell *cell = &job->cell;
    const size_t ahead = sp_rows_ahead(cell->row_bytes);
    for (size_t run = 0; run < runs->count; run++) {
        const uint32_t row = runs->rows[run];
        if (run + ahead < runs->count)
            sp_prefetch(sp_row(cell, runs->rows[run + ahead]), cell->row_bytes);
        const float measure = second_pass ? *row_sum(job, sorted, runs, run)
                                          : SP_ISA(sp_measure_row)(cell, row, job->norm_type);
        if (job->row_sums && !second_pass)
            *row_sum(job, sorted, runs, run) = measure;
        else
            SP_ISA(sp_limit_row)(cell, row, measure, job->norm_type, job->max_norm);
    }
}

static void keep_gradients(const sp_row_update *job, const sp_row_batch *batch)
{
    const size_t width = job->cell.width;
    for (size_t k = 0; k < batch->count; k++) {
        float *row = job->dense + batch->rows[k] * (width + job->has_marks);
        memcpy(row, batch->gradients + k * width, width * sizeof *row);
        if (job->has_marks)
            row[width] = 1;
    }
}

static void update_runs(const update_call *call, const sp_row_update *job,
                        const sp_sorted_ids *sorted, const block_runs *runs, float *sums)
{
    const size_t width = job->cell.width;
    const size_t most = SP_MIN((BATCH_FLOATS + width - 1) / width, (size_t)MOST_BATCH_ROWS);
    const bool updates = job->action == SP_APPLY_RULE && (call->second_pass || !job->row_sums);
    const size_t ahead = SP_MIN(sp_rows_ahead(job->cell.row_bytes), runs->count);
    for (size_t run = 0; updates && run < ahead; run++)
        SP_ISA(sp_prefetch_row)(&job->cell, &job->rule, runs->rows[run]);

    float squares[MOST_BATCH_ROWS];
    size_t first = SP_ISA(sp_fused_update)(job, sorted, runs->rows, runs->starts, runs->count);
    for (; first < runs->count; first += most) {
        const sp_row_batch batch = {.rows = runs->rows + first,
                                    .count = SP_MIN(most, runs->count - first),
                                    .known = runs->count - first,
                                    .gradients = sums,
                                    .stride = width,
                                    .squares = call->second_pass ? squares : NULL};
        SP_ISA(sp_sum_runs)(sorted, width, runs->starts + first, batch.count, sums);
        for (size_t k = 0; job->row_sums && k < batch.count; k++) {
            float *place = row_sum(job, sorted, runs, first + k);
            if (call->second_pass)
                squares[k] = *place;
            else
                *place = SP_ISA(sp_sum_of_squares)(&job->cell, &job->rule, batch.rows[k],
                                                   sums + k * width);
        }
        if (updates)
            SP_ISA(sp_apply_rule)(&job->cell, &job->rule, &batch);
        else if (job->action == SP_ACCUMULATE)
            keep_gradients(job, &batch);
        for (size_t k = 0; job->action == SP_MEASURE && k < batch.count; k++)
            job->square_sums[runs->starts[first + k] / SP_MEASURED_IDS] +=
                SP_ISA(sp_sum_of_squares)(&job->cell, NULL, 0, sums + k * width);
    }
    if (updates && job->cell.changed)
        sp_mark_rising(job->cell.changed, runs->rows, runs->count);
}

static sp_range blocks_of(const sp_sorted_ids *sorted, sp_share share)
{
    return sp_share_of(share, (uint64_t)sp_divide_up(sorted->count, SP_BLOCK_IDS));
}

static void sum_filled_blocks(const sp_row_update *job, const sp_sorted_ids *sorted, sp_share share)
{
    const sp_range blocks = blocks_of(sorted, share);
    for (int64_t block = blocks.offset; sorted->terms && block < blocks.offset + blocks.size;
         block++)
        SP_ISA(sp_sum_block)(sorted, job->cell.width, (uint32_t)block);
}

static void update_blocks(const update_call *call, const sp_row_update *job,
                          const sp_sorted_ids *sorted, sp_share share)
{
    const sp_range blocks = blocks_of(sorted, share);
    _Alignas(SP_LINE_BYTES) float nearby[SP_STACK_FLOATS];
    float *sums = nearby;
    if (job->cell.width > SP_STACK_FLOATS)
        sums = call->memory.thread_rows + (size_t)share.thread * call->memory.thread_floats;
    block_runs runs;
    for (int64_t block = blocks.offset; block < blocks.offset + blocks.size; block++) {
        find_runs(sorted, (uint32_t)block, &runs);
        if (job->action == SP_RENORM)
            renorm_rows(job, sorted, &runs, call->second_pass);
        else
            update_runs(call, job, sorted, &runs, sums);
    }
}

static void sort_share(const void *context, size_t index, sp_share share)
{
    const update_call *call = context;
    sp_sort_share(&call->jobs[index], call->lookups, &call->memory.places[index].sorted, share);
}

static uint64_t sort_bytes(const void *context, size_t index)
{
    const sp_update_place *place = &((const update_call *)context)->memory.places[index];
    return place->is_solo ? 0 : place->sorted.listed * (uint64_t)(4 * sizeof(sp_sorted_id));
}

static void block_share(const void *context, size_t index, sp_share share)
{
    const update_call *call = context;
    sum_filled_blocks(&call->jobs[index], &call->memory.places[index].sorted, share);
}

static uint64_t block_bytes(const void *context, size_t index)
{
    const update_call *call = context;
    const sp_sorted_ids *sorted = &call->memory.places[index].sorted;
    return sorted->terms && sorted->count >= SP_BLOCK_IDS
               ? sp_update_bytes(&call->jobs[index], sorted->count)
               : 0;
}

static void prepare_shared_jobs(const update_call *call, size_t count, int threads)
{
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += sort_bytes(call, i);
    if (total == 0)
        return;
    /* Every share reads all of its job's ids, so only a job past a thread's due is cut. */
    const uint64_t due = SP_MAX(total / (uint64_t)threads + 1, SP_SHARE_BYTES);
    sp_run_tasks(&(sp_tasks){call, count, sort_bytes, sort_share, due}, threads);
    sp_run_tasks(&(sp_tasks){call, count, block_bytes, block_share, 4 * SP_SHARE_BYTES}, threads);
}

static void update_share(const void *context, size_t index, sp_share share)
{
    const update_call *call = context;
    const sp_row_update *job = &call->jobs[index];
    const sp_update_place *place = &call->memory.places[index];
    sp_sorted_ids sorted = place->sorted;
    if (place->is_solo) {
        sorted =
            sp_warm_arrays(job, call->lookups, place->region, &call->memory.warm[share.thread]);
        sp_sort_share(job, call->lookups, &sorted, share);
        sum_filled_blocks(job, &sorted, share);
    }
    update_blocks(call, job, &sorted, share);
}

static uint64_t update_bytes(const void *context, size_t index)
{
    const update_call *call = context;
    const sp_row_update *job = &call->jobs[index];
    const sp_update_place *place = &call->memory.places[index];
    if (call->second_pass && !job->row_sums)
        return 0;
    return place->is_solo ? SP_MIN(sp_update_bytes(job, place->sorted.listed), SP_SHARE_BYTES)
                          : sp_update_bytes(job, place->sorted.count);
}

static void update_rows(sp_queue *queue, const sp_row_update *jobs, size_t count,
                        const sp_lookup *lookups, size_t lookup_count, bool second_pass)
{
    (void)lookup_count;
    const int threads = queue->device->threads;
    const update_call call = {
        jobs, lookups, sp_place_updates(queue, jobs, count, lookups, second_pass), second_pass};
    if (!second_pass)
        prepare_shared_jobs(&call, count, threads);
    sp_run_tasks(&(sp_tasks){&call, count, update_bytes, update_share, SP_SHARE_BYTES}, threads);
}

static void dense_share(const void *context, size_t index, sp_share share)
{
    const sp_dense_update *job = &((const sp_dense_update *)context)[index];
    const sp_range range = sp_share_of(share, job->cell.rows);
    const size_t stride = job->cell.width + job->has_marks;
    for (uint32_t row = (uint32_t)range.offset; row < range.offset + range.size; row++) {
        const sp_row_batch one = {
            .rows = &row, .count = 1, .gradients = job->gradient + row * stride};
        if (job->square_sums) {
            job->square_sums[row] = SP_ISA(sp_sum_of_squares)(&job->cell, NULL, 0, one.gradients);
        } else if (!job->has_marks || one.gradients[job->cell.width] != 0) {
            SP_ISA(sp_apply_rule)(&job->cell, &job->rule, &one);
            if (job->cell.changed)
                sp_mark(job->cell.changed, row, true);
        }
    }
}

static uint64_t dense_bytes(const void *context, size_t index)
{
    const sp_cell *cell = &((const sp_dense_update *)context)[index].cell;
    return cell->rows * (uint64_t)cell->width * sizeof(float);
}

static void update_dense(sp_queue *queue, const sp_dense_update *jobs, size_t count)
{
    sp_run_tasks(&(sp_tasks){jobs, count, dense_bytes, dense_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

void SP_ISA(sp_use_update_kernels)(sp_device_ops *ops)
{
    ops->update_workspace = sp_update_workspace;
    ops->update_rows = update_rows;
    ops->update_dense = update_dense;
}
