/* Small messages between the ranks' hosts: counts, statuses and bootstrapping. A NULL comm is one
 * rank alone. All calls are collective, and none allocates unless it says so. */
#ifndef SP_EXCHANGE_COMM_H
#define SP_EXCHANGE_COMM_H

#include "base/error.h"

#include <shardplan/runtime.h>

typedef struct {
    void *data;
    size_t bytes;
} sp_span;

typedef enum { SP_REDUCE_SUM, SP_REDUCE_MAX } sp_reduce_op;

/* What a rank is about to do, which must be the same on all. */
typedef struct {
    const char *call;     /* such as "shardplan_forward" */
    uint64_t detail;      /* a hash of the arguments that must match */
    const char *mismatch; /* what to say where only the details differ */
    const char *summary;  /* NULL, or this rank's details in words */
} sp_intent;

/* Makes failure collective. Each rank passes its own outcome, with its faults in `local`, which is
 * consumed. All get the status and faults of the lowest rank that failed, or SHARDPLAN_INVALID
 * where their intents differ. */
shardplan_status sp_comm_agree(shardplan_comm *comm, const sp_intent *intent,
                               shardplan_status status, shardplan_error *local,
                               shardplan_error **error);

/* Ranks of one color form a group, ordered by key. It allocates, and fails on all ranks or none. */
shardplan_status sp_comm_split(shardplan_comm *comm, int color, int key, shardplan_comm **out,
                               shardplan_error **error);
/* The same for the ranks that really share this machine's memory. */
shardplan_status sp_comm_split_by_machine(shardplan_comm *comm, shardplan_comm **out,
                                          shardplan_error **error);

shardplan_status sp_comm_broadcast(shardplan_comm *comm, void *data, size_t bytes, int root,
                                   shardplan_error **error);
/* send[r] goes to rank r, and receive[r] comes from it; both sides know the size, which may be 0 or
 * past 2^31. A rank's own span is copied unless both are the same memory. */
shardplan_status sp_comm_all_to_all(shardplan_comm *comm, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error);
/* In place, in MPI's own order. */
shardplan_status sp_comm_all_reduce(shardplan_comm *comm, float *values, size_t count,
                                    sp_reduce_op op, shardplan_error **error);
/* In place, element by element. */
shardplan_status sp_comm_maximum(shardplan_comm *comm, uint64_t *values, int count,
                                 shardplan_error **error);
/* Moves the messages that are under way, the caller's too. Not collective. */
void sp_comm_progress(shardplan_comm *comm);

/* The same for all processes of a machine that have its host name. */
uint64_t sp_machine_id(void);

#endif
