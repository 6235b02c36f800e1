/* Messages between the ranks' hosts. A NULL comm is one rank alone. Within a machine they pass
 * through shared memory, and else through the caller's all-to-all. Groups of ranks and the other
 * collectives are written on that. */
#ifndef SP_EXCHANGE_COMM_H
#define SP_EXCHANGE_COMM_H

#include "base/error.h"
#include "exchange/board.h"

typedef shardplan_span sp_span;

enum {
    SP_DEFAULT_TIMEOUT_SECONDS = 600,
    SP_GATHERED_BYTES = 512 /* a link's scratch holds twice this for each rank, at least */
};

#define SP_TIMED_OUT                                                                               \
    "it timed out after %g s (timeout_seconds, --timeout): rank %d has failed, is busy, or has "   \
    "not made the same call"

/* What the groups of one communicator share. Its arrays go by the callbacks' ranks. */
typedef struct {
    shardplan_comm_callbacks callbacks;
    int groups;
    uint64_t agreements; /* of all ranks, so far */
    uint64_t exchanges;  /* so far, agreements included */
    const char *call;    /* of the last agreement, with the numbers of its objects */
    uint64_t objects[2];
    sp_span board;
    sp_neighbour *neighbours;
    sp_span *sends, *receives; /* empty between exchanges */
    sp_span scratch;           /* for one collective at a time */
    char failure[384];
} sp_link;

struct shardplan_comm {
    sp_link *link;
    uint64_t number; /* see sp_comm_number() */
    int holders;
    int rank, size;
    double timeout_seconds;
    int members[]; /* as the callbacks number them */
};

/* A group with room for all of the parent's ranks, and with none yet; NULL without memory. */
shardplan_comm *sp_comm_new_group(const shardplan_comm *parent);

/* For an object that uses a comm of the caller's, which may be destroyed first. */
shardplan_comm *sp_comm_hold(shardplan_comm *comm);
void sp_comm_release(shardplan_comm *comm);

/* Names an object that the last agreement created, alike on all ranks. */
uint64_t sp_comm_number(const shardplan_comm *comm);
/* Ends the neighbours' waits for this rank's calls on that object. */
void sp_comm_note_destroyed(shardplan_comm *comm, uint64_t number);

static inline bool sp_comm_shares_memory(const shardplan_comm *comm, int peer)
{
    return comm && comm->link->neighbours[comm->members[peer]].out;
}

/* Adds a peer's messages to the next exchange. A rank's own is copied at once. */
void sp_comm_post(shardplan_comm *comm, int peer, sp_span send, sp_span receive);
/* Moves what was posted. After a failure, every later exchange on the link fails too. */
shardplan_status sp_comm_exchange(shardplan_comm *comm, shardplan_error **error);
/* send[r] goes to rank r, and receive[r] comes from it; both sides know the size, which may be 0 or
 * past 2^31. */
shardplan_status sp_comm_all_to_all(shardplan_comm *comm, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error);
/* Moves the caller's own messages. Gives NULL, or why the caller wants the wait to end. */
const char *sp_comm_progress(shardplan_comm *comm);

#endif
