/* Lists of ids, from each asker to the ranks that hold their rows. */
#ifndef SP_EMBEDDING_LISTS_H
#define SP_EMBEDDING_LISTS_H

#include "embedding/inputs.h"

/* What an owner must know of a list before it comes. */
typedef struct {
    uint32_t count, bags;
    bool has_weights, has_offsets, has_long_bag;
    bool is_whole; /* no bag has ids in another band */
} sp_list_header;

typedef struct {
    sp_context *step;
    sp_inputs *inputs;
    sp_list *sent;    /* each in its first receiver's segment; an own list has no arrays here */
    sp_copies copies; /* for the other receivers */
    sp_all_to_all ids;
    sp_all_to_all header_buffer; /* in host memory */
    sp_list_header *headers;     /* of the received lists */
    sp_list *received;
    float **scales; /* of the received lists: of each mean, where its bags are pooled whole */
} sp_lists;

void sp_lists_init(sp_lists *lists, sp_inputs *inputs, sp_arena *host);
/* Before and after the exchange of the header buffer. */
void sp_post_headers(sp_lists *lists);
void sp_collect_headers(sp_lists *lists);
sp_list_header sp_sent_header(const sp_lists *lists, size_t feature, uint32_t list);
void sp_lay_out_lists(sp_lists *lists);
void sp_write_lists(sp_lists *lists);
/* Once the ranks have agreed that they are written. */
shardplan_status sp_send_lists(sp_lists *lists, shardplan_error **error);
/* The bags of a job that has kept its ids on this rank. */
sp_list sp_own_list(const sp_feature_job *job);

static inline size_t sp_received_index(const sp_lists *lists, size_t feature,
                                       const sp_local_cell *cell, int sender)
{
    const sp_feature_layout *layout = &lists->step->layout->features[feature];
    const size_t inbox = layout->bucketized ? cell->held_band : 0;
    return layout->first_received + inbox * (size_t)layout->table->senders +
           (size_t)(sender - layout->table->first_sender);
}

/* Sets a lookup to one sender's list of a feature against a cell, as yet without a matrix. Field by
 * field, since a whole struct would pass through the stack, which doubles a small step's cost. */
static inline void sp_set_lookup(sp_lookup *lookup, const sp_lists *lists, size_t feature,
                                 const sp_local_cell *cell, int sender)
{
    const sp_feature_layout *layout = &lists->step->layout->features[feature];
    const sp_table *table = layout->table->table;
    const size_t received = sp_received_index(lists, feature, cell, sender);
    lookup->cell = cell->cell;
    lookup->list = lists->received[received];
    lookup->scales = lists->scales[received];
    lookup->factor = 1;
    lookup->first_row = layout->bucketized ? 0 : (uint32_t)layout->table->row_cuts[cell->band];
    lookup->padding = SP_NONE;
    lookup->all_inside = (layout->bucketized || layout->table->bands == 1) &&
                         !sp_checks_later(lists->step) &&
                         !(table->has_padding && table->ids != SHARDPLAN_IDS_ROWS);
}

#endif
