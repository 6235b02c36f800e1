/* Partial bags, from the cells that pool them to the ranks that asked. Their gradients return
 * through the same memory. A route makes room for fp32, and each call then packs its segments in
 * the narrowest type that changes no bit. */
#ifndef SP_EMBEDDING_POOLING_H
#define SP_EMBEDDING_POOLING_H

#include "embedding/lists.h"
#include "embedding/outputs.h"

/* Whole bags and their parts, for combine and spread. */
typedef struct {
    sp_merge *jobs;
    sp_bag_matrix *parts;
    size_t count, part_count;
} sp_merges;

typedef enum {
    SP_WIDEST,
    SP_BAGS,
    SP_GRADIENTS,           /* of frozen tables only in lists with weights, and after all others */
    SP_GRADIENTS_THAT_TRAIN /* the start of the same */
} sp_cargo;

typedef struct {
    sp_context *step;
    const sp_lists *lists;
    sp_outputs *outputs;
    sp_lookup *lookups;         /* [layout->lookups] */
    sp_merges relays, combines; /* within a host, and on the asker */
    sp_all_to_all relayed_bags, bags;
    sp_cargo cargo;   /* that the segments are packed for */
    sp_arena winners; /* where they start in the scratch */
    int *neighbours;  /* scratch: the ranks of a column band's cells on this host */
} sp_pooling;

void sp_pooling_init(sp_pooling *pooling, const sp_lists *lists, sp_outputs *outputs,
                     sp_arena *host);
void sp_lay_out_pooling(sp_pooling *pooling);
/* The ranks agree between these two, and between the next two. */
void sp_pool_bags(sp_pooling *pooling);
shardplan_status sp_deliver_bags(sp_pooling *pooling, shardplan_error **error);
void sp_spread_gradients(sp_pooling *pooling);
/* Afterwards each lookup's matrix holds its gradients. */
shardplan_status sp_return_gradients(sp_pooling *pooling, bool of_frozen_tables,
                                     shardplan_error **error);

/* A cell's lookups of a feature, one per asker. */
static inline sp_lookup *sp_cell_lookups(const sp_pooling *pooling, const sp_table_layout *table,
                                         const sp_local_cell *cell, size_t feature)
{
    const size_t row = (size_t)(cell - table->cells) * table->table->feature_count +
                       (feature - table->table->first_feature);
    return &pooling->lookups[table->first_lookup + row * (size_t)table->askers];
}

#endif
