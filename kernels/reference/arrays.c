/* Initial weights, copies and sums of arrays. */
#include "base/random.h"
#include "kernels/reference/kernels.h"

static void fill(sp_queue *queue, const sp_fill *jobs, size_t count)
{
    (void)queue;
    for (const sp_fill *job = jobs; count > 0; job++, count--) {
        for (uint32_t i = 0; i < job->cell.rows; i++) {
            if (sp_is_quantized(job->cell.dtype)) {
                sp_fill_quantized(job, i);
                continue;
            }
            const uint32_t row = job->rows ? job->rows[i] : i;
            const uint64_t key = sp_fill_key(job, i);
            for (uint32_t column = 0; column < job->cell.width; column++) {
                const float value = sp_initial_weight(key, (uint64_t)job->first_column + column,
                                                      job->low, job->span);
                sp_reference_set_weight(&job->cell, row, column, row == job->padding ? 0 : value);
            }
        }
    }
}

static void copy(sp_queue *queue, const sp_copy *jobs, size_t count)
{
    (void)queue;
    for (const sp_copy *job = jobs; count > 0; job++, count--) {
        if (job->bytes > 0 && job->from)
            memmove(job->to, job->from, job->bytes);
        else if (job->bytes > 0)
            memset(job->to, 0, job->bytes);
    }
}

static float reduce_element(const sp_reduction *job, const float *const *arrays, uint64_t i)
{
    const size_t first = job->first_array + (job->picks ? job->picks[i].band * job->arrays : 0);
    const uint64_t place = job->picks ? job->places[i] : i;
    float result = 0;
    for (uint32_t a = 0; a < job->arrays; a++) {
        const float value = arrays[first + a][place];
        if (a == 0)
            result = value;
        else
            result = job->is_max ? sp_greater(value, result) : result + value;
    }
    return result;
}

static void reduce(sp_queue *queue, const sp_reduction *jobs, size_t count,
                   const float *const *arrays, size_t array_count)
{
    (void)queue;
    (void)array_count;
    for (const sp_reduction *job = jobs; count > 0; job++, count--) {
        for (uint64_t i = 0; i < job->count; i++)
            job->out[i] = reduce_element(job, arrays, i);
    }
}

void sp_use_reference_arrays(sp_device_ops *ops)
{
    ops->fill = fill;
    ops->copy = copy;
    ops->reduce = reduce;
}
