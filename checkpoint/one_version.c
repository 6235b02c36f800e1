#include "checkpoint/one_version.h"

#include "base/arithmetic.h"
#include "base/random.h"
#include "exchange/agree.h"

#include <shardplan/checkpoint.h>

#include <inttypes.h>

enum { SAMPLES = 32, SAMPLE_BYTES = 4096 };

typedef struct {
    uint64_t machine, identity, header;
    int64_t bytes;
} version;

static version version_of(const shardplan_tensors *file)
{
    const struct stat *opened = &file->opened;
    const uint64_t inode = sp_random_at(sp_mix(opened->st_dev), opened->st_ino);
    const uint64_t identity = sp_random_at(sp_random_at(inode, (uint64_t)opened->st_mtim.tv_sec),
                                           (uint64_t)opened->st_mtim.tv_nsec);
    return (version){sp_machine_id(), identity, file->header_hash, file->bytes};
}

#define DIFFERENT "%s: ranks %d and %d read different versions of it, "
#define ADVICE "; give every rank the same file, and do not replace it while they start"

static shardplan_status compare_with(const shardplan_tensors *file, const version *all, int rank,
                                     int peer, shardplan_error **error)
{
    const version *own = &all[rank], *other = &all[peer];
    if (own->bytes != other->bytes)
        return sp_fail(error, SHARDPLAN_INVALID,
                       DIFFERENT "of %" PRId64 " and %" PRId64 " bytes" ADVICE, file->path, rank,
                       peer, own->bytes, other->bytes);
    if (own->header != other->header)
        return sp_fail(error, SHARDPLAN_INVALID, DIFFERENT "whose headers differ" ADVICE,
                       file->path, rank, peer);
    if (own->machine == other->machine && own->identity != other->identity)
        return sp_fail(error, SHARDPLAN_INVALID, DIFFERENT "on one machine" ADVICE, file->path,
                       rank, peer);
    return SHARDPLAN_OK;
}

/* Between machines a file has no identity, and without checksums its header says nothing of its
 * data. So they compare samples of that, from end to end. */
static shardplan_status compare_samples(shardplan_comm *comm, const shardplan_tensors *file,
                                        shardplan_error **error)
{
    shardplan_status status = SHARDPLAN_OK;
    uint64_t hash = 0;
    for (int i = 0; status == SHARDPLAN_OK && i < SAMPLES; i++) {
        const sp_range part = sp_chunk(file->bytes - file->data_start, SAMPLES, i);
        const size_t bytes = (size_t)SP_MIN(part.size, SAMPLE_BYTES);
        const int64_t skipped = (part.size - (int64_t)bytes) / (SAMPLES - 1) * i;
        char sample[SAMPLE_BYTES];
        status = sp_tensors_read_bytes(file, file->data_start + part.offset + skipped, bytes,
                                       sample, error);
        hash = status == SHARDPLAN_OK ? sp_hash(hash, sample, bytes) : 0;
    }
    const uint64_t *all = sp_comm_gather(comm, &hash, sizeof hash, error);
    if (!all)
        return SHARDPLAN_TRANSPORT_ERROR;
    if (status == SHARDPLAN_OK && hash != all[0])
        return sp_fail(error, SHARDPLAN_INVALID, DIFFERENT "whose data differ" ADVICE, file->path,
                       0, shardplan_comm_rank(comm));
    return status;
}

shardplan_status sp_compare_versions(shardplan_comm *comm, const shardplan_tensors *file,
                                     shardplan_error **error)
{
    const int rank = shardplan_comm_rank(comm), ranks = shardplan_comm_size(comm);
    if (ranks == 1)
        return SHARDPLAN_OK;
    const version own = version_of(file), *all = sp_comm_gather(comm, &own, sizeof own, error);
    if (!all)
        return SHARDPLAN_TRANSPORT_ERROR;
    const sp_intent intent = {.call = "a comparison of files"};
    shardplan_error *local = NULL;
    shardplan_status status = SHARDPLAN_OK;
    bool has_other_machines = false;
    for (int peer = 0; peer < ranks; peer++) {
        has_other_machines |= all[peer].machine != own.machine;
        if (status == SHARDPLAN_OK)
            status = compare_with(file, all, rank, peer, &local);
    }
    status = sp_comm_agree(comm, &intent, status, local, error);
    if (status != SHARDPLAN_OK || !has_other_machines)
        return status;
    local = NULL;
    status = compare_samples(comm, file, &local);
    return sp_comm_agree(comm, &intent, status, local, error);
}

shardplan_status shardplan_comm_compare_file(shardplan_comm *comm, const shardplan_tensors *file,
                                             shardplan_error **error)
{
    const sp_intent intent = {.call = "shardplan_comm_compare_file"};
    shardplan_error *local = NULL;
    shardplan_status status =
        file ? SHARDPLAN_OK
             : sp_fail(&local, SHARDPLAN_INVALID, "%s: the file is NULL", intent.call);
    status = sp_comm_agree(comm, &intent, status, local, error);
    return status == SHARDPLAN_OK && file ? sp_compare_versions(comm, file, error) : status;
}
