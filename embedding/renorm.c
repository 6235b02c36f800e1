#include "embedding/renorm.h"

#include <math.h>

static bool has_max_norm(const sp_table *table)
{
    return table->max_norm > 0;
}

void sp_renorm_init(sp_row_updates *renorms, sp_context *step, sp_arena *host)
{
    size_t lookups = 0;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        if (has_max_norm(table->table))
            lookups += table->table->feature_count * table->cell_count * (size_t)table->senders;
    }
    sp_row_updates_init(renorms, step, host, has_max_norm);
    renorms->lookups = SP_TAKE(host, sp_lookup, lookups);
}

/* Its lookups name the padding row too, and those of a replicated table come from every rank. */
static void add_renorm(sp_row_updates *renorms, const sp_lists *lists,
                       const sp_table_layout *layout, const sp_local_cell *cell)
{
    const sp_table *table = layout->table;
    sp_add_row_update(
        renorms, layout, cell,
        (sp_row_update){.action = SP_RENORM,
                        .first_lookup = (uint32_t)renorms->lookup_count,
                        .lookups = (uint32_t)table->feature_count * (uint32_t)layout->senders,
                        .max_norm = (float)table->max_norm,
                        .norm_type = (float)table->norm_type});
    for (size_t f = table->first_feature; f < table->first_feature + table->feature_count; f++) {
        for (int i = 0; i < layout->senders; i++)
            sp_set_lookup(&renorms->lookups[renorms->lookup_count++], lists, f, cell,
                          layout->first_sender + i);
    }
}

void sp_lay_out_renorm(sp_row_updates *renorms, const sp_lists *lists)
{
    const sp_context *step = renorms->step;
    sp_clear_row_updates(renorms);
    renorms->lookup_count = 0;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        if (!has_max_norm(table->table))
            continue;
        for (uint32_t i = 0; i < table->cell_count; i++)
            add_renorm(renorms, lists, table, &table->cells[i]);
        if (table->columns > 1)
            sp_lay_out_row_sums(renorms, table, isinf((float)table->table->norm_type));
    }
}
