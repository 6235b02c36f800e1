/* A step's life: its arrays of jobs are made once, as long as they can get. */
#include "embedding/stages.h"

#include "base/alloc.h"

/* How long each of a step's arrays can get. */
typedef struct {
    size_t deliveries, outlets, parts, relays, relay_parts, most_bands, weight_arrays;
    size_t cells, replicas, renorm_cells, renorm_lookups, row_sums;
} capacities;

static void count_feature(const sp_feature_layout *feature, int ranks, capacities *most)
{
    const sp_table_layout *table = feature->table;
    const size_t cells = (size_t)table->bands * table->columns;
    for (uint32_t list = 0; list < feature->lists; list++)
        most->deliveries += (size_t)sp_list_receivers(feature, list)->count;
    most->outlets += table->columns;
    most->parts += cells;
    most->most_bands = SP_MAX(most->most_bands, table->bands);
    for (uint32_t i = 0; !feature->bucketized && i < table->cell_count; i++) {
        const int neighbours =
            sp_owner_of(table, table->cells[i].band, table->cells[i].column)->neighbours;
        const size_t served = neighbours > 1 ? (size_t)sp_divide_up(ranks, neighbours) : 0;
        most->relays += served;
        most->relay_parts += served * (size_t)neighbours;
    }
    if (table->table->max_norm > 0)
        most->renorm_lookups += table->cell_count * (size_t)table->senders;
}

static capacities count_capacities(const shardplan_runtime *runtime)
{
    const shardplan_plan *plan = runtime->plan;
    capacities most = {0};
    for (size_t f = 0; f < plan->feature_count; f++)
        count_feature(&runtime->layout->features[f], plan->world_size, &most);
    for (size_t t = 0; t < plan->table_count; t++) {
        const sp_table_layout *table = &runtime->layout->tables[t];
        const bool renorms = table->table->max_norm > 0;
        most.cells += sp_table_trains(table->table) ? table->cell_count : 0;
        most.replicas += table->replicated ? table->cell_count : 0;
        most.renorm_cells += renorms ? table->cell_count : 0;
        if (table->columns > 1 &&
            (renorms || table->table->optimizer.type == SHARDPLAN_ROWWISE_ADAGRAD))
            most.row_sums += (size_t)table->cell_count * table->columns;
    }
    if (plan->local_size == plan->world_size)
        most.relays = most.relay_parts = 0;
    most.weight_arrays = runtime->layout->trains ? most.parts : 0;
    return most;
}

static void take_visits(sp_row_visits *visits, sp_arena *host, size_t cells, size_t row_sums)
{
    visits->jobs = SP_TAKE(host, sp_visit, cells);
    visits->sends.jobs = SP_TAKE(host, sp_copy, cells ? row_sums : 0);
    visits->sums.jobs = SP_TAKE(host, sp_reduction, row_sums ? cells : 0);
    visits->sums.arrays = SP_TAKE(host, const float *, cells ? row_sums : 0);
}

static size_t take_arrays(shardplan_step *step, const capacities *most, void *memory)
{
    const sp_layout *layout = step->layout;
    const size_t features = step->runtime->plan->feature_count;
    const int rank = step->runtime->rank, ranks = step->runtime->plan->world_size;
    sp_arena arena = {.base = memory}, *host = &arena;
    step->features = SP_TAKE(host, sp_feature_job, features);
    step->rooms = SP_TAKE(host, sp_list_room, features);
    step->surveys = SP_TAKE(host, sp_survey, features);
    step->band_counts = SP_TAKE(host, sp_band_count, layout->lists);
    step->lists = SP_TAKE(host, sp_list, layout->lists);
    step->list_copies.jobs = SP_TAKE(host, sp_copy, most->deliveries - layout->lists);
    step->combines.jobs = SP_TAKE(host, sp_merge, most->outlets);
    step->combines.parts = SP_TAKE(host, sp_records, most->parts);
    step->outlets = SP_TAKE(host, sp_outlet, most->outlets);
    step->matrices = SP_TAKE(host, shardplan_matrix, features);
    step->weight_gradients.jobs = SP_TAKE(host, sp_reduction, layout->trains ? features : 0);
    step->weight_gradients.arrays = SP_TAKE(host, const float *, most->weight_arrays);

    /* Each rank's span of a mailbox is padded to a cache line. */
    step->header_memory = SP_TAKE(
        host, char,
        (most->deliveries + layout->received_lists) * sizeof(sp_list_header) + 128 * (size_t)ranks);
    step->headers = SP_TAKE(host, sp_list_header, layout->received_lists);
    step->received = SP_TAKE(host, sp_list, layout->received_lists);
    step->lookups = step->updates.lookups = SP_TAKE(host, sp_lookup, layout->lookups);
    step->relays.jobs = SP_TAKE(host, sp_merge, most->relays);
    step->relays.parts = SP_TAKE(host, sp_records, most->relay_parts);
    step->neighbours = SP_TAKE(host, int, most->most_bands);
    step->band_bytes = SP_TAKE(host, size_t, most->most_bands);
    step->renorms.lookups = SP_TAKE(host, sp_lookup, most->renorm_lookups);
    take_visits(&step->renorms, host, most->renorm_cells, most->row_sums);
    take_visits(&step->updates, host, most->cells, most->row_sums);
    step->replica_updates = SP_TAKE(host, sp_dense_update, most->replicas);
    step->replica_spans = SP_TAKE(host, sp_span, 2 * ranks);
    step->replica_pieces = SP_TAKE(host, const float *, ranks);

    sp_window_init(&step->window, host, step->runtime->neighbours, rank);
    step->copied_spans = SP_TAKE(host, sp_span, 2 * ranks);
    sp_mailbox_init(&step->header_box, host, rank, ranks, _Alignof(sp_list_header));
    for (sp_box box = 0; box < SP_BOX_COUNT; box++) {
        const bool holds_rows = box == SP_BOX_BAGS || box == SP_BOX_RELAYED_BAGS;
        sp_mailbox_init(&step->boxes[box], host, rank, ranks, holds_rows ? 64 : 16);
    }
    return arena.used;
}

static shardplan_status set_up(shardplan_step *step, shardplan_error **error)
{
    shardplan_runtime *runtime = step->runtime;
    const capacities most = count_capacities(runtime);
    const size_t bytes = take_arrays(step, &most, NULL);
    shardplan_status status =
        sp_ledger_charge(&runtime->ledger, (int64_t)bytes, "a step's descriptors", error);
    if (status != SHARDPLAN_OK)
        return status;
    step->host_bytes = bytes;
    step->host_memory = sp_alloc(bytes, 1);
    if (!step->host_memory)
        return sp_out_of_memory(error, "a step's descriptors");
    take_arrays(step, &most, step->host_memory);
    sp_size_headers(step);
    step->renorms.box = SP_BOX_NORMS;
    step->updates.box = SP_BOX_SQUARES;
    step->updates.lookup_count = step->layout->lookups;
    status = sp_runtime_open_queue(runtime, &step->link, error);
    step->queue = step->link.queue;
    /* No array goes to the device more often in a step than the lookups: to pool, for the weights'
     * gradients, and to be sorted. */
    return status == SHARDPLAN_OK ? step->ops->queue_reserve(step->queue, 4 * bytes, error)
                                  : status;
}

shardplan_status shardplan_step_create(shardplan_runtime *runtime, shardplan_step **out,
                                       shardplan_error **error)
{
    *out = NULL;
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    shardplan_step *step = SP_NEW(shardplan_step, 1);
    if (step)
        *step = (shardplan_step){.runtime = runtime,
                                 .layout = runtime->layout,
                                 .ops = runtime->device->ops,
                                 .serial = runtime->handles_created};
    runtime->handles_created++;
    status = step ? set_up(step, &local) : sp_out_of_memory(&local, "a step");
    const sp_intent intent = {.call = __func__};
    status = sp_runtime_note(runtime, sp_comm_agree(runtime->comm, &intent, status, local, error));
    if (status == SHARDPLAN_OK)
        *out = step;
    else
        shardplan_step_destroy(step);
    return status;
}

void sp_step_release_buffers(shardplan_step *step)
{
    sp_ledger *ledger = &step->runtime->ledger;
    sp_window_release(&step->window, ledger);
    sp_buffer_release(ledger, &step->buffer);
    sp_buffer_release(ledger, &step->survey_buffer);
    for (size_t f = 0; step->rooms && f < step->runtime->plan->feature_count; f++)
        step->rooms[f] = (sp_list_room){0};
    sp_buffer_release(ledger, &step->workspace);
}

void shardplan_step_destroy(shardplan_step *step)
{
    if (!step)
        return;
    sp_runtime_close_queue(step->runtime, &step->link);
    sp_step_release_buffers(step);
    sp_ledger_refund(&step->runtime->ledger, (int64_t)step->host_bytes);
    free(step->host_memory);
    free(step);
}

int64_t shardplan_step_output_rows(const shardplan_step *step, size_t feature)
{
    if (!step || !step->routed || feature >= step->runtime->plan->feature_count)
        return -1;
    return sp_output_rows(&step->features[feature]);
}
