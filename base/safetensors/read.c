/* Finding and reading the tensors of an open file. */
#include "base/arithmetic.h"
#include "base/safetensors/file.h"
#include "base/sized.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

int64_t sp_shape_elements(size_t axes, const int64_t *shape)
{
    int64_t elements = 1;
    for (size_t axis = 0; axis < axes; axis++)
        elements = sp_multiply(elements, shape[axis]);
    return elements;
}

size_t shardplan_tensors_count(const shardplan_tensors *file)
{
    return file->count;
}

int64_t shardplan_tensors_find(const shardplan_tensors *file, const char *name)
{
    const sp_tensor_entry *tensor = sp_find_tensor(file, name);
    return tensor ? tensor - file->tensors : -1;
}

shardplan_status shardplan_tensors_describe(const shardplan_tensors *file, size_t index,
                                            shardplan_tensor *out)
{
    if (index >= file->count)
        return SHARDPLAN_INVALID;
    const sp_tensor_entry *entry = &file->tensors[index];
    const shardplan_tensor tensor = {.name = entry->name,
                                     .axes = entry->axes,
                                     .shape = entry->shape,
                                     .type = entry->type,
                                     .type_name = entry->type_name,
                                     .elements = entry->elements};
    return sp_write_sized(out, &tensor, sizeof tensor);
}

shardplan_status shardplan_tensors_require(const shardplan_tensors *file, const char *name,
                                           size_t axes, const int64_t *shape, size_t *index,
                                           shardplan_error **error)
{
    const int64_t found = shardplan_tensors_find(file, name);
    if (found < 0)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: tensor \"%s\" is missing; expected shape %s",
                       file->path, name, sp_describe_shape(axes, shape).text);
    const sp_tensor_entry *tensor = &file->tensors[found];
    bool fits = tensor->axes == axes;
    for (size_t axis = 0; fits && axis < axes; axis++)
        fits = shape[axis] < 0 || shape[axis] == tensor->shape[axis];
    if (!fits)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: tensor \"%s\" has shape %s; expected %s",
                       file->path, name, sp_describe_shape(tensor->axes, tensor->shape).text,
                       sp_describe_shape(axes, shape).text);
    *index = (size_t)found;
    return SHARDPLAN_OK;
}

shardplan_status sp_tensors_read_bytes(const shardplan_tensors *file, int64_t offset, size_t count,
                                       void *out, shardplan_error **error)
{
    for (size_t done = 0; done < count;) {
        const ssize_t got =
            pread(file->descriptor, (char *)out + done, count - done, offset + (off_t)done);
        if (got == 0 || (got < 0 && errno != EINTR))
            return sp_fail(error, SHARDPLAN_IO_ERROR, "%s: cannot read: %s", file->path,
                           got == 0 ? "it was cut short while open" : strerror(errno));
        done += (size_t)SP_MAX(got, 0);
    }
    return SHARDPLAN_OK;
}

shardplan_status sp_convert_elements(const sp_tensor_entry *tensor, int64_t first, size_t count,
                                     const void *in, shardplan_tensor_type from, void *out,
                                     shardplan_tensor_type to, shardplan_error **error)
{
    const size_t held = sp_convert(in, from, out, to, count);
    if (held == count)
        return SHARDPLAN_OK;
    const int64_t element = first + (int64_t)held,
                  columns = tensor->axes == 2 ? tensor->shape[1] : 1;
    const int64_t place[] = {element / columns, element % columns};
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s: tensor \"%s\" holds %s at %s%s, which is too large for %s; allowed: %s",
                   tensor->file->path, tensor->name, sp_describe_element(in, from, held).text,
                   sp_describe_shape(tensor->axes == 2 ? 2 : 1, place).text,
                   from == tensor->type ? "" : " once scaled", sp_tensor_type_of(to)->name,
                   sp_describe_range(to));
}

static shardplan_status read_converted(const sp_tensor_entry *tensor, int64_t first, size_t count,
                                       shardplan_tensor_type as, char *out, shardplan_error **error)
{
    _Alignas(double) char block[1 << 15];
    const size_t bytes = sp_tensor_type_of(tensor->type)->bytes, most = sizeof block / bytes;
    shardplan_status status = SHARDPLAN_OK;
    for (size_t done = 0; status == SHARDPLAN_OK && done < count; done += most) {
        const size_t run = SP_MIN(most, count - done);
        const int64_t at = first + (int64_t)done;
        status = sp_read_tensor_bytes(tensor, at * (int64_t)bytes, run * bytes, block, error);
        if (status == SHARDPLAN_OK)
            status = sp_convert_elements(tensor, at, run, block, tensor->type,
                                         out + done * sp_tensor_type_of(as)->bytes, as, error);
    }
    return status;
}

shardplan_status shardplan_tensors_read(const shardplan_tensors *file, size_t index, int64_t first,
                                        int64_t count, shardplan_tensor_type as, void *out,
                                        shardplan_error **error)
{
    if (index >= file->count)
        return sp_fail(error, SHARDPLAN_INVALID, "%s has %zu tensors, so none is number %zu",
                       file->path, file->count, index);
    const sp_tensor_entry *tensor = &file->tensors[index];
    if (!sp_can_convert(tensor->type, as))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensor \"%s\" is %s, which cannot be read as %s", file->path,
                       tensor->name, tensor->type_name,
                       sp_tensor_type_of(as) ? sp_tensor_type_of(as)->name : "an unknown type");
    if (first < 0 || count < 0 || first > tensor->elements - count)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensor \"%s\" has %" PRId64 " elements, so %" PRId64
                       " cannot be read from element %" PRId64,
                       file->path, tensor->name, tensor->elements, count, first);
    const size_t bytes = sp_tensor_type_of(tensor->type)->bytes;
    if (as == tensor->type)
        return sp_read_tensor_bytes(tensor, first * (int64_t)bytes, (size_t)count * bytes, out,
                                    error);
    return read_converted(tensor, first, (size_t)count, as, out, error);
}
