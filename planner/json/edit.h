/* Changing a plan's document. Builders and plans share its parts, so a part is copied when it is
 * first changed. Out of memory gives NULL or false, and every function takes such a NULL in turn.
 */
#ifndef SP_PLANNER_JSON_EDIT_H
#define SP_PLANNER_JSON_EDIT_H

#include "base/json/write.h"
#include "planner/plan/keys.h"
#include "sharders/sharders.h"

/* Each gives an object or list that may be changed, from a parent that these gave. A member that is
 * absent or null becomes what `make` gives. */
json_t *sp_edit_root(json_t **document);
json_t *sp_edit_member(json_t *object, const char *key, json_t *(*make)(void));
json_t *sp_edit_table(json_t **document, size_t table);

/* A choice's name, or else its number, for validation to refuse. */
json_t *sp_choice_json(const sp_choices *choices, int value);

/* A list of whichever array is given. */
json_t *sp_numbers_json(const int *narrow, const int64_t *wide, size_t count);

/* The key under which a directive names its ranks or hosts, or NULL if it names none. */
const char *sp_places_key(shardplan_sharding type);
/* Whether that key holds one number rather than a list. */
bool sp_has_one_place(shardplan_sharding type);

/* Replaces a table's directive, keeping the description, and drops the table's list of shards. */
bool sp_set_directive(json_t *table, const sp_directive *directive);

#endif
