/* Makes failure collective, and finds ranks that are not making the same call. */
#ifndef SP_EXCHANGE_AGREE_H
#define SP_EXCHANGE_AGREE_H

#include "exchange/collectives.h"

/* What a rank is about to do, which must be the same on all. */
typedef struct {
    const char *call;     /* such as "shardplan_forward" */
    uint64_t detail;      /* a hash of the arguments that must match */
    const char *mismatch; /* what to say where only the details differ */
    const char *summary;  /* NULL, or this rank's details in words */
    uint64_t object;      /* 0, or the number of the step or other object of the call */
    /* NULL, or an all-to-all that goes with the agreement, and is done if that holds. */
    const sp_span *send, *receive;
    bool *any; /* NULL; or a flag that is then set if any rank's was */
} sp_intent;

/* Every collective call starts with one, among all ranks, so that no other message meets another
 * call's. Each rank passes its own outcome, with its faults in `local`, which is consumed. All get
 * the status and faults of the lowest rank that failed, or SHARDPLAN_INVALID where their intents
 * differ.
 */
shardplan_status sp_comm_agree(shardplan_comm *comm, const sp_intent *intent,
                               shardplan_status status, shardplan_error *local,
                               shardplan_error **error);

#endif
