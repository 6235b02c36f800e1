#include "exchange/comm.h"

#include "base/alloc.h"
#include "base/arena.h"
#include "base/clock.h"
#include "base/sized.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

/* An all-reduce passes through it in pieces, which stay in the cache. */
enum { LEAST_SCRATCH_BYTES = 512 << 10 };

static shardplan_comm *new_group(sp_link *link, int most_ranks, double timeout_seconds)
{
    shardplan_comm *comm = sp_alloc(1, sizeof *comm + (size_t)most_ranks * sizeof(int));
    if (comm) {
        *comm = (shardplan_comm){.link = link, .holders = 1, .timeout_seconds = timeout_seconds};
        link->groups++;
    }
    return comm;
}

shardplan_comm *sp_comm_new_group(const shardplan_comm *parent)
{
    return new_group(parent->link, parent->size, parent->timeout_seconds);
}

static size_t take_arrays(sp_link *link, void *memory, size_t ranks)
{
    sp_arena arena = {.base = memory};
    (void)SP_TAKE(&arena, sp_link, 1);
    link->neighbours = SP_TAKE(&arena, sp_neighbour, ranks);
    link->sends = SP_TAKE(&arena, sp_span, ranks);
    link->receives = SP_TAKE(&arena, sp_span, ranks);
    link->scratch.bytes = SP_MAX(2 * ranks * SP_GATHERED_BYTES, LEAST_SCRATCH_BYTES);
    link->scratch.data = SP_TAKE(&arena, char, link->scratch.bytes);
    return arena.used;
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
    sp_link *link = sp_alloc(1, take_arrays(&(sp_link){0}, NULL, (size_t)given.ranks));
    *out = link ? new_group(link, given.ranks, SP_DEFAULT_TIMEOUT_SECONDS) : NULL;
    if (!*out) {
        free(link);
        return sp_out_of_memory(error, "a communicator");
    }
    given.name = given.name ? given.name : "callbacks";
    link->callbacks = given;
    link->call = "an exchange";
    take_arrays(link, link, (size_t)given.ranks);
    (*out)->number = UINT64_MAX;
    for ((*out)->rank = given.rank; (*out)->size < given.ranks; (*out)->size++)
        (*out)->members[(*out)->size] = (*out)->size;
    return SHARDPLAN_OK;
}

static void destroy_link(sp_link *link)
{
    sp_board_note_failure(link->board.data);
    sp_shared_unmap(&link->board);
    for (int rank = 0; rank < link->callbacks.ranks; rank++)
        sp_shared_unmap(&link->neighbours[rank].board);
    if (link->callbacks.destroy)
        link->callbacks.destroy(link->callbacks.context, link->failure[0] != '\0');
    free(link);
}

shardplan_comm *sp_comm_hold(shardplan_comm *comm)
{
    if (comm)
        comm->holders++;
    return comm;
}

void sp_comm_release(shardplan_comm *comm)
{
    if (!comm || --comm->holders > 0)
        return;
    sp_comm_note_destroyed(comm, comm->number);
    if (--comm->link->groups == 0)
        destroy_link(comm->link);
    free(comm);
}

void shardplan_comm_destroy(shardplan_comm *comm)
{
    sp_comm_release(comm);
}

uint64_t sp_comm_number(const shardplan_comm *comm)
{
    return comm ? comm->link->agreements : 0;
}

void sp_comm_note_destroyed(shardplan_comm *comm, uint64_t number)
{
    if (comm)
        sp_board_note_destroyed(comm->link->board.data, number);
}

shardplan_status shardplan_comm_set_timeout(shardplan_comm *comm, double seconds,
                                            shardplan_error **error)
{
    if (!(seconds >= 0))
        return sp_fail(error, SHARDPLAN_INVALID, "timeout_seconds is %g; allowed: 0 or more",
                       seconds);
    if (comm && seconds > 0)
        comm->timeout_seconds = seconds;
    return SHARDPLAN_OK;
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
        comm->link->sends[comm->members[peer]] = send;
        comm->link->receives[comm->members[peer]] = receive;
    } else if (send.bytes > 0 && receive.bytes > 0 && send.data != receive.data) {
        memmove(receive.data, send.data, send.bytes);
    }
}

static SP_PRINTF(2, 3) void give_up(sp_link *link, const char *format, ...)
{
    const int length = snprintf(link->failure, sizeof link->failure,
                                "%.60s failed on rank %d: ", link->call, link->callbacks.rank);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(link->failure + length, sizeof link->failure - (size_t)length, format,
                    arguments);
    va_end(arguments);
    sp_board_note_failure(link->board.data);
}

static bool has_message(const sp_link *link, int rank)
{
    return link->sends[rank].bytes > 0 || link->receives[rank].bytes > 0;
}

static bool move_messages(sp_link *link, int rank)
{
    return sp_neighbour_move(&link->neighbours[rank], &link->sends[rank], &link->receives[rank]);
}

/* Between two looks at the rings. A short wait only yields, for ranks that share a core. */
static void wait_for(shardplan_comm *comm, int rank, double seconds)
{
    sp_link *link = comm->link;
    const char *cause = seconds > 1e-3 ? sp_comm_progress(comm) : NULL;
    if (cause) {
        give_up(link, "%s", cause);
    } else if (seconds > comm->timeout_seconds) {
        give_up(link, SP_TIMED_OUT, comm->timeout_seconds, rank);
    } else if (seconds > 0.1) {
        /* It may have written its message just before it left. */
        cause = sp_neighbour_absence(&link->neighbours[rank], link->objects);
        if (cause && !move_messages(link, rank))
            give_up(link, "it waits for rank %d, which %s", rank, cause);
        nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    } else if (seconds > 2e-6) {
        sched_yield();
    }
}

static void exchange_with_neighbours(shardplan_comm *comm)
{
    sp_link *link = comm->link;
    for (double idle_since = 0; !link->failure[0];) {
        bool moved = false;
        int awaited = -1;
        for (int rank = 0; rank < link->callbacks.ranks; rank++) {
            if (link->neighbours[rank].out && has_message(link, rank)) {
                moved |= move_messages(link, rank);
                awaited = has_message(link, rank) ? rank : awaited;
            }
        }
        if (awaited < 0)
            return;
        if (moved || idle_since == 0)
            idle_since = moved ? 0 : sp_seconds();
        else
            wait_for(comm, awaited, sp_seconds() - idle_since);
    }
}

shardplan_status sp_comm_exchange(shardplan_comm *comm, shardplan_error **error)
{
    if (!comm)
        return SHARDPLAN_OK;
    sp_link *link = comm->link;
    const shardplan_comm_callbacks *callbacks = &link->callbacks;
    bool any = false, any_left = false;
    for (int rank = 0; rank < callbacks->ranks; rank++) {
        any |= has_message(link, rank);
        any_left |= has_message(link, rank) && !link->neighbours[rank].out;
    }
    link->exchanges += any;
    exchange_with_neighbours(comm);
    const char *failure = any_left && !link->failure[0]
                              ? callbacks->all_to_all(callbacks->context, link->sends,
                                                      link->receives, comm->timeout_seconds)
                              : NULL;
    if (failure)
        give_up(link, "over %s, %s", callbacks->name, failure);
    for (int rank = 0; rank < callbacks->ranks; rank++)
        link->sends[rank] = link->receives[rank] = (sp_span){0};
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

const char *sp_comm_progress(shardplan_comm *comm)
{
    return comm && comm->link->callbacks.progress && !comm->link->failure[0]
               ? comm->link->callbacks.progress(comm->link->callbacks.context)
               : NULL;
}
