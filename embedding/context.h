/* What the stages of a step share. Each stage has a struct of its own, which points here and to the
 * earlier stages that it reads, and two functions that run twice, to measure and to place: init
 * takes its arrays of jobs, and lay_out lists its segments and scratch for a batch and writes those
 * jobs. */
#ifndef SP_EMBEDDING_CONTEXT_H
#define SP_EMBEDDING_CONTEXT_H

#include "embedding/bags.h"
#include "exchange/all_to_all.h"
#include "runtime/layout.h"
#include "runtime/optimizer.h"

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

typedef struct {
    double seconds;
    int64_t sent_bytes, sent_off_host_bytes;
} sp_stage_record;

typedef struct {
    shardplan_runtime *runtime;
    const shardplan_plan *plan;
    const sp_layout *layout;
    const sp_device_ops *ops;
    sp_queue *queue;
    int rank;
    bool training, no_wait;

    sp_exchanges exchanges;
    sp_arena scratch; /* the step's device memory, for the exchanges too */
    sp_buffer buffer; /* under the scratch */
    sp_buffer workspace;
    sp_span host_memory;
    sp_queue_link link;

    sp_stage_record stages[SP_STAGE_COUNT];
    bool timing;
    double stage_start;
} sp_context;

typedef struct {
    sp_copy *jobs;
    size_t count;
} sp_copies;

typedef struct {
    sp_reduction *jobs;
    const float **arrays;
    size_t count, array_count;
} sp_reductions;

/* The context starts the struct of its owner, whose functions run twice. Close it after a failure
 * too. */
shardplan_status sp_context_open(sp_context *step, shardplan_runtime *runtime,
                                 void (*init)(sp_context *step, sp_arena *host),
                                 shardplan_error **error);
/* Collective, but a failure is not; once that is agreed on, all ranks must release the context. */
shardplan_status sp_context_place(sp_context *step, void (*lay_out)(sp_context *step),
                                  shardplan_error **error);
/* Gives back all that grows with the batch. */
void sp_context_release(sp_context *step);
void sp_context_close(sp_context *step);
/* Ends a public call that has begun on the queue. */
shardplan_status sp_context_end(sp_context *step, shardplan_status status, shardplan_error **error);

shardplan_status sp_reserve_workspace(sp_context *step, size_t bytes, shardplan_error **error);

void sp_start_timing(sp_context *step, bool timing);
/* Books the time since the last stage ended. */
void sp_end_stage(sp_context *step, sp_stage stage);
void sp_count_sent(sp_context *step, sp_stage stage, const sp_span *sent);

/* Sends a buffer's segments. Neighbours need no word if the ranks have agreed since they were
 * written. */
typedef enum { SP_AGREED, SP_HAND_OVER } sp_signal;
shardplan_status sp_send(sp_context *step, sp_stage stage, const sp_all_to_all *buffer,
                         sp_signal signal, shardplan_error **error);

/* Where the host does the work, a check costs no wait. */
static inline bool sp_checks_later(const sp_context *step)
{
    return step->no_wait && step->ops->check_ids_later;
}

static inline sp_transport *sp_transport_of(const sp_context *step, sp_stage stage)
{
    const shardplan_runtime *runtime = step->runtime;
    return stage == SP_STAGE_EXCHANGE_IDS && runtime->id_transport ? runtime->id_transport
                                                                   : runtime->transport;
}

static inline sp_all_to_all sp_reversed(const sp_all_to_all *buffer)
{
    return (sp_all_to_all){.outgoing = buffer->incoming, .incoming = buffer->outgoing};
}

#define SP_CALLER(step) (&(sp_caller){(step)->plan, (step)->rank, (step)->queue})

/* Both add a fault where the caller's arrays will not do. */
bool sp_has_every_feature(const sp_context *step, const char *what, const void *features,
                          size_t count, shardplan_error **error);
void sp_check_memory(const sp_context *step, size_t feature, const char *what, const void *array,
                     sp_known_memory *known, shardplan_error **error);

#endif
