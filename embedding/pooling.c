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

static shardplan_dtype wire_type(const strip *s, const sp_list_header *list)
{
    const sp_table *table = s->table->table;
    const shardplan_dtype callers = s->pooling->outputs->matrices[s->layout->job].dtype;
    if (s->pooling->cargo == SP_WIDEST)
        return SHARDPLAN_FP32;
    if (s->pooling->cargo != SP_BAGS) {
        const bool is_scaled = s->layout->pooling == SHARDPLAN_POOL_MEAN && !list->is_whole;
        return is_scaled || !sp_table_trains(table) ? SHARDPLAN_FP32 : callers;
    }
    /* Rounding parts of a maximum could tie them. */
    if (list->is_whole && callers != SHARDPLAN_FP32 && !(s->is_max && s->table->bands > 1))
        return callers;
    const bool are_stored_values = s->is_max || (!list->has_offsets && !list->has_weights);
    return are_stored_values ? sp_value_dtype(table->dtype) : SHARDPLAN_FP32;
}

static bool travels(const strip *s, const sp_list_header *list)
{
    return s->pooling->cargo < SP_GRADIENTS || sp_table_trains(s->table->table) ||
           (s->pooling->cargo == SP_GRADIENTS && list->has_weights);
}

static sp_bag_matrix take_matrix(const strip *s, sp_span *side, const sp_list_header *list)
{
    const size_t values = travels(s, list) ? (size_t)list->bags * s->width : 0;
    const size_t alignment = s->pooling->bags.alignment;
    sp_bag_matrix matrix = {
        .stride = s->width, .winner_stride = s->width, .dtype = wire_type(s, list)};
    matrix.values = sp_span_append(side, values * sp_float_bytes(matrix.dtype), alignment);
    if (s->has_winners)
        matrix.winners = sp_span_append(side, values * sizeof(uint32_t), alignment);
    return matrix;
}

/* Whether this rank gives no gradient for a frozen table, or none that is of any use. */
static bool lacks_gradient(const strip *s)
{
    return s->pooling->cargo >= SP_GRADIENTS && !sp_table_trains(s->table->table) &&
           !(s->job->weights && s->pooling->outputs->matrices[s->feature].weights_grad);
}

static const sp_list_header *received_header(const strip *s, const sp_local_cell *cell, int asker)
{
    const sp_lists *lists = s->pooling->lists;
    return &lists->headers[sp_received_index(lists, s->feature, cell, asker)];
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
        (sp_output_binding){matrix, s->layout->job, s->table->column_cuts[s->column]};
}

static void lay_out_combine(const strip *s)
{
    const sp_feature_job *job = s->job;
    const int self = s->step->rank;
    sp_merges *merges = &s->pooling->combines;
    sp_merge *merge = &merges->jobs[merges->count++];
    *merge = (sp_merge){.scales = sp_owners_scale(s->layout) ? NULL : job->scales,
                        .offsets = job->unpooled || job->checked.one_per_bag ? NULL : job->offsets,
                        .picks = job->picks,
                        .bags = lacks_gradient(s) ? 0 : sp_output_rows(job),
                        .width = s->width,
                        .first_part = (uint32_t)merges->part_count,
                        .is_max = s->is_max};
    bind_to_output(s, &merge->whole);
    for (uint32_t band = 0; band < s->table->bands; band++) {
        const sp_owner *owner = sp_owner_of(s->table, band, s->column);
        const sp_list_header list = sp_sent_header(s->pooling->lists, s->feature, band);
        if (!is_relayed(s, owner, self) || is_relay_for(owner, self))
            merges->parts[merge->first_part + merge->parts++] =
                take_matrix(s, &s->pooling->bags.incoming[owner->rank], &list);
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
            if (lacks_gradient(s))
                lookup->list = (sp_list){0};
            bind_to_output(s, &lookup->matrix);
        } else if (is_relayed(s, owner, asker)) {
            const int relay = s->pooling->neighbours[asker % owner->neighbours];
            lookup->matrix = take_matrix(s, &s->pooling->relayed_bags.outgoing[relay],
                                         received_header(s, cell, asker));
        } else {
            lookup->matrix =
                take_matrix(s, &s->pooling->bags.outgoing[asker], received_header(s, cell, asker));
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

static bool relays_for(const strip *s, int asker, int neighbours)
{
    const int self = s->step->rank;
    return host_of(s, asker) != host_of(s, self) &&
           s->pooling->neighbours[asker % neighbours] == self;
}

/* `cell` is any of the strip's on this rank. */
static void lay_out_relays(const strip *s, const sp_local_cell *cell, int neighbours)
{
    const int ranks = s->step->plan->world_size;
    sp_merges *merges = &s->pooling->relays;
    const size_t first = merges->count;
    for (int asker = 0; asker < ranks; asker++) {
        if (!relays_for(s, asker, neighbours))
            continue;
        const sp_list_header *list = received_header(s, cell, asker);
        merges->jobs[merges->count++] =
            (sp_merge){.whole = take_matrix(s, &s->pooling->bags.outgoing[asker], list),
                       .bags = travels(s, list) ? list->bags : 0,
                       .width = s->width,
                       .first_part = (uint32_t)merges->part_count,
                       .parts = (uint32_t)neighbours,
                       .is_max = s->is_max};
        merges->part_count += (size_t)neighbours;
    }
    for (int part = 0; part < neighbours && first < merges->count; part++) {
        sp_span *side = &s->pooling->relayed_bags.incoming[s->pooling->neighbours[part]];
        const sp_merge *merge = &merges->jobs[first];
        for (int asker = 0; asker < ranks; asker++) {
            if (relays_for(s, asker, neighbours))
                merges->parts[(merge++)->first_part + (uint32_t)part] =
                    take_matrix(s, side, received_header(s, cell, asker));
        }
    }
}

static void lay_out_feature(sp_pooling *pooling, size_t f)
{
    sp_context *step = pooling->step;
    const sp_table_layout *table = step->layout->features[f].table;
    const bool is_max = step->layout->features[f].pooling == SHARDPLAN_POOL_MAX;
    const bool trains = step->training && sp_table_trains(table->table);
    strip s = {.pooling = pooling,
               .step = step,
               .job = sp_routed_job(pooling->lists->inputs, f),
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

static void lay_out(sp_pooling *pooling, sp_cargo cargo)
{
    const sp_context *step = pooling->step;
    pooling->cargo = cargo;
    pooling->outputs->binding_count = 0;
    pooling->combines.count = pooling->combines.part_count = 0;
    pooling->relays.count = pooling->relays.part_count = 0;
    for (int trains = 1; trains >= 0; trains--) {
        for (size_t f = 0; f < step->plan->feature_count; f++) {
            if (sp_table_trains(step->layout->features[f].table->table) == trains)
                lay_out_feature(pooling, f);
        }
    }
}

void sp_lay_out_pooling(sp_pooling *pooling)
{
    pooling->winners = pooling->step->scratch;
    lay_out(pooling, SP_WIDEST);
}

/* Fits the jobs to the matrices that the caller has just given, and to the stores as they are. */
static void pack(sp_pooling *pooling, sp_cargo cargo)
{
    sp_context *step = pooling->step;
    if (step->layout->narrows || step->layout->has_stores || pooling->outputs->types ||
        pooling->cargo != SP_WIDEST) {
        sp_empty_spans(&pooling->bags, step->plan->world_size);
        sp_empty_spans(&pooling->relayed_bags, step->plan->world_size);
        step->scratch = pooling->winners;
        lay_out(pooling, cargo);
    }
    sp_bind_outputs(pooling->outputs);
}

/* An unpooled padding row is returned, but gets no gradient. */
static void set_padding(sp_pooling *pooling, bool backward)
{
    const sp_context *step = pooling->step;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        if (table->table->pooling != SHARDPLAN_POOL_NONE)
            continue;
        const size_t per_cell = sp_lookups_per_cell(table);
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
    pack(pooling, SP_BAGS);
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
    pack(pooling, SP_GRADIENTS);
    merge(pooling->step, &pooling->combines, true);
    sp_end_stage(pooling->step, SP_STAGE_SPREAD);
}

shardplan_status sp_return_gradients(sp_pooling *pooling, bool of_frozen_tables,
                                     shardplan_error **error)
{
    sp_context *step = pooling->step;
    if (!of_frozen_tables && step->layout->narrows)
        pack(pooling, SP_GRADIENTS_THAT_TRAIN);
    set_padding(pooling, true);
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
