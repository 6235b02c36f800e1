/* A communicator's callbacks, over MPI. */
#include "exchange/mpi_module.h"

#include "base/alloc.h"

#include <mpi.h>

#include <stdio.h>

/* MPI counts are int, so longer messages travel in pieces. */
enum { PIECE_BYTES = 1 << 30 };

typedef struct {
    MPI_Comm mpi;
    int rank, size;
    bool ends_mpi;
    char failure[MPI_MAX_ERROR_STRING];
    MPI_Request requests[]; /* [2 * size]: from each rank, and to each */
} channel;

static const char *describe(int code, char *text)
{
    int length;
    MPI_Error_string(code, text, &length);
    return text;
}

/* Starts each peer's piece at `done`, and tells whether there is any. */
static int post_pieces(channel *c, const sp_span *send, const sp_span *receive, size_t done,
                       bool *any)
{
    int code = MPI_SUCCESS;
    for (int i = 0; i < 2 * c->size; i++) {
        const bool sends = i >= c->size;
        const int peer = (sends ? c->rank + i : c->rank + c->size - i) % c->size;
        const sp_span span = sends ? send[peer] : receive[peer];
        MPI_Request *request = &c->requests[sends * c->size + peer];
        *request = MPI_REQUEST_NULL;
        if (span.bytes <= done || code != MPI_SUCCESS)
            continue;
        char *data = (char *)span.data + done;
        const int bytes = (int)SP_MIN(span.bytes - done, (size_t)PIECE_BYTES);
        code = sends ? MPI_Isend(data, bytes, MPI_BYTE, peer, 0, c->mpi, request)
                     : MPI_Irecv(data, bytes, MPI_BYTE, peer, 0, c->mpi, request);
        *any = true;
    }
    return code;
}

/* Cancels the receives, whose memory will soon be another's. */
static const char *give_up(channel *c, double seconds)
{
    int silent = -1;
    for (int i = 0; i < 2 * c->size; i++) {
        int ended;
        MPI_Test(&c->requests[i], &ended, MPI_STATUS_IGNORE);
        if (ended)
            continue;
        silent = silent < 0 ? i % c->size : silent;
        if (i < c->size)
            MPI_Cancel(&c->requests[i]);
        MPI_Request_free(&c->requests[i]);
    }
    if (silent < 0)
        return NULL;
    c->ends_mpi = false; /* that would wait for the same rank */
    (void)snprintf(c->failure, sizeof c->failure,
                   "it timed out after %g s (timeout_seconds): rank %d has failed, or has not made "
                   "the same call",
                   seconds, silent);
    return c->failure;
}

static const char *all_to_all(void *context, const sp_span *send, const sp_span *receive,
                              double timeout_seconds)
{
    channel *c = context;
    const char *failure = NULL;
    for (size_t done = 0; !failure; done += PIECE_BYTES) {
        bool any = false;
        int code = post_pieces(c, send, receive, done, &any), ended = 0;
        if (!any)
            break;
        const double deadline = MPI_Wtime() + timeout_seconds;
        while (code == MPI_SUCCESS && !ended && MPI_Wtime() < deadline)
            code = MPI_Testall(2 * c->size, c->requests, &ended, MPI_STATUSES_IGNORE);
        if (code != MPI_SUCCESS)
            failure = describe(code, c->failure);
        else if (!ended)
            failure = give_up(c, timeout_seconds);
    }
    return failure;
}

static void progress(void *context)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, ((channel *)context)->mpi, &found, MPI_STATUS_IGNORE);
}

static void close_channel(void *context)
{
    channel *c = context;
    int ended;
    MPI_Finalized(&ended);
    if (!ended && c->mpi != MPI_COMM_NULL)
        MPI_Comm_free(&c->mpi);
    if (!ended && c->ends_mpi)
        MPI_Finalize();
    free(c);
}

static shardplan_status connect_ranks(const void *mpi, __typeof__(shardplan_comm_create) *create,
                                      __typeof__(shardplan_comm_destroy) *destroy,
                                      shardplan_comm **out, shardplan_error **error)
{
    MPI_Comm parent = mpi ? *(const MPI_Comm *)mpi : MPI_COMM_WORLD, copy;
    char text[MPI_MAX_ERROR_STRING];
    int started, ended, level;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended || (mpi && !started) || parent == MPI_COMM_NULL)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan needs a communicator other than MPI_COMM_NULL, between MPI_Init "
                       "and MPI_Finalize");
    int code = started ? MPI_SUCCESS : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    if (code != MPI_SUCCESS || (code = MPI_Comm_dup(parent, &copy)) != MPI_SUCCESS)
        return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "MPI did not start: %s",
                       describe(code, text));

    shardplan_comm_callbacks callbacks = {.size = sizeof callbacks,
                                          .name = "mpi",
                                          .all_to_all = all_to_all,
                                          .progress = progress,
                                          .destroy = close_channel};
    MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
    MPI_Comm_rank(copy, &callbacks.rank);
    MPI_Comm_size(copy, &callbacks.ranks);
    channel *c = callbacks.context =
        sp_alloc(1, sizeof *c + 2 * (size_t)callbacks.ranks * sizeof(MPI_Request));
    if (c)
        *c = (channel){.mpi = MPI_COMM_NULL, .rank = callbacks.rank, .size = callbacks.ranks};
    if (c && create(&callbacks, out, NULL) != SHARDPLAN_OK)
        free(c);
    int failed = !*out;
    if (MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, copy) || failed || !*out) {
        destroy(*out);
        *out = NULL;
        MPI_Comm_free(&copy);
        return sp_out_of_memory(error, "a communicator");
    }
    c->mpi = copy;
    c->ends_mpi = !started;
    return SHARDPLAN_OK;
}

const sp_mpi_module shardplan_mpi_module_v1 = {PACKAGE_VERSION, connect_ranks};
