/* Both take over a valid document with the plan's tables, which is NULL when out of memory. A table
 * that lists its shards there gets the plan's. */
#ifndef SP_PLANNER_JSON_WRITE_H
#define SP_PLANNER_JSON_WRITE_H

#include "planner/plan/plan.h"

#include <jansson.h>

shardplan_status sp_document_to_text(const shardplan_plan *plan, json_t *document, bool with_shards,
                                     char **text, shardplan_error **error);
shardplan_status sp_save_document(const shardplan_plan *plan, json_t *document, bool with_shards,
                                  const char *path, shardplan_error **error);

#endif
