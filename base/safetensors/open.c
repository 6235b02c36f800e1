/* Opening a tensor file: what kind of file it is, and whether its entries agree with each other. */
#include "base/alloc.h"
#include "base/safetensors/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum { OPENING_BYTES = 256 };

static const char pytorch_advice[] =
    "a PyTorch file (.pt); convert it with "
    "safetensors.torch.save_file(torch.load(OLD, weights_only=True), NEW)";

/* Files that are given by mistake. The first match counts. */
static const struct {
    const char *start, *within, *advice;
} other_formats[] = {
    {"PK\3\4", ".npy",
     "a NumPy archive (.npz); convert it with safetensors.numpy.save_file(dict(numpy.load(OLD)), "
     "NEW)"},
    {"PK\3\4", ".pkl", pytorch_advice},
    {"PK\3\4", "",
     "a zip archive, as .pt and .npz files are; load its tensors and convert them with "
     "safetensors.torch.save_file or safetensors.numpy.save_file"},
    {"\x80\2\x8a\nl", "", pytorch_advice},
    {"\x93NUMPY", "",
     "a NumPy array (.npy); convert it with safetensors.numpy.save_file({NAME: numpy.load(OLD)}, "
     "NEW)"},
    {"\x1f\x8b\b", "", "compressed with gzip; unpack it first"},
    {"version https://git-lfs", "", "a Git LFS pointer; fetch the real file with git lfs pull"},
};

static const char *name_other_format(const char *opening, size_t count)
{
    for (size_t i = 0; i < SP_COUNT(other_formats); i++) {
        const char *start = other_formats[i].start, *within = other_formats[i].within;
        if (strncmp(opening, start, strlen(start)) == 0 &&
            memmem(opening, count, within, strlen(within)))
            return other_formats[i].advice;
    }
    return NULL;
}

static shardplan_status find_header(shardplan_tensors *file, shardplan_error **error)
{
    char opening[OPENING_BYTES] = "";
    const size_t count = (size_t)SP_MIN(file->bytes, OPENING_BYTES);
    const shardplan_status status = sp_tensors_read_bytes(file, 0, count, opening, error);
    if (status != SHARDPLAN_OK)
        return status;
    uint64_t length;
    memcpy(&length, opening, sizeof length);
    const char first = opening[SP_LENGTH_BYTES];
    /* A header's length may begin like another format's mark. */
    const bool plausible = length <= SP_MOST_HEADER_BYTES && first && strchr("{ \t\r\n", first);
    const char *other = plausible ? NULL : name_other_format(opening, count);
    if (other)
        return sp_fail(error, SHARDPLAN_INVALID, "%s is not a safetensors file but %s", file->path,
                       other);
    if (count <= SP_LENGTH_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is cut short, or not a safetensors file: it has only %zu bytes",
                       file->path, count);
    if (length > SP_MOST_HEADER_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is not a safetensors file: its first 8 bytes give a header of %" PRIu64
                       " bytes; allowed: up to %d",
                       file->path, length, SP_MOST_HEADER_BYTES);
    file->data_start = SP_LENGTH_BYTES + (int64_t)length;
    if (file->data_start > file->bytes)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is cut short: it has %" PRId64
                       " bytes, but its header ends at byte %" PRId64,
                       file->path, file->bytes, file->data_start);
    return SHARDPLAN_OK;
}

static shardplan_status open_descriptor(shardplan_tensors *file, shardplan_error **error)
{
    struct stat status;
    /* Without O_NONBLOCK, a pipe would wait for a writer. */
    file->descriptor = open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return sp_fail(error, SHARDPLAN_IO_ERROR, "%s: cannot read: %s", file->path,
                       strerror(errno));
    if (!S_ISREG(status.st_mode))
        return sp_fail(error, SHARDPLAN_IO_ERROR,
                       "%s is %s; tensors are read in pieces, from a regular file", file->path,
                       S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    file->opened = status;
    file->bytes = status.st_size;
    return SHARDPLAN_OK;
}

shardplan_status sp_check_unchanged(const shardplan_tensors *file, shardplan_error **error)
{
    struct stat now;
    if (fstat(file->descriptor, &now) != 0 ||
        (now.st_size == file->bytes && now.st_mtim.tv_sec == file->opened.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == file->opened.st_mtim.tv_nsec))
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_IO_ERROR,
                   "%s was changed while it was read; try again once it is whole", file->path);
}

static int by_place(const void *a, const void *b)
{
    const sp_tensor_entry *left = a, *right = b;
    return (left->begin > right->begin) - (left->begin < right->begin);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char *sp_sort_by_name(void *array, size_t count, size_t size)
{
    if (count > 1)
        qsort(array, count, size, by_name);
    for (size_t i = 1; i < count; i++) {
        const char *entry = (const char *)array + i * size;
        if (by_name(entry - size, entry) == 0)
            return *(const char *const *)entry;
    }
    return NULL;
}

void *sp_find_by_name(const char *name, const void *array, size_t count, size_t size)
{
    return count > 0 ? bsearch((const void *)&name, array, count, size, by_name) : NULL;
}

static shardplan_status refuse_gap(const shardplan_tensors *file, int64_t begin, int64_t end,
                                   shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s is damaged: %" PRId64 " bytes %s, from byte %" PRId64
                   ", belong to no tensor; the format allows no such bytes",
                   file->path, end - begin,
                   file->data_start + end == file->bytes ? "at its end" : "in a hole",
                   file->data_start + begin);
}

/* Each byte of the data belongs to one tensor. */
static shardplan_status check_places(shardplan_tensors *file, shardplan_error **error)
{
    const char *last = "";
    int64_t end = 0;
    if (file->count > 1)
        qsort(file->tensors, file->count, sizeof *file->tensors, by_place);
    for (size_t i = 0; i < file->count; i++) {
        const sp_tensor_entry *tensor = &file->tensors[i];
        if (tensor->begin == tensor->end)
            continue;
        if (tensor->begin < end)
            return sp_fail(error, SHARDPLAN_INVALID,
                           "%s is damaged: the data of tensors \"%s\" and \"%s\" overlap",
                           file->path, last, tensor->name);
        if (tensor->begin > end)
            return refuse_gap(file, end, tensor->begin, error);
        last = tensor->name;
        end = tensor->end;
    }
    const int64_t data_bytes = file->bytes - file->data_start;
    return end < data_bytes ? refuse_gap(file, end, data_bytes, error) : SHARDPLAN_OK;
}

static shardplan_status index_names(shardplan_tensors *file, shardplan_error **error)
{
    const char *twice = sp_sort_by_name(file->tensors, file->count, sizeof *file->tensors);
    if (!twice)
        twice = sp_sort_by_name(file->metadata, file->metadata_count, sizeof *file->metadata);
    if (twice)
        return sp_fail(error, SHARDPLAN_INVALID, "%s is damaged: its header lists \"%s\" twice",
                       file->path, twice);
    return SHARDPLAN_OK;
}

shardplan_status shardplan_tensors_open(const char *path, shardplan_tensors **out,
                                        shardplan_error **error)
{
    *out = NULL;
    if (!path || !*path)
        return sp_fail(error, SHARDPLAN_INVALID, "the name of the tensor file to read is empty");
    shardplan_tensors *file = SP_NEW(shardplan_tensors, 1);
    if (!file)
        return sp_out_of_memory(error, "a tensor file");
    *file = (shardplan_tensors){.path = strdup(path), .descriptor = -1};
    shardplan_status status =
        file->path ? open_descriptor(file, error) : sp_out_of_memory(error, "a tensor file");
    if (status == SHARDPLAN_OK)
        status = find_header(file, error);
    if (status == SHARDPLAN_OK)
        status = sp_parse_tensors_header(file, error);
    if (status == SHARDPLAN_OK)
        status = check_places(file, error);
    if (status == SHARDPLAN_OK)
        status = index_names(file, error);
    if (status == SHARDPLAN_OK)
        *out = file;
    else
        shardplan_tensors_close(file);
    return status;
}

const char *shardplan_tensors_path(const shardplan_tensors *file)
{
    return file->path;
}

const char *shardplan_tensors_metadata(const shardplan_tensors *file, const char *key)
{
    const sp_metadata_entry *found =
        sp_find_by_name(key, file->metadata, file->metadata_count, sizeof *found);
    return found ? found->value : NULL;
}

const char *shardplan_tensors_metadata_key(const shardplan_tensors *file, size_t index)
{
    return index < file->metadata_count ? file->metadata[index].key : NULL;
}

void shardplan_tensors_close(shardplan_tensors *file)
{
    if (!file)
        return;
    for (size_t i = 0; i < file->count; i++) {
        free(file->tensors[i].name);
        free(file->tensors[i].shape);
    }
    for (size_t i = 0; i < file->metadata_count; i++) {
        free(file->metadata[i].key);
        free(file->metadata[i].value);
    }
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->tensors);
    free(file->metadata);
    free(file->path);
    free(file);
}
