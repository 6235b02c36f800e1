/* Values of a plan's document that know their path, so that a fault can name it.
 *
 * Each sp_read_* adds a fault and returns false unless the value is there and allowed, and changes
 * *out only then. So an optional key reads as `if (node.value) sp_read_...(&node, ..., &field)`. */
#ifndef SP_PLANNER_VALIDATE_NODE_H
#define SP_PLANNER_VALIDATE_NODE_H

#include "base/error.h"
#include "planner/plan/keys.h"

typedef struct {
    const char *source; /* or NULL */
    shardplan_error **error;
    size_t count;
    bool out_of_memory;
} sp_faults;

typedef struct sp_node {
    json_t *value;                /* NULL for a member that is absent or null */
    const struct sp_node *parent; /* which must outlive it; NULL for the document */
    const char *key;              /* or NULL, and then `index` counts */
    size_t index;
    sp_faults *faults;
} sp_node;

sp_node sp_member(const sp_node *object, const char *key);
sp_node sp_element(const sp_node *list, size_t index);

/* Adds `<source>: table "<name>": <path> <words>`. */
void sp_fault_at(const sp_node *node, const char *format, ...) SP_PRINTF(2, 3);
/* The same, with `is <value>; allowed: ` before the words. */
void sp_refuse(const sp_node *node, const char *format, ...) SP_PRINTF(2, 3);
/* Records a lack of memory unless `ok`, which it returns. */
bool sp_allocated(sp_faults *faults, bool ok);
/* Owns up to the faults that were too many to list, and gives the status of them all. */
shardplan_status sp_finish_faults(sp_faults *faults);

/* Also refuses each unknown key, though the object can then still be read. */
bool sp_read_object(const sp_node *node, const sp_key *keys);
/* Reads the choice that says what type of object this is, and refuses the keys of other types. */
bool sp_read_type(const sp_node *object, const sp_key *keys, unsigned allowed, int *out);
/* The length of a list of `entries`, which may not be empty; 0 after a fault. */
size_t sp_read_list(const sp_node *node, const char *entries);

bool sp_read_choice(const sp_node *node, const sp_choices *choices, unsigned allowed, int *out);
bool sp_read_whole(const sp_node *node, int64_t min, int64_t max, int64_t *out);
bool sp_read_real(const sp_node *node, const sp_interval *allowed, double *out);

/* Text that is not empty and has no control character. It lives as long as the document. */
bool sp_read_name(const sp_node *node, const char **out);

/* Fills the struct at `out` with an object's scalars that are read at this `time`, and that its
 * type takes, by its `groups`. One that is absent or has a fault gets its default. */
bool sp_read_scalars(const sp_node *object, const sp_key *keys, sp_reading time, unsigned groups,
                     void *out);

#endif
