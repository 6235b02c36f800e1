#ifndef SP_BASE_JSON_LOAD_H
#define SP_BASE_JSON_LOAD_H

#include "base/common.h"

#include <jansson.h>

/* json_loadb(), made safe against a failed allocation; it then gives NULL with errno at ENOMEM.
 * `longest_token` is in bytes of the text. Of a fault's place, only `position` holds. */
json_t *sp_load_json(const char *text, size_t length, size_t longest_token, size_t flags,
                     json_error_t *fault);

#endif
