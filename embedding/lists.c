/* Lists of ids, from each asker to the ranks that hold their rows. Both sides go feature by feature
 * and band by band. */
#include "embedding/stages.h"

static sp_list_header own_header(const shardplan_step *step, size_t f, uint32_t list)
{
    const sp_feature_job *job = &step->features[f];
    sp_list_header header = {.has_weights = job->weights != NULL};
    if (step->layout->features[f].bucketized) {
        const sp_band_count *band = &step->band_counts[job->first_band + list];
        header.count = band->ids;
        header.bags = band->bags;
        header.has_offsets = band->ids != band->bags;
    } else {
        header.count = job->survey.count;
        header.bags = sp_output_rows(job);
        header.has_offsets = !job->unpooled && !job->survey.one_per_bag;
    }
    header.has_long_bag = job->survey.has_long_bag && header.count > SP_LONG_BAG;
    return header;
}

static void post_headers(shardplan_step *step)
{
    for (size_t f = 0; f < step->runtime->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        for (uint32_t list = 0; list < feature->lists; list++) {
            const sp_rank_set *receivers = sp_list_receivers(feature, list);
            for (int i = 0; i < receivers->count; i++) {
                sp_list_header *parcel =
                    sp_parcel_to(&step->header_box, receivers->ranks[i], sizeof *parcel);
                if (parcel)
                    *parcel = own_header(step, f, list);
            }
        }
    }
}

static void collect_headers(shardplan_step *step)
{
    sp_list_header *header = step->headers;
    for (size_t f = 0; f < step->runtime->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        const sp_table_layout *table = feature->table;
        for (uint32_t inbox = 0; inbox < feature->inboxes; inbox++) {
            for (int i = 0; i < table->senders; i++, header++) {
                const sp_list_header *parcel =
                    sp_parcel_from(&step->header_box, table->first_sender + i, sizeof *parcel);
                if (parcel)
                    *header = *parcel;
            }
        }
    }
}

void sp_size_headers(shardplan_step *step)
{
    sp_mailbox_measure(&step->header_box);
    post_headers(step);
    collect_headers(step);
    sp_mailbox_place(&step->header_box, &(sp_arena){.base = step->header_memory}, NULL);
    post_headers(step);
    collect_headers(step);
}

shardplan_status sp_exchange_headers(shardplan_step *step, shardplan_error **error)
{
    sp_mailbox *box = &step->header_box;
    for (int rank = 0; rank < box->ranks; rank++)
        box->outgoing[rank].bytes = 0;
    post_headers(step);
    sp_step_count_sent(step, SP_STAGE_EXCHANGE_IDS, box->outgoing);
    const shardplan_status status =
        sp_comm_all_to_all(step->runtime->comm, box->outgoing, box->incoming, error);
    for (int rank = 0; rank < box->ranks; rank++)
        box->incoming[rank].bytes = 0;
    collect_headers(step);
    return status;
}

/* Appends a list's arrays to one side of the mailbox. */
static void take_list(sp_list *list, sp_span *side, sp_list_header header, bool has_positions)
{
    enum { ALIGNMENT = 16 };
    const size_t id_bytes = header.count * sizeof(uint32_t);
    const size_t offset_bytes = (header.bags + (size_t)1) * sizeof(uint32_t);
    list->bags = header.bags;
    list->count = header.count;
    list->has_long_bag = header.has_long_bag;
    list->ids = sp_span_append(side, id_bytes, ALIGNMENT);
    list->offsets = header.has_offsets ? sp_span_append(side, offset_bytes, ALIGNMENT) : NULL;
    list->weights = header.has_weights ? sp_span_append(side, id_bytes, ALIGNMENT) : NULL;
    list->positions = has_positions ? sp_span_append(side, id_bytes, ALIGNMENT) : NULL;
}

static void set_own_list(sp_list *list, const sp_feature_job *job, sp_list_header header)
{
    *list = (sp_list){.ids = job->own_ids,
                      .offsets = header.has_offsets ? job->offsets : NULL,
                      .weights = header.has_weights ? job->own_weights : NULL,
                      .bags = header.bags,
                      .count = header.count,
                      .has_long_bag = header.has_long_bag};
}

/* A partial max names its winner by its position before bucketizing. */
static bool has_positions(const sp_feature_layout *feature)
{
    return feature->bucketized && feature->table->table->pooling == SHARDPLAN_POOL_MAX;
}

static void lay_out_sent_list(shardplan_step *step, size_t f, uint32_t index)
{
    const sp_feature_layout *feature = &step->layout->features[f];
    const sp_rank_set *receivers = sp_list_receivers(feature, index);
    sp_span *sides = step->boxes[SP_BOX_IDS].outgoing, *first = &sides[receivers->ranks[0]];
    sp_list *list = &step->lists[feature->first_list + index];
    const sp_list_header header = own_header(step, f, index);
    if (sp_is_own_list(feature, step->runtime->rank)) {
        *list = (sp_list){.bags = header.bags, .count = header.count};
        return;
    }
    const size_t before = first->bytes;
    take_list(list, first, header, has_positions(feature));
    const size_t bytes = first->bytes - before;
    for (int i = 1; i < receivers->count; i++)
        step->list_copies.jobs[step->list_copies.count++] =
            (sp_copy){.to = sp_parcel_to(&step->boxes[SP_BOX_IDS], receivers->ranks[i], bytes),
                      .from = list->ids,
                      .bytes = bytes};
}

/* What scatter leaves with the asker. */
static void lay_out_notes(shardplan_step *step, size_t f)
{
    const sp_feature_layout *feature = &step->layout->features[f];
    sp_feature_job *job = &step->features[f];
    if (feature->table->table->pooling == SHARDPLAN_POOL_MEAN)
        job->scales = SP_TAKE(&step->scratch, float, job->bags);
    /* Never empty, since a merge without picks means another route. */
    if (feature->bucketized)
        job->picks = SP_TAKE(&step->scratch, sp_pick, SP_MAX(job->survey.count, 1));
    if (feature->bucketized && job->weights && step->training)
        job->places = SP_TAKE(&step->scratch, uint32_t, job->survey.count);
}

void sp_lay_out_lists(shardplan_step *step)
{
    sp_span *sides = step->boxes[SP_BOX_IDS].incoming;
    const int self = step->runtime->rank;
    size_t received = 0;
    step->list_copies.count = 0;
    for (size_t f = 0; f < step->runtime->plan->feature_count; f++) {
        const sp_feature_layout *feature = &step->layout->features[f];
        const sp_table_layout *table = feature->table;
        lay_out_notes(step, f);
        for (uint32_t list = 0; list < feature->lists; list++)
            lay_out_sent_list(step, f, list);
        for (uint32_t inbox = 0; inbox < feature->inboxes; inbox++) {
            for (int i = 0; i < table->senders; i++, received++) {
                const int sender = table->first_sender + i;
                if (sender == self && sp_is_own_list(feature, self))
                    set_own_list(&step->received[received], &step->features[f],
                                 step->headers[received]);
                else
                    take_list(&step->received[received], &sides[sender], step->headers[received],
                              has_positions(feature));
            }
        }
    }
}
