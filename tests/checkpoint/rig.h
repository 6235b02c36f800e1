/* Runtimes whose every number tells where it belongs, and a folder that all ranks share. */
#ifndef SP_TESTS_CHECKPOINT_RIG_H
#define SP_TESTS_CHECKPOINT_RIG_H

#include "checkpoint/contents.h"
#include "tests/support/ranks.h"

#define TEST_IN_SHARED_FOLDER(test)                                                                \
    cmocka_unit_test_setup_teardown(test, enter_shared_folder, leave_shared_folder)
int enter_shared_folder(void **state);
int leave_shared_folder(void **state);

/* `members` are a plan's, beside its version and topology, with ' for ". */
shardplan_runtime *create_runtime(const char *members, ...) SP_PRINTF(1, 2);

typedef enum { MARKED, MARKED_WEIGHTS_AND_FRESH_STATE } marking;

/* Gives the weights, the state and the step counts their marks. */
void mark(shardplan_runtime *runtime);
void assert_marked(shardplan_runtime *runtime, marking want);

/* Of a tensor file's bytes. */
uint64_t hash_file(const char *path, bool with_header);

#endif
