/* The inside of a tensor file: 8 bytes that give the header's length, a JSON header, then data. */
#ifndef SP_BASE_SAFETENSORS_FILE_H
#define SP_BASE_SAFETENSORS_FILE_H

#include "base/error.h"
#include "base/safetensors/types.h"
#include "base/text.h"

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
    size_t name_length, axes;
    int64_t *shape;
    int64_t elements;
    int64_t begin, end; /* from the start of the data */
    shardplan_tensor_type type;
    char type_name[16];
} sp_tensor_entry;

typedef struct {
    char *key, *value;
} sp_metadata_entry;

struct shardplan_tensors {
    char *path;
    int descriptor;
    int64_t data_start, bytes;
    size_t count, capacity;
    sp_tensor_entry *tensors; /* sorted by names read backwards, so equal endings lie together */
    size_t metadata_count, metadata_capacity;
    sp_metadata_entry *metadata; /* sorted by key */
};

/* Reads exactly `count` bytes. */
shardplan_status sp_tensors_read_bytes(const shardplan_tensors *file, int64_t offset, size_t count,
                                       void *out, shardplan_error **error);

/* Lists the header's tensors and metadata, unsorted, and checks each on its own. */
shardplan_status sp_parse_tensors_header(shardplan_tensors *file, shardplan_error **error);

/* Orders names as the file's tensors are. */
int sp_compare_backwards(const char *a, size_t a_length, const char *b, size_t b_length);
/* Counts the tensors whose names end in `ending`; they lie from *first on. */
size_t sp_tensors_ending_in(const shardplan_tensors *file, const char *ending, size_t *first);

/* SP_TOO_LARGE on overflow. */
int64_t sp_shape_elements(size_t axes, const int64_t *shape);

#endif
