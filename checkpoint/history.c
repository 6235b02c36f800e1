#include "checkpoint/history.h"

#include "base/alloc.h"
#include "base/random.h"

#include <limits.h>
#include <string.h>

/* Known by its path, since each save gives it a new inode. */
struct sp_loaded_file {
    uint64_t path;
    sp_file_role role;
};

static uint64_t hash_path(const char *path)
{
    char resolved[PATH_MAX];
    const char *whole = realpath(path, resolved) ? resolved : path;
    return sp_hash(0, whole, strlen(whole));
}

static size_t find(const shardplan_runtime *runtime, uint64_t path)
{
    size_t index = 0;
    while (index < runtime->loaded_count && runtime->loaded[index].path != path)
        index++;
    return index;
}

bool sp_remember_file(shardplan_runtime *runtime, const char *path, sp_file_role role)
{
    const struct sp_loaded_file file = {hash_path(path), role};
    const size_t index = find(runtime, file.path);
    size_t capacity = runtime->loaded_count;
    if (!sp_reserve(&runtime->loaded, &capacity, index + 1, sizeof file))
        return false;
    runtime->loaded[index] = file;
    runtime->loaded_count = SP_MAX(runtime->loaded_count, index + 1);
    return true;
}

sp_file_role sp_recall_file(const shardplan_runtime *runtime, const char *path)
{
    const size_t index = find(runtime, hash_path(path));
    return index < runtime->loaded_count ? runtime->loaded[index].role : SP_NOT_LOADED;
}

void sp_forget_saved_changes(shardplan_runtime *runtime)
{
    size_t kept = 0;
    for (size_t i = 0; i < runtime->loaded_count; i++) {
        if (runtime->loaded[i].role != SP_SAVED_CHANGES)
            runtime->loaded[kept++] = runtime->loaded[i];
    }
    runtime->loaded_count = kept;
}
