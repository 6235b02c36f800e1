#include "exchange/comm.h"

#include "base/alloc.h"
#include "base/sized.h"

#include <stdio.h>
#include <string.h>

/* An all-reduce passes through it in pieces, which stay in the cache. */
enum { LEAST_SCRATCH_BYTES = 512 << 10 };

static shardplan_comm *new_group(sp_link *link, int most_ranks, double timeout_seconds)
{
    shardplan_comm *comm = sp_alloc(1, sizeof *comm + (size_t)most_ranks * sizeof(int));
    if (comm) {
        *comm = (shardplan_comm){.link = link, .timeout_seconds = timeout_seconds};
        link->groups++;
    }
    return comm;
}

shardplan_comm *sp_comm_new_group(const shardplan_comm *parent)
{
    return new_group(parent->link, parent->size, parent->timeout_seconds);
}

shardplan_status shardplan_comm_create(const shardplan_comm_callbacks *callbacks,
                                       shardplan_comm **out, shardplan_error **error)
{
    shardplan_comm_callbacks given;
    *out = NULL;
    if (sp_read_sized(&given, sizeof given, callbacks, "shardplan_comm_callbacks", error))
        return SHARDPLAN_INVALID;
    if (!given.all_to_all)
        return sp_fail(error, SHARDPLAN_INVALID, "shardplan_comm_callbacks: all_to_all is NULL");
    if (given.rank < 0 || given.rank >= given.ranks)
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "shardplan_comm_callbacks: rank is %d and ranks is %d; allowed: a rank from 0 "
            "to ranks - 1",
            given.rank, given.ranks);
    const size_t ranks = (size_t)given.ranks;
    const size_t scratch_bytes = SP_MAX(ranks * SP_GATHERED_BYTES, LEAST_SCRATCH_BYTES);
    sp_link *link = sp_alloc(1, sizeof *link + 2 * ranks * sizeof(sp_span) + scratch_bytes);
    *out = link ? new_group(link, given.ranks, SP_DEFAULT_TIMEOUT_SECONDS) : NULL;
    if (!*out) {
        free(link);
        return sp_out_of_memory(error, "a communicator");
    }
    given.name = given.name ? given.name : "callbacks";
    link->callbacks = given;
    link->scratch = (sp_span){link->spans + 2 * ranks, scratch_bytes};
    for ((*out)->rank = given.rank; (*out)->size < given.ranks; (*out)->size++)
        (*out)->members[(*out)->size] = (*out)->size;
    return SHARDPLAN_OK;
}

void shardplan_comm_destroy(shardplan_comm *comm)
{
    if (comm && --comm->link->groups == 0) {
        if (comm->link->callbacks.destroy)
            comm->link->callbacks.destroy(comm->link->callbacks.context);
        free(comm->link);
    }
    free(comm);
}

int shardplan_comm_rank(const shardplan_comm *comm)
{
    return comm ? comm->rank : 0;
}

int shardplan_comm_size(const shardplan_comm *comm)
{
    return comm ? comm->size : 1;
}

void sp_comm_post(shardplan_comm *comm, int peer, sp_span send, sp_span receive)
{
    if (comm && peer != comm->rank) {
        comm->link->spans[comm->members[peer]] = send;
        comm->link->spans[comm->link->callbacks.ranks + comm->members[peer]] = receive;
    } else if (send.bytes > 0 && receive.bytes > 0 && send.data != receive.data) {
        memmove(receive.data, send.data, send.bytes);
    }
}

shardplan_status sp_comm_exchange(shardplan_comm *comm, shardplan_error **error)
{
    if (!comm)
        return SHARDPLAN_OK;
    sp_link *link = comm->link;
    const int ranks = link->callbacks.ranks;
    bool moves = false;
    for (int i = 0; i < 2 * ranks && !moves; i++)
        moves = link->spans[i].bytes > 0;
    if (moves && !link->failure[0]) {
        const char *failure = link->callbacks.all_to_all(
            link->callbacks.context, link->spans, link->spans + ranks, comm->timeout_seconds);
        if (failure)
            (void)snprintf(link->failure, sizeof link->failure, "an exchange over %s failed: %s",
                           link->callbacks.name, failure);
    }
    memset(link->spans, 0, 2 * (size_t)ranks * sizeof(sp_span));
    return link->failure[0] ? sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "%s", link->failure)
                            : SHARDPLAN_OK;
}

shardplan_status sp_comm_all_to_all(shardplan_comm *comm, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error)
{
    for (int peer = 0; peer < shardplan_comm_size(comm); peer++)
        sp_comm_post(comm, peer, send[peer], receive[peer]);
    return sp_comm_exchange(comm, error);
}

void sp_comm_progress(shardplan_comm *comm)
{
    if (comm && comm->link->callbacks.progress && !comm->link->failure[0])
        comm->link->callbacks.progress(comm->link->callbacks.context);
}
