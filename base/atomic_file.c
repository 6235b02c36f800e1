#include "base/atomic_file.h"

#include "base/random.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifndef STATX_ATTR_MOUNT_ROOT /* since Linux 5.8 */
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

/* A temporary file is named .NAME.partial-TAG, and its writer holds a lock on it. */
enum { NAME_BYTES = 200, TAG_DIGITS = 16, MOST_LINKS = 40, MOST_ATTEMPTS = 16 };

shardplan_status sp_cannot_write(const char *path, shardplan_error **error)
{
    const char *reason = errno == ENOENT ? "its folder does not exist"
                         : errno == EBUSY
                             ? "it is mounted, so it cannot be replaced; mount its folder"
                             : strerror(errno);
    return sp_fail(error, SHARDPLAN_IO_ERROR, "%s: cannot write: %s", path, reason);
}

bool sp_write_fully(int descriptor, const void *bytes, size_t count, int64_t offset)
{
    for (size_t done = 0; done < count;) {
        const char *rest = (const char *)bytes + done;
        const ssize_t written = offset < 0
                                    ? write(descriptor, rest, count - done)
                                    : pwrite(descriptor, rest, count - done, offset + (off_t)done);
        if (written == 0)
            errno = ENOSPC;
        if (written <= 0 && errno != EINTR)
            return false;
        done += (size_t)SP_MAX(written, 0);
    }
    return true;
}

size_t sp_folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (size_t)(slash - path) + 1 : 0;
}

typedef struct {
    char text[PATH_MAX + 1];
} path_text;

static path_text folder_of(const char *path)
{
    path_text folder;
    (void)snprintf(folder.text, sizeof folder.text, "%.*s.", (int)sp_folder_length(path), path);
    return folder;
}

static path_text path_of(int descriptor)
{
    path_text path;
    (void)snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", descriptor);
    return path;
}

/* Replaces a path from byte `start` on. */
static bool put_path(char path[PATH_MAX], size_t start, const char *text)
{
    const size_t length = strlen(text);
    if (start + length >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    memcpy(path + start, text, length + 1);
    return true;
}

/* Not realpath(): the last link may lead to a file that does not exist yet. */
static bool follow_links(const char *path, char target[PATH_MAX])
{
    bool fits = put_path(target, 0, path);
    for (int links = 0; fits && links < MOST_LINKS; links++) {
        char link[PATH_MAX + 1] = "";
        if (readlink(target, link, PATH_MAX) < 0)
            break;
        fits = put_path(target, link[0] == '/' ? 0 : sp_folder_length(target), link);
    }
    return fits;
}

/* On SMB a lock keeps other ranks from writing what it covers, so it lies past all data. */
static bool lock(int descriptor, short type)
{
    const struct flock byte = {.l_type = type, .l_start = INT64_MAX - 1, .l_len = 1};
    return fcntl(descriptor, F_OFD_SETLK, &byte) == 0;
}

/* Gives the length of all but the tag. */
static size_t start_name(const sp_atomic_file *file, char name[NAME_MAX + 1])
{
    return (size_t)snprintf(name, NAME_MAX + 1, ".%.*s.partial-", NAME_BYTES,
                            file->target + sp_folder_length(file->target));
}

/* A lock ends with its process, so an unlocked temporary file is a dead writer's. */
static void remove_leftovers(const sp_atomic_file *file)
{
    DIR *folder = opendir(folder_of(file->target).text);
    if (!folder)
        return;
    char prefix[NAME_MAX + 1];
    const size_t length = start_name(file, prefix);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strncmp(name, prefix, length) != 0 || strlen(name) != length + TAG_DIGITS)
            continue;
        const int leftover =
            openat(dirfd(folder), name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (leftover < 0)
            continue;
        if (lock(leftover, F_RDLCK))
            unlinkat(dirfd(folder), name, 0);
        close(leftover);
    }
    closedir(folder);
}

static bool draw_name(const sp_atomic_file *file, int attempt, char path[PATH_MAX])
{
    char name[NAME_MAX + 1];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const uint64_t tag = sp_hash(sp_random_at((uint64_t)getpid(), attempt), &now, sizeof now);
    (void)snprintf(name + start_name(file, name), TAG_DIGITS + 1, "%016" PRIx64, tag);
    return put_path(path, 0, file->target) && put_path(path, sp_folder_length(path), name);
}

/* False if another writer took the new file for a leftover. Without locks, nobody does. */
static bool claim(int descriptor)
{
    struct stat status;
    if (!lock(descriptor, F_WRLCK))
        return errno != EAGAIN && errno != EACCES;
    return fstat(descriptor, &status) != 0 || status.st_nlink > 0;
}

static bool create_named(sp_atomic_file *file, mode_t mode)
{
    char path[PATH_MAX];
    for (int attempt = 0; attempt < MOST_ATTEMPTS && draw_name(file, attempt, path); attempt++) {
        const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (descriptor < 0 && errno != EEXIST)
            return false;
        if (descriptor >= 0 && claim(descriptor)) {
            file->descriptor = descriptor;
            return put_path(file->temporary, 0, path);
        }
        if (descriptor >= 0)
            close(descriptor);
    }
    return false;
}

static bool create_aside(sp_atomic_file *file, mode_t mode)
{
    char path[PATH_MAX];
    if (!draw_name(file, 0, path)) /* a name that is too long would otherwise show at the end */
        return false;
    file->is_aside = true;
    remove_leftovers(file);
    /* Only /proc can give such a file a name later, and network file systems have no such files. */
    if (access("/proc/self/fd", X_OK) == 0)
        file->descriptor =
            open(folder_of(file->target).text, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (file->descriptor < 0)
        return create_named(file, mode);
    (void)lock(file->descriptor, F_WRLCK);
    return true;
}

shardplan_status sp_atomic_name(sp_atomic_file *file, shardplan_error **error)
{
    char path[PATH_MAX];
    if (!file->is_aside || file->temporary[0])
        return SHARDPLAN_OK;
    const bool named =
        draw_name(file, 0, path) &&
        linkat(AT_FDCWD, path_of(file->descriptor).text, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0 &&
        put_path(file->temporary, 0, path);
    return named ? SHARDPLAN_OK : sp_cannot_write(file->path, error);
}

/* What the rename would find after all the work: a mounted file, as containers are given, or
 * another user's in a folder such as /tmp. */
static bool can_replace(const sp_atomic_file *file, const struct stat *older)
{
    struct statx mount;
    struct stat folder;
    if (statx(AT_FDCWD, file->target, 0, 0, &mount) == 0 &&
        (mount.stx_attributes & STATX_ATTR_MOUNT_ROOT)) {
        errno = EBUSY;
        return false;
    }
    const uid_t user = geteuid();
    const bool is_protected = stat(folder_of(file->target).text, &folder) == 0 &&
                              (folder.st_mode & S_ISVTX) && user != 0 && user != folder.st_uid &&
                              user != older->st_uid;
    errno = EPERM;
    return !is_protected;
}

/* Renaming over the file behind /dev/stdout would lose what the shell appends to. */
static int standard_stream_on(const struct stat *file)
{
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        struct stat status;
        if (fstat(stream, &status) == 0 && status.st_dev == file->st_dev &&
            status.st_ino == file->st_ino && (fcntl(stream, F_GETFL) & O_ACCMODE) != O_RDONLY)
            return stream;
    }
    return -1;
}

static bool open_target(sp_atomic_file *file)
{
    struct stat older;
    if (stat(file->path, &older) != 0)
        return errno == ENOENT && follow_links(file->path, file->target) &&
               create_aside(file, 0666);
    const int stream = standard_stream_on(&older);
    if (stream >= 0 || !S_ISREG(older.st_mode)) {
        file->descriptor = stream >= 0 ? fcntl(stream, F_DUPFD_CLOEXEC, 0)
                                       : open(file->path, O_WRONLY | O_NOCTTY | O_CLOEXEC);
        return file->descriptor >= 0;
    }
    if (faccessat(AT_FDCWD, file->path, W_OK, AT_EACCESS) != 0 ||
        !follow_links(file->path, file->target) || !can_replace(file, &older) ||
        !create_aside(file, 0600))
        return false;
    /* The older file's owner and mode carry over as far as we and the file system may set them. */
    if (fchown(file->descriptor, older.st_uid, older.st_gid) != 0 &&
        fchown(file->descriptor, (uid_t)-1, older.st_gid) != 0)
        older.st_mode &= ~(mode_t)S_IRWXG | (older.st_mode & S_IRWXO) << 3;
    (void)fchmod(file->descriptor, older.st_mode & ACCESSPERMS);
    return true;
}

shardplan_status sp_atomic_open(sp_atomic_file *file, const char *path, shardplan_error **error)
{
    *file = (sp_atomic_file){.descriptor = -1, .path = path};
    if (!path || !*path)
        return sp_fail(error, SHARDPLAN_INVALID, "the name of the file to write is empty");
    return open_target(file) ? SHARDPLAN_OK : sp_cannot_write(path, error);
}

shardplan_status sp_atomic_commit(sp_atomic_file *file, shardplan_error **error)
{
    if (!file->is_aside)
        return SHARDPLAN_OK;
    if (fsync(file->descriptor) != 0)
        return sp_cannot_write(file->path, error);
    if (sp_atomic_name(file, error) != SHARDPLAN_OK)
        return SHARDPLAN_IO_ERROR;
    if (rename(file->temporary, file->target) != 0)
        return sp_cannot_write(file->path, error);
    file->temporary[0] = '\0';
    file->is_aside = false;
    /* The file is in place, so a folder that cannot be synced is no failure. */
    DIR *folder = opendir(folder_of(file->target).text);
    if (folder) {
        (void)fsync(dirfd(folder));
        closedir(folder);
    }
    return SHARDPLAN_OK;
}

void sp_atomic_close(sp_atomic_file *file)
{
    if (file->temporary[0])
        unlink(file->temporary);
    if (file->descriptor >= 0)
        close(file->descriptor);
    file->temporary[0] = '\0';
    file->descriptor = -1;
}

shardplan_status sp_write_whole_file(const char *path, const void *bytes, size_t count,
                                     shardplan_error **error)
{
    sp_atomic_file file;
    shardplan_status status = sp_atomic_open(&file, path, error);
    if (status == SHARDPLAN_OK && !sp_write_fully(file.descriptor, bytes, count, -1))
        status = sp_cannot_write(path, error);
    if (status == SHARDPLAN_OK)
        status = sp_atomic_commit(&file, error);
    sp_atomic_close(&file);
    return status;
}
