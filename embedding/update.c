#include "embedding/update.h"

#include "runtime/store_order.h"

void sp_update_init(sp_update *update, sp_context *step, sp_arena *host)
{
    update->takes_part = SP_TAKE(host, bool, step->plan->table_count);
    sp_row_updates_init(&update->rows, step, host, sp_table_trains);
    sp_replicas_init(&update->replicas, &update->rows, host);
}

void sp_lay_out_update(sp_update *update, sp_lookup *lookups, size_t backwards)
{
    sp_row_updates *rows = &update->rows;
    const sp_context *step = rows->step;
    sp_clear_row_updates(rows);
    rows->lookups = lookups;
    rows->lookup_count = backwards * step->layout->lookups;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        const size_t per_cell = backwards * sp_lookups_per_cell(table);
        const shardplan_optimizer_type optimizer = table->table->optimizer.type;
        if (!update->takes_part[t])
            continue;
        for (uint32_t i = 0; i < table->cell_count; i++)
            sp_add_row_update(
                rows, table, &table->cells[i],
                (sp_row_update){.action = table->replicated ? SP_ACCUMULATE : SP_APPLY_RULE,
                                .first_lookup =
                                    (uint32_t)(backwards * table->first_lookup + i * per_cell),
                                .lookups = (uint32_t)per_cell,
                                .rule = {.type = optimizer},
                                .has_marks = table->replicated});
        if (table->columns > 1 && sp_optimizer_kinds[optimizer].needs_whole_rows)
            sp_lay_out_row_sums(rows, table, false);
    }
    sp_measure_replicas(&update->replicas);
}

static void set_rules(sp_update *update, double gradient_scale)
{
    shardplan_runtime *runtime = update->rows.step->runtime;
    sp_row_update *job = update->rows.jobs;
    for (size_t t = 0; t < runtime->plan->table_count; t++) {
        const sp_table_layout *table = &runtime->layout->tables[t];
        if (!update->takes_part[t])
            continue;
        for (uint32_t i = 0; i < table->cell_count; i++, job++) {
            job->rule = sp_next_rule(runtime, t, gradient_scale);
            job->rule.first_row = table->row_cuts[table->cells[i].band];
            job->rule.first_column = table->column_cuts[table->cells[i].column];
            job->rule.entries =
                table->stores ? table->stores[table->cells[i].held_band].map.entries : NULL;
        }
        sp_count_update(runtime, t);
    }
}

shardplan_status sp_run_update(sp_update *update, double gradient_scale, shardplan_error **error)
{
    set_rules(update, gradient_scale);
    sp_clear_replica_gradients(&update->replicas);
    shardplan_status status = sp_run_row_updates(&update->rows, SP_STAGE_UPDATE, error);
    if (status == SHARDPLAN_OK)
        status = sp_update_replicas(&update->replicas, NULL, error);
    const sp_context *step = update->rows.step;
    for (size_t i = 0; status == SHARDPLAN_OK && i < step->runtime->store_count; i++) {
        sp_store *store = &step->runtime->stores[i];
        if (update->takes_part[store->table] && store->layout->table->expire_after > 0)
            sp_expire_rows(store, step->queue);
    }
    return status;
}
