/* Plans: built from C or read from JSON, then queried and written back. Needs neither MPI nor a
 * GPU. Fields mean what the keys of the same name mean in a plan file. */
#ifndef SHARDPLAN_PLAN_H
#define SHARDPLAN_PLAN_H

#include <shardplan/error.h>
#include <shardplan/types.h>

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A plan in the making. It copies all that it is given. */
typedef struct shardplan_builder shardplan_builder;
/* A valid plan with every table placed. It never changes. */
typedef struct shardplan_plan shardplan_plan;

typedef enum {
    SHARDPLAN_AUTO = 0,
    SHARDPLAN_DATA_PARALLEL = 1,
    SHARDPLAN_TABLE_WISE = 2,
    SHARDPLAN_ROW_WISE = 3,
    SHARDPLAN_COLUMN_WISE = 4,
    SHARDPLAN_TABLE_ROW_WISE = 5,
    SHARDPLAN_TABLE_COLUMN_WISE = 6,
    SHARDPLAN_GRID = 7
} shardplan_sharding;

typedef struct {
    size_t size;
    int world_size;
    int local_size; /* 0: world_size */
    shardplan_device device;
    bool has_device;
    const int64_t *memory_per_rank; /* bytes; NULL: no limit */
    size_t memory_count;            /* 1: the same for every rank; else world_size */
    const char *hardware;           /* a built-in profile's name, or a profile file */
} shardplan_topology;

typedef struct {
    size_t size;
    shardplan_optimizer_type type;
    bool has_learning_rate, has_eps, has_beta1, has_beta2;
    double learning_rate, eps, beta1, beta2;
    double weight_decay, initial_accumulator_value;
    bool decoupled_weight_decay, stochastic_rounding;
} shardplan_optimizer;

typedef struct {
    size_t size;
    double zipf; /* counts where there are no groups */
    int64_t distinct_ids;
    size_t group_count;
    const int64_t *groups; /* four numbers for each: its first row, rows, ids and draws */
} shardplan_id_profile;

typedef struct {
    size_t size;
    const char *name;
    int64_t num_embeddings, embedding_dim;
    shardplan_dtype dtype;
    shardplan_pooling pooling;
    size_t feature_count; /* 0: one feature, named as the table */
    const char *const *feature_names;
    double pooling_factor;         /* of every feature */
    const double *pooling_factors; /* or one per feature */
    int64_t padding_idx;
    double max_norm;
    double norm_type; /* INFINITY for "inf" */
    double init_min, init_max;
    const shardplan_optimizer *optimizer; /* NULL: the plan's */
    const char *description;
    bool has_pooling_factor, has_padding_idx, has_init;
    char padding[5]; /* never read */
    bool weighted;
    bool frozen;            /* "optimizer": "none", in place of `optimizer` */
    const char *weight_key; /* its tensor in weight files; NULL: found by the table's name */
    const shardplan_id_profile *id_profile; /* NULL: uniform ids */
    int64_t expire_after;                   /* 0: never */
    shardplan_id_kind ids;
} shardplan_table;

typedef enum {
    SHARDPLAN_LINEAR = 0,
    SHARDPLAN_RELU = 1,
    SHARDPLAN_LAYER_NORM = 2,
    SHARDPLAN_SOFTMAX = 3,
    SHARDPLAN_LOG_SOFTMAX = 4
} shardplan_op;

typedef struct {
    size_t size;
    const char *name;
    shardplan_op op;
    shardplan_sharding sharding; /* linear: column-wise, row-wise or data-parallel (the default) */
    int64_t out_features;        /* linear */
    double eps;                  /* layer norm */
    const char *description;
    bool no_bias, has_eps;
} shardplan_layer;

/* Building. Calls that add to a builder fail only for lack of memory, an unreadable or
 * contradictory struct or an unknown table, and the builder remembers that: it is enough to check
 * shardplan_construct_plan(), which reports every fault at once. */

shardplan_status shardplan_builder_create(shardplan_builder **out, shardplan_error **error);
/* Starts from a plan, with each table pinned where the plan has it. */
shardplan_status shardplan_builder_from_plan(const shardplan_plan *plan, shardplan_builder **out,
                                             shardplan_error **error);
/* Start from a plan file or its text. These fail where there is no JSON plan to read; faults in its
 * values wait for shardplan_construct_plan(). A `path` of "-" is standard input. `source` names the
 * text in messages. A profile's path starts from the file's folder, or without a file from the
 * working one. */
shardplan_status shardplan_builder_from_file(const char *path, shardplan_builder **out,
                                             shardplan_error **error);
shardplan_status shardplan_builder_from_json(const char *text, size_t length, const char *source,
                                             shardplan_builder **out, shardplan_error **error);
void shardplan_builder_destroy(shardplan_builder *builder);

/* Fields left at zero keep the builder's present value. */
shardplan_status shardplan_builder_set_topology(shardplan_builder *builder,
                                                const shardplan_topology *topology);
shardplan_status shardplan_builder_set_batch_size(shardplan_builder *builder, int64_t batch_size);
shardplan_status shardplan_builder_set_accumulate(shardplan_builder *builder, int64_t accumulate);
/* NULL: lookups only. */
shardplan_status shardplan_builder_set_optimizer(shardplan_builder *builder,
                                                 const shardplan_optimizer *optimizer);
shardplan_status shardplan_builder_add_table(shardplan_builder *builder,
                                             const shardplan_table *table);
/* A mesh of 0 x 0 is the default, world_size x 1. */
shardplan_status shardplan_builder_set_dense(shardplan_builder *builder, int64_t in_features,
                                             int mesh_data, int mesh_model);
shardplan_status shardplan_builder_add_layer(shardplan_builder *builder,
                                             const shardplan_layer *layer);
/* Shrinks every table to at most max_rows rows, with its row sizes, id profile and padding row, so
 * that a large plan can be tried on a small machine. To keep the full plan's placement, call it on
 * a builder from that plan. */
shardplan_status shardplan_builder_limit_rows(shardplan_builder *builder, int64_t max_rows);
/* Where a raw id falls in a hashed or dynamic table. Row cuts and id profiles go by these. */
int64_t shardplan_slot(int64_t id, int64_t num_embeddings);
/* The row of a table so shrunk that stands for `row` of its `rows`. */
int64_t shardplan_limited_row(int64_t row, int64_t rows, int64_t max_rows);
/* Makes every table auto and drops its shards, so that a resolved plan suits another world_size;
 * set that first. A local_size or mesh that does not fit it takes its default, and a list of equal
 * memory limits becomes one. */
shardplan_status shardplan_builder_unpin(shardplan_builder *builder);
/* Has the auto tables placed so as to move few bytes from `previous`, at a predicted time near a
 * fresh plan's. Tables are matched by name. NULL plans afresh. */
shardplan_status shardplan_builder_set_previous(shardplan_builder *builder,
                                                const shardplan_plan *previous);
/* Lets a plan past memory_per_rank be constructed, to be explained. It still cannot run. */
shardplan_status shardplan_builder_allow_overflow(shardplan_builder *builder);

/* Directives. Each replaces the named table's. `ranks` and `sizes` have `count` entries, or are
 * NULL; with both NULL, the table is chunked over every rank. */
shardplan_status shardplan_data_parallel(shardplan_builder *builder, const char *table);
shardplan_status shardplan_table_wise(shardplan_builder *builder, const char *table, int rank);
shardplan_status shardplan_row_wise(shardplan_builder *builder, const char *table, size_t count,
                                    const int *ranks, const int64_t *sizes);
shardplan_status shardplan_column_wise(shardplan_builder *builder, const char *table, size_t count,
                                       const int *ranks, const int64_t *sizes);
shardplan_status shardplan_table_row_wise(shardplan_builder *builder, const char *table,
                                          int host_index);
shardplan_status shardplan_table_column_wise(shardplan_builder *builder, const char *table,
                                             int host_index);
shardplan_status shardplan_grid(shardplan_builder *builder, const char *table, size_t count,
                                const int *host_indexes);
/* With count 0, every type is allowed. */
shardplan_status shardplan_auto(shardplan_builder *builder, const char *table, size_t count,
                                const shardplan_sharding *allow);

/* Validates, places the auto tables and checks memory. The builder stays usable. Release *out with
 * shardplan_plan_destroy(); on failure it is NULL. */
shardplan_status shardplan_construct_plan(const shardplan_builder *builder, shardplan_plan **out,
                                          shardplan_error **error);
/* shardplan_builder_from_file(), then shardplan_construct_plan(). */
shardplan_status shardplan_plan_load(const char *path, shardplan_plan **out,
                                     shardplan_error **error);
/* Takes no time or memory to speak of. The two may be destroyed in any order, on any threads. */
shardplan_status shardplan_plan_copy(const shardplan_plan *plan, shardplan_plan **out,
                                     shardplan_error **error);
void shardplan_plan_destroy(shardplan_plan *plan);
/* For a plan without memory_per_rank: SHARDPLAN_DOES_NOT_FIT, with a fault for each of the first
 * few, if ranks pass the memory of the hardware profile's card. The plan is valid all the same. It
 * reads the profile's file. */
shardplan_status shardplan_plan_check_card(const shardplan_plan *plan, shardplan_error **error);

/* The plan file, with an explicit directive on every table. Release *text with
 * shardplan_text_destroy(). */
shardplan_status shardplan_plan_to_json(const shardplan_plan *plan, bool with_shards, char **text,
                                        shardplan_error **error);
/* The same, into a file that appears whole or not at all. In another folder than the plan came
 * from, a profile's path is made absolute. */
shardplan_status shardplan_plan_save(const shardplan_plan *plan, bool with_shards, const char *path,
                                     shardplan_error **error);

/* Queries. Set out->size first. Defaults come back filled in, and pointers live as long as the
 * plan. An index past the end gives SHARDPLAN_INVALID. */

typedef struct {
    size_t size;
    const char *name; /* <feature>@<table> if several tables have the feature */
    size_t table;
    double pooling_factor;
    const char *plain_name; /* as feature_names has it */
} shardplan_feature;

typedef struct {
    size_t size;
    size_t table;
    int64_t row_offset, column_offset, rows, columns;
    int rank;
} shardplan_shard;

/* What a rank holds, with its buffers at batch_size. */
typedef struct {
    size_t size;
    int64_t weight_bytes, state_bytes, buffer_bytes, total_bytes;
    int64_t limit_bytes; /* 0: none */
} shardplan_memory;

shardplan_status shardplan_plan_topology(const shardplan_plan *plan, shardplan_topology *out);
int64_t shardplan_plan_batch_size(const shardplan_plan *plan);
int64_t shardplan_plan_accumulate(const shardplan_plan *plan);
shardplan_status shardplan_plan_optimizer(const shardplan_plan *plan, shardplan_optimizer *out);

size_t shardplan_plan_table_count(const shardplan_plan *plan);
/* The table's index, or -1. */
int64_t shardplan_plan_find_table(const shardplan_plan *plan, const char *name);
/* out->optimizer is the one in force for the table, or NULL if it has none.
 * out->feature_names are the plain names. */
shardplan_status shardplan_plan_table(const shardplan_plan *plan, size_t table,
                                      shardplan_table *out);
shardplan_sharding shardplan_plan_sharding(const shardplan_plan *plan, size_t table);

/* Features count table by table. The runtime takes inputs and gives outputs in this order. */
size_t shardplan_plan_feature_count(const shardplan_plan *plan);
shardplan_status shardplan_plan_feature(const shardplan_plan *plan, size_t feature,
                                        shardplan_feature *out);

size_t shardplan_plan_shard_count(const shardplan_plan *plan, size_t table);
shardplan_status shardplan_plan_shard(const shardplan_plan *plan, size_t table, size_t index,
                                      shardplan_shard *out);
/* Writes up to `capacity` of the rank's shards, and returns how many it has. */
size_t shardplan_plan_rank_shards(const shardplan_plan *plan, int rank, shardplan_shard *shards,
                                  size_t capacity, size_t element_size);
shardplan_status shardplan_plan_rank_memory(const shardplan_plan *plan, int rank,
                                            shardplan_memory *out);

/* 0 without dense layers. */
size_t shardplan_plan_layer_count(const shardplan_plan *plan);
/* out->out_features is the width that leaves the layer, whatever its op. */
shardplan_status shardplan_plan_layer(const shardplan_plan *plan, size_t layer,
                                      shardplan_layer *out);
/* Any output may be NULL. SHARDPLAN_INVALID without dense layers. */
shardplan_status shardplan_plan_dense(const shardplan_plan *plan, int64_t *in_features,
                                      int *mesh_data, int *mesh_model);

/* Names as a plan file spells them; NULL for an unknown value. */
const char *shardplan_device_name(shardplan_device device);
const char *shardplan_dtype_name(shardplan_dtype dtype);
const char *shardplan_id_kind_name(shardplan_id_kind kind);
const char *shardplan_pooling_name(shardplan_pooling pooling);
const char *shardplan_optimizer_name(shardplan_optimizer_type type);
const char *shardplan_sharding_name(shardplan_sharding type);
const char *shardplan_op_name(shardplan_op op);

/* Reads a byte count as a plan file writes it: "80GiB", "1.5 GB" or "4096". */
shardplan_status shardplan_parse_bytes(const char *text, int64_t *bytes, shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
