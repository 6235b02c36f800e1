/* What the MPI module gives the runtime library. */
#ifndef SP_EXCHANGE_MPI_MODULE_H
#define SP_EXCHANGE_MPI_MODULE_H

#include "exchange/comm.h"

typedef struct {
    const char *version;
    /* Makes a communicator by `create`, on a duplicate of the MPI_Comm at `mpi`. NULL stands for
     * MPI_COMM_WORLD, and starts MPI if nobody has. Collective. A failure may leave *out to
     * destroy. */
    shardplan_status (*connect)(const void *mpi, __typeof__(shardplan_comm_create) *create,
                                shardplan_comm **out, shardplan_error **error);
} sp_mpi_module;

extern const sp_mpi_module shardplan_mpi_module_v1;

#endif
