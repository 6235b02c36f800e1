/* Building JSON, and writing it for files and messages. A function that takes a value without const
 * takes it over, also on failure, and fails if it is NULL for lack of memory. */
#ifndef SP_BASE_JSON_WRITE_H
#define SP_BASE_JSON_WRITE_H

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

/* The most bytes of a string that a message shows. */
enum { SP_SHOWN_BYTES = 256 };

/* In quotes, with every control character escaped, and cut with "..." after `limit` bytes. */
void sp_put_quoted(sp_text *out, const char *string, size_t length, size_t limit);

/* A value that is neither an object nor a list. A number takes the fewest digits that read back. */
void sp_put_scalar(sp_text *out, const json_t *value, size_t limit);

/* With a point, whatever the locale. */
typedef struct {
    char text[64];
} sp_figure;
sp_figure sp_format_decimal(double value, int decimals);

/* As jansson writes it with these flags. */
void sp_put_json(sp_text *out, json_t *object, size_t flags);

/* With a line for each member and for each entry of a member's list, and reals to six decimals,
 * which jansson's flags cannot ask for. */
void sp_put_json_lines(sp_text *out, json_t *object);

#endif
