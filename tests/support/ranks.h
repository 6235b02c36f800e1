/* Runs a program's cmocka tests on several ranks:
 *     return SP_RUN_ON_RANKS(tests, 1, 2, 4);
 * The program starts itself under mpirun once per size, with a time-out (TEST_TIMEOUT seconds, 300
 * by default); size 1 runs without MPI. The first failure on any rank ends all ranks. Started under
 * mpirun by hand, it runs at that size alone. TEST_FILTER picks tests by a pattern of their names.
 * With TEST_COMM=sockets the ranks are joined by socket pairs instead. */
#ifndef SP_TESTS_SUPPORT_RANKS_H
#define SP_TESTS_SUPPORT_RANKS_H

#include "tests/support/testing.h"

#include <shardplan/runtime.h>

#define SP_RUN_ON_RANKS(tests, ...)                                                                \
    sp_run_on_ranks(tests, SP_COUNT(tests), (const int[]){__VA_ARGS__, 0})
/* `sizes` ends in 0. TEST_RANKS names one size to run in their place. */
int sp_run_on_ranks(const struct CMUnitTest *tests, size_t count, const int *sizes);

/* While a test runs: all ranks (NULL alone), this one, and how many there are. */
shardplan_comm *sp_test_comm(void);
int sp_test_rank(void);
int sp_test_size(void);

/* Whether any rank says so. Collective. */
bool sp_on_any_rank(bool mine);
/* Fails unless all ranks pass the same bytes. Collective. */
void sp_assert_same_on_all_ranks(const void *bytes, size_t count);

#endif
