#include <shardplan/writer.h>

#include "base/alloc.h"
#include "base/atomic_file.h"
#include "base/random.h"
#include "base/safetensors/header.h"
#include "base/sized.h"
#include "exchange/agree.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A write this long is sent on to the disk at once, so that the final sync has little left. */
enum { EAGER_BYTES = 1 << 20 };

struct shardplan_writer {
    shardplan_comm *comm;
    char *path;
    sp_tensors_header header;
    sp_atomic_file file; /* rank 0 owns the temporary name; the others have only a descriptor */
    bool ended;
    shardplan_status status; /* of the writes so far */
    shardplan_error *faults;
};

static shardplan_status lay_out(shardplan_writer *writer, const shardplan_contents *given,
                                shardplan_error **error)
{
    shardplan_contents contents;
    shardplan_status status =
        sp_read_sized(&contents, sizeof contents, given, "shardplan_contents", error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_metadata metadata = {contents.metadata_keys, contents.metadata_values,
                                  contents.metadata_count};
    if ((contents.count && !contents.tensors) ||
        (metadata.count && (!metadata.keys || !metadata.values)))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_contents: an array with a count is NULL");
    shardplan_tensor *tensors = SP_NEW(shardplan_tensor, contents.count);
    if (!tensors)
        return sp_out_of_memory(error, "a list of tensors");
    for (size_t i = 0; status == SHARDPLAN_OK && i < contents.count; i++)
        status = sp_read_element(&tensors[i], sizeof *tensors,
                                 (const char *)contents.tensors + i * contents.element_size,
                                 contents.element_size, "shardplan_contents.element_size", error);
    if (status == SHARDPLAN_OK)
        status = sp_tensors_header_create(&writer->header, writer->path, tensors, contents.count,
                                          metadata, error);
    free(tensors);
    return status;
}

static shardplan_status prepare(shardplan_comm *comm, const char *path,
                                const shardplan_contents *contents, shardplan_writer **out,
                                shardplan_error **error)
{
    shardplan_writer *writer = *out = SP_NEW(shardplan_writer, 1);
    if (!writer)
        return sp_out_of_memory(error, "a writer");
    writer->comm = comm;
    writer->file.descriptor = -1;
    writer->path = strdup(path ? path : "");
    return writer->path ? lay_out(writer, contents, error) : sp_out_of_memory(error, "a writer");
}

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

/* Reserving the space finds a full disk before the long work. */
static bool reserve(int descriptor, int64_t bytes)
{
    return fallocate(descriptor, 0, 0, bytes) == 0 ||
           (errno != ENOSPC && errno != EDQUOT && ftruncate(descriptor, bytes) == 0);
}

static shardplan_status start_file(shardplan_writer *writer, shardplan_error **error)
{
    sp_atomic_file *file = &writer->file;
    const sp_text *header = &writer->header.bytes;
    if (is_pipe(writer->path))
        return refuse_stream(writer->path, error);
    const shardplan_status status = sp_atomic_open(file, writer->path, error);
    if (status != SHARDPLAN_OK)
        return status;
    if (!file->temporary[0] && !is_seekable_device(file->descriptor))
        return refuse_stream(writer->path, error);
    const int64_t bytes = (int64_t)header->length + writer->header.data_bytes;
    if ((file->temporary[0] && !reserve(file->descriptor, bytes)) ||
        !sp_write_fully(file->descriptor, header->data, header->length, 0))
        return sp_cannot_write(writer->path, error);
    return SHARDPLAN_OK;
}

static shardplan_status join_file(shardplan_writer *writer, const char *temporary,
                                  shardplan_error **error)
{
    writer->file.descriptor = open(temporary[0] ? temporary : writer->path, O_WRONLY | O_CLOEXEC);
    if (writer->file.descriptor >= 0)
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_IO_ERROR,
                   "%s: rank %d cannot open the file that rank 0 started (%s); the path must lie "
                   "on a file system that all ranks share",
                   writer->path, shardplan_comm_rank(writer->comm), strerror(errno));
}

static shardplan_status open_everywhere(shardplan_writer *writer, const sp_intent *intent,
                                        shardplan_error **error)
{
    const bool first = shardplan_comm_rank(writer->comm) == 0;
    shardplan_error *local = NULL;
    shardplan_status status = first ? start_file(writer, &local) : SHARDPLAN_OK;
    status = sp_comm_agree(writer->comm, intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    char temporary[PATH_MAX];
    memcpy(temporary, writer->file.temporary, sizeof temporary);
    local = NULL;
    status = sp_comm_broadcast(writer->comm, temporary, sizeof temporary, 0, &local);
    if (status == SHARDPLAN_OK && !first)
        status = join_file(writer, temporary, &local);
    return sp_comm_agree(writer->comm, intent, status, local, error);
}

shardplan_status shardplan_writer_create(shardplan_comm *comm, const char *path,
                                         const shardplan_contents *contents, shardplan_writer **out,
                                         shardplan_error **error)
{
    sp_intent intent = {.call = "shardplan_writer_create",
                        .mismatch = "they must write the same path, tensors and metadata"};
    shardplan_writer *writer;
    shardplan_error *local = NULL;
    const shardplan_status prepared = prepare(comm, path, contents, &writer, &local);
    if (prepared == SHARDPLAN_OK)
        intent.detail = sp_hash(sp_hash(0, writer->path, strlen(writer->path)),
                                writer->header.bytes.data, writer->header.bytes.length);
    shardplan_status status = sp_comm_agree(comm, &intent, prepared, local, error);
    if (status == SHARDPLAN_OK && prepared == SHARDPLAN_OK)
        status = open_everywhere(writer, &intent, error);
    *out = status == SHARDPLAN_OK ? writer : NULL;
    if (!*out)
        shardplan_writer_destroy(writer);
    return status;
}

static shardplan_status write_range(const shardplan_writer *writer, size_t index, int64_t first,
                                    int64_t count, const void *data, shardplan_error **error)
{
    const sp_tensors_header *header = &writer->header;
    if (index >= header->count)
        return sp_fail(error, SHARDPLAN_INVALID, "%s has %zu tensors, so none is number %zu",
                       writer->path, header->count, index);
    const sp_tensor_place *place = &header->places[index];
    if (first < 0 || count < 0 || first > place->elements - count)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensors[%zu] has %" PRId64 " elements, so %" PRId64
                       " cannot be written from element %" PRId64,
                       writer->path, index, place->elements, count, first);
    const int64_t bytes = count * place->element_bytes;
    const int64_t offset =
        (int64_t)header->bytes.length + place->offset + first * place->element_bytes;
    if (!sp_write_fully(writer->file.descriptor, data, (size_t)bytes, offset))
        return sp_cannot_write(writer->path, error);
    if (bytes >= EAGER_BYTES)
        (void)sync_file_range(writer->file.descriptor, offset, bytes, SYNC_FILE_RANGE_WRITE);
    return SHARDPLAN_OK;
}

shardplan_status shardplan_writer_write(shardplan_writer *writer, size_t index, int64_t first,
                                        int64_t count, const void *data)
{
    if (writer->ended)
        return SHARDPLAN_INVALID;
    if (writer->status == SHARDPLAN_OK)
        writer->status = write_range(writer, index, first, count, data, &writer->faults);
    return writer->status;
}

shardplan_status shardplan_writer_commit(shardplan_writer *writer, shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_writer_commit"};
    shardplan_error *local = writer->faults;
    shardplan_status status = writer->status;
    if (writer->ended)
        status = sp_fail(&local, SHARDPLAN_INVALID, "%s: a writer commits only once", writer->path);
    /* Each machine has a cache of its own to sync. A device gives EINVAL. */
    else if (status == SHARDPLAN_OK && fsync(writer->file.descriptor) != 0 && errno != EINVAL)
        status = sp_cannot_write(writer->path, &local);
    writer->ended = true;
    writer->faults = NULL;
    status = sp_comm_agree(writer->comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK)
        return status;
    local = NULL;
    status = sp_atomic_commit(&writer->file, &local);
    return sp_comm_agree(writer->comm, &intent, status, local, error);
}

void shardplan_writer_destroy(shardplan_writer *writer)
{
    if (!writer)
        return;
    sp_atomic_close(&writer->file);
    sp_tensors_header_destroy(&writer->header);
    shardplan_error_destroy(writer->faults);
    free(writer->path);
    free(writer);
}
