/* Where the profile file that a plan names lies. */
#ifndef SP_PLANNER_PROFILE_PATH_H
#define SP_PLANNER_PROFILE_PATH_H

#include "base/error.h"
#include "base/text.h"
#include "planner/plan.h"

bool sp_names_a_profile_file(const shardplan_plan *plan);
/* Appends its path from the working folder. */
void sp_put_profile_path(sp_text *out, const shardplan_plan *plan);

/* The plan's document as it must stand in a file at `path`, to name the same profile from there.
 * Release *document with json_decref(), whatever the outcome. */
shardplan_status sp_document_at(const shardplan_plan *plan, const char *path,
                                struct json_t **document, shardplan_error **error);

#endif
