/* Lookups and training on a plan's tables.
 *
 * A collective call is made by every rank, in the same order, and succeeds on all or fails on all
 * with the same message. After SHARDPLAN_INVALID or SHARDPLAN_OUT_OF_MEMORY no weight has changed
 * and the runtime stays usable. Objects may be destroyed in any order, and at different times on
 * different ranks: destroying never waits for another rank.
 *
 * Ids, offsets, outputs, gradients and shards lie in the memory of the plan's device. */
#ifndef SHARDPLAN_RUNTIME_H
#define SHARDPLAN_RUNTIME_H

#include <shardplan/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The ranks of a job. NULL stands for one rank alone. It serves one thread at a time, together with
 * all that is made on it. */
typedef struct shardplan_comm shardplan_comm;
/* This rank's shards and optimizer state. */
typedef struct shardplan_runtime shardplan_runtime;
/* The buffers of one batch, reused batch after batch. Steps may coexist. */
typedef struct shardplan_step shardplan_step;

/* Every rank that mpirun or srun --mpi=pmix started, or NULL without a launcher. Starts MPI if
 * nobody has, and then ends it at exit. One of several processes that cannot join the others, as
 * under torchrun, gets an error; with SHARDPLAN_ALONE=1 any process gets NULL. Collective. */
shardplan_status shardplan_comm_world(shardplan_comm **out, shardplan_error **error);

/* Host memory. */
typedef struct {
    void *data;
    size_t bytes;
} shardplan_span;

/* The caller's own way between ranks, such as sockets or a PyTorch process group. Shared memory and
 * NCCL are started through it, and then carry what they can. */
typedef struct {
    size_t size;
    int rank, ranks;
    const char *name; /* of the transport, for shardplan_runtime_describe(); NULL: "callbacks" */
    void *context;
    /* Sends send[r] to each rank r while it receives receive[r], and skips the empty ones. Both
     * sides know each size, and a pair's messages keep their order. A rank with nothing to move
     * makes no call. Gives NULL, or why it failed: also after waiting so many seconds. */
    const char *(*all_to_all)(void *context, const shardplan_span *send,
                              const shardplan_span *receive, double timeout_seconds);
    /* Optional. Called again and again during other waits; gives NULL, or why to give up. */
    const char *(*progress)(void *context);
    /* Optional. Called last, unless creating fails. After a failure, messages may be left over. */
    void (*destroy)(void *context, bool has_failed);
} shardplan_comm_callbacks;

/* Not collective. The struct is copied, but its name must outlive *out. */
shardplan_status shardplan_comm_create(const shardplan_comm_callbacks *callbacks,
                                       shardplan_comm **out, shardplan_error **error);
void shardplan_comm_destroy(shardplan_comm *comm);
/* How long to wait for a silent rank, here and in what is later made on `comm`; 0 changes nothing.
 * It starts as 600. */
shardplan_status shardplan_comm_set_timeout(shardplan_comm *comm, double seconds,
                                            shardplan_error **error);
int shardplan_comm_rank(const shardplan_comm *comm);
int shardplan_comm_size(const shardplan_comm *comm);
/* Makes a failure of the caller's own collective: if any rank passes a status other than
 * SHARDPLAN_OK, every rank gets the lowest such rank's status and message. */
shardplan_status shardplan_comm_agree(shardplan_comm *comm, shardplan_status status,
                                      const char *message, shardplan_error **error);
/* Gives every rank all ranks' `bytes` bytes of host memory, in rank order. Collective. */
shardplan_status shardplan_comm_all_gather(shardplan_comm *comm, const void *mine, void *all,
                                           size_t bytes, shardplan_error **error);

typedef struct {
    size_t size;
    uint64_t seed;          /* of the initial weights */
    int threads;            /* 0: OMP_NUM_THREADS, else this rank's share of its cores */
    int gpu;                /* CUDA device number; 0 without has_gpu: by the rank in its machine */
    double timeout_seconds; /* as by shardplan_comm_set_timeout() */
    /* Called during long work, such as filling, loading or saving tables. */
    void (*progress)(void *context, const char *what, int64_t done, int64_t total);
    void *progress_context;
    bool has_gpu;
    bool skip_init; /* weights start at 0, as a checkpoint will replace them */
    bool tf32;      /* let dense layers on cuda round their inputs to TF32 */
} shardplan_options;

/* Allocates and fills this rank's shards. Collective. `plan` is copied, and
 * `options` may be NULL. On failure *out is NULL. */
shardplan_status shardplan_runtime_create(const shardplan_plan *plan, shardplan_comm *comm,
                                          const shardplan_options *options, shardplan_runtime **out,
                                          shardplan_error **error);
/* Its steps and layers can then only be destroyed, and its memory goes with the last. */
void shardplan_runtime_destroy(shardplan_runtime *runtime);

/* Sets the rate of a table or dense layer, or of all with NULL. Every rank must do the same before
 * the next update. */
shardplan_status shardplan_runtime_set_learning_rate(shardplan_runtime *runtime, const char *name,
                                                     double rate, shardplan_error **error);

typedef struct {
    size_t size;
    const char *kernels;   /* such as "avx2" or "cuda" */
    const char *transport; /* such as "mpi", "mpi+shared", "nccl" or "staged" */
    const char *notice;    /* something that the user should be told once, or NULL */
    int threads;
    int64_t memory_bytes, peak_memory_bytes; /* held by the library on this rank */
} shardplan_runtime_info;

shardplan_status shardplan_runtime_describe(const shardplan_runtime *runtime,
                                            shardplan_runtime_info *out);

/* A shard of a table on this rank. It may be read and written between calls. */
typedef struct {
    size_t size;
    size_t table;
    int64_t row_offset, column_offset, rows, columns;
    void *weights;
    int64_t row_stride;   /* in elements; a quantized row has its scale and bias behind those */
    float *state;         /* Adagrad's sum or Adam's exp_avg, else NULL */
    float *second_state;  /* Adam's exp_avg_sq, else NULL */
    int64_t state_stride; /* of `state`: 1 where it has one number per row */
    shardplan_dtype dtype;
    int64_t second_state_stride;
    const char *state_name, *second_state_name; /* as in a checkpoint, or NULL */
    /* Shaped [rows], and equal in all shards of those rows; else [rows, columns]. */
    bool state_per_row, second_state_per_row;
} shardplan_local_shard;

/* Empty shards are not counted. Those of a dynamic table have 0 rows here, as its rows have no
 * fixed place. */
size_t shardplan_runtime_shard_count(const shardplan_runtime *runtime);
shardplan_status shardplan_runtime_shard(const shardplan_runtime *runtime, size_t index,
                                         shardplan_local_shard *out);

/* For an int8 or int4 table that is not dynamic: quantizes `count` whole rows of floats in host
 * memory, from row `first` on, into those of this rank's shards that hold them. As after any write
 * to a shard, end with shardplan_runtime_set_step_count(). */
shardplan_status shardplan_runtime_quantize_rows(shardplan_runtime *runtime, size_t table,
                                                 int64_t first, int64_t count, const float *values,
                                                 shardplan_error **error);

/* Over all ranks. A table that is not dynamic holds num_embeddings. */
typedef struct {
    size_t size;
    int64_t held;
    int64_t created, dropped; /* by steps, since the runtime was made */
} shardplan_row_counts;

/* Collective. */
shardplan_status shardplan_runtime_row_counts(shardplan_runtime *runtime, size_t table,
                                              shardplan_row_counts *out, shardplan_error **error);

/* The updates in which a table has taken part, which is Adam's t; -1 if there is no such table. */
int64_t shardplan_runtime_step_count(const shardplan_runtime *runtime, size_t table);
/* For a caller that restores a table by writing its shards. It counts as a load, but of no file, so
 * the next save must be a whole one. Every rank must do the same. */
shardplan_status shardplan_runtime_set_step_count(shardplan_runtime *runtime, size_t table,
                                                  int64_t count, shardplan_error **error);

/* Memory on the runtime's device, for callers without an allocator of their own. It belongs to the
 * caller and does not count against memory_per_rank. A copy has ended when it returns, and follows
 * all work on the default stream. */
shardplan_status shardplan_runtime_alloc(shardplan_runtime *runtime, size_t bytes, void **out,
                                         shardplan_error **error);
void shardplan_runtime_free(shardplan_runtime *runtime, void *memory);
shardplan_status shardplan_runtime_upload(shardplan_runtime *runtime, void *device,
                                          const void *host, size_t bytes, shardplan_error **error);
shardplan_status shardplan_runtime_download(shardplan_runtime *runtime, void *host,
                                            const void *device, size_t bytes,
                                            shardplan_error **error);

typedef enum { SHARDPLAN_INT64 = 0, SHARDPLAN_INT32 = 1 } shardplan_index_type;

/* One feature's bags: by offsets, by lengths, or with neither all of bag_length. Features may share
 * one id array, each with offsets that start anywhere in it. */
typedef struct {
    const void *ids;
    int64_t id_count;     /* entries in `ids`; the bags may use fewer */
    const void *offsets;  /* [bags + 1] */
    const void *lengths;  /* [bags] */
    int64_t bag_length;   /* 0: 1 */
    const float *weights; /* NULL, or one beside each entry of `ids`; sum pooling only */
    shardplan_index_type id_type;
    shardplan_index_type offset_type; /* of offsets or lengths */
    int64_t first_id;                 /* where `ids` starts in the whole batch; only for messages */
    int64_t bags, first_bag;          /* 0 bags without has_bags: both are the batch's */
    bool has_bags;
    /* The feature is left out of this step, by every rank. Its other fields, its output and its
     * gradient are not read. */
    bool absent;
} shardplan_input;

typedef struct {
    size_t size;
    int64_t bags;                    /* on this rank, of each feature; may be 0 */
    const shardplan_input *features; /* in the plan's order */
    size_t count, element_size;
    int64_t first_bag; /* where this rank's bags start in the whole batch; only for messages */
} shardplan_inputs;

/* One feature's output or gradient: [bags, dim], or [ids, dim] for pooling none. With a stride,
 * features lie side by side in one matrix. A frozen table's gradient may be NULL. */
typedef struct {
    void *data;
    int64_t row_stride; /* in elements; 0: dim */
    /* Backward only: NULL, or receives the gradient of the input's weights, indexed as they are. */
    float *weights_grad;
    shardplan_dtype dtype; /* of `data`; the same on every rank */
} shardplan_matrix;

typedef struct {
    size_t size;
    const shardplan_matrix *features; /* in the plan's order */
    size_t count, element_size;
} shardplan_matrices;

/* NULL gives the defaults. */
typedef struct {
    size_t size;
    void *stream;          /* cudaStream_t that the call's work runs on */
    double gradient_scale; /* backward and update: each multiplies the gradients; 0: 1 */
    bool training;         /* route: a backward may follow the forward */
    bool has_gradient_scale;
    bool timing; /* time each stage; on cuda that waits for the device after each */
    /* update: clips the scaled gradients as clip_grad_norm_() does, and fails if their norm is not
     * finite; 0: no clipping */
    double max_grad_norm;
    bool deferred; /* backward: keep the gradients for shardplan_runtime_update() */
    /* route: do not wait for the device. It needs fixed bag lengths, and ids that no table sorts by
     * owner. A step with a bad id then gives zeros and changes no row, on any rank, though it
     * counts as an update. The error comes from shardplan_step_wait(), or from the first route
     * after the device has reached that id. */
    bool no_wait;
} shardplan_call;

/* Collective. */
shardplan_status shardplan_step_create(shardplan_runtime *runtime, shardplan_step **out,
                                       shardplan_error **error);
void shardplan_step_destroy(shardplan_step *step);

/* Checks the ids and sends them to their owners. Collective. The inputs may be reused once its work
 * has run. It waits for the device, as otherwise only a norm and the training of a dynamic table
 * do. */
shardplan_status shardplan_route(shardplan_step *step, const shardplan_inputs *inputs,
                                 const shardplan_call *call, shardplan_error **error);
/* Looks up the routed ids. Collective. */
shardplan_status shardplan_forward(shardplan_step *step, const shardplan_matrices *outputs,
                                   const shardplan_call *call, shardplan_error **error);
/* Once after a training forward. Updates the tables, with any gradients that they have kept; or,
 * with call->deferred, keeps a copy of these too. A weights_grad is refused if an update or a load
 * has changed its table since the forward. Collective. */
shardplan_status shardplan_backward(shardplan_step *step, const shardplan_matrices *gradients,
                                    const shardplan_call *call, shardplan_error **error);

/* Waits for the step's work and for call->stream, and reports a bad id that no_wait has left
 * unreported. Collective. */
shardplan_status shardplan_step_wait(shardplan_step *step, const shardplan_call *call,
                                     shardplan_error **error);

/* Applies all kept gradients, of tables and dense layers, as one step. Without any it does nothing.
 * After a failure they are still kept. Collective. */
shardplan_status shardplan_runtime_update(shardplan_runtime *runtime, const shardplan_call *call,
                                          shardplan_error **error);
/* The 2-norm of all kept gradients, once summed by row. It is the same on every rank, and may be
 * infinite or NaN. Of `call` it reads the stream. Collective. */
shardplan_status shardplan_runtime_gradient_norm(shardplan_runtime *runtime,
                                                 const shardplan_call *call, double *norm,
                                                 shardplan_error **error);
/* Forgets the kept gradients. Every rank must do the same before its next backward or update. */
void shardplan_runtime_drop_gradients(shardplan_runtime *runtime);

/* The rows of a feature's output for the routed batch, or -1 if there is none. */
int64_t shardplan_step_output_rows(const shardplan_step *step, size_t feature);

/* What one stage did on this rank, since the step was last routed. */
typedef struct {
    size_t size;
    const char *name;
    double seconds;              /* 0 without call.timing */
    int64_t sent_bytes;          /* to other ranks */
    int64_t sent_off_host_bytes; /* of those, to other hosts of the plan */
    bool backward;
} shardplan_stage;

size_t shardplan_step_stage_count(const shardplan_step *step);
shardplan_status shardplan_step_stage(const shardplan_step *step, size_t index,
                                      shardplan_stage *out);

#ifdef __cplusplus
}
#endif
#endif
