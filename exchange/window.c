#include "exchange/window.h"

#include "base/text.h"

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

enum { PAGE_BYTES = 4096 };

static bool map_file(sp_window_side *side, int file, sp_window_address address)
{
    void *mapping = mmap(NULL, address.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED)
        return false;
    side->mapping = mapping;
    side->mapped = address;
    return true;
}

static void unmap(sp_window_side *side)
{
    if (side->mapping)
        munmap(side->mapping, side->mapped.bytes);
    side->mapping = NULL;
    side->mapped = (sp_window_address){0};
}

static bool create_memory(sp_window_side *own, size_t bytes)
{
    const int file = memfd_create("shardplan", MFD_CLOEXEC);
    if (file < 0)
        return false;
    struct stat status;
    if (fallocate(file, 0, 0, (off_t)bytes) == 0 && fstat(file, &status) == 0 &&
        map_file(own, file,
                 (sp_window_address){(uint64_t)getpid(), (uint64_t)file, status.st_ino, bytes, 0}))
        return true;
    close(file);
    return false;
}

static void destroy_memory(sp_window_side *own)
{
    if (own->mapping)
        close((int)own->mapped.file);
    unmap(own);
}

static bool open_memory(sp_window_side *side, sp_window_address address)
{
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%" PRIu64 "/fd/%" PRIu64, address.process,
                   address.file);
    /* In another container that number is another process, whose files must be left alone. */
    struct stat status;
    if (stat(path, &status) != 0 || status.st_ino != address.inode ||
        (uint64_t)status.st_size != address.bytes)
        return false;
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    const bool mapped = map_file(side, file, address);
    close(file);
    return mapped;
}

static bool is_allowed(void)
{
    const char *choice = getenv("SHARDPLAN_SHARED_MEMORY");
    struct rlimit file_size;
    return (!choice || strcmp(choice, "0") != 0) && getrlimit(RLIMIT_FSIZE, &file_size) == 0 &&
           file_size.rlim_cur == RLIM_INFINITY;
}

/* Sets *refusals if some rank of the host cannot open another's memory. */
static shardplan_status try_sharing(shardplan_comm *host, uint64_t *refusals,
                                    shardplan_error **error)
{
    sp_window_side own = {0}, other = {0};
    *refusals = !is_allowed() || !create_memory(&own, PAGE_BYTES);
    const struct {
        uint64_t machine;
        sp_window_address address;
    } mine = {sp_machine_id(), own.mapped}, *all = sp_comm_gather(host, &mine, sizeof mine, error);
    for (int rank = 0; all && !*refusals && rank < host->size; rank++) {
        *refusals = all[rank].machine != mine.machine || !open_memory(&other, all[rank].address);
        unmap(&other);
    }
    const shardplan_status status =
        all ? sp_comm_maximum(host, refusals, error) : SHARDPLAN_TRANSPORT_ERROR;
    destroy_memory(&own);
    return status;
}

shardplan_status sp_find_neighbours(shardplan_comm *comm, int local_size, shardplan_comm **out,
                                    shardplan_error **error)
{
    const int rank = shardplan_comm_rank(comm);
    uint64_t refusals = 0;
    *out = NULL;
    if (local_size == 1)
        return SHARDPLAN_OK;
    shardplan_status status = sp_comm_split(comm, rank / local_size, rank % local_size, out, error);
    if (status == SHARDPLAN_OK)
        status = try_sharing(*out, &refusals, error);
    if (status != SHARDPLAN_OK || refusals) {
        shardplan_comm_destroy(*out);
        *out = NULL;
    }
    return status;
}

void sp_window_init(sp_window *window, sp_arena *host, shardplan_comm *neighbours, int rank)
{
    *window = (sp_window){.neighbours = neighbours,
                          .first_rank = rank - shardplan_comm_rank(neighbours),
                          .count = shardplan_comm_size(neighbours),
                          .index = shardplan_comm_rank(neighbours)};
    window->sides = SP_TAKE(host, sp_window_side, window->count);
}

static void release_own(sp_window_side *own, sp_budget *budget)
{
    sp_budget_refund(budget, (int64_t)own->mapped.bytes);
    destroy_memory(own);
}

void sp_window_release(sp_window *window, sp_budget *budget)
{
    if (!window->sides)
        return;
    release_own(&window->sides[window->index], budget);
    sp_budget_refund(budget, window->borrowed_bytes);
    window->borrowed_bytes = 0;
    for (int i = 0; i < window->count; i++)
        unmap(&window->sides[i]);
}

void sp_window_measure(sp_window *window)
{
    for (int i = 0; i < window->count; i++)
        window->sides[i].to = window->sides[i].from = (sp_arena){0};
}

static shardplan_status sharing_failed(const sp_window *window, uint64_t bytes,
                                       shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                   "rank %d could not map %s of shared memory: %s; with SHARDPLAN_SHARED_MEMORY=0 "
                   "it sends copies instead",
                   window->first_rank + window->index, sp_format_bytes((int64_t)bytes).text,
                   strerror(errno));
}

static shardplan_status grow(sp_window *window, size_t needed, sp_budget *budget,
                             shardplan_error **error)
{
    sp_window_side *own = &window->sides[window->index];
    if (needed <= own->mapped.bytes)
        return SHARDPLAN_OK;
    release_own(own, budget);
    const int64_t bytes = sp_with_headroom(budget, (int64_t)needed);
    const shardplan_status status = sp_budget_charge(budget, bytes, "a step's messages", error);
    if (status != SHARDPLAN_OK || create_memory(own, (size_t)bytes))
        return status;
    sp_budget_refund(budget, bytes);
    return sharing_failed(window, (uint64_t)bytes, error);
}

static shardplan_status borrow(sp_window *window, size_t needed, sp_budget *budget,
                               shardplan_error **error)
{
    if ((int64_t)needed <= window->borrowed_bytes)
        return SHARDPLAN_OK;
    const int64_t more = sp_with_headroom(budget, (int64_t)needed) - window->borrowed_bytes;
    const shardplan_status status = sp_budget_charge(budget, more, "a step's messages", error);
    window->borrowed_bytes += status == SHARDPLAN_OK ? more : 0;
    return status;
}

static shardplan_status follow(sp_window *window, sp_window_side *side, shardplan_error **error)
{
    const sp_window_address address = side->heard;
    if (address.inode != side->mapped.inode || address.bytes != side->mapped.bytes) {
        unmap(side);
        if (address.bytes > 0 && !open_memory(side, address))
            return sharing_failed(window, address.bytes, error);
    }
    side->from = (sp_arena){.base = side->mapping ? side->mapping + address.offset : NULL};
    return SHARDPLAN_OK;
}

shardplan_status sp_window_place(sp_window *window, sp_budget *budget, shardplan_error **error)
{
    if (!window->neighbours)
        return SHARDPLAN_OK;
    sp_window_side *sides = window->sides, *own = &sides[window->index];
    size_t offset = 0, outgoing = 0, incoming = 0;
    for (int i = 0; i < window->count; i++) {
        outgoing += sides[i].to.used;
        incoming += sides[i].from.used;
    }
    shardplan_status status = grow(window, outgoing, budget, error);
    if (status == SHARDPLAN_OK)
        status = borrow(window, incoming, budget, error);
    for (int i = 0; i < window->count; i++) {
        sides[i].told = own->mapped;
        sides[i].told.offset = offset;
        offset += sides[i].to.used;
        sides[i].to = (sp_arena){.base = own->mapping ? own->mapping + sides[i].told.offset : NULL};
        sp_comm_post(window->neighbours, i, (sp_span){&sides[i].told, sizeof sides[i].told},
                     (sp_span){&sides[i].heard, sizeof sides[i].heard});
    }
    const shardplan_status told = sp_comm_exchange(window->neighbours, error);
    status = told == SHARDPLAN_OK ? status : told;
    for (int i = 0; i < window->count && status == SHARDPLAN_OK; i++)
        status = follow(window, &sides[i], error);
    return status;
}

shardplan_status sp_window_hand_over(sp_window *window, const sp_span *send, const sp_span *receive,
                                     shardplan_error **error)
{
    char *ready = &window->sides[window->index].signal;
    for (int i = 0; i < window->count; i++)
        sp_comm_post(
            window->neighbours, i, (sp_span){ready, send[window->first_rank + i].bytes > 0},
            (sp_span){&window->sides[i].signal, receive[window->first_rank + i].bytes > 0});
    return sp_comm_exchange(window->neighbours, error);
}
