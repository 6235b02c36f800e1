/* A communicator's callbacks, over MPI. */
#include "exchange/mpi_module.h"

#include "base/alloc.h"

#include <mpi.h>

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

/* MPI counts are int, so longer messages travel in pieces. */
enum { PIECE_BYTES = 1 << 30 };

typedef struct {
    MPI_Comm mpi;
    int rank, size;
    char failure[MPI_MAX_ERROR_STRING];
    MPI_Request requests[]; /* [2 * size]: from each rank, and to each */
} channel;

/* MPI's own state is the process's, and so is this. The lock keeps threads from meeting in MPI. */
static struct {
    pthread_mutex_t lock;
    int channels;
    pid_t starter; /* 0 if the caller started MPI */
} process = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Takes the lock, or says why this thread may not call MPI. */
static const char *enter(void)
{
    int ended, level, is_main;
    MPI_Finalized(&ended);
    if (ended)
        return "MPI_Finalize has been called";
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    if (level < MPI_THREAD_SERIALIZED && !is_main)
        return "only the thread that started MPI may call it; start it by MPI_Init_thread, with "
               "MPI_THREAD_SERIALIZED or more";
    pthread_mutex_lock(&process.lock);
    return NULL;
}

static void leave(void)
{
    pthread_mutex_unlock(&process.lock);
}

/* MPI_Finalize waits for all ranks, so it comes last. A process that has failed skips it, and the
 * launcher then ends the others. */
static void end_mpi(int status, void *unused)
{
    (void)unused;
    if (getpid() == process.starter && status == 0 && !process.channels && !enter()) {
        MPI_Finalize();
        leave();
    }
}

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
    (void)snprintf(c->failure, sizeof c->failure, SP_TIMED_OUT, seconds, silent);
    return c->failure;
}

static const char *all_to_all(void *context, const sp_span *send, const sp_span *receive,
                              double timeout_seconds)
{
    channel *c = context;
    const char *failure = enter();
    if (failure)
        return failure;
    for (size_t done = 0; !failure; done += PIECE_BYTES) {
        bool any = false;
        int code = post_pieces(c, send, receive, done, &any), ended = 0;
        if (!any)
            break;
        const double deadline = MPI_Wtime() + timeout_seconds;
        while (code == MPI_SUCCESS && !ended && MPI_Wtime() < deadline) {
            leave();
            pthread_mutex_lock(&process.lock);
            code = MPI_Testall(2 * c->size, c->requests, &ended, MPI_STATUSES_IGNORE);
        }
        if (code != MPI_SUCCESS)
            failure = describe(code, c->failure);
        else if (!ended)
            failure = give_up(c, timeout_seconds);
    }
    leave();
    return failure;
}

static const char *progress(void *context)
{
    int found;
    if (!enter()) {
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, ((channel *)context)->mpi, &found,
                   MPI_STATUS_IGNORE);
        leave();
    }
    return NULL;
}

static void close_channel(void *context, bool has_failed)
{
    channel *c = context;
    if (c->mpi != MPI_COMM_NULL && !enter()) {
        process.channels--;
        /* Messages may still be under way, and would reach the next owner of its number. */
        if (!has_failed)
            MPI_Comm_free(&c->mpi);
        leave();
    }
    free(c);
}

static shardplan_status open_channel(MPI_Comm parent, __typeof__(shardplan_comm_create) *create,
                                     shardplan_comm **out, shardplan_error **error)
{
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm copy;
    const int code = MPI_Comm_dup(parent, &copy);
    if (code != MPI_SUCCESS)
        return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "MPI_Comm_dup failed: %s",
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
    if (c && create(&callbacks, out, NULL) != SHARDPLAN_OK) {
        free(c);
        c = NULL;
    }
    int failed = !c;
    if (MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, copy) || failed || !c) {
        MPI_Comm_free(&copy);
        return sp_out_of_memory(error, "a communicator");
    }
    c->mpi = copy;
    process.channels++;
    return SHARDPLAN_OK;
}

static shardplan_status connect_ranks(const void *mpi, __typeof__(shardplan_comm_create) *create,
                                      shardplan_comm **out, shardplan_error **error)
{
    MPI_Comm parent = mpi ? *(const MPI_Comm *)mpi : MPI_COMM_WORLD;
    char text[MPI_MAX_ERROR_STRING];
    int started, level;
    MPI_Initialized(&started);
    if ((mpi && !started) || parent == MPI_COMM_NULL)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan needs a communicator other than MPI_COMM_NULL, after MPI_Init");
    if (!started) {
        const int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
        if (code != MPI_SUCCESS)
            return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "MPI did not start: %s",
                           describe(code, text));
        process.starter = getpid();
        (void)on_exit(end_mpi, NULL);
    }
    const char *refusal = enter();
    if (refusal)
        return sp_fail(error, SHARDPLAN_INVALID, "shardplan cannot use MPI: %s", refusal);
    const shardplan_status status = open_channel(parent, create, out, error);
    leave();
    return status;
}

const sp_mpi_module shardplan_mpi_module_v1 = {PACKAGE_VERSION, connect_ranks};
