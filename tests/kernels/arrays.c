/* Scenarios of fill, copy and reduce. */
#include "base/row_format.h"
#include "tests/kernels/rig.h"
#include "tests/support/weights.h"

void play_fill(rig *r)
{
    sp_fill jobs[RIG_JOBS];
    for (int j = 0; j < RIG_JOBS; j++) {
        sp_cell cell = {.rows = rig_job_bags(r, j), .dtype = rig_job_format(r, j)};
        cell.width = rig_job_width(r, j);
        cell.row_bytes = (uint32_t)sp_row_bytes(cell.dtype, cell.width);
        const size_t unit = sp_is_quantized(cell.dtype) ? 1 : sp_dtype_bytes(cell.dtype);
        cell.weights =
            rig_put(r, "weights", NULL, (size_t)cell.rows * cell.row_bytes / unit, unit, RIG_EXACT);
        jobs[j] = (sp_fill){.cell = cell, .key = sp_draw(&r->dice)};
        jobs[j].first_row = sp_draw_between(&r->dice, 0, INT64_C(1) << 40);
        jobs[j].first_column = rig_draw(r, 0, 1000);
        jobs[j].row_width = (uint32_t)jobs[j].first_column + cell.width + 3;
        jobs[j].padding = rig_one_in(r, 2) ? SP_NONE : cell.rows / 2;
        /* The small range is subnormal in fp16. */
        jobs[j].span = rig_one_in(r, 3) ? 1e-4F : 3;
        jobs[j].low = -jobs[j].span / 3;
    }
    r->ops->fill(r->queue, jobs, RIG_JOBS);
    r->ops->fill(r->queue, jobs, 0);
}

static size_t draw_length(rig *r, int job)
{
    const size_t bags = rig_job_bags(r, job);
    return bags * rig_job_width(r, job);
}

void play_copy(rig *r)
{
    sp_copy jobs[RIG_JOBS];
    for (int j = 0; j < RIG_JOBS; j++) {
        const size_t count = draw_length(r, j);
        jobs[j].bytes = count * sizeof(float);
        jobs[j].to = rig_put(r, "copy", NULL, count, sizeof(float), RIG_EXACT);
        jobs[j].from = rig_one_in(r, 3) ? NULL : rig_floats(r, "original", count, -1, 1);
    }
    r->ops->copy(r->queue, jobs, RIG_JOBS);
    r->ops->copy(r->queue, jobs, 0);
}

enum { MOST_ARRAYS = 5, MOST_BANDS = 3, BAND_LENGTH = 50 };

static void draw_picks(rig *r, sp_reduction *job, uint32_t bands)
{
    sp_pick *picks = SP_TEST_NEW(sp_pick, job->count);
    uint32_t *places = SP_TEST_NEW(uint32_t, job->count);
    for (size_t i = 0; i < job->count; i++) {
        picks[i] = (sp_pick){rig_draw(r, 0, bands - 1), i % 2 ? SP_NONE : 0};
        places[i] = rig_draw(r, 0, BAND_LENGTH - 1);
    }
    job->picks = rig_take(r, "picks", picks, job->count, sizeof *picks, RIG_EXACT);
    job->places = rig_take(r, "places", places, job->count, sizeof *places, RIG_EXACT);
}

void play_reduce(rig *r)
{
    sp_reduction jobs[RIG_JOBS];
    float *arrays[RIG_JOBS * MOST_ARRAYS * MOST_BANDS];
    uint32_t count = 0;
    r->tolerance = 0; /* the order of the sum is fixed */
    for (int j = 0; j < RIG_JOBS; j++) {
        sp_reduction *job = &jobs[j];
        *job = (sp_reduction){.count = draw_length(r, j), .first_array = count};
        job->arrays = rig_draw(r, 1, MOST_ARRAYS);
        const uint32_t bands = rig_one_in(r, 3) ? rig_draw(r, 1, MOST_BANDS) : 0;
        for (uint32_t a = 0; a < job->arrays * SP_MAX(bands, 1); a++)
            arrays[count++] = rig_floats(r, "terms", bands ? BAND_LENGTH : job->count, -1, 1);
        if (bands)
            draw_picks(r, job, bands);
        job->is_max = !bands && rig_one_in(r, 3);
        job->out = !bands && rig_one_in(r, 2)
                       ? arrays[rig_draw(r, job->first_array, count - 1)]
                       : rig_put(r, "sums", NULL, job->count, sizeof(float), RIG_FP32);
    }
    r->ops->reduce(r->queue, jobs, RIG_JOBS, (const float *const *)arrays, count);
    r->ops->reduce(r->queue, jobs, 0, NULL, 0);
}
