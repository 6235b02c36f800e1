/* The communicators that MPI makes: the launcher's, or the caller's own. */
#include "exchange/module.h"
#include "exchange/mpi_module.h"

#include <stdlib.h>

static shardplan_status connect_by_mpi(const void *mpi, shardplan_comm **out,
                                       shardplan_error **error)
{
    static const sp_module_kind kind = {.name = "MPI",
                                        .file = "shardplan-mpi.so",
                                        .variable = "SHARDPLAN_MPI_MODULE",
                                        .symbol = "shardplan_mpi_module_v1",
                                        .option = "--with-mpi",
                                        .need = "this is a rank of an MPI job",
                                        .otherwise = "run one rank without a launcher",
                                        .failure = SHARDPLAN_TRANSPORT_ERROR};
    const sp_mpi_module *module = sp_load_module(&kind, error);
    *out = NULL;
    return module ? module->connect(mpi, shardplan_comm_create, shardplan_comm_destroy, out, error)
                  : kind.failure;
}

shardplan_status shardplan_comm_world(shardplan_comm **out, shardplan_error **error)
{
    *out = NULL;
    if (!getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK"))
        return SHARDPLAN_OK;
    return connect_by_mpi(NULL, out, error);
}

#ifdef SP_WITH_MPI
#include <shardplan/mpi.h>

shardplan_status shardplan_comm_from_mpi(MPI_Comm mpi, shardplan_comm **out,
                                         shardplan_error **error)
{
    return connect_by_mpi(&mpi, out, error);
}
#endif
