#include "exchange/shared_memory.h"
#include "tests/support/testing.h"

#include <errno.h>
#include <sys/types.h>

static off_t committed;

/* Commits nothing, or a fault here would take all of the machine's memory. */
/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap sets the name */
int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes);
int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes)
{
    (void)file, (void)mode, (void)offset;
    committed += bytes;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void memory_is_committed_only_once_it_is_mapped(void **state)
{
    shardplan_span memory;
    sp_shared_address address;
    (void)state;
    assert_false(sp_shared_create((size_t)1 << 60, &memory, &address));
    assert_int_equal(errno, ENOMEM);
    assert_int_equal(committed, 0);
    assert_true(sp_shared_create(4096, &memory, &address));
    assert_int_equal(committed, 4096);
    sp_shared_withdraw(&address);
    sp_shared_unmap(&memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_is_committed_only_once_it_is_mapped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
