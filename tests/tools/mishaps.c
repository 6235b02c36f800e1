/* Preloaded into a rank, it brings about what its environment names:
 *   NAMED_FILES_ONLY  the file system has no files without a name, as NFS has none
 *   BOOT_ID           a file that stands in for the machine's boot id, so it seems another machine
 *   SIGNAL_ON_WRITE   the number of a signal that arrives at the first long write
 *   TOUCH_ON_READ     the file of the first long read is written to just then */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LONG_BYTES = 1 << 16 };

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    const int is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
    const mode_t mode = is_nameless || (flags & O_CREAT) ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if (is_nameless && getenv("NAMED_FILES_ONLY")) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

FILE *fopen(const char *path, const char *mode)
{
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    const char *other = getenv("BOOT_ID");
    return real(other && strstr(path, "/boot_id") ? other : path, mode);
}

ssize_t pwrite(int descriptor, const void *bytes, size_t count, off_t offset)
{
    const char *number = getenv("SIGNAL_ON_WRITE");
    if (number && count >= LONG_BYTES)
        raise((int)strtol(number, NULL, 10));
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

ssize_t pread(int descriptor, void *bytes, size_t count, off_t offset)
{
    if (getenv("TOUCH_ON_READ") && count >= LONG_BYTES)
        futimens(descriptor, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = 1}});
    return syscall(SYS_pread64, descriptor, bytes, count, offset);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
