#include "embedding/weight_gradients.h"

void sp_weight_gradients_init(sp_weight_gradients *stage, const sp_pooling *pooling, sp_arena *host)
{
    sp_context *step = pooling->step;
    const size_t features = step->layout->trains ? step->plan->feature_count : 0;
    size_t cells = 0;
    for (size_t f = 0; f < features; f++)
        cells += (size_t)step->layout->features[f].table->bands *
                 step->layout->features[f].table->columns;
    stage->pooling = pooling;
    stage->sums.jobs = SP_TAKE(host, sp_reduction, features);
    stage->sums.arrays = SP_TAKE(host, const float *, cells);
    sp_exchanges_add(&step->exchanges, host, &stage->answers, 16);
}

static void lay_out_answers(sp_weight_gradients *stage, size_t f)
{
    const sp_lists *lists = stage->pooling->lists;
    const sp_table_layout *table = lists->step->layout->features[f].table;
    for (const sp_local_cell *cell = table->cells; cell < table->cells + table->cell_count;
         cell++) {
        sp_lookup *lookups = sp_cell_lookups(stage->pooling, table, cell, f);
        for (int i = 0; i < table->askers; i++) {
            const int asker = table->first_asker + i;
            const sp_list_header *list = &lists->headers[sp_received_index(lists, f, cell, asker)];
            lookups[i].id_values = list->has_weights ? sp_segment_to(&stage->answers, asker,
                                                                     list->count * sizeof(float))
                                                     : NULL;
        }
    }
}

static void lay_out_sum(sp_weight_gradients *stage, size_t f)
{
    const sp_lists *lists = stage->pooling->lists;
    const sp_feature_layout *feature = &lists->step->layout->features[f];
    const sp_table_layout *table = feature->table;
    const sp_feature_job *job = sp_routed_job(lists->inputs, f);
    sp_reductions *sums = &stage->sums;
    const size_t first = sums->array_count;
    sums->jobs[f] = (sp_reduction){0};
    if (!job->weights)
        return;
    sums->jobs[f] =
        (sp_reduction){.picks = job->picks,
                       .places = job->places,
                       .first_array = (uint32_t)first,
                       .arrays = table->columns * (feature->bucketized ? 1 : table->bands)};
    for (uint32_t column = 0; column < table->columns; column++) {
        for (uint32_t band = 0; band < table->bands; band++) {
            const sp_list *list = &lists->sent[job->first_band + (feature->bucketized ? band : 0)];
            sums->arrays[first + (size_t)band * table->columns + column] =
                sp_segment_from(&stage->answers, sp_owner_of(table, band, column)->rank,
                                list->count * sizeof(float));
        }
    }
    sums->array_count += (size_t)table->bands * table->columns;
}

void sp_lay_out_weight_gradients(sp_weight_gradients *stage)
{
    stage->sums.count = stage->pooling->step->plan->feature_count;
    stage->sums.array_count = 0;
    for (size_t f = 0; f < stage->sums.count; f++) {
        lay_out_answers(stage, f);
        lay_out_sum(stage, f);
    }
}

bool sp_ask_for_weight_gradients(sp_weight_gradients *stage, uint64_t forward_at,
                                 shardplan_error **error)
{
    const sp_lists *lists = stage->pooling->lists;
    const sp_context *step = lists->step;
    const sp_reductions *sums = &stage->sums;
    bool wanted = false;
    for (size_t f = 0; f < sums->count && !*error; f++) {
        const sp_feature_job *job = &lists->inputs->features[f];
        const size_t t = step->plan->feature_tables[f];
        float *out = job->weights ? stage->pooling->outputs->matrices[f].weights_grad : NULL;
        sums->jobs[f].out = out ? out + job->checked.first : NULL;
        const uint32_t count = out ? job->checked.count : 0;
        sums->jobs[f].count = step->layout->features[f].distinct ? 0 : count;
        wanted |= sums->jobs[f].count > 0;
        if (count > 0 && step->runtime->states[t].changed_at > forward_at)
            SP_FEATURE_FAULT(step, f, error,
                             "its weights_grad needs the rows of table \"%s\", but an update or a "
                             "load has changed them since the forward; with several steps in "
                             "flight, set call.deferred and update after the last",
                             step->plan->tables[t].name);
    }
    return wanted;
}

shardplan_status sp_run_weight_gradients(sp_weight_gradients *stage, shardplan_error **error)
{
    sp_context *step = stage->pooling->step;
    const sp_reductions *sums = &stage->sums;
    step->ops->weight_gradients(step->queue, stage->pooling->lookups, step->layout->lookups);
    const shardplan_status status =
        sp_send(step, SP_STAGE_WEIGHT_GRADIENTS, &stage->answers, SP_HAND_OVER, error);
    if (status == SHARDPLAN_OK)
        step->ops->reduce(step->queue, sums->jobs, sums->count, sums->arrays, sums->array_count);
    sp_end_stage(step, SP_STAGE_WEIGHT_GRADIENTS);
    return status;
}
