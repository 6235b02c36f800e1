/* The inside of a step.
 *
 *   route      survey, exchange counts, lay out every later message, scatter, exchange ids
 *   forward    renorm, pool, [exchange, sum within the host,] exchange partial bags, combine
 *   backward   spread, exchange, [spread within the host, exchange,] weight gradients, update
 *
 * Gradients return through the very parcels that carried the partial bags. */
#ifndef SP_EMBEDDING_STEP_H
#define SP_EMBEDDING_STEP_H

#include "embedding/layout.h"
#include "exchange/mailbox.h"

typedef enum {
    SP_STAGE_CHECK,
    SP_STAGE_ROUTE,
    SP_STAGE_EXCHANGE_IDS,
    SP_STAGE_RENORM,
    SP_STAGE_POOL,
    SP_STAGE_EXCHANGE_BAGS,
    SP_STAGE_COMBINE,
    SP_STAGE_SPREAD, /* the first of backward */
    SP_STAGE_EXCHANGE_GRADIENTS,
    SP_STAGE_WEIGHT_GRADIENTS,
    SP_STAGE_UPDATE,
    SP_STAGE_ALL_REDUCE,
    SP_STAGE_COUNT
} sp_stage;

typedef enum {
    SP_BOX_IDS,              /* asker to owner */
    SP_BOX_RELAYED_BAGS,     /* owner to the relay of its host */
    SP_BOX_BAGS,             /* owner or relay to asker */
    SP_BOX_WEIGHT_GRADIENTS, /* owner to asker */
    SP_BOX_NORMS,            /* among the cells of a band, for max_norm */
    SP_BOX_SQUARES,          /* the same, for row-wise Adagrad */
    SP_BOX_COUNT
} sp_box;

/* What an owner must know of a list before it comes. */
typedef struct {
    uint32_t count, bags;
    bool has_weights, has_offsets, has_long_bag;
} sp_list_header;

/* What a feature's own list can hold. The survey writes it before its size is known. */
typedef struct {
    uint32_t ids;
    bool has_weights;
} sp_list_room;

/* Whole bags and their parts, for combine and spread. */
typedef struct {
    sp_merge *jobs;
    sp_records *parts;
    size_t count, part_count;
} sp_merges;

typedef struct {
    sp_reduction *jobs;
    const float **arrays;
    size_t count, array_count;
} sp_reductions;

typedef struct {
    sp_copy *jobs;
    size_t count;
} sp_copies;

/* A visit to every named row, with the exchange that a whole-row rule needs under column cuts. */
typedef struct {
    sp_visit *jobs;
    size_t count;
    sp_lookup *lookups;
    size_t lookup_count;
    sp_copies sends;
    sp_reductions sums;
    sp_box box;
} sp_row_visits;

/* Where a column band of a feature's output is written: the records of a lookup or a merge, which
 * wait for the caller's matrix. */
typedef struct {
    sp_records *records;
    size_t feature;
    int64_t first_column;
} sp_outlet;

typedef struct {
    double seconds;
    int64_t sent_bytes, sent_off_host_bytes;
} sp_stage_record;

struct shardplan_step {
    shardplan_runtime *runtime;
    const sp_layout *layout;
    const sp_device_ops *ops;
    sp_queue_link link;
    sp_queue *queue;
    uint64_t serial;
    bool routed, training, awaits_backward;
    bool has_old_buffers; /* sized for an earlier batch */

    /* As an asker. */
    sp_feature_job *features;
    sp_list_room *rooms;
    sp_survey *surveys;
    sp_band_count *band_counts;
    sp_list *lists; /* each where its first receiver's parcel is; an own list has no arrays here */
    sp_copies list_copies;
    sp_merges combines;
    sp_outlet *outlets;
    size_t outlet_count;
    shardplan_matrix *matrices;
    sp_reductions weight_gradients; /* one per feature */

    /* As an owner. */
    sp_mailbox header_box; /* in host memory */
    void *header_memory;
    sp_list_header *headers; /* of the received lists */
    sp_list *received;
    sp_lookup *lookups;
    sp_merges relays;
    int *neighbours;    /* scratch: the ranks of a column band's cells on this host */
    size_t *band_bytes; /* scratch: one per held band of a table */
    sp_row_visits renorms, updates;
    sp_dense_update *replica_updates;
    float *replica_gradients, *replica_inbox;
    size_t replica_values;
    sp_span *replica_spans;       /* [2 * ranks] */
    const float **replica_pieces; /* [ranks] */

    sp_mailbox boxes[SP_BOX_COUNT];
    sp_window window;
    sp_span *copied_spans; /* scratch, [2 * ranks]: those of an exchange that are not shared */
    sp_arena scratch;      /* the step's device memory, for the mailboxes too */
    sp_buffer buffer, survey_buffer, workspace;
    void *host_memory;
    size_t host_bytes;

    sp_stage_record stages[SP_STAGE_COUNT];
    bool timing;
    double stage_start;
};

/* Gives back all that grows with the batch. */
void sp_step_release_buffers(shardplan_step *step);

/* Starts a public call: reads `call` and opens the queue. A failure in *local still has to be
 * agreed on; one that is returned ends the call at once. */
shardplan_status sp_step_begin(shardplan_step *step, const char *name, const shardplan_call *theirs,
                               shardplan_call *call, shardplan_error **local,
                               shardplan_error **error);
shardplan_status sp_step_end(shardplan_step *step, shardplan_status status,
                             shardplan_error **error);

/* Consumes `local`, which is NULL where this rank has no fault. */
shardplan_status sp_step_agree(shardplan_step *step, sp_intent intent, shardplan_error *local,
                               shardplan_error **error);

shardplan_status sp_step_reserve_workspace(shardplan_step *step, size_t bytes,
                                           shardplan_error **error);

/* Books the time since the last stage ended. */
void sp_step_end_stage(shardplan_step *step, sp_stage stage);
void sp_step_count_sent(shardplan_step *step, sp_stage stage, const sp_span *sent);

shardplan_status sp_step_all_to_all(shardplan_step *step, sp_stage stage, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error);
/* Sends a mailbox's parcels, or with sp_step_return() sends them back. */
shardplan_status sp_step_deliver(shardplan_step *step, sp_stage stage, sp_box box,
                                 shardplan_error **error);
shardplan_status sp_step_return(shardplan_step *step, sp_stage stage, sp_box box,
                                shardplan_error **error);

/* The bags that a routed feature gives the caller. */
static inline uint32_t sp_output_rows(const sp_feature_job *feature)
{
    return feature->unpooled ? feature->survey.count : feature->bags;
}

static inline sp_list *sp_received_list(const shardplan_step *step, size_t feature,
                                        const sp_local_cell *cell, int sender)
{
    const sp_feature_layout *layout = &step->layout->features[feature];
    const size_t inbox = layout->bucketized ? cell->held_band : 0;
    return &step->received[layout->first_received + inbox * (size_t)layout->table->senders +
                           (size_t)(sender - layout->table->first_sender)];
}

/* A cell's lookups of a feature, one per asker. */
static inline sp_lookup *sp_cell_lookups(const shardplan_step *step, const sp_table_layout *table,
                                         const sp_local_cell *cell, size_t feature)
{
    const size_t row = (size_t)(cell - table->cells) * table->table->feature_count +
                       (feature - table->table->first_feature);
    return &step->lookups[table->first_lookup + row * (size_t)table->askers];
}

/* Sets a lookup to one sender's list of a feature against a cell, as yet without records. Field by
 * field, since a whole struct would pass through the stack, which doubles a small step's cost. */
static inline void sp_set_lookup(sp_lookup *lookup, const shardplan_step *step, size_t feature,
                                 const sp_local_cell *cell, int sender)
{
    const sp_feature_layout *layout = &step->layout->features[feature];
    lookup->cell = cell->cell;
    lookup->list = *sp_received_list(step, feature, cell, sender);
    lookup->scales = lookup->id_values = NULL;
    lookup->first_row = layout->bucketized ? 0 : (uint32_t)layout->table->row_cuts[cell->band];
    lookup->padding = SP_NONE;
    lookup->all_inside = layout->bucketized || layout->table->bands == 1;
}

#endif
