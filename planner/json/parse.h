/* From the bytes of a plan or a profile to a JSON object, whose values are not yet checked. */
#ifndef SP_PLANNER_JSON_PARSE_H
#define SP_PLANNER_JSON_PARSE_H

#include "base/error.h"

#include <jansson.h>

/* Release *document with json_decref(). `source` names the text in messages. */
shardplan_status sp_parse_object(const char *text, size_t length, const char *source,
                                 json_t **document, shardplan_error **error);
/* The same from a file, or from standard input for "-". */
shardplan_status sp_parse_object_file(const char *path, json_t **document, shardplan_error **error);
/* What messages call that file. */
const char *sp_source_name(const char *path);

#endif
