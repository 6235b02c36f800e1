#include "exchange/shared_memory.h"

#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

bool sp_may_share(void)
{
    const char *choice = getenv("SHARDPLAN_SHARED_MEMORY");
    struct rlimit file_size;
    return (!choice || strcmp(choice, "0") != 0) && getrlimit(RLIMIT_FSIZE, &file_size) == 0 &&
           file_size.rlim_cur == RLIM_INFINITY;
}

static bool map_file(int file, size_t bytes, shardplan_span *out)
{
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    *out = mapping == MAP_FAILED ? (shardplan_span){0} : (shardplan_span){mapping, bytes};
    return out->data;
}

bool sp_shared_create(size_t bytes, shardplan_span *out, sp_shared_address *address)
{
    const int file = memfd_create("shardplan", MFD_CLOEXEC);
    struct stat status;
    *address = (sp_shared_address){0};
    *out = (shardplan_span){0};
    if (file < 0)
        return false;
    /* Mapped first, so that no page is committed in vain; committed, so that none faults later. */
    if (map_file(file, bytes, out) && fallocate(file, 0, 0, (off_t)bytes) == 0 &&
        fstat(file, &status) == 0) {
        *address = (sp_shared_address){(uint64_t)getpid(), (uint64_t)file, status.st_ino, bytes};
        return true;
    }
    const int cause = errno;
    sp_shared_unmap(out);
    close(file);
    errno = cause;
    return false;
}

void sp_shared_withdraw(sp_shared_address *address)
{
    if (address->bytes > 0)
        close((int)address->file);
    *address = (sp_shared_address){0};
}

bool sp_shared_open(sp_shared_address address, shardplan_span *out)
{
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%" PRIu64 "/fd/%" PRIu64, address.process,
                   address.file);
    /* In another container that number is another process, whose files must be left alone. */
    struct stat status;
    if (address.bytes == 0 || stat(path, &status) != 0 || status.st_ino != address.inode ||
        (uint64_t)status.st_size != address.bytes)
        return false;
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    const bool mapped = map_file(file, address.bytes, out);
    close(file);
    return mapped;
}

void sp_shared_unmap(shardplan_span *memory)
{
    if (memory->data)
        munmap(memory->data, memory->bytes);
    *memory = (shardplan_span){0};
}

uint64_t sp_machine_id(void)
{
    char name[256] = "", boot[64] = "";
    (void)gethostname(name, sizeof name - 1);
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    const size_t length = file ? fread(boot, 1, sizeof boot, file) : 0;
    if (file)
        (void)fclose(file);
    return sp_hash(sp_hash(0, name, strlen(name)), boot, length);
}
