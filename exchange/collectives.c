#include "exchange/collectives.h"

#include "base/arithmetic.h"

#include <string.h>

shardplan_status sp_comm_all_gather(shardplan_comm *comm, const void *mine, void *all, size_t bytes,
                                    shardplan_error **error)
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
    return sp_comm_all_gather(comm, mine, all, bytes, error) == SHARDPLAN_OK ? all : NULL;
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

shardplan_status sp_comm_add(shardplan_comm *comm, uint64_t *sums, size_t count,
                             shardplan_error **error)
{
    const size_t most = SP_GATHERED_BYTES / sizeof *sums;
    for (size_t done = 0; shardplan_comm_size(comm) > 1 && done < count; done += most) {
        const size_t run = SP_MIN(most, count - done);
        const uint64_t *all = sp_comm_gather(comm, sums + done, run * sizeof *sums, error);
        if (!all)
            return SHARDPLAN_TRANSPORT_ERROR;
        memset(sums + done, 0, run * sizeof *sums);
        for (size_t i = 0; i < run * (size_t)shardplan_comm_size(comm); i++)
            sums[done + i % run] += all[i];
    }
    return SHARDPLAN_OK;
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
            group->number = sp_comm_number(comm);
            group->size++;
        }
    }
    if (status == SHARDPLAN_OK)
        *out = group;
    else
        shardplan_comm_destroy(group);
    return status;
}

/* A rank's place among those of its machine; with `rank` past the last, their number. */
static int place_in_machine(const uint64_t *machines, uint64_t machine, int rank)
{
    int place = 0;
    for (int other = 0; other < rank; other++)
        place += machine && machines[other] == machine;
    return place;
}

/* Both have opened the other's board, or neither keeps it. */
static shardplan_status meet_neighbours(shardplan_comm *comm, const uint64_t *machines,
                                        shardplan_error **error)
{
    sp_link *link = comm->link;
    const uint64_t machine = machines[comm->rank];
    bool *opened = link->scratch.data, *was_opened = opened + comm->size;
    for (int rank = 0; rank < comm->size; rank++) {
        opened[rank] = link->board.data && link->neighbours[rank].board.data;
        sp_comm_post(comm, rank, (sp_span){opened + rank, 1}, (sp_span){was_opened + rank, 1});
    }
    const shardplan_status status = sp_comm_exchange(comm, error);
    for (int rank = 0; rank < comm->size; rank++) {
        if (status == SHARDPLAN_OK && opened[rank] && was_opened[rank])
            sp_neighbour_connect(&link->neighbours[rank], link->board.data,
                                 place_in_machine(machines, machine, comm->rank),
                                 place_in_machine(machines, machine, rank),
                                 place_in_machine(machines, machine, comm->size));
        else
            sp_shared_unmap(&link->neighbours[rank].board);
    }
    return status;
}

shardplan_status sp_comm_share_memory(shardplan_comm *comm, shardplan_error **error)
{
    sp_link *link = comm->link;
    const uint64_t machine = sp_may_share() ? sp_machine_id() : 0;
    uint64_t *machines = (uint64_t *)((char *)link->scratch.data + link->scratch.bytes / 2);
    if (sp_comm_all_gather(comm, &machine, machines, sizeof machine, error) != SHARDPLAN_OK)
        return SHARDPLAN_TRANSPORT_ERROR;
    const int ranks = place_in_machine(machines, machine, comm->size);
    sp_shared_address own = {0};
    if (ranks > 1)
        (void)sp_shared_create(sp_board_bytes(ranks), &link->board, &own);
    const sp_shared_address *all = sp_comm_gather(comm, &own, sizeof own, error);
    for (int rank = 0; all && rank < comm->size; rank++) {
        link->neighbours[rank].process = (int)all[rank].process;
        if (machines[rank] == machine && rank != comm->rank)
            (void)sp_shared_open(all[rank], &link->neighbours[rank].board);
    }
    const shardplan_status status =
        all ? meet_neighbours(comm, machines, error) : SHARDPLAN_TRANSPORT_ERROR;
    sp_shared_withdraw(&own);
    return status;
}
