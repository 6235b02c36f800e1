#include "tools/paths.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

/* `name` as seen from the folder of `neighbour`. */
static bool place_beside(char out[PATH_MAX], const char *neighbour, const char *name)
{
    const int folder = name[0] == '/' ? 0 : folder_length(neighbour);
    char joined[PATH_MAX];
    const int length = snprintf(joined, sizeof joined, "%.*s%s", folder, neighbour, name);
    memcpy(out, joined, sizeof joined);
    return length < PATH_MAX;
}

/* A file that does not exist is known by its folder and its name. */
typedef struct {
    struct stat status;
    char name[PATH_MAX];
} identity;

static bool identify(const char *path, identity *out)
{
    out->name[0] = '\0';
    if (stat(path, &out->status) == 0)
        return S_ISREG(out->status.st_mode);
    char target[PATH_MAX], folder[PATH_MAX];
    bool fits = place_beside(target, "", path);
    for (int links = 0; fits && links < MOST_LINKS; links++) {
        char link[PATH_MAX] = "";
        if (readlink(target, link, sizeof link - 1) < 0)
            break;
        fits = place_beside(target, target, link);
    }
    return fits && place_beside(out->name, "", target + folder_length(target)) &&
           place_beside(folder, target, ".") && stat(folder, &out->status) == 0;
}

bool tool_same_file(const char *a, const char *b)
{
    identity first, second;
    return a && b && identify(a, &first) && identify(b, &second) &&
           first.status.st_dev == second.status.st_dev &&
           first.status.st_ino == second.status.st_ino && strcmp(first.name, second.name) == 0;
}

bool tool_spare_file(tool_result result, const char *what, const char *path,
                     shardplan_error **error)
{
    return !tool_same_file(result.path, path) ||
           tool_fail(error, "%s %s would replace %s %s; name another file", result.flag,
                     result.path, what, path);
}

bool tool_spare_batches(tool_result result, const tool_list *inputs, shardplan_error **error)
{
    bool ok = true;
    for (size_t i = 0; ok && i < inputs->count; i++)
        ok = tool_spare_file(result, "the batch", inputs->items[i], error);
    return ok;
}

bool tool_spare_plan(tool_result result, const char *plan_path, shardplan_error **error)
{
    return tool_spare_file(result, "the plan", strcmp(plan_path, "-") ? plan_path : "/dev/stdin",
                           error);
}

bool tool_spare_profile(tool_result result, const char *plan_path, const shardplan_plan *plan,
                        shardplan_error **error)
{
    shardplan_topology topology = {.size = sizeof topology};
    char profile[PATH_MAX];
    shardplan_plan_topology(plan, &topology);
    /* A built-in profile's name has neither. */
    const bool is_file = topology.hardware && strpbrk(topology.hardware, "./");
    return !is_file || !place_beside(profile, plan_path, topology.hardware) ||
           tool_spare_file(result, "the plan's hardware profile", profile, error);
}
