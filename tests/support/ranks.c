#include "tests/support/ranks.h"

#include "base/random.h"
#include "exchange/collectives.h"
#include "tests/support/sockets.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static shardplan_comm *world;

shardplan_comm *sp_test_comm(void)
{
    return world;
}

int sp_test_rank(void)
{
    return shardplan_comm_rank(world);
}

int sp_test_size(void)
{
    return shardplan_comm_size(world);
}

static uint64_t largest(uint64_t value)
{
    assert_int_equal(sp_comm_maximum(world, &value, NULL), SHARDPLAN_OK);
    return value;
}

bool sp_on_any_rank(bool mine)
{
    return largest(mine);
}

void sp_assert_same_on_all_ranks(const void *bytes, size_t count)
{
    const uint64_t hash = sp_hash(0, bytes, count);
    if (largest(hash) != hash)
        fail_msg("rank %d holds other bytes than a peer", sp_test_rank());
}

/* So that rank 0 reports a test only once all ranks have passed it. */
static int wait_for_all(void **state)
{
    (void)state;
    return sp_on_any_rank(false);
}

static int run_here(const struct CMUnitTest *tests, size_t count)
{
    shardplan_error *error = NULL;
    /* A test holds the runtime itself, so the module does not lie beside that. */
    if (setenv("SHARDPLAN_MPI_MODULE", SP_BUILT_MPI_MODULE, 0) != 0)
        return EXIT_FAILURE;
    if (!(world = sp_join_sockets()))
        assert_ok(shardplan_comm_world(&world, &error), &error);
    /* A failed rank would leave its peers waiting; once it aborts, the launcher ends them. */
    if (world && setenv("CMOCKA_TEST_ABORT", "1", 1) != 0)
        return EXIT_FAILURE;
    if (sp_test_rank() > 0 && !freopen("/dev/null", "w", stdout))
        return EXIT_FAILURE;
    struct CMUnitTest *joined = SP_TEST_NEW(struct CMUnitTest, count);
    for (size_t i = 0; i < count; i++) {
        joined[i] = tests[i];
        if (!joined[i].teardown_func)
            joined[i].teardown_func = wait_for_all;
    }
    print_message("On %d rank(s):\n", sp_test_size());
    cmocka_set_test_filter(getenv("TEST_FILTER"));
    const int failed = _cmocka_run_group_tests("ranks", joined, count, NULL, NULL);
    free(joined);
    shardplan_comm_destroy(world);
    world = NULL;
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool launch_by_mpirun(int size)
{
    char ranks[16], *limit = getenv("TEST_TIMEOUT");
    (void)snprintf(ranks, sizeof ranks, "%d", size);
    char *arguments[] = {
        "timeout", "--foreground", "--verbose", "--kill-after=10",       limit ? limit : "300",
        "mpirun",  "-n",           ranks,       program_invocation_name, NULL};
    pid_t child;
    int status;
    return posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0 &&
           waitpid(child, &status, 0) == child && status == 0;
}

static int launch(int size)
{
    const char *comm = getenv("TEST_COMM");
    (void)fflush(NULL);
    if (comm && strcmp(comm, "sockets") == 0 ? sp_launch_on_sockets(size) : launch_by_mpirun(size))
        return EXIT_SUCCESS;
    print_error("[  FAILED  ] on %d ranks\n", size);
    return EXIT_FAILURE;
}

int sp_run_on_ranks(const struct CMUnitTest *tests, size_t count, const int *sizes)
{
    if (getenv("OMPI_COMM_WORLD_SIZE") || getenv("TEST_SOCKET_RANK"))
        return run_here(tests, count);
    const char *asked = getenv("TEST_RANKS");
    const int only[] = {asked ? (int)strtol(asked, NULL, 10) : 0, 0};
    if (asked && only[0] < 1) {
        print_error("TEST_RANKS is \"%s\"; allowed: 1 or more\n", asked);
        return EXIT_FAILURE;
    }
    sizes = asked ? only : sizes;
    int result = EXIT_SUCCESS;
    for (; *sizes && result == EXIT_SUCCESS; sizes++)
        result = *sizes == 1 ? run_here(tests, count) : launch(*sizes);
    return result;
}
