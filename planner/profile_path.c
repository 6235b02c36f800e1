#include "planner/profile_path.h"

#include "base/atomic_file.h"
#include "planner/json/edit.h"
#include "planner/json/unicode.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool sp_names_a_profile_file(const shardplan_plan *plan)
{
    return plan->hardware && strpbrk(plan->hardware, "./");
}

void sp_put_profile_path(sp_text *out, const shardplan_plan *plan)
{
    if (plan->hardware[0] != '/' && plan->folder_length > 0)
        sp_text_append(out, plan->source, plan->folder_length);
    sp_text_printf(out, "%s", plan->hardware);
}

/* False sets errno. */
static bool find_folder(const char *path, size_t length, char absolute[PATH_MAX])
{
    char folder[PATH_MAX];
    errno = ENAMETOOLONG;
    return snprintf(folder, sizeof folder, "%.*s.", (int)length, length ? path : "") < PATH_MAX &&
           realpath(folder, absolute);
}

shardplan_status sp_document_at(const shardplan_plan *plan, const char *path, json_t **document,
                                shardplan_error **error)
{
    char from[PATH_MAX], to[PATH_MAX];
    *document = json_incref(plan->document);
    if (!sp_names_a_profile_file(plan) || plan->hardware[0] == '/')
        return SHARDPLAN_OK;
    if (!find_folder(plan->source, plan->folder_length, from))
        return sp_fail(
            error, SHARDPLAN_IO_ERROR,
            "cannot write %s: the folder of topology.hardware \"%s\" cannot be found: %s", path,
            plan->hardware, strerror(errno));
    if (find_folder(path, sp_folder_length(path), to) && strcmp(from, to) == 0)
        return SHARDPLAN_OK;
    if (!sp_is_text(from, strlen(from), false))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "cannot write %s: topology.hardware would have to name the folder %s; "
                       "allowed: UTF-8 without control characters; save the plan in that folder",
                       path, from);
    sp_text profile = {0};
    sp_text_printf(&profile, "%s%s%s", from, from[1] ? "/" : "", plan->hardware);
    json_t *topology = sp_edit_member(sp_edit_root(document), "topology", json_object);
    const bool done = !profile.failed && sp_set(topology, "hardware", json_string(profile.data));
    free(profile.data);
    return done ? SHARDPLAN_OK : sp_out_of_memory(error, "the plan's text");
}
