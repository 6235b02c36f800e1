/* The header of a file that is about to be written, and where each tensor's data will lie. */
#ifndef SP_BASE_SAFETENSORS_HEADER_H
#define SP_BASE_SAFETENSORS_HEADER_H

#include "base/safetensors/file.h"

/* The caller fills in the arrays, and keeps them. */
typedef struct {
    sp_tensor_entry *tensors;
    size_t count;
    sp_metadata_entry *metadata;
    size_t metadata_count;
    sp_text bytes; /* all that comes before the data; free() its data */
    int64_t data_bytes;
} sp_tensors_header;

/* A tensor to be written, which borrows the name and the shape. It must be of a known type. */
sp_tensor_entry sp_new_tensor(const char *name, shardplan_tensor_type type, size_t axes,
                              const int64_t *shape);

/* Moves each tensor's begin and end to its place, and makes the bytes. `path` is for messages. */
shardplan_status sp_lay_out_header(sp_tensors_header *header, const char *path,
                                   shardplan_error **error);

#endif
