/* One small exchange where all is well, and messages only where it is not. */
#include "exchange/agree.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of one size, whatever the call. */
typedef struct {
    uint64_t detail, objects[2];
    shardplan_status status;
    bool flag;
    char call[35];
    char message[SP_GATHERED_BYTES - 64]; /* of the intent's all-to-all, if it fits */
} vote;

/* In pieces, so that a rank that is short of memory still takes part. */
static shardplan_status share_faults(shardplan_comm *comm, int root, shardplan_status failure,
                                     const shardplan_error *local, shardplan_error **error)
{
    const char *rest = local ? shardplan_error_message(local) : "a rank failed without a message";
    char piece[1024];
    sp_text text = {0};
    shardplan_status status;
    do {
        const size_t length = strnlen(rest, sizeof piece - 1);
        memset(piece, 0, sizeof piece);
        memcpy(piece, rest, length);
        rest += length;
        status = sp_comm_broadcast(comm, piece, sizeof piece, root, error);
        sp_text_append(&text, piece, strlen(piece));
    } while (status == SHARDPLAN_OK && strlen(piece) == sizeof piece - 1);
    if (status == SHARDPLAN_OK)
        sp_add_faults(error, failure, text.failed ? "out of memory for a message" : text.data);
    free(text.data);
    return status == SHARDPLAN_OK ? failure : status;
}

static shardplan_status report_details(shardplan_comm *comm, const sp_intent *intent, int rank,
                                       shardplan_error **error)
{
    const char *advice = intent->mismatch ? intent->mismatch : "they must pass the same arguments";
    char summary[SP_GATHERED_BYTES] = "";
    (void)snprintf(summary, sizeof summary, "%s", intent->summary ? intent->summary : "");
    const char *all = sp_comm_gather(comm, summary, sizeof summary, error);
    if (!all)
        return SHARDPLAN_TRANSPORT_ERROR;
    if (intent->summary)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the ranks differ: rank 0 has %s, but rank %d has %s; %s", all, rank,
                       all + (size_t)rank * sizeof summary, advice);
    return sp_fail(error, SHARDPLAN_INVALID, "%s: ranks 0 and %d differ: %s", intent->call, rank,
                   advice);
}

static shardplan_status count_votes(shardplan_comm *comm, const sp_intent *intent, const vote *all,
                                    const shardplan_error *local, shardplan_error **error)
{
    int other_call = 0, other_object = 0, other_detail = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (all[rank].status != SHARDPLAN_OK)
            return share_faults(comm, rank, all[rank].status, local, error);
        if (!other_call && strcmp(all[rank].call, all[0].call) != 0)
            other_call = rank;
        if (!other_object && memcmp(all[rank].objects, all[0].objects, sizeof all->objects) != 0)
            other_object = rank;
        if (!other_detail && all[rank].detail != all[0].detail)
            other_detail = rank;
    }
    if (other_call)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "rank 0 called %s while rank %d called %s; every rank must make the same "
                       "calls in the same order",
                       all[0].call, other_call, all[other_call].call);
    if (other_object)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "the ranks differ: rank 0 called %s on one %s while rank %d called %s on "
                       "another; every rank must use its objects in the same order",
                       all[0].call,
                       all[0].objects[0] == all[other_object].objects[0] ? "handle" : "runtime",
                       other_object, all[0].call);
    return other_detail ? report_details(comm, intent, other_detail, error) : SHARDPLAN_OK;
}

static bool rides_along(sp_span span)
{
    return span.bytes <= sizeof((vote *)NULL)->message;
}

static const vote *gather_votes(shardplan_comm *comm, const sp_intent *intent,
                                shardplan_status status, shardplan_error **error)
{
    sp_link *link = comm->link;
    link->call = intent->call;
    if (link->agreements == 0 && sp_comm_share_memory(comm, error) != SHARDPLAN_OK)
        return NULL;
    link->agreements += comm->size == link->callbacks.ranks;
    link->objects[0] = comm->number;
    link->objects[1] = intent->object;
    vote *all = link->scratch.data, *own = all + comm->size;
    *own = (vote){intent->detail,
                  {comm->number, intent->object},
                  status,
                  intent->any && *intent->any,
                  "",
                  ""};
    memcpy(own->call, intent->call, strnlen(intent->call, sizeof own->call - 1));
    for (int rank = 0; rank < comm->size; rank++) {
        const sp_span send = intent->send && !status ? intent->send[rank] : (sp_span){0};
        memmove(&own[rank], own, offsetof(vote, message));
        if (send.bytes > 0 && rides_along(send))
            memcpy(own[rank].message, send.data, send.bytes);
        sp_comm_post(comm, rank, (sp_span){&own[rank], sizeof *own},
                     (sp_span){&all[rank], sizeof *all});
    }
    return sp_comm_exchange(comm, error) == SHARDPLAN_OK ? all : NULL;
}

static shardplan_status deliver(shardplan_comm *comm, const sp_intent *intent, const vote *all,
                                shardplan_error **error)
{
    const sp_span none = {0};
    for (int rank = 0; rank < comm->size; rank++) {
        const sp_span send = intent->send[rank], receive = intent->receive[rank];
        if (receive.bytes > 0 && rides_along(receive))
            memcpy(receive.data, all[rank].message, receive.bytes);
        sp_comm_post(comm, rank, rides_along(send) ? none : send,
                     rides_along(receive) ? none : receive);
    }
    return sp_comm_exchange(comm, error);
}

shardplan_status sp_comm_agree(shardplan_comm *comm, const sp_intent *intent,
                               shardplan_status status, shardplan_error *local,
                               shardplan_error **error)
{
    if (shardplan_comm_size(comm) == 1) {
        sp_error_move(error, local);
        if (intent->send && status == SHARDPLAN_OK)
            sp_comm_post(NULL, 0, intent->send[0], intent->receive[0]);
        return status;
    }
    const vote *all = gather_votes(comm, intent, status, error);
    status = all ? count_votes(comm, intent, all, local, error) : SHARDPLAN_TRANSPORT_ERROR;
    shardplan_error_destroy(local);
    for (int rank = 0; status == SHARDPLAN_OK && intent->any && rank < comm->size; rank++)
        *intent->any |= all[rank].flag;
    return status == SHARDPLAN_OK && intent->send ? deliver(comm, intent, all, error) : status;
}

shardplan_status shardplan_comm_all_gather(shardplan_comm *comm, const void *mine, void *all,
                                           size_t bytes, shardplan_error **error)
{
    const sp_intent intent = {
        .call = __func__, .detail = bytes, .mismatch = "they must pass the same number of bytes"};
    const shardplan_status status = sp_comm_agree(comm, &intent, SHARDPLAN_OK, NULL, error);
    return status == SHARDPLAN_OK ? sp_comm_all_gather(comm, mine, all, bytes, error) : status;
}

shardplan_status shardplan_comm_agree(shardplan_comm *comm, shardplan_status status,
                                      const char *message, shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_comm_agree"};
    shardplan_error *local = NULL;
    if (status != SHARDPLAN_OK)
        sp_add_faults(&local, status, message ? message : "failed");
    return sp_comm_agree(comm, &intent, status, local, error);
}
