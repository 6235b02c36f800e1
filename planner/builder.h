/* A builder is a plan file in memory: the C calls edit the document that JSON would have given. */
#ifndef SP_PLANNER_BUILDER_H
#define SP_PLANNER_BUILDER_H

#include "base/error.h"
#include "planner/json/edit.h"

struct shardplan_builder {
    json_t *document;
    char *source;          /* the file's name, or NULL */
    size_t folder_length;  /* as in a plan */
    json_t *table_indexes; /* by name, of the first `indexed` tables */
    size_t indexed;
    shardplan_error *faults; /* of the calls that failed */
    shardplan_plan *previous;
    bool out_of_memory, allow_overflow;
};

/* The status of a call that edited the document, and ran out of memory unless `ok`. */
static inline shardplan_status sp_builder_status(shardplan_builder *builder, bool ok)
{
    builder->out_of_memory |= !ok;
    return ok ? SHARDPLAN_OK : SHARDPLAN_OUT_OF_MEMORY;
}

/* Takes over `document`, which is NULL when out of memory. */
shardplan_status sp_builder_of(json_t *document, const char *source, size_t folder_length,
                               shardplan_builder **out, shardplan_error **error);

/* Replaces a table's, keeping the description. False when out of memory. */
bool sp_set_id_profile(json_t *table, const shardplan_id_profile *profile);

#endif
