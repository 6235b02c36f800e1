/* The vocabulary of a plan file: its keys, the names of its choices, and its limits. */
#ifndef SP_PLANNER_PLAN_KEYS_H
#define SP_PLANNER_PLAN_KEYS_H

#include "base/common.h"

#include <jansson.h>

enum {
    SP_PLAN_VERSION = 1,
    SP_MAX_TABLES = 100000,
    SP_MAX_RANKS = 65536,
    SP_MAX_SHARDS = 1 << 24,
    SP_MAX_COLUMNS = 1 << 20,
};
#define SP_MAX_ROWS (INT64_C(1) << 48)

/* Sets of an enum's values. */
#define SP_BIT(value) (1U << (value))
#define SP_ALL (~0U)

enum { SP_MAX_CHOICES = 8 };

/* The names of an enum's values, by value. */
typedef struct {
    const char *names[SP_MAX_CHOICES], *aliases[SP_MAX_CHOICES];
} sp_choices;

extern const sp_choices sp_devices, sp_dtypes, sp_poolings, sp_optimizers, sp_shardings, sp_ops;

/* NULL for an unknown value. */
const char *sp_choice_name(const sp_choices *choices, int value);
/* The value that a string names, in any letter case and with - for _; or -1. */
int sp_find_choice(const sp_choices *choices, const json_t *name);

/* An object's keys stand in the order in which they are written, and end with a NULL name. */
typedef struct sp_key {
    const char *name;
    const sp_choices *choices; /* where its value, or each in its list, is a choice */
    const struct sp_key *keys; /* where its value, or each in its list, is an object */
    unsigned only_for;         /* the object's types that take it; 0: all */
} sp_key;

extern const sp_key sp_plan_keys[], sp_topology_keys[], sp_optimizer_keys[], sp_table_keys[],
    sp_init_keys[], sp_sharding_keys[], sp_shard_keys[], sp_dense_keys[], sp_layer_keys[],
    sp_layer_sharding_keys[];

/* Reads a whole number, also one written as 1e6 or 4.0. */
bool sp_json_whole(const json_t *value, int64_t *out);

#endif
