#include <shardplan/writer.h>

#include "base/alloc.h"
#include "base/sized.h"
#include "checkpoint/shared_file.h"
#include "exchange/comm.h"

#include <inttypes.h>
#include <string.h>

struct shardplan_writer {
    char *path;
    sp_tensors_header header; /* whose names, shapes and metadata are the caller's, and gone */
    sp_shared_file shared;    /* whose comm it holds */
    bool ended;
};

static bool is_writable(const shardplan_tensor *tensor)
{
    bool ok = tensor->name && sp_tensor_type_of(tensor->type) && tensor->axes <= SP_MOST_AXES &&
              (tensor->shape || tensor->axes == 0);
    for (size_t axis = 0; ok && axis < tensor->axes; axis++)
        ok = tensor->shape[axis] >= 0;
    return ok;
}

static shardplan_status list_tensors(shardplan_writer *writer, const shardplan_contents *contents,
                                     shardplan_error **error)
{
    for (size_t i = 0; i < contents->count; i++) {
        shardplan_tensor tensor;
        if (sp_read_element(&tensor, sizeof tensor,
                            (const char *)contents->tensors + i * contents->element_size,
                            contents->element_size, "shardplan_contents.element_size", error))
            return SHARDPLAN_INVALID;
        if (!is_writable(&tensor))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "%s: tensors[%zu] needs a name, a known type and up to %d axes, none of "
                           "negative length",
                           writer->path, i, SP_MOST_AXES);
        writer->header.tensors[i] =
            sp_new_tensor(tensor.name, tensor.type, tensor.axes, tensor.shape);
    }
    return SHARDPLAN_OK;
}

static shardplan_status lay_out(shardplan_writer *writer, const char *path,
                                const shardplan_contents *given, shardplan_error **error)
{
    shardplan_contents contents;
    if (sp_read_sized(&contents, sizeof contents, given, "shardplan_contents", error))
        return SHARDPLAN_INVALID;
    if ((contents.count && !contents.tensors) ||
        (contents.metadata_count && (!contents.metadata_keys || !contents.metadata_values)))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "shardplan_contents: an array with a count is NULL");
    sp_tensors_header *header = &writer->header;
    *header = (sp_tensors_header){.tensors = SP_NEW(sp_tensor_entry, contents.count),
                                  .count = contents.count,
                                  .metadata = SP_NEW(sp_metadata_entry, contents.metadata_count),
                                  .metadata_count = contents.metadata_count};
    writer->shared.path = writer->path = strdup(path ? path : "");
    writer->shared.partial_path = contents.partial_path;
    if (!header->tensors || !header->metadata || !writer->path)
        return sp_out_of_memory(error, "a writer");
    for (size_t i = 0; i < contents.metadata_count; i++)
        header->metadata[i] = (sp_metadata_entry){(char *)contents.metadata_keys[i],
                                                  (char *)contents.metadata_values[i]};
    const shardplan_status status = list_tensors(writer, &contents, error);
    return status == SHARDPLAN_OK ? sp_lay_out_header(header, writer->path, error) : status;
}

shardplan_status shardplan_writer_create(shardplan_comm *comm, const char *path,
                                         const shardplan_contents *contents, shardplan_writer **out,
                                         shardplan_error **error)
{
    shardplan_error *local = NULL;
    shardplan_writer *made = SP_NEW(shardplan_writer, 1), stand_in = {0};
    shardplan_writer *writer = made ? made : &stand_in; /* which tells the others */
    writer->shared.comm = made ? sp_comm_hold(comm) : comm;
    shardplan_status status =
        made ? lay_out(writer, path, contents, &local) : sp_out_of_memory(&local, "a writer");
    status = sp_shared_file_open(&writer->shared, &writer->header, __func__, status, local, error);
    *out = status == SHARDPLAN_OK ? made : NULL;
    if (!*out)
        shardplan_writer_destroy(made);
    return status;
}

static shardplan_status check_range(const shardplan_writer *writer, size_t index, int64_t first,
                                    int64_t count, shardplan_error **error)
{
    const sp_tensors_header *header = &writer->header;
    if (index >= header->count)
        return sp_fail(error, SHARDPLAN_INVALID, "%s has %zu tensors, so none is number %zu",
                       writer->path, header->count, index);
    const int64_t elements = header->tensors[index].elements;
    if (first < 0 || count < 0 || first > elements - count)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensors[%zu] has %" PRId64 " elements, so %" PRId64
                       " cannot be written from element %" PRId64,
                       writer->path, index, elements, count, first);
    return SHARDPLAN_OK;
}

shardplan_status shardplan_writer_write(shardplan_writer *writer, size_t index, int64_t first,
                                        int64_t count, const void *data)
{
    if (!writer || writer->ended)
        return SHARDPLAN_INVALID;
    sp_shared_file *shared = &writer->shared;
    if (shared->status == SHARDPLAN_OK)
        shared->status = check_range(writer, index, first, count, &shared->faults);
    if (shared->status != SHARDPLAN_OK)
        return shared->status;
    const sp_tensor_entry *tensor = &writer->header.tensors[index];
    const int64_t bytes = (int64_t)sp_tensor_type_of(tensor->type)->bytes;
    sp_shared_file_write(shared,
                         (int64_t)writer->header.bytes.length + tensor->begin + first * bytes, data,
                         count * bytes);
    return shared->status;
}

shardplan_status shardplan_writer_commit(shardplan_writer *writer, shardplan_error **error)
{
    if (!writer)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the handle is NULL", __func__);
    if (writer->ended)
        writer->shared.status = sp_fail(&writer->shared.faults, SHARDPLAN_INVALID,
                                        "%s: a writer commits only once", writer->path);
    writer->ended = true;
    return sp_shared_file_commit(&writer->shared, __func__, error);
}

void shardplan_writer_destroy(shardplan_writer *writer)
{
    if (!writer)
        return;
    sp_shared_file_close(&writer->shared);
    sp_comm_note_destroyed(writer->shared.comm, writer->shared.number);
    sp_comm_release(writer->shared.comm);
    free(writer->header.tensors);
    free(writer->header.metadata);
    free(writer->header.bytes.data);
    free(writer->path);
    free(writer);
}
