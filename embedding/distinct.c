#include "embedding/distinct.h"

#include "base/row_format.h"
#include "embedding/lists.h"
#include "embedding/row_updates.h"

void sp_distinct_init(sp_distinct *distinct, sp_outputs *outputs, sp_arena *host)
{
    sp_context *step = outputs->inputs->step;
    const size_t features = step->plan->feature_count, count = step->layout->jobs - features;
    *distinct = (sp_distinct){.step = step, .outputs = outputs, .count = count};
    distinct->features = SP_TAKE(host, size_t, count);
    distinct->lookups = SP_TAKE(host, sp_lookup, count);
    distinct->gradients = SP_TAKE(host, float *, count);
    distinct->sums = SP_TAKE(host, sp_row_update, count);
    for (size_t f = 0; distinct->features && f < features; f++) {
        if (step->layout->features[f].distinct)
            distinct->features[step->layout->features[f].job - features] = f;
    }
}

static void lay_out_feature(sp_distinct *distinct, size_t i)
{
    sp_context *step = distinct->step;
    const size_t f = distinct->features[i];
    const sp_table *table = step->layout->features[f].table->table;
    sp_feature_job *job = &distinct->outputs->inputs->features[f];
    const bool trains = step->training && sp_table_trains(table);
    sp_cell cell = {.rows = sp_routed_job(distinct->outputs->inputs, f)->checked.count,
                    .width = (uint32_t)table->columns,
                    .dtype = sp_value_dtype(table->dtype)};
    cell.row_bytes = (uint32_t)sp_row_bytes(cell.dtype, table->columns);
    cell.weights = SP_TAKE(&step->scratch, char, ((size_t)cell.rows * cell.row_bytes));
    if (table->pooling == SHARDPLAN_POOL_MEAN)
        job->scales = SP_TAKE(&step->scratch, float, job->bags);
    sp_lookup *lookup = &distinct->lookups[i];
    *lookup = (sp_lookup){.cell = cell,
                          .list = sp_own_list(job),
                          .matrix = {.winner_stride = cell.width},
                          .scales = job->scales,
                          .factor = 1,
                          .padding = SP_NONE,
                          .is_max = table->pooling == SHARDPLAN_POOL_MAX,
                          .all_inside = !table->has_padding || job->unpooled};
    distinct->gradients[i] = NULL;
    if (!trains || cell.rows == 0)
        return;
    if (lookup->is_max)
        lookup->matrix.winners =
            SP_TAKE(&step->scratch, uint32_t, ((size_t)job->bags * cell.width));
    distinct->gradients[i] = SP_TAKE(&step->scratch, float, ((size_t)cell.rows * cell.width));
    distinct->sums[distinct->sum_count++] = (sp_row_update){.cell = cell,
                                                            .action = SP_ACCUMULATE,
                                                            .first_lookup = (uint32_t)i,
                                                            .lookups = 1,
                                                            .rule = {.type = SHARDPLAN_SGD},
                                                            .dense = distinct->gradients[i]};
}

void sp_lay_out_distinct(sp_distinct *distinct)
{
    distinct->sum_count = 0;
    for (size_t i = 0; i < distinct->count; i++)
        lay_out_feature(distinct, i);
}

size_t sp_distinct_workspace(const sp_distinct *distinct, shardplan_error **error)
{
    if (distinct->count == 0)
        return 0;
    const sp_row_updates sums = {.step = distinct->step,
                                 .jobs = distinct->sums,
                                 .lookups = distinct->lookups,
                                 .count = distinct->sum_count,
                                 .lookup_count = distinct->count};
    const size_t to_pool = distinct->step->ops->pool_workspace(distinct->lookups, distinct->count);
    const size_t to_sum = sp_row_update_workspace(&sums, error);
    return SP_MAX(to_pool, to_sum);
}

/* Points the lookups at the caller's matrices, and the routed jobs at the small tables. */
static void bind(sp_distinct *distinct, bool backward)
{
    shardplan_matrix *matrices = distinct->outputs->matrices;
    for (size_t i = 0; i < distinct->count; i++) {
        sp_lookup *lookup = &distinct->lookups[i];
        const shardplan_matrix *callers = &matrices[distinct->features[i]];
        const sp_feature_job *job = &distinct->outputs->inputs->features[distinct->features[i]];
        lookup->matrix.values = callers->data;
        lookup->matrix.dtype = callers->dtype;
        lookup->matrix.stride = callers->row_stride;
        lookup->id_values = backward && job->weights && callers->weights_grad
                                ? callers->weights_grad + job->checked.first
                                : NULL;
        matrices[distinct->step->plan->feature_count + i] =
            (shardplan_matrix){.data = backward ? distinct->gradients[i] : lookup->cell.weights,
                               .row_stride = lookup->cell.width,
                               .dtype = backward ? SHARDPLAN_FP32 : lookup->cell.dtype};
    }
}

void sp_expect_distinct_rows(sp_distinct *distinct)
{
    bind(distinct, false);
}

void sp_pool_distinct_rows(sp_distinct *distinct)
{
    if (distinct->count == 0)
        return;
    distinct->step->ops->pool(distinct->step->queue, distinct->lookups, distinct->count);
    sp_end_stage(distinct->step, SP_STAGE_COMBINE);
}

/* The padding id's row gets no sum. It travels as it is, and its owner passes it over. */
void sp_sum_distinct_gradients(sp_distinct *distinct)
{
    bind(distinct, true);
    if (distinct->sum_count > 0)
        distinct->step->ops->update_rows(distinct->step->queue, distinct->sums, distinct->sum_count,
                                         distinct->lookups, distinct->count, false);
}

void sp_weigh_distinct_rows(sp_distinct *distinct)
{
    bool is_wanted = false;
    for (size_t i = 0; i < distinct->count; i++)
        is_wanted |= distinct->lookups[i].id_values != NULL;
    if (!is_wanted)
        return;
    distinct->step->ops->weight_gradients(distinct->step->queue, distinct->lookups,
                                          distinct->count);
    sp_end_stage(distinct->step, SP_STAGE_WEIGHT_GRADIENTS);
}
