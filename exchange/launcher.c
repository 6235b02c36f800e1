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
    const shardplan_status status =
        module ? module->connect(mpi, shardplan_comm_create, out, error) : kind.failure;
    if (status != SHARDPLAN_OK) {
        shardplan_comm_destroy(*out);
        *out = NULL;
    }
    return status;
}

static long number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

/* What another launcher than Open MPI's says. */
typedef struct {
    const char *name, *variable, *remedy;
} launcher;

static launcher find_launcher(void)
{
    if (getenv("RANK") && number_in("WORLD_SIZE") > 1)
        return (launcher){"torchrun", "WORLD_SIZE",
                          "use mpirun, the Python package or shardplan_comm_create"};
    if (number_in("PMI_SIZE") > 1)
        return (launcher){"another MPI's launcher", "PMI_SIZE",
                          "use Open MPI's mpirun, or srun --mpi=pmix"};
    /* A batch script has SLURM_NTASKS too, but is no step and has no rank past 0. */
    const char *tasks = getenv("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
    const bool is_step =
        getenv("SLURM_STEP_NUM_TASKS") || getenv("SLURM_STEP_ID") || number_in("SLURM_PROCID") > 0;
    if (is_step && number_in(tasks) > 1)
        return (launcher){"srun", tasks, "use srun --mpi=pmix, or mpirun"};
    return (launcher){0};
}

shardplan_status shardplan_comm_world(shardplan_comm **out, shardplan_error **error)
{
    const launcher other = find_launcher();
    /* The children of torchrun inherit the variables of an MPI launcher that started it. */
    const bool is_child = getenv("TORCHELASTIC_RUN_ID");
    const bool by_mpirun = !is_child && getenv("OMPI_COMM_WORLD_SIZE");
    shardplan_status status = SHARDPLAN_OK;
    *out = NULL;
    if (number_in("SHARDPLAN_ALONE") != 0)
        return status;
    if (by_mpirun || (!is_child && (getenv("PMIX_RANK") || getenv("PMI_RANK"))))
        status = connect_by_mpi(NULL, out, error);
    if (status != SHARDPLAN_OK || by_mpirun || !other.name || shardplan_comm_size(*out) > 1)
        return status;
    shardplan_comm_destroy(*out);
    *out = NULL;
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s started this process as one of %ld (%s), but it cannot join the others; %s; "
                   "or set SHARDPLAN_ALONE=1 if each is meant to run alone",
                   other.name, number_in(other.variable), other.variable, other.remedy);
}

#ifdef SP_WITH_MPI
#include <shardplan/mpi.h>

shardplan_status shardplan_comm_from_mpi(MPI_Comm mpi, shardplan_comm **out,
                                         shardplan_error **error)
{
    return connect_by_mpi(&mpi, out, error);
}
#endif
