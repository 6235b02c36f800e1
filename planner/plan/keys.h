/* The vocabulary of a plan file: its keys, the names of its choices, and its limits. A scalar key's
 * row is all that reading it, from JSON or C, writing it, querying it and hashing it need. */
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

/* guard.c: the sp_json_guard that holds a text against these, in one pass that allocates nothing.
 */
const char *sp_passed_limit(const char *text, size_t length, size_t *longest_string);

/* Sets of an enum's values. */
#define SP_BIT(value) (1U << (value))
#define SP_ALL (~0U)

enum { SP_MAX_CHOICES = 8 };

typedef struct {
    const char *name, *alias; /* NULL for an unknown value */
    unsigned keys;            /* the groups of keys that an object of this type takes */
} sp_choice;

/* An enum's values: named here, each its own group of keys, or else by their descriptors. */
typedef struct {
    const char *names[SP_MAX_CHOICES];
    sp_choice (*describe)(int value);
} sp_choices;

extern const sp_choices sp_shardings, sp_ops, sp_id_kinds;

sp_choice sp_choice_of(const sp_choices *choices, int value);
/* The value that a string names, in any letter case and with - for _; or -1. */
int sp_find_choice(const sp_choices *choices, const json_t *name);
/* Whether an optimizer is "none", in any letter case. */
bool sp_is_none(const json_t *value);

typedef struct {
    double min, max;
    const char *words;
    bool or_infinite; /* typed "inf" */
} sp_interval;
extern const sp_interval sp_not_negative;

typedef enum {
    SP_KEY_OTHER,  /* no scalar */
    SP_KEY_SWITCH, /* bool */
    SP_KEY_WHOLE,  /* int or int64_t */
    SP_KEY_CHOICE, /* an enum */
    SP_KEY_REAL,   /* double */
    SP_KEY_NAME,   /* text that is not empty and has no control character */
    SP_KEY_TEXT
} sp_key_type;

/* A member of a struct; none if its size is 0. */
typedef struct {
    size_t offset, size;
} sp_field;

/* When validation reads a scalar. The object's other rules may build on the early ones. */
typedef enum { SP_READ_LATE, SP_READ_EARLY, SP_READ_APART /* by code of its own */ } sp_reading;

/* An object's keys stand in the order in which they are written, and end with a NULL name. */
typedef struct sp_key {
    const char *name;
    sp_key_type type;
    sp_field place;              /* in the plan's own struct */
    sp_field given, has;         /* in the public one; `has` tells a 0 from the default */
    double fallback;             /* the default */
    int64_t min, max;            /* of a whole number */
    const sp_interval *interval; /* of a real */
    const sp_choices *choices;   /* where its value, or each in its list, is a choice */
    const struct sp_key *keys;   /* where its value, or each in its list, is an object */
    unsigned only_for;           /* its group, if only some of the object's types take it */
    sp_reading reading;
    bool required;
    bool may_differ; /* between ranks, and so is not hashed */
} sp_key;

extern const sp_key sp_plan_keys[], sp_topology_keys[], sp_optimizer_keys[], sp_table_keys[],
    sp_id_profile_keys[], sp_init_keys[], sp_sharding_keys[], sp_shard_keys[], sp_dense_keys[],
    sp_layer_keys[], sp_layer_sharding_keys[];

static inline bool sp_takes(const sp_key *key, unsigned groups)
{
    return key->only_for == 0 || (key->only_for & groups);
}

/* Of a switch, a whole number or a choice. No field reads as 0, and takes nothing. */
int64_t sp_get_whole(const void *object, sp_field field);
void sp_set_whole(void *object, sp_field field, int64_t value);
#define SP_FIELD_AT(type, object, field) (*(type *)((char *)(object) + (field).offset))

/* Copies the scalars of a plan's struct to the public one, whose type takes these `groups`. */
void sp_give_scalars(const sp_key *keys, unsigned groups, const void *own, void *given);

/* Reads a whole number, also one written as 1e6 or 4.0. */
bool sp_json_whole(const json_t *value, int64_t *out);

#endif
