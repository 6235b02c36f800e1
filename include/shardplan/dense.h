/* A plan's dense layers, and single operators on distributed tensors. What runtime.h says of
 * collective calls and of memory holds here too. All numbers are fp32. */
#ifndef SHARDPLAN_DENSE_H
#define SHARDPLAN_DENSE_H

#include <shardplan/runtime.h>
#include <shardplan/spmd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The buffers of one batch in the plan's layers, reused batch after batch. The weights are the
 * runtime's, so handles may coexist. */
typedef struct shardplan_dense shardplan_dense;

typedef struct {
    size_t size;
    /* A batch is chunked over the mesh's data axis, and by default the ranks along the model axis
     * all bring and get that same piece. With this they chunk it again, so that each sample is on
     * one rank alone, as the outputs of tables are. */
    bool split_samples;
    bool no_input_grad; /* backward does not compute the input's gradient */
} shardplan_dense_options;

/* Collective. `options` may be NULL. On failure *out is NULL. */
shardplan_status shardplan_dense_create(shardplan_runtime *runtime,
                                        const shardplan_dense_options *options,
                                        shardplan_dense **out, shardplan_error **error);
void shardplan_dense_destroy(shardplan_dense *dense);

/* How many of a batch's `samples` this rank brings. They start at *first, which may be NULL. */
int64_t shardplan_dense_samples(const shardplan_dense *dense, int64_t samples, int64_t *first);

/* Whole rows for this rank's samples, or their gradients. */
typedef struct {
    size_t size;
    int64_t samples;                     /* in the whole batch: the same on every rank; may be 0 */
    float *input;                        /* [this rank's samples, in_features] */
    float *output;                       /* [this rank's samples, the last layer's width] */
    int64_t input_stride, output_stride; /* in elements; 0: the width */
} shardplan_dense_batch;

/* Reads batch->input and writes batch->output. Both may be reused once its work has run. With
 * call->training a backward may follow. Collective. */
shardplan_status shardplan_dense_forward(shardplan_dense *dense, const shardplan_dense_batch *batch,
                                         const shardplan_call *call, shardplan_error **error);
/* Reads gradients->output, writes gradients->input unless it is NULL, and updates the layers, once
 * after a training forward. call->gradient_scale multiplies the layers' gradients and not the
 * input's, so one call serves the tables too; call->deferred is also as for them. It is refused if
 * it needs weights that an update or a load has changed since the forward. Collective. */
shardplan_status shardplan_dense_backward(shardplan_dense *dense,
                                          const shardplan_dense_batch *gradients,
                                          const shardplan_call *call, shardplan_error **error);

/* A runtime's ranks, laid out along axes, with the buffers of operators on them. */
typedef struct shardplan_mesh shardplan_mesh;

/* The product of sizes[axes] is the world size. `ranks` lists every rank once, in row-major order;
 * NULL is 0, 1, 2 and so on. Collective. On failure *out is NULL. */
shardplan_status shardplan_mesh_create(shardplan_runtime *runtime, int axes, const int *sizes,
                                       const int *ranks, shardplan_mesh **out,
                                       shardplan_error **error);
void shardplan_mesh_destroy(shardplan_mesh *mesh);

/* Where this rank's piece lies: offsets[dims] and sizes[dims], either of which may be NULL. */
shardplan_status shardplan_dtensor_piece(const shardplan_mesh *mesh,
                                         const shardplan_dtensor *tensor, int64_t *offsets,
                                         int64_t *sizes, shardplan_error **error);

/* The calls below are collective. The caller describes and allocates every tensor, results
 * included, in any placement: what does not suit the operator is resharded. A result may overwrite
 * an input. */

shardplan_status shardplan_dtensor_reshard(shardplan_mesh *mesh, const shardplan_dtensor *from,
                                           const shardplan_dtensor *to, const shardplan_call *call,
                                           shardplan_error **error);

/* An operator's tensors, or their gradients. NULL where there is none. */
typedef struct {
    size_t size;
    const shardplan_dtensor *input, *weight, *bias, *output;
} shardplan_operands;

/* Linear, relu, layer norm, softmax or log-softmax, as in torch.nn.functional. */
shardplan_status shardplan_dtensor_forward(shardplan_mesh *mesh, const shardplan_operator *op,
                                           const shardplan_operands *operands,
                                           const shardplan_call *call, shardplan_error **error);
/* Reads gradients->output, and writes those of the other gradients that are not NULL. It needs no
 * forward before it, and does not use operands->output. */
shardplan_status shardplan_dtensor_backward(shardplan_mesh *mesh, const shardplan_operator *op,
                                            const shardplan_operands *operands,
                                            const shardplan_operands *gradients,
                                            const shardplan_call *call, shardplan_error **error);

/* Gathers a parameter of n elements that was flattened, padded, and cut along a mesh axis of k
 * ranks into pieces of ceil(n / k). `whole` is replicated, and its data has room for all k pieces,
 * since they arrive there without a copy. */
shardplan_status shardplan_dtensor_gather_flat(shardplan_mesh *mesh, int axis, const float *piece,
                                               const shardplan_dtensor *whole,
                                               const shardplan_call *call, shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
