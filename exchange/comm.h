/* Messages between the ranks' hosts. A NULL comm is one rank alone. The caller's callbacks give one
 * uneven all-to-all; groups of ranks and the other collectives are written on that. */
#ifndef SP_EXCHANGE_COMM_H
#define SP_EXCHANGE_COMM_H

#include "base/error.h"

#include <shardplan/runtime.h>

typedef shardplan_span sp_span;

enum {
    SP_DEFAULT_TIMEOUT_SECONDS = 600,
    SP_GATHERED_BYTES = 256 /* for each rank, that a link's scratch holds at least */
};

/* What the groups of one communicator share. */
typedef struct {
    shardplan_comm_callbacks callbacks;
    int groups;
    sp_span scratch; /* for one collective at a time */
    char failure[256];
    sp_span spans[]; /* [2 * ranks]: to send, and to receive; empty between exchanges */
} sp_link;

struct shardplan_comm {
    sp_link *link;
    int rank, size;
    double timeout_seconds;
    int members[]; /* as the callbacks number them */
};

/* A group with room for all of the parent's ranks, and with none yet; NULL without memory. */
shardplan_comm *sp_comm_new_group(const shardplan_comm *parent);

/* Adds a peer's messages to the next exchange. A rank's own is copied at once. */
void sp_comm_post(shardplan_comm *comm, int peer, sp_span send, sp_span receive);
/* Moves what was posted. After a failure, every later exchange on the link fails too. */
shardplan_status sp_comm_exchange(shardplan_comm *comm, shardplan_error **error);
/* send[r] goes to rank r, and receive[r] comes from it; both sides know the size, which may be 0 or
 * past 2^31. */
shardplan_status sp_comm_all_to_all(shardplan_comm *comm, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error);
/* Moves the messages that are under way, the caller's too. */
void sp_comm_progress(shardplan_comm *comm);

#endif
