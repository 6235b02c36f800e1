/* Building JSON, and writing it. Every function takes over its last JSON value, also on failure,
 * and fails where a value is NULL for lack of memory. */
#ifndef SP_BASE_JSON_DUMP_H
#define SP_BASE_JSON_DUMP_H

#include "base/text.h"

#include <jansson.h>

static inline bool sp_set(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new_nocheck(object, key, value) == 0;
}

static inline bool sp_append(json_t *list, json_t *value)
{
    return json_array_append_new(list, value) == 0;
}

/* Gives `value` if `complete`, and else releases it. */
static inline json_t *sp_keep_if(bool complete, json_t *value)
{
    if (complete)
        return value;
    json_decref(value);
    return NULL;
}

/* As jansson writes it with these flags. */
void sp_put_json(sp_text *out, json_t *object, size_t flags);

/* With a line for each member and for each entry of a member's list, and reals to six decimals,
 * which jansson's flags cannot ask for. */
void sp_put_json_lines(sp_text *out, json_t *object);

#endif
