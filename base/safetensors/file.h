/* The inside of a tensor file: 8 bytes that give the header's length, a JSON header, then data. */
#ifndef SP_BASE_SAFETENSORS_FILE_H
#define SP_BASE_SAFETENSORS_FILE_H

#include "base/error.h"
#include "base/safetensors/types.h"
#include "base/text.h"

#include <sys/stat.h>

#define SP_METADATA_KEY "__metadata__"

enum {
    SP_LENGTH_BYTES = 8,
    SP_MOST_HEADER_BYTES = 100000000, /* the format's own limit */
    SP_MOST_HEADER_ENTRIES = 1 << 20, /* of tensors, and of metadata */
    SP_MOST_TEXT_BYTES = 2 << 20,     /* of a name or metadata value that is written */
    SP_MOST_AXES = 64
};

typedef struct {
    char *name;
    size_t axes;
    int64_t *shape;
    int64_t elements;
    int64_t begin, end; /* from the start of the data */
    const shardplan_tensors *file;
    shardplan_tensor_type type;
    char type_name[16];
    bool is_stale; /* the index that lists its file gives this name to another file */
} sp_tensor_entry;

typedef struct {
    char *key, *value;
} sp_metadata_entry;

struct shardplan_tensors {
    char *path;
    int descriptor;
    struct stat opened;
    uint64_t header_hash;
    int64_t data_start, bytes;
    size_t count, capacity;
    sp_tensor_entry *tensors; /* sorted by name */
    size_t metadata_count, metadata_capacity;
    sp_metadata_entry *metadata; /* sorted by key */
};

/* Reads exactly `count` bytes. */
shardplan_status sp_tensors_read_bytes(const shardplan_tensors *file, int64_t offset, size_t count,
                                       void *out, shardplan_error **error);

/* The same, from the start of a tensor's data. */
static inline shardplan_status sp_read_tensor_bytes(const sp_tensor_entry *tensor, int64_t offset,
                                                    size_t count, void *out,
                                                    shardplan_error **error)
{
    return sp_tensors_read_bytes(tensor->file, tensor->file->data_start + tensor->begin + offset,
                                 count, out, error);
}

/* Lists the header's tensors and metadata, unsorted, and checks each on its own. */
shardplan_status sp_parse_tensors_header(shardplan_tensors *file, shardplan_error **error);

/* For arrays of structs that start with a name. Sorting gives a name that is there twice, or NULL.
 */
const char *sp_sort_by_name(void *array, size_t count, size_t size);
void *sp_find_by_name(const char *name, const void *array, size_t count, size_t size);

static inline const sp_tensor_entry *sp_find_tensor(const shardplan_tensors *file, const char *name)
{
    return sp_find_by_name(name, file->tensors, file->count, sizeof *file->tensors);
}

/* Converts `count` of a tensor's elements, from element `first`, which lie at `in` as type `from`.
 * A finite value that `to` cannot hold is a fault. */
shardplan_status sp_convert_elements(const sp_tensor_entry *tensor, int64_t first, size_t count,
                                     const void *in, shardplan_tensor_type from, void *out,
                                     shardplan_tensor_type to, shardplan_error **error);

/* Fails if the file has been written to since it was opened. */
shardplan_status sp_check_unchanged(const shardplan_tensors *file, shardplan_error **error);

/* SP_TOO_LARGE on overflow. */
int64_t sp_shape_elements(size_t axes, const int64_t *shape);

#endif
