/* From the bytes of a file, as an editor saved it, to a JSON object, whose values are not yet
 * checked. */
#ifndef SP_BASE_JSON_PARSE_H
#define SP_BASE_JSON_PARSE_H

#include "base/error.h"

#include <jansson.h>

/* A document takes up to a hundred times the memory of its text, so a guard measures the text
 * first. It gives the limit that is passed, in words, or NULL. */
typedef const char *sp_json_guard(const char *text, size_t length, size_t *longest_string);

/* Release *document with json_decref(). `source` names the text in messages. */
shardplan_status sp_parse_object(const char *text, size_t length, const char *source,
                                 sp_json_guard *guard, json_t **document, shardplan_error **error);
/* The same from a file, or from standard input for "-". */
shardplan_status sp_parse_object_file(const char *path, sp_json_guard *guard, json_t **document,
                                      shardplan_error **error);
/* What messages call that file. */
const char *sp_source_name(const char *path);

/* For guards: gives the byte past the string that opens at `quote`, or `end`. */
static inline const char *sp_skip_json_string(const char *quote, const char *end)
{
    const char *c = quote + 1;
    while (c < end && *c != '"')
        c += *c == '\\' && c + 1 < end ? 2 : 1;
    return c + (c < end);
}

/* json_loadb(), made safe against a failed allocation; it then gives NULL with errno at ENOMEM.
 * `longest_token` is in bytes of the text. Of a fault's place, only `position` holds. */
json_t *sp_load_json(const char *text, size_t length, size_t longest_token, size_t flags,
                     json_error_t *fault);

#endif
