#include "embedding/update.h"

#include "base/half.h"
#include "base/random.h"

void sp_update_init(sp_update *update, sp_context *step, sp_lookup *lookups, sp_arena *host)
{
    sp_row_updates_init(&update->rows, step, host, sp_table_trains);
    update->rows.lookups = lookups;
    update->rows.lookup_count = step->layout->lookups;
    sp_replicas_init(&update->replicas, &update->rows, host);
}

void sp_lay_out_update(sp_update *update)
{
    sp_row_updates *rows = &update->rows;
    const sp_context *step = rows->step;
    sp_clear_row_updates(rows);
    for (size_t t = 0; step->training && t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        const uint32_t per_cell = (uint32_t)table->table->feature_count * (uint32_t)table->askers;
        const shardplan_optimizer_type optimizer = table->table->optimizer.type;
        if (!sp_table_trains(table->table))
            continue;
        for (uint32_t i = 0; i < table->cell_count; i++)
            rows->jobs[rows->count++] =
                (sp_row_update){.cell = table->cells[i].cell,
                                .action = table->replicated ? SP_ACCUMULATE : SP_APPLY_RULE,
                                .first_lookup = (uint32_t)table->first_lookup + i * per_cell,
                                .lookups = per_cell,
                                .rule = {.type = optimizer}};
        if (table->columns > 1 && sp_optimizer_kinds[optimizer].needs_whole_rows)
            sp_lay_out_row_sums(rows, table, false);
    }
    sp_lay_out_replicas(&update->replicas);
}

uint64_t sp_set_rules(sp_update *update, double gradient_scale)
{
    const shardplan_runtime *runtime = update->rows.step->runtime;
    sp_row_update *job = update->rows.jobs;
    uint64_t hash = sp_float_bits((float)gradient_scale);
    for (size_t t = 0; t < runtime->plan->table_count; t++) {
        const sp_table_layout *table = &runtime->layout->tables[t];
        if (!sp_table_trains(table->table))
            continue;
        hash = sp_random_at(hash, sp_float_bits((float)runtime->states[t].learning_rate));
        for (uint32_t i = 0; i < table->cell_count; i++)
            (job++)->rule = sp_next_rule(runtime, t, gradient_scale);
    }
    return hash;
}

shardplan_status sp_run_update(sp_update *update, shardplan_error **error)
{
    shardplan_runtime *runtime = update->rows.step->runtime;
    sp_clear_replica_gradients(&update->replicas);
    shardplan_status status = sp_run_row_updates(&update->rows, SP_STAGE_UPDATE, error);
    if (status == SHARDPLAN_OK)
        status = sp_update_replicas(&update->replicas, error);
    for (size_t t = 0; t < runtime->plan->table_count; t++)
        runtime->states[t].steps += sp_table_trains(&runtime->plan->tables[t]);
    return status;
}
