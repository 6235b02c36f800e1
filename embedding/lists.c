/* Both sides go feature by feature and band by band. */
#include "embedding/lists.h"

sp_list_header sp_sent_header(const sp_lists *lists, size_t f, uint32_t list)
{
    const sp_feature_layout *feature = &lists->step->layout->features[f];
    const sp_feature_job *job = sp_routed_job(lists->inputs, f);
    sp_list_header header = {.has_weights = job->weights != NULL};
    if (feature->bucketized) {
        const sp_band_count *band =
            &lists->inputs->band_counts[feature->distinct][job->first_band + list];
        header.count = band->ids;
        header.bags = band->bags;
        header.has_offsets = band->ids != band->bags;
    } else {
        header.count = job->checked.count;
        header.bags = sp_output_rows(job);
        header.has_offsets = !job->unpooled && !job->checked.one_per_bag;
    }
    header.has_long_bag = job->checked.has_long_bag && header.count > SP_LONG_BAG;
    header.is_whole = feature->table->bands == 1 || job->unpooled || job->checked.one_per_bag;
    return header;
}

static void post_headers(sp_lists *lists)
{
    sp_context *step = lists->step;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        for (uint32_t list = 0; list < feature->lists; list++) {
            const sp_rank_set *receivers = sp_list_receivers(feature, list);
            for (int i = 0; i < receivers->count; i++) {
                sp_list_header *segment =
                    sp_segment_to(&lists->header_buffer, receivers->ranks[i], sizeof *segment);
                if (segment)
                    *segment = sp_sent_header(lists, f, list);
            }
        }
    }
}

static void collect_headers(sp_lists *lists)
{
    sp_context *step = lists->step;
    sp_list_header *header = lists->headers;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        const sp_table_layout *table = feature->table;
        for (uint32_t inbox = 0; inbox < feature->inboxes; inbox++) {
            for (int i = 0; i < table->senders; i++, header++) {
                const sp_list_header *segment = sp_segment_from(
                    &lists->header_buffer, table->first_sender + i, sizeof *segment);
                if (segment)
                    *header = *segment;
            }
        }
    }
}

void sp_lists_init(sp_lists *lists, sp_inputs *inputs, sp_arena *host)
{
    sp_context *step = lists->step = inputs->step;
    const sp_layout *layout = step->layout;
    size_t deliveries = 0;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        for (uint32_t list = 0; list < layout->features[f].lists; list++)
            deliveries += (size_t)sp_list_receivers(&layout->features[f], list)->count;
    }
    lists->inputs = inputs;
    lists->sent = SP_TAKE(host, sp_list, layout->lists + 1);
    lists->copies.jobs = SP_TAKE(host, sp_copy, deliveries - layout->lists);
    lists->headers = SP_TAKE(host, sp_list_header, layout->received_lists);
    lists->received = SP_TAKE(host, sp_list, layout->received_lists);
    lists->scales = SP_TAKE(host, float *, layout->received_lists);
    sp_exchanges_add(&step->exchanges, host, &lists->ids, 16);

    /* The headers' number never changes, so they are placed once. Each span is padded to a line. */
    sp_exchanges alone;
    sp_exchanges_init(&alone, host, NULL, step->rank, step->plan->world_size);
    sp_exchanges_add(&alone, host, &lists->header_buffer, _Alignof(sp_list_header));
    sp_arena memory = {.base =
                           SP_TAKE(host, char,
                                   (deliveries + layout->received_lists) * sizeof(sp_list_header) +
                                       128 * (size_t)alone.ranks)};
    for (int pass = 0; memory.base && pass < 2; pass++) {
        if (pass == 1)
            sp_exchanges_place(&alone, &memory);
        post_headers(lists);
        collect_headers(lists);
    }
}

void sp_post_headers(sp_lists *lists)
{
    for (int rank = 0; rank < lists->step->plan->world_size; rank++)
        lists->header_buffer.outgoing[rank].bytes = 0;
    post_headers(lists);
    sp_count_sent(lists->step, SP_STAGE_EXCHANGE_IDS, lists->header_buffer.outgoing);
}

void sp_collect_headers(sp_lists *lists)
{
    for (int rank = 0; rank < lists->step->plan->world_size; rank++)
        lists->header_buffer.incoming[rank].bytes = 0;
    collect_headers(lists);
}

/* Appends a list's arrays to one side of the buffer, and gives its scales. */
static float *take_list(sp_list *list, sp_span *side, sp_list_header header,
                        const sp_feature_layout *feature)
{
    enum { ALIGNMENT = 16 };
    const size_t id_bytes = header.count * sizeof(uint32_t);
    const size_t offset_bytes = (header.bags + (size_t)1) * sizeof(uint32_t);
    list->bags = header.bags;
    list->count = header.count;
    list->has_long_bag = header.has_long_bag;
    if (sp_is_dynamic(feature->table->table))
        list->keys = sp_span_append(side, header.count * sizeof *list->keys, ALIGNMENT);
    else
        list->ids = sp_span_append(side, id_bytes, ALIGNMENT);
    list->offsets = header.has_offsets ? sp_span_append(side, offset_bytes, ALIGNMENT) : NULL;
    list->weights = header.has_weights ? sp_span_append(side, id_bytes, ALIGNMENT) : NULL;
    /* A partial max names its winner by its position before bucketizing. */
    const bool has_positions = feature->bucketized && feature->pooling == SHARDPLAN_POOL_MAX;
    list->positions = has_positions ? sp_span_append(side, id_bytes, ALIGNMENT) : NULL;
    return sp_owners_scale(feature) ? sp_span_append(side, header.bags * sizeof(float), ALIGNMENT)
                                    : NULL;
}

sp_list sp_own_list(const sp_feature_job *job)
{
    return (sp_list){.ids = job->own_ids,
                     .offsets = job->unpooled || job->checked.one_per_bag ? NULL : job->offsets,
                     .weights = job->weights ? job->own_weights : NULL,
                     .bags = sp_output_rows(job),
                     .count = job->checked.count,
                     .has_long_bag = job->checked.has_long_bag && job->checked.count > SP_LONG_BAG};
}

static float *set_own_list(sp_list *list, const sp_feature_job *job,
                           const sp_feature_layout *feature)
{
    *list = sp_own_list(job);
    return sp_owners_scale(feature) ? job->scales : NULL;
}

static void lay_out_sent_list(sp_lists *lists, size_t f, uint32_t index)
{
    sp_context *step = lists->step;
    const sp_feature_layout *feature = &step->layout->features[f];
    const sp_rank_set *receivers = sp_list_receivers(feature, index);
    sp_span *sides = lists->ids.outgoing, *first = &sides[receivers->ranks[0]];
    sp_list *list = &lists->sent[feature->first_list + index];
    const sp_list_header header = sp_sent_header(lists, f, index);
    if (sp_is_own_list(feature, step->rank)) {
        *list = (sp_list){.bags = header.bags, .count = header.count};
        return;
    }
    const size_t before = first->bytes;
    float *scales = take_list(list, first, header, feature);
    if (sp_owners_scale(feature))
        lists->inputs->features[f].scales = scales;
    const size_t bytes = first->bytes - before;
    for (int i = 1; i < receivers->count; i++)
        lists->copies.jobs[lists->copies.count++] =
            (sp_copy){.to = sp_segment_to(&lists->ids, receivers->ranks[i], bytes),
                      .from = list->keys ? (void *)list->keys : list->ids,
                      .bytes = bytes};
}

/* What bucketizing leaves with the asker. */
static void lay_out_notes(sp_lists *lists, size_t f)
{
    sp_context *step = lists->step;
    const sp_feature_layout *feature = &step->layout->features[f];
    sp_feature_job *job = sp_routed_job(lists->inputs, f);
    if (feature->pooling == SHARDPLAN_POOL_MEAN &&
        (!sp_owners_scale(feature) || sp_is_own_list(feature, step->rank)))
        job->scales = SP_TAKE(&step->scratch, float, job->bags);
    /* Never empty, since a merge without picks means another route. */
    if (feature->bucketized)
        job->picks = SP_TAKE(&step->scratch, sp_pick, SP_MAX(job->checked.count, 1));
    if (feature->bucketized && job->weights && step->training)
        job->places = SP_TAKE(&step->scratch, uint32_t, job->checked.count);
}

void sp_lay_out_lists(sp_lists *lists)
{
    sp_context *step = lists->step;
    sp_span *sides = lists->ids.incoming;
    const int self = step->rank;
    size_t received = 0;
    lists->copies.count = 0;
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        const sp_table_layout *table = feature->table;
        lay_out_notes(lists, f);
        for (uint32_t list = 0; list < feature->lists; list++)
            lay_out_sent_list(lists, f, list);
        for (uint32_t inbox = 0; inbox < feature->inboxes; inbox++) {
            for (int i = 0; i < table->senders; i++, received++) {
                const int sender = table->first_sender + i;
                sp_list *list = &lists->received[received];
                const sp_list_header header = lists->headers[received];
                lists->scales[received] =
                    sender == self && sp_is_own_list(feature, self)
                        ? set_own_list(list, &lists->inputs->features[f], feature)
                        : take_list(list, &sides[sender], header, feature);
            }
        }
    }
}

void sp_write_lists(sp_lists *lists)
{
    sp_context *step = lists->step;
    step->ops->bucketize(step->queue, lists->inputs->features, step->layout->jobs, lists->sent,
                         step->layout->lists + 1);
    step->ops->copy(step->queue, lists->copies.jobs, lists->copies.count);
}

shardplan_status sp_send_lists(sp_lists *lists, shardplan_error **error)
{
    sp_context *step = lists->step;
    shardplan_status status = sp_send(step, SP_STAGE_EXCHANGE_IDS, &lists->ids, SP_AGREED, error);
    if (status != SHARDPLAN_OK || !sp_checks_later(step))
        return status;
    sp_transport *transport = sp_transport_of(step, SP_STAGE_EXCHANGE_IDS);
    sp_alarm *alarm = lists->inputs->alarm;
    if (step->plan->world_size > 1)
        status = transport->ops->all_reduce(transport, step->queue, &alarm->is_raised, 1,
                                            SP_REDUCE_MAX, error);
    step->ops->erase_ids(step->queue, lists->received, step->layout->received_lists, alarm);
    return status;
}
