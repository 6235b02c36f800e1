/* The caller's bags: reads and checks them, and says what is wrong with them. */
#ifndef SP_EMBEDDING_INPUTS_H
#define SP_EMBEDDING_INPUTS_H

#include "embedding/context.h"

/* What a feature's own list can hold. The check writes it before its size is known. */
typedef struct {
    uint32_t ids;
    bool has_weights;
} sp_list_room;

typedef struct {
    sp_context *step;
    sp_feature_job *features; /* [layout->jobs] */
    bool *is_absent;          /* and so without bags */
    sp_list_room *rooms;
    sp_checked_ids *results;
    sp_band_count *band_counts[2]; /* of the features' jobs, and of the distinct route's */
    sp_dedupe *dedupes;            /* beside the latter */
    sp_alarm *alarm;               /* for no_wait */
    sp_buffer buffer;              /* offsets, own lists and distinct ids */
} sp_inputs;

void sp_inputs_init(sp_inputs *inputs, sp_context *step, sp_arena *host);
void sp_inputs_release(sp_inputs *inputs);
/* Faults go to *error, and are not yet agreed on. */
void sp_check_inputs(sp_inputs *inputs, const shardplan_inputs *theirs, shardplan_error **error);

/* Adds the fault of an earlier batch, for which the host did not wait. */
void sp_take_late_fault(const sp_inputs *inputs, shardplan_error **error);

/* The job whose ids travel. */
static inline sp_feature_job *sp_routed_job(const sp_inputs *inputs, size_t feature)
{
    return &inputs->features[inputs->step->layout->features[feature].job];
}

/* The bags that a checked feature gives the caller. */
static inline uint32_t sp_output_rows(const sp_feature_job *feature)
{
    return feature->unpooled ? feature->checked.count : feature->bags;
}

#endif
