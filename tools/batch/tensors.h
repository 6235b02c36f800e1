/* The tensors of an open batch file, feature by feature. */
#ifndef SP_TOOLS_BATCH_TENSORS_H
#define SP_TOOLS_BATCH_TENSORS_H

#include "tools/options.h"

#include <shardplan/tensors.h>

typedef struct {
    int64_t first, count;
} piece;

/* Where the file has no such tensor, `about.name` is NULL and its shape is empty. */
typedef struct {
    size_t index;
    shardplan_tensor about;
} batch_tensor;

typedef struct {
    const char *name;
    const char
        *shared_name; /* that of all its tables, where the file's tensors of it count; or NULL */
    bool trains;      /* its table has an optimizer */
    bool has_raw_ids;
    int64_t table_rows, dim;
    shardplan_pooling pooling;
    batch_tensor ids, offsets, lengths, weights, grad;
    int64_t bags;
    int64_t bag_length; /* of every bag; or -1, where offsets or lengths tell */
} batch_feature;

typedef struct {
    const char *path;
    shardplan_tensors *file;
    bool training;        /* it has gradients */
    bool trains_features; /* some of them are features' */
    size_t feature_count;
    batch_feature *features; /* in the plan's order */
    batch_tensor dense_input, dense_grad;
    int64_t dense_out_features;
} batch_file;

static inline bool batch_has(const batch_tensor *tensor)
{
    return tensor->about.name != NULL;
}

/* To read its ids into 64 bits. Any of those are a raw id, signed or not. */
static inline shardplan_tensor_type batch_id_type(const batch_feature *feature)
{
    return feature->has_raw_ids && feature->ids.about.type == SHARDPLAN_TENSOR_U64
               ? SHARDPLAN_TENSOR_U64
               : SHARDPLAN_TENSOR_I64;
}

static inline int64_t batch_output_rows(const batch_feature *feature)
{
    return feature->pooling == SHARDPLAN_POOL_NONE ? feature->ids.about.elements : feature->bags;
}

/* Of its output; or, without pooling, that of its ids and then the width. */
static inline bool batch_fits_grad(const batch_feature *feature, const shardplan_tensor *grad)
{
    const shardplan_tensor *ids = &feature->ids.about;
    if (grad->axes == 3 && ids->axes == 2 && feature->pooling == SHARDPLAN_POOL_NONE)
        return grad->shape[0] == ids->shape[0] && grad->shape[1] == ids->shape[1] &&
               grad->shape[2] == feature->dim;
    return grad->axes == 2 && grad->shape[0] == batch_output_rows(feature) &&
           grad->shape[1] == feature->dim;
}

#endif
