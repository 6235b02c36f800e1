#include "checkpoint/shared_file.h"

#include "base/random.h"
#include "exchange/agree.h"

#include <shardplan/writer.h>

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Runs of bytes are sent on to the disk at once, so that the final sync has little left. */
enum { SHORTEST_SENT = 1 << 20, LONGEST_UNSENT = 16 << 20 };

_Static_assert(SHARDPLAN_PATH_BYTES >= PATH_MAX, "partial_path holds any path");

/* Opening a named pipe would wait for a reader. */
static bool is_pipe(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISFIFO(status.st_mode);
}

/* Such as /dev/null, and unlike a terminal or a redirected standard output. */
static bool is_seekable_device(int descriptor)
{
    struct stat status;
    return fstat(descriptor, &status) == 0 && S_ISCHR(status.st_mode) &&
           lseek(descriptor, 0, SEEK_CUR) >= 0;
}

static shardplan_status refuse_stream(const char *path, shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_IO_ERROR,
                   "%s is a stream, but tensors are written out of order; name a regular file",
                   path);
}

/* A signal's handler may read it at any time, so its first byte goes last. */
static void publish(const sp_shared_file *shared, const char *temporary)
{
    if (!shared->partial_path)
        return;
    *(volatile char *)shared->partial_path = '\0';
    atomic_thread_fence(memory_order_seq_cst);
    memcpy(shared->partial_path + 1, temporary + 1, strlen(temporary));
    atomic_thread_fence(memory_order_seq_cst);
    *(volatile char *)shared->partial_path = temporary[0];
}

static shardplan_status start_file(sp_shared_file *shared, shardplan_error **error)
{
    if (is_pipe(shared->path))
        return refuse_stream(shared->path, error);
    const shardplan_status status = sp_atomic_open(&shared->file, shared->path, error);
    publish(shared, shared->file.temporary);
    if (status == SHARDPLAN_OK && !shared->file.is_aside &&
        !is_seekable_device(shared->file.descriptor))
        return refuse_stream(shared->path, error);
    return status;
}

/* How the other ranks get at rank 0's file. */
typedef struct {
    char path[PATH_MAX];
    bool is_temporary, is_nameless;
    uint64_t machine, device, inode; /* of a nameless one */
} address;

static address address_of(const sp_shared_file *shared)
{
    const sp_atomic_file *file = &shared->file;
    address out = {.is_temporary = file->temporary[0]};
    struct stat status;
    if (file->is_aside && !out.is_temporary && fstat(file->descriptor, &status) == 0) {
        out = (address){"", false, true, sp_machine_id(), status.st_dev, status.st_ino};
        (void)snprintf(out.path, sizeof out.path, "/proc/%ld/fd/%d", (long)getpid(),
                       file->descriptor);
    } else {
        (void)snprintf(out.path, sizeof out.path, "%s",
                       file->is_aside ? file->temporary : shared->path);
    }
    return out;
}

/* On another machine, or in a container, that process number is another's. */
static bool is_in_reach(const address *first)
{
    struct stat status;
    return first->machine == sp_machine_id() && stat(first->path, &status) == 0 &&
           status.st_dev == first->device && status.st_ino == first->inode;
}

/* Collective. *reason is 0 on a rank that has the file open, and else an errno. */
static shardplan_status try_joining(sp_shared_file *shared, bool *is_nameless, int *reason,
                                    shardplan_error **error)
{
    const bool is_first = shardplan_comm_rank(shared->comm) == 0;
    address first = is_first ? address_of(shared) : (address){0};
    const shardplan_status status = sp_comm_broadcast(shared->comm, &first, sizeof first, 0, error);
    if (status != SHARDPLAN_OK)
        return status;
    publish(shared, first.is_temporary ? first.path : "");
    errno = ENOENT;
    if (shared->file.descriptor < 0 && (!first.is_nameless || is_in_reach(&first)))
        shared->file.descriptor = open(first.path, O_WRONLY | O_CLOEXEC);
    *reason = shared->file.descriptor < 0 ? errno : 0;
    *is_nameless = first.is_nameless;
    return SHARDPLAN_OK;
}

/* The file gets a name only if some rank needs one to open it. Collective. */
static shardplan_status join_file(sp_shared_file *shared, shardplan_error **error)
{
    bool is_nameless = false;
    int reason = 0;
    shardplan_status status = try_joining(shared, &is_nameless, &reason, error);
    uint64_t any_failed = reason != 0;
    if (status == SHARDPLAN_OK && is_nameless)
        status = sp_comm_maximum(shared->comm, &any_failed, error);
    if (status == SHARDPLAN_OK && is_nameless && any_failed) {
        const shardplan_status named = sp_atomic_name(&shared->file, error);
        publish(shared, shared->file.temporary);
        status = try_joining(shared, &is_nameless, &reason, error);
        status = status == SHARDPLAN_OK ? named : status;
    }
    if (status != SHARDPLAN_OK || reason == 0)
        return status;
    return sp_fail(error, SHARDPLAN_IO_ERROR,
                   "%s: rank %d cannot open the file that rank 0 started (%s); the path must lie "
                   "on a file system that all ranks share",
                   shared->path, shardplan_comm_rank(shared->comm), strerror(reason));
}

/* Reserving the space finds a full disk before the long work. */
static shardplan_status write_header(const sp_shared_file *shared, const sp_tensors_header *header,
                                     shardplan_error **error)
{
    const int descriptor = shared->file.descriptor;
    const int64_t bytes = (int64_t)header->bytes.length + header->data_bytes;
    if (shared->file.is_aside && fallocate(descriptor, 0, 0, bytes) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || ftruncate(descriptor, bytes) != 0))
        return sp_fail(error, SHARDPLAN_IO_ERROR, "%s: cannot write: %s; it needs %s", shared->path,
                       strerror(errno), sp_format_bytes(bytes).text);
    return sp_write_fully(descriptor, header->bytes.data, header->bytes.length, 0)
               ? SHARDPLAN_OK
               : sp_cannot_write(shared->path, error);
}

shardplan_status sp_shared_file_open(sp_shared_file *shared, const sp_tensors_header *header,
                                     const char *call, shardplan_status status,
                                     shardplan_error *local, shardplan_error **error)
{
    sp_intent intent = {.call = call,
                        .mismatch = "they must write the same path, tensors and metadata"};
    const bool is_first = shardplan_comm_rank(shared->comm) == 0;
    shared->file = (sp_atomic_file){.descriptor = -1};
    shared->is_open = true;
    if (status == SHARDPLAN_OK)
        intent.detail = sp_hash(sp_hash(0, shared->path, strlen(shared->path)), header->bytes.data,
                                header->bytes.length);
    if (status == SHARDPLAN_OK && is_first)
        status = start_file(shared, &local);
    status = sp_comm_agree(shared->comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    shared->number = sp_comm_number(shared->comm);
    local = NULL;
    status = join_file(shared, &local);
    if (status == SHARDPLAN_OK && is_first)
        status = write_header(shared, header, &local);
    return sp_comm_agree(shared->comm, &intent, status, local, error);
}

void sp_shared_file_write(sp_shared_file *shared, int64_t offset, const void *data, int64_t bytes)
{
    sp_range *unsent = &shared->unsent;
    if (shared->status != SHARDPLAN_OK)
        return;
    if (!sp_write_fully(shared->file.descriptor, data, (size_t)bytes, offset)) {
        shared->status = sp_cannot_write(shared->path, &shared->faults);
        return;
    }
    if (offset != unsent->offset + unsent->size || unsent->size >= LONGEST_UNSENT) {
        if (unsent->size >= SHORTEST_SENT)
            (void)sync_file_range(shared->file.descriptor, unsent->offset, unsent->size,
                                  SYNC_FILE_RANGE_WRITE);
        *unsent = (sp_range){offset, 0};
    }
    unsent->size += bytes;
}

shardplan_status sp_shared_file_commit(sp_shared_file *shared, const char *call,
                                       shardplan_error **error)
{
    const sp_intent intent = {.call = call, .object = shared->number};
    shardplan_error *local = shared->faults;
    shardplan_status status = shared->status;
    shared->faults = NULL;
    /* Each machine has a cache of its own to sync. A device gives EINVAL. */
    if (status == SHARDPLAN_OK && fsync(shared->file.descriptor) != 0 && errno != EINVAL)
        status = sp_cannot_write(shared->path, &local);
    /* SMB does not rename a file that another machine has open. */
    if (shardplan_comm_rank(shared->comm) != 0)
        sp_atomic_close(&shared->file);
    status = sp_comm_agree(shared->comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    local = NULL;
    status = sp_atomic_commit(&shared->file, &local);
    return sp_comm_agree(shared->comm, &intent, status, local, error);
}

void sp_shared_file_close(sp_shared_file *shared)
{
    if (!shared->is_open)
        return;
    sp_atomic_close(&shared->file);
    publish(shared, "");
    shardplan_error_destroy(shared->faults);
    shared->is_open = false;
}
