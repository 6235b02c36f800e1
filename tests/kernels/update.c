/* Scenarios of update_rows and update_dense. */
#include "tests/kernels/rig.h"

#include <math.h>

enum { MOST_LOOKUPS = 3, MOST_JOBS = 2 * RIG_JOBS };

typedef struct {
    sp_row_update jobs[MOST_JOBS];
    sp_lookup lookups[MOST_JOBS * MOST_LOOKUPS];
    uint32_t job_count, lookup_count;
} row_updates;

static shardplan_optimizer_type optimizer_of(const rig *r, int job)
{
    return (shardplan_optimizer_type)(SHARDPLAN_SGD + (r->round + job) % 5);
}

static sp_rule draw_rule(rig *r, shardplan_optimizer_type type, uint32_t row_width)
{
    sp_rule rule = {
        .type = type, .rate = 0.25F, .decay1 = 0.1F, .decay2 = 0.01F, .row_width = row_width};
    rule.scale = rig_one_in(r, 2) ? 1 : 0.375F;
    rule.eps = rig_one_in(r, 2) ? 1e-8F : 0.125F;
    if (rig_one_in(r, 3))
        *(rig_one_in(r, 2) ? &rule.decay : &rule.shrink) = 0.25F;
    rule.rounding_key = rig_one_in(r, 3) ? rig_draw(r, 1, 1000) : 0;
    rule.first_row = (int64_t)rig_draw(r, 0, 9) << 30;
    rule.first_column = rig_draw(r, 0, 99);
    return rule;
}

/* A job without its cell and lookups. About half of the rows pass its max_norm. */
static sp_row_update draw_job(rig *r, sp_row_action action, shardplan_optimizer_type optimizer,
                              uint32_t row_width)
{
    static const float norm_types[] = {2, 2, 1, 3, 0.5F, INFINITY};
    sp_row_update job = {.action = action};
    if (action == SP_APPLY_RULE)
        job.rule = draw_rule(r, optimizer, row_width);
    if (action == SP_RENORM) {
        const float p = job.norm_type = SP_DRAW_FROM(&r->dice, norm_types);
        job.max_norm = isinf(p) ? 0.8F : powf((float)row_width / (p + 1), 1 / p);
    }
    return job;
}

static sp_row_update *add_job(rig *r, row_updates *all, sp_row_update job, const rig_band *band,
                              uint32_t bags, uint32_t width, shardplan_dtype dtype)
{
    job.cell = rig_cell(r, band->rows, width, dtype, job.rule.type);
    if (job.action != SP_RENORM) /* where a norm at the limit may fall on either side */
        rig_track(r, &job.cell);
    job.rule.rounding_key *= dtype != SHARDPLAN_FP32;
    job.first_lookup = all->lookup_count;
    job.lookups = rig_draw(r, 1, MOST_LOOKUPS);
    job.has_marks = job.action == SP_ACCUMULATE && rig_one_in(r, 2);
    if (job.action == SP_ACCUMULATE)
        job.dense = rig_floats(r, "dense", (size_t)band->rows * (width + job.has_marks), -1, 1);
    for (uint32_t l = 0; l < job.lookups; l++) {
        sp_lookup *lookup = &all->lookups[all->lookup_count++];
        *lookup = rig_lookup(r, band, bags / (l + 1), width, true);
        lookup->cell = job.cell;
        if (job.action == SP_RENORM)
            lookup->matrix = (sp_bag_matrix){0};
    }
    all->jobs[all->job_count] = job;
    return &all->jobs[all->job_count++];
}

static void run_pass(rig *r, const row_updates *all, bool second_pass)
{
    if (!second_pass)
        rig_workspace(
            r, r->ops->update_workspace(r->queue->device, all->jobs, all->job_count, all->lookups));
    r->ops->update_rows(r->queue, all->jobs, all->job_count, all->lookups, all->lookup_count,
                        second_pass);
}

/* A row of the large job sums hundreds of terms, in an order of the device's own. */
static void allow_long_sums(rig *r)
{
    r->tolerance *= r->large ? 20 : 2;
}

static size_t id_count(const row_updates *all, const sp_row_update *job)
{
    size_t ids = 0;
    for (uint32_t l = 0; l < job->lookups; l++)
        ids += all->lookups[job->first_lookup + l].list.count;
    return ids;
}

/* How a device cuts the sum into parts is its own affair. */
static void measure(rig *r, row_updates *all)
{
    for (sp_row_update *job = all->jobs; job < all->jobs + all->job_count; job++) {
        const size_t count = id_count(all, job) / SP_MEASURED_IDS + 1;
        job->square_sums = rig_take(r, "square sums", SP_TEST_NEW(float, count), count,
                                    sizeof(float), RIG_UNSPECIFIED);
    }
    run_pass(r, all, false);
    for (sp_row_update *job = all->jobs; job < all->jobs + all->job_count; job++) {
        const size_t count = id_count(all, job) / SP_MEASURED_IDS + 1;
        float *parts = SP_TEST_NEW(float, count);
        r->ops->download(r->queue, parts, job->square_sums, count * sizeof *parts);
        for (size_t i = 1; i < count; i++)
            parts[0] += parts[i];
        rig_take(r, "sum of squares", parts, 1, sizeof *parts, RIG_FP32);
    }
}

static void update_once(rig *r, sp_row_action action)
{
    row_updates all = {0};
    allow_long_sums(r);
    for (int j = 0; j < RIG_JOBS; j++) {
        rig_band band = rig_draw_band(r);
        const uint32_t width = rig_job_width(r, j);
        /* Enough rows for several passes of a radix sort. */
        if (width == 1 && j == 0)
            band = (rig_band){.rows = 70000, .padding = SP_NONE};
        const sp_row_update job = draw_job(r, action, optimizer_of(r, j), width);
        add_job(r, &all, job, &band, rig_job_bags(r, j), width, rig_job_dtype(j));
    }
    if (action == SP_MEASURE)
        measure(r, &all);
    else
        run_pass(r, &all, false);
    run_pass(r, &(row_updates){0}, false);
}

void play_update(rig *r)
{
    update_once(r, SP_APPLY_RULE);
}

void play_accumulate(rig *r)
{
    update_once(r, SP_ACCUMULATE);
}

void play_measure(rig *r)
{
    update_once(r, SP_MEASURE);
}

void play_renorm(rig *r)
{
    update_once(r, SP_RENORM);
}

/* The same rows and ids as the last job, in further columns. */
static sp_row_update *add_twin(rig *r, row_updates *all, uint32_t width)
{
    const sp_row_update *first = &all->jobs[all->job_count - 1];
    sp_row_update *twin = &all->jobs[all->job_count++];
    *twin = *first;
    twin->cell = rig_cell(r, first->cell.rows, width, first->cell.dtype, first->rule.type);
    twin->first_lookup = all->lookup_count;
    for (uint32_t l = 0; l < first->lookups; l++) {
        sp_lookup *lookup = &all->lookups[all->lookup_count++];
        *lookup = all->lookups[first->first_lookup + l];
        lookup->cell = twin->cell;
        lookup->is_max = false;
        if (twin->action == SP_APPLY_RULE)
            lookup->matrix = rig_matrix(r, lookup->list.bags, width, true);
    }
    return twin;
}

static size_t row_sum_count(const row_updates *all, const sp_row_update *job)
{
    return SP_MIN(id_count(all, job), job->cell.rows);
}

/* Two cells that share their rows. */
static void add_pair(rig *r, row_updates *all, int j, const rig_band *band, uint32_t bags)
{
    const uint32_t width = rig_job_width(r, j), more = rig_draw(r, 1, 40);
    const sp_row_update job =
        draw_job(r, (r->round + j) % 3 ? SP_APPLY_RULE : SP_RENORM,
                 j % 2 ? SHARDPLAN_ROWWISE_ADAM : SHARDPLAN_ROWWISE_ADAGRAD, width + more);
    sp_row_update *first = add_job(r, all, job, band, bags, width, rig_job_dtype(j));
    sp_row_update *twin = add_twin(r, all, more);
    const size_t count = row_sum_count(all, first);
    first->row_sums = rig_put(r, "row sums", NULL, count, sizeof(float), RIG_UNSPECIFIED);
    twin->row_sums = rig_put(r, "row sums", NULL, count, sizeof(float), RIG_UNSPECIFIED);
}

static void share_row_sums(rig *r, const row_updates *all, const sp_row_update *pair)
{
    const float *arrays[] = {pair[0].row_sums, pair[1].row_sums};
    const sp_reduction sum = {.out = pair[0].row_sums,
                              .count = row_sum_count(all, pair),
                              .arrays = 2,
                              .is_max = isinf(pair->norm_type)};
    const sp_copy copy = {pair[1].row_sums, pair[0].row_sums, sum.count * sizeof(float)};
    r->ops->reduce(r->queue, &sum, 1, arrays, 2);
    r->ops->copy(r->queue, &copy, 1);
}

static void update_twice(rig *r, const row_updates *all)
{
    run_pass(r, all, false);
    for (uint32_t j = 0; j < all->job_count; j++) {
        if (all->jobs[j].row_sums)
            share_row_sums(r, all, &all->jobs[j++]);
    }
    run_pass(r, all, true);
}

static void add_update(rig *r, row_updates *all, int j, const rig_band *band, uint32_t bags)
{
    const uint32_t width = rig_job_width(r, j);
    const sp_row_update job = draw_job(r, SP_APPLY_RULE, optimizer_of(r, j), width);
    add_job(r, all, job, band, bags, width, rig_job_dtype(j));
}

void play_two_passes(rig *r)
{
    row_updates all = {0};
    allow_long_sums(r);
    for (int j = 0; j < RIG_JOBS; j++) {
        const rig_band band = rig_draw_band(r);
        /* Among them is a job that the first pass finishes, and the second must leave alone. */
        (j == 4 ? add_update : add_pair)(r, &all, j, &band, rig_job_bags(r, j));
    }
    update_twice(r, &all);
}

void play_hot_rows(rig *r)
{
    /* On a GPU several warps share a row of 260 columns, and one of 1031 takes two sweeps. */
    if (r->width != 260 && r->width != 1031 && (r->width > 130 || (r->round % 3 != 2 && !r->large)))
        return;
    row_updates all = {0};
    const int j = r->round / 3 % 3;
    const rig_band band = {.rows = 9, .padding = 0, .hot = true};
    r->tolerance = 1e-3F; /* one id in thousands is still far above it */
    (r->round % 2 ? add_update : add_pair)(r, &all, j, &band, r->large ? 5000 : 1200);
    update_twice(r, &all);
}

void play_update_dense(rig *r)
{
    sp_dense_update jobs[RIG_JOBS];
    for (int j = 0; j < RIG_JOBS; j++) {
        const uint32_t rows = rig_job_bags(r, j), width = rig_job_width(r, j);
        const bool has_marks = rig_one_in(r, 2);
        const size_t stride = width + has_marks;
        float *gradient = SP_TEST_NEW(float, rows *stride);
        for (size_t i = 0; i < rows * stride; i++)
            gradient[i] = i % stride == width ? (float)rig_draw(r, 0, 2) : rig_value(r, -1, 1);
        jobs[j].gradient =
            rig_take(r, "gradient", gradient, rows * stride, sizeof(float), RIG_EXACT);
        jobs[j].has_marks = has_marks;
        jobs[j].rule = draw_rule(r, optimizer_of(r, j), width);
        jobs[j].cell = rig_cell(r, rows, width, rig_job_dtype(j), jobs[j].rule.type);
        rig_track(r, &jobs[j].cell);
        jobs[j].rule.rounding_key *= rig_job_dtype(j) != SHARDPLAN_FP32;
        jobs[j].square_sums = rig_one_in(r, 5)
                                  ? rig_put(r, "square sums", NULL, rows, sizeof(float), RIG_FP32)
                                  : NULL;
    }
    r->ops->update_dense(r->queue, jobs, RIG_JOBS);
    r->ops->update_dense(r->queue, jobs, 0);
}
