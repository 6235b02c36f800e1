/* Kernels over whole arrays: initial weights, copies and sums. */
#include "base/random.h"
#include "kernels/cpu/isa.h"

static void fill_row(const sp_fill *job, size_t row, uint64_t key)
{
    const sp_cell *cell = &job->cell;
    const float low = job->low, span = job->span;
    for (size_t c = 0; c < cell->width; c += SP_LANES) {
        const uint64_t column = (uint64_t)job->first_column + c;
        float values[SP_LANES];
#pragma omp simd
        for (uint64_t lane = 0; lane < SP_LANES; lane++)
            values[lane] = sp_initial_weight(key, column + lane, low, span);
        sp_store_stored(sp_row(cell, row), cell->dtype, c, sp_load(values, SP_LANES),
                        sp_lanes_at(c, cell->width));
    }
}

static void fill_share(const void *context, size_t index, sp_share share)
{
    const sp_fill *job = &((const sp_fill *)context)[index];
    const sp_range rows = sp_share_of(share, job->cell.rows);
    const bool is_zero = job->low == 0 && job->span == 0;
    for (size_t i = (size_t)rows.offset; i < (size_t)(rows.offset + rows.size); i++) {
        const size_t row = job->rows ? job->rows[i] : i;
        if (sp_is_quantized(job->cell.dtype))
            sp_fill_quantized(job, i);
        else if (is_zero || row == job->padding)
            memset(sp_row(&job->cell, row), 0, job->cell.row_bytes);
        else
            fill_row(job, row, sp_fill_key(job, i));
    }
}

static uint64_t fill_bytes(const void *context, size_t index)
{
    const sp_cell *cell = &((const sp_fill *)context)[index].cell;
    return cell->rows * (uint64_t)cell->row_bytes;
}

static void fill(sp_queue *queue, const sp_fill *jobs, size_t count)
{
    /* Several huge pages a share, or the threads would wait for each other's page faults. */
    sp_run_tasks(&(sp_tasks){jobs, count, fill_bytes, fill_share, 16 * SP_SHARE_BYTES},
                 queue->device->threads);
}

static void copy_share(const void *context, size_t index, sp_share share)
{
    const sp_copy *job = &((const sp_copy *)context)[index];
    const sp_range bytes = sp_share_of(share, job->bytes);
    if (job->from)
        memcpy((char *)job->to + bytes.offset, (const char *)job->from + bytes.offset,
               (size_t)bytes.size);
    else
        memset((char *)job->to + bytes.offset, 0, (size_t)bytes.size);
}

static uint64_t copy_bytes(const void *context, size_t index)
{
    return ((const sp_copy *)context)[index].bytes;
}

static void copy(sp_queue *queue, const sp_copy *jobs, size_t count)
{
    sp_run_tasks(&(sp_tasks){jobs, count, copy_bytes, copy_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

typedef struct {
    const sp_reduction *jobs;
    const float *const *arrays;
} reduce_call;

SP_INLINE sp_vector reduce_at(const sp_reduction *job, const float *const *arrays, size_t at,
                              unsigned lanes)
{
    sp_vector result = sp_load(arrays[0] + at, lanes);
    for (uint32_t a = 1; a < job->arrays; a++) {
        const sp_vector value = sp_load(arrays[a] + at, lanes);
        result = job->is_max ? sp_select((value > result) | sp_is_nan(value), value, result)
                             : result + value;
    }
    return result;
}

static void reduce_share(const void *context, size_t index, sp_share share)
{
    const reduce_call *call = context;
    const sp_reduction *job = &call->jobs[index];
    const float *const *arrays = call->arrays + job->first_array;
    const sp_range range = sp_share_of(share, job->count);
    const size_t end = (size_t)(range.offset + range.size);
    for (size_t i = (size_t)range.offset; job->picks && i < end; i++)
        job->out[i] =
            reduce_at(job, arrays + (size_t)job->picks[i].band * job->arrays, job->places[i], 1)[0];
    for (size_t i = (size_t)range.offset; !job->picks && i < end; i += SP_LANES)
        sp_store(job->out + i, reduce_at(job, arrays, i, sp_lanes_at(i, end)), sp_lanes_at(i, end));
}

static uint64_t reduce_bytes(const void *context, size_t index)
{
    const sp_reduction *job = &((const reduce_call *)context)->jobs[index];
    return job->count * sizeof(float) * (job->arrays + 1);
}

static void reduce(sp_queue *queue, const sp_reduction *jobs, size_t count,
                   const float *const *arrays, size_t array_count)
{
    (void)array_count;
    const reduce_call call = {jobs, arrays};
    sp_run_tasks(&(sp_tasks){&call, count, reduce_bytes, reduce_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

void SP_ISA(sp_use_array_kernels)(sp_device_ops *ops)
{
    ops->fill = fill;
    ops->copy = copy;
    ops->reduce = reduce;
}
