#include "exchange/collectives.h"

#include "base/arithmetic.h"
#include "base/random.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

shardplan_status shardplan_comm_all_gather(shardplan_comm *comm, const void *mine, void *all,
                                           size_t bytes, shardplan_error **error)
{
    for (int peer = 0; bytes > 0 && peer < shardplan_comm_size(comm); peer++)
        sp_comm_post(comm, peer, (sp_span){(void *)mine, bytes},
                     (sp_span){(char *)all + (size_t)peer * bytes, bytes});
    return sp_comm_exchange(comm, error);
}

const void *sp_comm_gather(shardplan_comm *comm, const void *mine, size_t bytes,
                           shardplan_error **error)
{
    if (!comm)
        return mine;
    void *all = comm->link->scratch.data;
    return shardplan_comm_all_gather(comm, mine, all, bytes, error) == SHARDPLAN_OK ? all : NULL;
}

shardplan_status sp_comm_broadcast(shardplan_comm *comm, void *data, size_t bytes, int root,
                                   shardplan_error **error)
{
    const sp_span whole = {data, bytes}, none = {0};
    for (int peer = 0; peer < shardplan_comm_size(comm); peer++)
        sp_comm_post(comm, peer, shardplan_comm_rank(comm) == root ? whole : none,
                     peer == root ? whole : none);
    return sp_comm_exchange(comm, error);
}

shardplan_status sp_comm_maximum(shardplan_comm *comm, uint64_t *value, shardplan_error **error)
{
    const uint64_t *all = sp_comm_gather(comm, value, sizeof *value, error);
    for (int rank = 0; all && rank < shardplan_comm_size(comm); rank++)
        *value = SP_MAX(*value, all[rank]);
    return all ? SHARDPLAN_OK : SHARDPLAN_TRANSPORT_ERROR;
}

static void fold(float *restrict result, const float *restrict term, size_t count, sp_reduce_op op)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        result[i] = op == SP_REDUCE_MAX ? SP_MAX(term[i], result[i]) : result[i] + term[i];
}

static sp_span piece_of(const shardplan_comm *comm, float *values, size_t count, int rank)
{
    const sp_range piece = sp_chunk((int64_t)count, comm->size, rank);
    return (sp_span){values + piece.offset, (size_t)piece.size * sizeof *values};
}

/* Each rank folds one piece of all ranks' values, and sends it to all. */
static shardplan_status reduce_round(shardplan_comm *comm, float *values, size_t count,
                                     sp_reduce_op op, shardplan_error **error)
{
    const sp_span own = piece_of(comm, values, count, comm->rank);
    const size_t own_count = own.bytes / sizeof *values;
    float *terms = comm->link->scratch.data;
    for (int peer = 0; peer < comm->size; peer++)
        sp_comm_post(comm, peer, piece_of(comm, values, count, peer),
                     (sp_span){terms + (size_t)peer * own_count, own.bytes});
    if (sp_comm_exchange(comm, error) != SHARDPLAN_OK)
        return SHARDPLAN_TRANSPORT_ERROR;
    for (int peer = 1; peer < comm->size; peer++)
        fold(terms, terms + (size_t)peer * own_count, own_count, op);
    for (int peer = 0; peer < comm->size; peer++)
        sp_comm_post(comm, peer, (sp_span){terms, own.bytes}, piece_of(comm, values, count, peer));
    return sp_comm_exchange(comm, error);
}

shardplan_status sp_comm_all_reduce(shardplan_comm *comm, float *values, size_t count,
                                    sp_reduce_op op, shardplan_error **error)
{
    if (shardplan_comm_size(comm) == 1)
        return SHARDPLAN_OK;
    const size_t ranks = (size_t)comm->size;
    const size_t most = comm->link->scratch.bytes / sizeof *values / ranks * ranks;
    shardplan_status status = SHARDPLAN_OK;
    for (size_t done = 0; done < count && status == SHARDPLAN_OK; done += most)
        status = reduce_round(comm, values + done, SP_MIN(most, count - done), op, error);
    return status;
}

shardplan_status sp_comm_split(shardplan_comm *comm, int color, int rank, shardplan_comm **out,
                               shardplan_error **error)
{
    *out = NULL;
    if (shardplan_comm_size(comm) == 1)
        return SHARDPLAN_OK;
    shardplan_comm *group = sp_comm_new_group(comm);
    const struct {
        int color, rank, has_memory;
    } mine = {color, rank, group != NULL}, *all = sp_comm_gather(comm, &mine, sizeof mine, error);
    shardplan_status status = all ? SHARDPLAN_OK : SHARDPLAN_TRANSPORT_ERROR;
    for (int peer = 0; status == SHARDPLAN_OK && peer < comm->size; peer++) {
        if (!all[peer].has_memory || !group) {
            status = sp_out_of_memory(error, "a communicator");
        } else if (all[peer].color == color) {
            group->members[all[peer].rank] = comm->members[peer];
            group->rank = rank;
            group->size++;
        }
    }
    if (status == SHARDPLAN_OK)
        *out = group;
    else
        shardplan_comm_destroy(group);
    return status;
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
