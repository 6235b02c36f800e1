/* Scenarios of pool, combine, spread and weight_gradients. */
#include "tests/kernels/rig.h"

#include <stdlib.h>

static void draw_lookups(rig *r, sp_lookup *lookups, bool backward)
{
    for (int j = 0; j < RIG_JOBS; j++) {
        const rig_band band = rig_draw_band(r);
        const uint32_t width = rig_job_width(r, j);
        lookups[j] = rig_lookup(r, &band, rig_job_bags(r, j), width, backward);
        lookups[j].cell =
            rig_cell(r, band.rows, width, rig_job_format(r, j), SHARDPLAN_NO_OPTIMIZER);
    }
}

static void pool(rig *r, const sp_lookup *lookups, size_t count)
{
    rig_workspace(r, r->ops->pool_workspace(lookups, count));
    r->ops->pool(r->queue, lookups, count);
}

void play_pool(rig *r)
{
    /* Several times, so that each width and dtype meets several kinds of pooling. */
    for (int call = 0; call < (r->large ? 1 : 3); call++) {
        sp_lookup lookups[RIG_JOBS];
        draw_lookups(r, lookups, false);
        pool(r, lookups, RIG_JOBS);
        pool(r, lookups, 0);
    }
}

void play_long_bags(rig *r)
{
    if (r->large)
        return;
    sp_lookup lookups[2];
    const size_t count = r->width > 64 ? 1 : 2;
    r->long_bags = true;
    r->tolerance = 2e-4F;
    for (size_t j = 0; j < count; j++) {
        const rig_band band = rig_draw_band(r);
        lookups[j] = rig_lookup(r, &band, r->width > 130 ? 2 : 6, r->width, false);
        lookups[j].cell = rig_cell(r, band.rows, r->width, rig_job_format(r, r->round + (int)j),
                                   SHARDPLAN_NO_OPTIMIZER);
    }
    pool(r, lookups, count);
}

void play_weight_gradients(rig *r)
{
    sp_lookup lookups[RIG_JOBS];
    draw_lookups(r, lookups, true);
    for (int j = 0; j < RIG_JOBS; j++) {
        if (!lookups[j].is_max && !lookups[j].scales)
            lookups[j].id_values =
                rig_put(r, "id values", NULL, lookups[j].list.count, sizeof(float), RIG_FP32);
    }
    r->ops->weight_gradients(r->queue, lookups, RIG_JOBS);
    r->ops->weight_gradients(r->queue, lookups, 0);
}

enum { MOST_PARTS = 6 };

/* Sends each id of each bag to a part, and counts each part's rows. */
static void draw_picks(rig *r, sp_merge *job, uint32_t *rows)
{
    uint32_t *offsets = rig_one_in(r, 3) ? NULL : rig_host_offsets(r, job->bags);
    const uint32_t count = offsets ? offsets[job->bags] : job->bags;
    sp_pick *picks = SP_TEST_NEW(sp_pick, count);
    for (uint32_t bag = 0, i = 0; bag < job->bags; bag++) {
        bool met[MOST_PARTS] = {false};
        for (; i < (offsets ? offsets[bag + 1] : bag + 1); i++) {
            const uint32_t part = rig_draw(r, 0, job->parts - 1);
            picks[i] = (sp_pick){part, met[part] ? SP_NONE : rows[part]++};
            met[part] = true;
        }
    }
    job->picks = rig_take(r, "picks", picks, count, sizeof *picks, RIG_EXACT);
    if (offsets)
        job->offsets = rig_take(r, "offsets", offsets, job->bags + 1, sizeof *offsets, RIG_EXACT);
}

/* No two parts share a position, and their order is not the parts' order. */
static uint32_t *draw_winners(rig *r, uint32_t rows, uint32_t width, uint32_t part)
{
    uint32_t *winners = SP_TEST_NEW(uint32_t, rows * width);
    for (uint32_t row = 0; row < rows; row++) {
        const bool empty = rig_one_in(r, 4);
        for (uint32_t column = 0; column < width; column++)
            winners[row * width + column] =
                empty ? SP_NONE : rig_draw(r, 0, 99) * MOST_PARTS + part;
    }
    return winners;
}

static sp_bag_matrix draw_side(rig *r, const sp_merge *job, uint32_t rows, uint32_t part,
                               bool filled, bool with_winners)
{
    sp_bag_matrix matrix = rig_matrix(r, rows, job->width, filled);
    if (with_winners)
        rig_add_winners(r, &matrix, rows, job->width,
                        filled ? draw_winners(r, rows, job->width, part) : NULL);
    return matrix;
}

static sp_merge draw_merge(rig *r, int j, sp_bag_matrix *parts, bool backward)
{
    sp_merge job = {.bags = rig_job_bags(r, j)};
    job.width = rig_job_width(r, j);
    job.parts = rig_one_in(r, 4) ? 1 : rig_draw(r, 2, MOST_PARTS);
    job.is_max = rig_one_in(r, 3);
    uint32_t rows[MOST_PARTS] = {0};
    if (rig_one_in(r, 2))
        draw_picks(r, &job, rows);
    if (!job.is_max && rig_one_in(r, 2))
        job.scales = rig_floats(r, "scales", job.bags, 0, 1);
    const bool whole_winners = job.is_max && (backward || rig_one_in(r, 2));
    const bool part_winners = whole_winners || (job.is_max && (job.parts > 1 || job.picks));
    job.whole = draw_side(r, &job, job.bags, 0, backward, whole_winners);
    for (uint32_t p = 0; p < job.parts; p++)
        parts[p] = draw_side(r, &job, job.picks ? rows[p] : job.bags, p, !backward, part_winners);
    return job;
}

static void merge(rig *r, bool backward)
{
    sp_merge jobs[RIG_JOBS];
    sp_bag_matrix parts[RIG_JOBS * MOST_PARTS];
    uint32_t count = 0;
    for (int j = 0; j < RIG_JOBS; j++) {
        jobs[j] = draw_merge(r, j, &parts[count], backward);
        jobs[j].first_part = count;
        count += jobs[j].parts;
    }
    (backward ? r->ops->spread : r->ops->combine)(r->queue, jobs, RIG_JOBS, parts, count);
    (backward ? r->ops->spread : r->ops->combine)(r->queue, jobs, 0, parts, 0);
}

void play_combine(rig *r)
{
    merge(r, false);
}

void play_spread(rig *r)
{
    merge(r, true);
}
