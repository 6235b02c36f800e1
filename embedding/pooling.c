/* All sides go feature by feature, column band by column band, and then down its rows.
 *
 * On the masked route, cells that share a host answer an asker on another host through a relay: one
 * of their ranks, picked by the asker's number, sums their partials so that one crosses the
 * network. */
#include "embedding/pooling.h"

void sp_pooling_init(sp_pooling *pooling, const sp_lists *lists, sp_outputs *outputs,
                     sp_arena *host)
{
    sp_context *step = lists->step;
    const int ranks = step->plan->world_size;
    size_t combines = 0, parts = 0, relays = 0, relay_parts = 0, most_bands = 0;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const sp_table_layout *table = step->layout->features[f].table;
        const bool may_relay =
            !step->layout->features[f].bucketized && step->plan->local_size < ranks;
        combines += table->columns;
        parts += (size_t)table->bands * table->columns;
        most_bands = SP_MAX(most_bands, table->bands);
        for (uint32_t i = 0; may_relay && i < table->cell_count; i++) {
            const int neighbours =
                sp_owner_of(table, table->cells[i].band, table->cells[i].column)->neighbours;
            const size_t served = neighbours > 1 ? (size_t)sp_divide_up(ranks, neighbours) : 0;
            relays += served;
            relay_parts += served * (size_t)neighbours;
        }
    }
    *pooling = (sp_pooling){.step = step, .lists = lists, .outputs = outputs};
    pooling->lookups = SP_TAKE(host, sp_lookup, step->layout->lookups);
    pooling->combines.jobs = SP_TAKE(host, sp_merge, combines);
    pooling->combines.parts = SP_TAKE(host, sp_bag_matrix, parts);
    pooling->relays.jobs = SP_TAKE(host, sp_merge, relays);
    pooling->relays.parts = SP_TAKE(host, sp_bag_matrix, relay_parts);
    pooling->neighbours = SP_TAKE(host, int, most_bands);
    sp_exchanges_add(&step->exchanges, host, &pooling->relayed_bags, 64);
    sp_exchanges_add(&step->exchanges, host, &pooling->bags, 64);
}

/* One column band of one feature. */
typedef struct {
    sp_pooling *pooling;
    sp_context *step;
    const sp_feature_job *job;
    size_t feature;
    const sp_feature_layout *layout;
    const sp_table_layout *table;
    uint32_t column, width;
    bool is_max, has_winners;
} strip;

static int host_of(const strip *s, int rank)
{
    return rank / s->step->plan->local_size;
}

static bool is_relayed(const strip *s, const sp_owner *owner, int asker)
{
    return owner->neighbours > 1 && !s->layout->bucketized &&
           host_of(s, owner->rank) != host_of(s, asker);
}

static bool is_relay_for(const sp_owner *owner, int asker)
{
    return asker % owner->neighbours == owner->neighbour_index;
}

/* Such bags are pooled straight into the caller's output. */
static bool stays_home(const strip *s, int asker)
{
    return s->table->bands == 1 && sp_owner_of(s->table, 0, s->column)->rank == asker;
}

static sp_bag_matrix take_matrix(const strip *s, sp_span *side, uint32_t bags)
{
    const size_t bytes = (size_t)bags * s->width * sizeof(float);
    const size_t alignment = s->pooling->bags.alignment;
    sp_bag_matrix matrix = {.stride = s->width, .winner_stride = s->width};
    matrix.values = sp_span_append(side, bytes, alignment);
    if (s->has_winners)
        matrix.winners = sp_span_append(side, bytes, alignment);
    return matrix;
}

static sp_bag_matrix matrix_to(const strip *s, sp_all_to_all *buffer, int rank, uint32_t bags)
{
    return take_matrix(s, &buffer->outgoing[rank], bags);
}

static sp_bag_matrix matrix_from(const strip *s, sp_all_to_all *buffer, int rank, uint32_t bags)
{
    return take_matrix(s, &buffer->incoming[rank], bags);
}

/* Gives `matrix` the winners that backward needs, and later the caller's matrix. */
static void bind_to_output(const strip *s, sp_bag_matrix *matrix)
{
    sp_context *step = s->step;
    sp_outputs *outputs = s->pooling->outputs;
    *matrix = (sp_bag_matrix){.winner_stride = s->width};
    if (s->is_max && step->training && sp_table_trains(s->table->table))
        matrix->winners = SP_TAKE(&step->scratch, uint32_t, (size_t)s->job->bags * s->width);
    outputs->bindings[outputs->binding_count++] =
        (sp_output_binding){matrix, s->feature, s->table->column_cuts[s->column]};
}

static void lay_out_combine(const strip *s)
{
    const sp_feature_job *job = s->job;
    const int self = s->step->rank;
    sp_merges *merges = &s->pooling->combines;
    sp_merge *merge = &merges->jobs[merges->count++];
    *merge = (sp_merge){.scales = job->scales,
                        .offsets = job->unpooled || job->checked.one_per_bag ? NULL : job->offsets,
                        .picks = job->picks,
                        .bags = sp_output_rows(job),
                        .width = s->width,
                        .first_part = (uint32_t)merges->part_count,
                        .is_max = s->is_max};
    bind_to_output(s, &merge->whole);
    for (uint32_t band = 0; band < s->table->bands; band++) {
        const sp_owner *owner = sp_owner_of(s->table, band, s->column);
        const sp_list *list =
            &s->pooling->lists->sent[job->first_band + (s->layout->bucketized ? band : 0)];
        if (!is_relayed(s, owner, self) || is_relay_for(owner, self))
            merges->parts[merge->first_part + merge->parts++] =
                matrix_from(s, &s->pooling->bags, owner->rank, list->bags);
    }
    merges->part_count += merge->parts;
}

static void lay_out_lookups(const strip *s, const sp_local_cell *cell)
{
    const sp_table_layout *table = s->table;
    const sp_owner *owner = sp_owner_of(table, cell->band, cell->column);
    sp_lookup *lookup = sp_cell_lookups(s->pooling, table, cell, s->feature);
    for (int asker = table->first_asker; asker < table->first_asker + table->askers;
         asker++, lookup++) {
        sp_set_lookup(lookup, s->pooling->lists, s->feature, cell, asker);
        lookup->padding = cell->padding;
        lookup->is_max = s->is_max;
        if (stays_home(s, asker)) {
            lookup->scales = s->job->scales;
            bind_to_output(s, &lookup->matrix);
        } else if (is_relayed(s, owner, asker)) {
            lookup->matrix =
                matrix_to(s, &s->pooling->relayed_bags,
                          s->pooling->neighbours[asker % owner->neighbours], lookup->list.bags);
        } else {
            lookup->matrix = matrix_to(s, &s->pooling->bags, asker, lookup->list.bags);
        }
    }
}

/* Fills the neighbours, and returns how many there are; 0 where nothing is relayed. */
static int find_neighbours(const strip *s)
{
    const shardplan_runtime *runtime = s->step->runtime;
    if (s->layout->bucketized || runtime->plan->local_size == runtime->plan->world_size)
        return 0;
    int count = 0;
    for (uint32_t band = 0; band < s->table->bands; band++) {
        const int rank = sp_owner_of(s->table, band, s->column)->rank;
        if (host_of(s, rank) == host_of(s, runtime->rank))
            s->pooling->neighbours[count++] = rank;
    }
    return count > 1 ? count : 0;
}

/* `cell` is any of the strip's on this rank. */
static void lay_out_relays(const strip *s, const sp_local_cell *cell, int neighbours)
{
    const sp_context *step = s->step;
    const int self = step->rank;
    sp_merges *merges = &s->pooling->relays;
    const size_t first = merges->count;
    for (int asker = 0; asker < step->plan->world_size; asker++) {
        if (host_of(s, asker) == host_of(s, self) ||
            s->pooling->neighbours[asker % neighbours] != self)
            continue;
        const uint32_t bags = sp_received_list(s->pooling->lists, s->feature, cell, asker)->bags;
        merges->jobs[merges->count++] =
            (sp_merge){.whole = matrix_to(s, &s->pooling->bags, asker, bags),
                       .bags = bags,
                       .width = s->width,
                       .first_part = (uint32_t)merges->part_count,
                       .parts = (uint32_t)neighbours,
                       .is_max = s->is_max};
        merges->part_count += (size_t)neighbours;
    }
    for (int part = 0; part < neighbours; part++) {
        for (const sp_merge *merge = &merges->jobs[first]; merge < merges->jobs + merges->count;
             merge++)
            merges->parts[merge->first_part + (uint32_t)part] = matrix_from(
                s, &s->pooling->relayed_bags, s->pooling->neighbours[part], merge->bags);
    }
}

static void lay_out_feature(sp_pooling *pooling, size_t f)
{
    sp_context *step = pooling->step;
    const sp_table_layout *table = step->layout->features[f].table;
    const bool is_max = table->table->pooling == SHARDPLAN_POOL_MAX;
    const bool trains = step->training && sp_table_trains(table->table);
    strip s = {.pooling = pooling,
               .step = step,
               .job = &pooling->lists->inputs->features[f],
               .feature = f,
               .layout = &step->layout->features[f],
               .table = table,
               .is_max = is_max,
               .has_winners = is_max && (table->bands > 1 || trains)};
    const sp_local_cell *cell = table->cells, *end = cell + table->cell_count;
    for (s.column = 0; s.column < table->columns; s.column++) {
        s.width = sp_column_width(table, s.column);
        if (!stays_home(&s, step->rank))
            lay_out_combine(&s);
        if (cell == end || cell->column != s.column)
            continue;
        const int neighbours = find_neighbours(&s);
        if (neighbours > 0)
            lay_out_relays(&s, cell, neighbours);
        for (; cell < end && cell->column == s.column; cell++)
            lay_out_lookups(&s, cell);
    }
}

void sp_lay_out_pooling(sp_pooling *pooling)
{
    pooling->outputs->binding_count = 0;
    pooling->combines.count = pooling->combines.part_count = 0;
    pooling->relays.count = pooling->relays.part_count = 0;
    for (size_t f = 0; f < pooling->step->plan->feature_count; f++)
        lay_out_feature(pooling, f);
}

/* An unpooled padding row is returned, but gets no gradient. */
static void set_padding(sp_pooling *pooling, bool backward)
{
    const sp_context *step = pooling->step;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        if (table->table->pooling != SHARDPLAN_POOL_NONE)
            continue;
        const size_t per_cell = table->table->feature_count * (size_t)table->askers;
        for (size_t i = 0; i < table->cell_count * per_cell; i++)
            pooling->lookups[table->first_lookup + i].padding =
                backward ? table->cells[i / per_cell].padding : SP_NONE;
    }
}

static void merge(const sp_context *step, const sp_merges *merges, bool backward)
{
    (backward ? step->ops->spread : step->ops->combine)(step->queue, merges->jobs, merges->count,
                                                        merges->parts, merges->part_count);
}

void sp_pool_bags(sp_pooling *pooling)
{
    sp_context *step = pooling->step;
    set_padding(pooling, false);
    step->ops->pool(step->queue, pooling->lookups, step->layout->lookups);
    sp_end_stage(step, SP_STAGE_POOL);
}

/* Relays write their sums after the ranks have agreed. */
static sp_signal signal_after_relays(const sp_context *step)
{
    return step->plan->local_size < step->plan->world_size ? SP_HAND_OVER : SP_AGREED;
}

shardplan_status sp_deliver_bags(sp_pooling *pooling, shardplan_error **error)
{
    sp_context *step = pooling->step;
    shardplan_status status =
        sp_send(step, SP_STAGE_EXCHANGE_BAGS, &pooling->relayed_bags, SP_AGREED, error);
    if (status != SHARDPLAN_OK)
        return status;
    merge(step, &pooling->relays, false);
    status =
        sp_send(step, SP_STAGE_EXCHANGE_BAGS, &pooling->bags, signal_after_relays(step), error);
    if (status != SHARDPLAN_OK)
        return status;
    sp_end_stage(step, SP_STAGE_EXCHANGE_BAGS);
    merge(step, &pooling->combines, false);
    sp_end_stage(step, SP_STAGE_COMBINE);
    return SHARDPLAN_OK;
}

void sp_spread_gradients(sp_pooling *pooling)
{
    set_padding(pooling, true);
    merge(pooling->step, &pooling->combines, true);
    sp_end_stage(pooling->step, SP_STAGE_SPREAD);
}

shardplan_status sp_return_gradients(sp_pooling *pooling, shardplan_error **error)
{
    sp_context *step = pooling->step;
    const sp_all_to_all bags = sp_reversed(&pooling->bags);
    const sp_all_to_all relayed = sp_reversed(&pooling->relayed_bags);
    shardplan_status status = sp_send(step, SP_STAGE_EXCHANGE_GRADIENTS, &bags, SP_AGREED, error);
    if (status != SHARDPLAN_OK)
        return status;
    merge(step, &pooling->relays, true);
    status = sp_send(step, SP_STAGE_EXCHANGE_GRADIENTS, &relayed, signal_after_relays(step), error);
    sp_end_stage(step, SP_STAGE_EXCHANGE_GRADIENTS);
    return status;
}
