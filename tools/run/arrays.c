#include "tools/run/arrays.h"

#include "tools/run/signals.h"

#include <stdlib.h>
#include <string.h>

/* Files and the device meet in a host buffer of this many elements. */
enum { RUN_ELEMENTS = 1 << 20 };

typedef struct device_array {
    struct device_array *next;
    char *data;
    char *result_name; /* NULL for an input */
    shardplan_tensor_type type;
    size_t axes;
    int64_t shape[2];
    piece elements;
} device_array;

static int64_t run_from(int64_t done, int64_t count)
{
    return count - done < RUN_ELEMENTS ? count - done : RUN_ELEMENTS;
}

static size_t width_of(shardplan_tensor_type type)
{
    if (type == SHARDPLAN_TENSOR_F16 || type == SHARDPLAN_TENSOR_BF16)
        return 2;
    return type == SHARDPLAN_TENSOR_I64 || type == SHARDPLAN_TENSOR_U64 ? 8 : 4;
}

/* Even an empty array has an address, as NULL would mean that the batch has none. */
static device_array *add_array(tool_job *job, step_arrays *arrays, size_t bytes)
{
    device_array *array = job->error ? NULL : job_alloc(job, 1, sizeof *array);
    if (!array)
        return NULL;
    *(arrays->last ? &arrays->last->next : &arrays->first) = array;
    arrays->last = array;
    void *data = NULL;
    shardplan_runtime_alloc(job->runtime, bytes ? bytes : 1, &data, &job->error);
    array->data = data;
    return data ? array : NULL;
}

void *arrays_upload(tool_job *job, step_arrays *arrays, const void *host, size_t bytes)
{
    const device_array *array = add_array(job, arrays, bytes);
    if (!array)
        return NULL;
    shardplan_runtime_upload(job->runtime, array->data, host, bytes, &job->error);
    return array->data;
}

void *arrays_read(tool_job *job, step_arrays *arrays, const batch_file *batch,
                  const batch_tensor *tensor, shardplan_tensor_type as, piece elements)
{
    const size_t width = width_of(as);
    const device_array *array =
        batch_has(tensor) ? add_array(job, arrays, (size_t)elements.count * width) : NULL;
    if (!array)
        return NULL;
    void *host = job_alloc(job, (size_t)run_from(0, elements.count), width);
    for (int64_t done = 0; !job->error && done < elements.count; done += RUN_ELEMENTS) {
        const int64_t run = run_from(done, elements.count);
        if (shardplan_tensors_read(batch->file, tensor->index, elements.first + done, run, as, host,
                                   &job->error) == SHARDPLAN_OK)
            shardplan_runtime_upload(job->runtime, array->data + (size_t)done * width, host,
                                     (size_t)run * width, &job->error);
    }
    free(host);
    return array->data;
}

void *arrays_add_result(tool_job *job, step_arrays *arrays, const char *owner, const char *role,
                        shardplan_tensor_type type, size_t axes, const int64_t *shape,
                        piece elements)
{
    device_array *array = add_array(job, arrays, (size_t)elements.count * width_of(type));
    if (!array)
        return NULL;
    arrays->result_count++;
    array->result_name = job_alloc(job, strlen(owner) + strlen(role) + 2, 1);
    if (array->result_name)
        (void)sprintf(array->result_name, "%s.%s", owner, role);
    array->type = type;
    array->axes = axes;
    array->shape[0] = shape[0];
    array->shape[1] = shape[axes - 1];
    array->elements = elements;
    return array->data;
}

static bool start_file(tool_job *job, const step_arrays *arrays, const char *path,
                       shardplan_writer **writer)
{
    shardplan_tensor *tensors = job_alloc(job, arrays->result_count, sizeof *tensors);
    shardplan_contents contents = {.size = sizeof contents,
                                   .tensors = tensors,
                                   .element_size = sizeof *tensors,
                                   .partial_path = partial_output};
    for (const device_array *array = arrays->first; tensors && array; array = array->next) {
        if (array->result_name)
            tensors[contents.count++] = (shardplan_tensor){.name = array->result_name,
                                                           .axes = array->axes,
                                                           .shape = array->shape,
                                                           .type = array->type};
    }
    if (job_agree(job))
        shardplan_writer_create(job->comm, path, &contents, writer, &job->error);
    free(tensors);
    return !job->error;
}

bool arrays_write_results(tool_job *job, const step_arrays *arrays, const char *path,
                          shardplan_writer **writer)
{
    if (!start_file(job, arrays, path, writer))
        return false;
    float *host = job_alloc(job, RUN_ELEMENTS, sizeof *host);
    size_t index = 0;
    for (const device_array *array = arrays->first; array; array = array->next) {
        if (!array->result_name)
            continue;
        const size_t width = width_of(array->type);
        for (int64_t done = 0; !job->error && done < array->elements.count; done += RUN_ELEMENTS) {
            const int64_t run = run_from(done, array->elements.count);
            if (shardplan_runtime_download(job->runtime, host, array->data + (size_t)done * width,
                                           (size_t)run * width, &job->error) == SHARDPLAN_OK)
                shardplan_writer_write(*writer, index, array->elements.first + done, run, host);
        }
        index++;
    }
    free(host);
    return job_agree(job);
}

void arrays_release(tool_job *job, step_arrays *arrays)
{
    while (arrays->first) {
        device_array *array = arrays->first;
        arrays->first = array->next;
        shardplan_runtime_free(job->runtime, array->data);
        free(array->result_name);
        free(array);
    }
    arrays->last = NULL;
    arrays->result_count = 0;
}
