/* Reading safetensors files, a range at a time. Needs neither MPI nor a GPU.
 *
 * In names and metadata, also when they are written, the bytes C0 80 stand for U+0000. */
#ifndef SHARDPLAN_TENSORS_H
#define SHARDPLAN_TENSORS_H

#include <shardplan/error.h>

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open file and its checked header. */
typedef struct shardplan_tensors shardplan_tensors;

typedef enum {
    SHARDPLAN_TENSOR_F32 = 0,
    SHARDPLAN_TENSOR_F16 = 1,
    SHARDPLAN_TENSOR_BF16 = 2,
    SHARDPLAN_TENSOR_F64 = 3,
    SHARDPLAN_TENSOR_F8_E4M3 = 4,
    SHARDPLAN_TENSOR_F8_E5M2 = 5,
    SHARDPLAN_TENSOR_I64 = 6,
    SHARDPLAN_TENSOR_I32 = 7,
    SHARDPLAN_TENSOR_I16 = 8,
    SHARDPLAN_TENSOR_I8 = 9,
    SHARDPLAN_TENSOR_U32 = 10,
    SHARDPLAN_TENSOR_U16 = 11,
    SHARDPLAN_TENSOR_U8 = 12,
    SHARDPLAN_TENSOR_BOOL = 13,
    SHARDPLAN_TENSOR_U64 = 14,
    SHARDPLAN_TENSOR_OTHER = 255 /* listed, but cannot be read or written */
} shardplan_tensor_type;

typedef struct {
    size_t size;
    const char *name;
    size_t axes; /* 0 for a scalar */
    const int64_t *shape;
    shardplan_tensor_type type;
    /* Filled in by shardplan_tensors_describe(), and ignored when writing. */
    const char *type_name; /* as the file spells it */
    int64_t elements;
} shardplan_tensor;

/* Reads the header alone. Release *out with shardplan_tensors_close(); on failure it is NULL. */
shardplan_status shardplan_tensors_open(const char *path, shardplan_tensors **out,
                                        shardplan_error **error);
void shardplan_tensors_close(shardplan_tensors *file);
/* As it was opened. */
const char *shardplan_tensors_path(const shardplan_tensors *file);

/* Tensors are numbered from 0, in no particular order. */
size_t shardplan_tensors_count(const shardplan_tensors *file);
/* The tensor's index, or -1. */
int64_t shardplan_tensors_find(const shardplan_tensors *file, const char *name);
/* Set out->size first. Pointers live as long as the file is open. An index past the end gives
 * SHARDPLAN_INVALID. */
shardplan_status shardplan_tensors_describe(const shardplan_tensors *file, size_t index,
                                            shardplan_tensor *out);
/* The metadata's text under `key`, or NULL. It lives as long as the file is open. */
const char *shardplan_tensors_metadata(const shardplan_tensors *file, const char *key);
/* The metadata's keys, numbered from 0; NULL past the last. They live as long. */
const char *shardplan_tensors_metadata_key(const shardplan_tensors *file, size_t index);

/* Finds a tensor that must be there, in the given shape, where -1 stands for any length. Otherwise
 * the fault names the file, the tensor and both shapes. */
shardplan_status shardplan_tensors_require(const shardplan_tensors *file, const char *name,
                                           size_t axes, const int64_t *shape, size_t *index,
                                           shardplan_error **error);

/* Reads `count` elements from element `first`, in row-major order, into host memory. `as` is the
 * tensor's own type; or F64, F32, F16 or BF16, rounded once to nearest; or I64 for whole numbers.
 * A finite value that is too large for `as` is a fault. */
shardplan_status shardplan_tensors_read(const shardplan_tensors *file, size_t index, int64_t first,
                                        int64_t count, shardplan_tensor_type as, void *out,
                                        shardplan_error **error);

/* The open files of a model's weights, for shardplan_checkpoint_load_weights(). */
typedef struct shardplan_weights shardplan_weights;

/* A path that ends in index.json is a Hugging Face index, and stands for the files that it lists.
 * Release *out with shardplan_weights_close(); on failure it is NULL. */
shardplan_status shardplan_weights_open(const char *const *paths, size_t count,
                                        shardplan_weights **out, shardplan_error **error);
void shardplan_weights_close(shardplan_weights *weights);
/* The files in order, numbered from 0; NULL past the last. They live as long as `weights`. */
const shardplan_tensors *shardplan_weights_file(const shardplan_weights *weights, size_t index);

#ifdef __cplusplus
}
#endif
#endif
