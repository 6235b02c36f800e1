/* The inside of a plan. In a constructed one every value is valid and every default filled in. */
#ifndef SP_PLANNER_PLAN_PLAN_H
#define SP_PLANNER_PLAN_PLAN_H

#include "base/row_format.h"
#include "base/text.h"
#include "planner/plan/id_profile.h"
#include "planner/plan/optimizer.h"
#include "sharders/sharders.h"

#include <shardplan/plan.h>

typedef struct {
    const char *name, *description;
    const char *weight_key; /* or NULL */
    int64_t rows, columns;
    shardplan_dtype dtype;
    shardplan_pooling pooling;
    size_t first_feature, feature_count; /* in the plan's features */
    shardplan_id_kind ids;
    int64_t expire_after; /* 0: never */
    bool has_padding;
    int64_t padding_id; /* a row, from 0; or a raw id */
    double max_norm;    /* 0: none */
    double norm_type;   /* may be INFINITY */
    double init_min, init_max;
    shardplan_optimizer optimizer; /* the one in force */
    bool frozen;                   /* it has none, whatever the plan's is */
    bool weighted;                 /* estimates count a weight with each id */
    sp_id_profile *id_profile;     /* NULL: uniform ids */
    sp_directive directive;        /* auto only until the search has run */
    bool was_auto;                 /* the search chose it, within directive.allow */
    sp_grid grid;
} sp_table;

typedef struct {
    const char *name; /* NULL where the layer has none */
    const char *description;
    shardplan_op op;
    shardplan_sharding sharding; /* data-parallel, column-wise or row-wise */
    int64_t in_features, out_features;
    bool bias;
    double eps;
} sp_layer;

typedef struct {
    int mesh_data, mesh_model;
    int64_t in_features;
    size_t layer_count; /* 0: the plan has no dense part */
    sp_layer *layers;
} sp_dense;

struct shardplan_plan {
    char *source;         /* the file's name, for messages; NULL if built from C */
    size_t folder_length; /* of the start of `source` that is the file's folder, with its slash */
    int world_size, local_size;
    bool has_local_size; /* else it follows world_size */
    shardplan_device device;
    int64_t *memory_limits; /* [world_size], or NULL for no limit */
    const char *hardware;   /* a built-in profile, or a file from that folder; or NULL */
    int64_t batch_size;
    int64_t accumulate; /* backwards that estimates keep before an update */
    shardplan_optimizer optimizer;

    size_t table_count;
    sp_table *tables;

    size_t feature_count;
    const char **feature_names; /* unique: <feature>@<table> where tables share a feature */
    const char **plain_names;   /* as the tables list them */
    size_t *feature_tables;
    double *pooling_factors;
    double *distinct_parts; /* of the ids in a rank's batch, by the table's id profile; else 1 */

    sp_dense dense;

    struct sp_memory *memory; /* [world_size], once every table is placed */
    char *refusal; /* why the search found no room, in a plan that may overflow; or NULL */
    struct json_t *document;     /* the resolved plan file, which owns every name and description */
    struct json_t *given;        /* the same before its auto tables were placed */
    struct json_t *names;        /* of tables and layers: a table's index, or -1 - a layer's */
    struct json_t *joined_names; /* owns the features' names that have an added @<table> */
    size_t references;           /* shardplan_plan_copy() shares the plan, so never change a copy */
};

static inline bool sp_op_has_weights(shardplan_op op)
{
    return op == SHARDPLAN_LINEAR || op == SHARDPLAN_LAYER_NORM;
}

static inline bool sp_is_dynamic(const sp_table *table)
{
    return table->ids == SHARDPLAN_IDS_DYNAMIC;
}

static inline bool sp_can_change(const sp_table *table)
{
    return table->optimizer.type != SHARDPLAN_NO_OPTIMIZER || table->max_norm > 0;
}

/* -1 for none, as with raw ids. */
static inline int64_t sp_padding_row(const sp_table *table)
{
    return table->has_padding && table->ids == SHARDPLAN_IDS_ROWS ? table->padding_id : -1;
}

/* Whether each copy of a replicated table needs every rank's ids, to stay equal. */
static inline bool sp_copies_hear_all(const sp_table *table)
{
    return table->max_norm > 0 || sp_is_dynamic(table);
}

/* Whether the cells of a row band must exchange a number per row. */
static inline bool sp_needs_whole_rows(const sp_table *table)
{
    return table->max_norm > 0 || sp_optimizer_kinds[table->optimizer.type].needs_whole_rows;
}

static inline bool sp_allows(const sp_table *table, shardplan_sharding type)
{
    return table->directive.allow == 0 || table->directive.allow & 1U << type;
}

/* In quotes, as messages show it. */
void sp_put_table_name(sp_text *out, const sp_table *table);

/* Covers all that ranks must agree on to run together, and so no description or file name. */
uint64_t sp_plan_hash(const shardplan_plan *plan);

#endif
