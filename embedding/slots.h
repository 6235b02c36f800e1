/* Turns the keys that a dynamic table has received into slots, which its lookups take as ids. */
#ifndef SP_EMBEDDING_SLOTS_H
#define SP_EMBEDDING_SLOTS_H

#include "embedding/lists.h"
#include "runtime/store.h"

/* A step's business with one store. */
typedef struct {
    sp_store *store;
    sp_find *finds; /* one for each list that it receives */
    size_t find_count;
    sp_dedupe new_keys; /* over all those lists */
    bool trains;
    /* As the forward left the store. */
    uint64_t losses;
    uint32_t births;
    int64_t stamp;
} sp_visit;

typedef struct {
    sp_context *step;
    sp_lists *lists;
    sp_visit *visits; /* beside the runtime's stores */
    sp_find *finds, *chosen;
    sp_tally *tallies, *device_tallies;
    sp_dedupe *dedupes;
    bool has_touched; /* and nothing has yet made that last, or undone it */
} sp_slots;

void sp_slots_init(sp_slots *slots, sp_lists *lists, sp_arena *host);
void sp_lay_out_slots(sp_slots *slots);

/* In training it also stamps the rows, and lists and tallies the new keys. One of the next two must
 * then follow, the first once the stores have room. */
void sp_find_slots(sp_slots *slots, shardplan_error **error);
void sp_fill_new_slots(sp_slots *slots);
void sp_undo_finding(sp_slots *slots);

/* Adds a fault if a row has been dropped since the forward. */
void sp_check_slots(sp_slots *slots, shardplan_error **error);
/* For gradients that are kept, even if an update or a drop has come since the forward. */
void sp_spare_slots(sp_slots *slots);

#endif
