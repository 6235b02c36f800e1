#include "exchange/comm.h"

#include "base/alloc.h"
#include "base/random.h"

#include <shardplan/mpi.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* MPI counts are int, so longer messages travel in pieces. */
enum { PIECE_BYTES = 1 << 30 };

struct shardplan_comm {
    MPI_Comm mpi;
    int rank, size;
    bool ends_mpi;
    MPI_Request requests[]; /* [2 * size] */
};

static shardplan_status from_mpi(int code, const char *call, shardplan_error **error)
{
    if (code == MPI_SUCCESS)
        return SHARDPLAN_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    return sp_fail(error, SHARDPLAN_TRANSPORT_ERROR, "%s failed: %s", call, text);
}

static bool is_alone(const shardplan_comm *comm)
{
    return !comm || comm->size == 1;
}

/* Takes over `mpi`, a new group of ranks of `parent`. */
static shardplan_status adopt(MPI_Comm parent, MPI_Comm mpi, shardplan_comm **out,
                              shardplan_error **error)
{
    int rank, size;
    MPI_Comm_set_errhandler(mpi, MPI_ERRORS_RETURN);
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &size);
    shardplan_comm *comm = sp_alloc(1, sizeof *comm + 2 * (size_t)size * sizeof(MPI_Request));
    int failed = !comm;
    shardplan_status status = from_mpi(
        MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, parent), "MPI_Allreduce", error);
    if (status == SHARDPLAN_OK && (failed || !comm))
        status = sp_out_of_memory(error, "a communicator");
    if (status != SHARDPLAN_OK) {
        free(comm);
        MPI_Comm_free(&mpi);
        return status;
    }
    comm->mpi = mpi;
    comm->rank = rank;
    comm->size = size;
    *out = comm;
    return SHARDPLAN_OK;
}

shardplan_status shardplan_comm_from_mpi(MPI_Comm mpi, shardplan_comm **out,
                                         shardplan_error **error)
{
    int started, ended;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    *out = NULL;
    if (!started || ended || mpi == MPI_COMM_NULL)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_comm_from_mpi needs a communicator other than MPI_COMM_NULL, "
                       "between MPI_Init and MPI_Finalize");
    MPI_Comm copy;
    const shardplan_status status = from_mpi(MPI_Comm_dup(mpi, &copy), "MPI_Comm_dup", error);
    return status == SHARDPLAN_OK ? adopt(copy, copy, out, error) : status;
}

shardplan_status shardplan_comm_world(shardplan_comm **out, shardplan_error **error)
{
    int started, provided;
    MPI_Initialized(&started);
    *out = NULL;
    if (started)
        return shardplan_comm_from_mpi(MPI_COMM_WORLD, out, error);
    if (!getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK"))
        return SHARDPLAN_OK;
    shardplan_status status = from_mpi(
        MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread", error);
    if (status != SHARDPLAN_OK)
        return status;
    status = shardplan_comm_from_mpi(MPI_COMM_WORLD, out, error);
    if (*out)
        (*out)->ends_mpi = true;
    else
        MPI_Finalize();
    return status;
}

void shardplan_comm_destroy(shardplan_comm *comm)
{
    if (!comm)
        return;
    int ended;
    MPI_Finalized(&ended);
    if (!ended)
        MPI_Comm_free(&comm->mpi);
    if (!ended && comm->ends_mpi)
        MPI_Finalize();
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

shardplan_status sp_comm_split(shardplan_comm *comm, int color, int key, shardplan_comm **out,
                               shardplan_error **error)
{
    *out = NULL;
    if (is_alone(comm))
        return SHARDPLAN_OK;
    MPI_Comm group;
    const shardplan_status status =
        from_mpi(MPI_Comm_split(comm->mpi, color, key, &group), "MPI_Comm_split", error);
    return status == SHARDPLAN_OK ? adopt(comm->mpi, group, out, error) : status;
}

shardplan_status sp_comm_split_by_machine(shardplan_comm *comm, shardplan_comm **out,
                                          shardplan_error **error)
{
    *out = NULL;
    if (is_alone(comm))
        return SHARDPLAN_OK;
    MPI_Comm group;
    const shardplan_status status = from_mpi(
        MPI_Comm_split_type(comm->mpi, MPI_COMM_TYPE_SHARED, comm->rank, MPI_INFO_NULL, &group),
        "MPI_Comm_split_type", error);
    return status == SHARDPLAN_OK ? adopt(comm->mpi, group, out, error) : status;
}

/* The length of the piece that starts `done` bytes into a message. */
static int piece_at(size_t bytes, size_t done)
{
    return bytes > done ? (int)SP_MIN(bytes - done, (size_t)PIECE_BYTES) : 0;
}

shardplan_status sp_comm_broadcast(shardplan_comm *comm, void *data, size_t bytes, int root,
                                   shardplan_error **error)
{
    int code = MPI_SUCCESS;
    for (size_t done = 0; !is_alone(comm) && done < bytes && !code; done += PIECE_BYTES)
        code = MPI_Bcast((char *)data + done, piece_at(bytes, done), MPI_BYTE, root, comm->mpi);
    return from_mpi(code, "MPI_Bcast", error);
}

shardplan_status shardplan_comm_all_gather(shardplan_comm *comm, const void *mine, void *all,
                                           size_t bytes, shardplan_error **error)
{
    if (bytes > PIECE_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_comm_all_gather: bytes is %zu; allowed: up to %d", bytes,
                       PIECE_BYTES);
    if (!is_alone(comm))
        return from_mpi(
            MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, comm->mpi),
            "MPI_Allgather", error);
    if (bytes > 0)
        memmove(all, mine, bytes);
    return SHARDPLAN_OK;
}

/* Starts each peer's piece at `done`, and counts the requests. */
static int post_pieces(shardplan_comm *comm, const sp_span *send, const sp_span *receive,
                       size_t done, int *posted)
{
    int code = MPI_SUCCESS;
    for (int distance = 1; distance < comm->size && !code; distance++) {
        const int from = (comm->rank - distance + comm->size) % comm->size;
        const int bytes = piece_at(receive[from].bytes, done);
        if (bytes > 0)
            code = MPI_Irecv((char *)receive[from].data + done, bytes, MPI_BYTE, from, 0, comm->mpi,
                             &comm->requests[(*posted)++]);
    }
    for (int distance = 1; distance < comm->size && !code; distance++) {
        const int to = (comm->rank + distance) % comm->size;
        const int bytes = piece_at(send[to].bytes, done);
        if (bytes > 0)
            code = MPI_Isend((char *)send[to].data + done, bytes, MPI_BYTE, to, 0, comm->mpi,
                             &comm->requests[(*posted)++]);
    }
    return code;
}

shardplan_status sp_comm_all_to_all(shardplan_comm *comm, const sp_span *send,
                                    const sp_span *receive, shardplan_error **error)
{
    const int self = shardplan_comm_rank(comm);
    if (send[self].bytes > 0 && send[self].data != receive[self].data)
        memcpy(receive[self].data, send[self].data, send[self].bytes);
    int code = MPI_SUCCESS;
    for (size_t done = 0; !is_alone(comm) && !code; done += PIECE_BYTES) {
        int posted = 0;
        code = post_pieces(comm, send, receive, done, &posted);
        if (posted == 0)
            break;
        if (!code)
            code = MPI_Waitall(posted, comm->requests, MPI_STATUSES_IGNORE);
    }
    return from_mpi(code, "an exchange over MPI", error);
}

shardplan_status sp_comm_all_reduce(shardplan_comm *comm, float *values, size_t count,
                                    sp_reduce_op op, shardplan_error **error)
{
    const size_t bytes = count * sizeof *values;
    int code = MPI_SUCCESS;
    for (size_t done = 0; !is_alone(comm) && done < bytes && !code; done += PIECE_BYTES)
        code = MPI_Allreduce(MPI_IN_PLACE, (char *)values + done,
                             piece_at(bytes, done) / (int)sizeof *values, MPI_FLOAT,
                             op == SP_REDUCE_MAX ? MPI_MAX : MPI_SUM, comm->mpi);
    return from_mpi(code, "MPI_Allreduce", error);
}

shardplan_status sp_comm_maximum(shardplan_comm *comm, uint64_t *values, int count,
                                 shardplan_error **error)
{
    if (is_alone(comm))
        return SHARDPLAN_OK;
    return from_mpi(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_UINT64_T, MPI_MAX, comm->mpi),
                    "MPI_Allreduce", error);
}

void sp_comm_progress(shardplan_comm *comm)
{
    int found;
    if (!is_alone(comm))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm->mpi, &found, MPI_STATUS_IGNORE);
}

uint64_t sp_machine_id(void)
{
    char name[256] = "", boot[64] = "";
    (void)gethostname(name, sizeof name - 1);
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    const size_t length = file ? fread(boot, 1, sizeof boot, file) : 0;
    if (file)
        (void)fclose(file);
    return sp_hash(sp_hash(0, name, strlen(name)), boot, length);
}
