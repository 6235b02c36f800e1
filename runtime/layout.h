/* Who holds what, as this rank's steps need to know it. Made once, from the plan's grids. */
#ifndef SP_RUNTIME_LAYOUT_H
#define SP_RUNTIME_LAYOUT_H

#include "planner/plan/route.h"
#include "runtime/runtime.h"

typedef struct {
    int rank;
    /* Of the column band's cells on that rank's host: how many, and which this one is. */
    int neighbours, neighbour_index;
} sp_owner;

/* A cell on this rank. */
typedef struct {
    sp_cell cell;
    uint32_t band, column;
    uint32_t held_band; /* the band's place in held_bands */
    uint32_t padding;   /* its row here, or SP_NONE */
} sp_local_cell;

typedef struct {
    int *ranks;
    int count;
} sp_rank_set;

/* A table's grid without empty bands, and unless dynamic, none longer than SP_MAX_BAND_ROWS. Every
 * cell of a replicated table belongs to this rank. */
typedef struct {
    const sp_table *table;
    bool replicated;
    uint32_t bands, columns;
    int64_t *row_cuts, *column_cuts;
    const int64_t *device_row_cuts; /* where ids may be bucketized */
    sp_owner *owners;               /* [columns][bands] */
    /* Who needs a band's ids, and in entry [bands], who needs those of any band. */
    sp_rank_set *receivers;

    sp_local_cell *cells; /* column by column */
    uint32_t cell_count;
    uint32_t *held_bands; /* those with a cell here, rising */
    uint32_t held_band_count;
    struct sp_store *stores; /* of a dynamic table: one for each of those */

    int first_asker, askers;   /* the ranks whose bags it pools */
    int first_sender, senders; /* the ranks whose ids it receives: perhaps all, for a copy too */
    size_t first_lookup;       /* lookups are [cell][feature][asker] */
} sp_table_layout;

typedef struct {
    const sp_table_layout *table;
    bool bucketized, distinct;
    /* What its owners see. On the distinct route that is a further job, behind the features' own,
     * which asks for single rows. */
    size_t job;
    shardplan_pooling pooling;
    uint32_t lists;        /* that this rank writes: one per band, or one */
    uint32_t first_list;   /* among all features' */
    uint32_t inboxes;      /* lists that each sender gives this rank */
    size_t first_received; /* received lists are [inbox][sender] */
} sp_feature_layout;

typedef struct sp_layout {
    sp_table_layout *tables;
    sp_feature_layout *features;
    size_t jobs, lists, received_lists, lookups; /* totals */
    bool renorms, trains;    /* some table does; being frozen counts as training */
    bool has_stores, admits; /* some table is dynamic; and trains */
    bool narrows;            /* some table's messages need less room than fp32 both ways */
    sp_buffer device_cuts;
    void *memory;
    int64_t charged_bytes;
} sp_layout;

shardplan_status sp_layout_create(shardplan_runtime *runtime, sp_layout **out,
                                  shardplan_error **error);
void sp_layout_destroy(shardplan_runtime *runtime, sp_layout *layout);

static inline const sp_owner *sp_owner_of(const sp_table_layout *table, uint32_t band,
                                          uint32_t column)
{
    return &table->owners[(size_t)column * table->bands + band];
}

static inline uint32_t sp_band_with(const sp_table_layout *table, int64_t row)
{
    uint32_t low = 0;
    for (uint32_t span = table->bands; span > 1; span -= span / 2)
        low += table->row_cuts[low + span / 2] <= row ? span / 2 : 0;
    return low;
}

/* One of the ranks that hold a band, alike on all. */
static inline int sp_speaker_of(const sp_table_layout *table, uint32_t band)
{
    return table->replicated ? 0 : sp_owner_of(table, band, 0)->rank;
}

static inline uint32_t sp_column_width(const sp_table_layout *table, uint32_t column)
{
    return (uint32_t)(table->column_cuts[column + 1] - table->column_cuts[column]);
}

static inline size_t sp_lookups_per_cell(const sp_table_layout *table)
{
    return table->table->feature_count * (size_t)table->askers;
}

static inline const sp_rank_set *sp_list_receivers(const sp_feature_layout *feature, uint32_t list)
{
    return &feature->table->receivers[feature->bucketized ? list : feature->table->bands];
}

/* Whether the rank's list of a feature is for itself alone. */
static inline bool sp_is_own_list(const sp_feature_layout *feature, int rank)
{
    const sp_rank_set *receivers = sp_list_receivers(feature, 0);
    return !feature->bucketized && !sp_is_dynamic(feature->table->table) && receivers->count == 1 &&
           receivers->ranks[0] == rank;
}

/* A mean over uncut rows is divided where it is pooled, so that it travels as the caller has it. */
static inline bool sp_owners_scale(const sp_feature_layout *feature)
{
    return feature->pooling == SHARDPLAN_POOL_MEAN && feature->table->bands == 1;
}

static inline bool sp_table_trains(const sp_table *table)
{
    return table->optimizer.type != SHARDPLAN_NO_OPTIMIZER;
}

#endif
