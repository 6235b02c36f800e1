/* A file that appears whole or not at all: it is written aside, synced, and then renamed. Where the
 * file system allows, it has no name meanwhile, so that a writer that is killed leaves nothing. */
#ifndef SP_BASE_ATOMIC_FILE_H
#define SP_BASE_ATOMIC_FILE_H

#include "base/error.h"

#include <limits.h>

typedef struct {
    int descriptor;
    const char *path;         /* the caller's, for messages */
    char target[PATH_MAX];    /* the same, with symbolic links followed */
    char temporary[PATH_MAX]; /* empty while it has no name */
    bool is_aside;            /* unlike a device or a pipe, which is written in place */
} sp_atomic_file;

/* Also removes what killed writers of the same path left. `path` must outlive the file. Whatever
 * the outcome, end with sp_atomic_close(). */
shardplan_status sp_atomic_open(sp_atomic_file *file, const char *path, shardplan_error **error);
/* Gives it its temporary name, if it has none yet. */
shardplan_status sp_atomic_name(sp_atomic_file *file, shardplan_error **error);
shardplan_status sp_atomic_commit(sp_atomic_file *file, shardplan_error **error);
/* Discards a file that was not committed. */
void sp_atomic_close(sp_atomic_file *file);

/* Of the start of `path` that is its folder, with the slash; 0 in the working folder. */
size_t sp_folder_length(const char *path);

/* Writes every byte at `offset`, or with -1 where the descriptor stands. False sets errno. */
bool sp_write_fully(int descriptor, const void *bytes, size_t count, int64_t offset);
/* Reports errno as the reason why `path` cannot be written. */
shardplan_status sp_cannot_write(const char *path, shardplan_error **error);

shardplan_status sp_write_whole_file(const char *path, const void *bytes, size_t count,
                                     shardplan_error **error);

#endif
