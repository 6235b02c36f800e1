/* A safetensors file that ranks write side by side, and that appears whole or not at all. Its path
 * must lie on a file system that all ranks share. */
#ifndef SHARDPLAN_WRITER_H
#define SHARDPLAN_WRITER_H

#include <shardplan/runtime.h>
#include <shardplan/tensors.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct shardplan_writer shardplan_writer;

enum { SHARDPLAN_PATH_BYTES = 4096 };

/* All texts are UTF-8, of up to 2 MiB each. */
typedef struct {
    size_t size;
    const shardplan_tensor *tensors;
    size_t count, element_size;
    const char *const *metadata_keys, *const *metadata_values;
    size_t metadata_count;
    /* Until it is whole the file has no name, so a job that is killed leaves nothing. But on
     * several machines, or a network file system, it needs a hidden one. This is NULL, or
     * SHARDPLAN_PATH_BYTES that hold that name meanwhile, and else "", for a signal's handler to
     * unlink(). They must outlive the writer. */
    char *partial_path;
} shardplan_contents;

/* Starts the file. Collective, with the same path and contents on every rank; both are copied.
 * `comm` may be destroyed before *out. NULL contents are none, so creating and destroying a writer
 * tells whether a path can be written. On failure *out is NULL. */
shardplan_status shardplan_writer_create(shardplan_comm *comm, const char *path,
                                         const shardplan_contents *contents, shardplan_writer **out,
                                         shardplan_error **error);

/* Writes `count` elements of tensors[index] from element `first`, in row-major order, from host
 * memory of the tensor's type. What no rank writes is zero. Not collective: the writer remembers a
 * failure, so it is enough to check shardplan_writer_commit(). */
shardplan_status shardplan_writer_write(shardplan_writer *writer, size_t index, int64_t first,
                                        int64_t count, const void *data);

/* Syncs the file and gives it its name, once. Collective. A failure leaves an older file as it
 * was. */
shardplan_status shardplan_writer_commit(shardplan_writer *writer, shardplan_error **error);

/* Discards a file that was not committed. */
void shardplan_writer_destroy(shardplan_writer *writer);

#ifdef __cplusplus
}
#endif
#endif
