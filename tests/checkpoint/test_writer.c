#include "tests/checkpoint/rig.h"

#include <shardplan/writer.h>

#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_RANKS = 3 };

static shardplan_error *error;
static const int64_t length = MOST_RANKS + 1;
static const shardplan_tensor ranks = {
    .name = "ranks", .axes = 1, .shape = &length, .type = SHARDPLAN_TENSOR_I32};

static shardplan_status create(const char *path, const shardplan_tensor *tensors, size_t count,
                               shardplan_writer **writer)
{
    const shardplan_contents contents = {
        .size = sizeof contents, .tensors = tensors, .count = count, .element_size = sizeof ranks};
    return shardplan_writer_create(sp_test_comm(), path, &contents, writer, &error);
}

static void assert_nothing_was_left(void)
{
    glob_t found;
    sp_on_any_rank(false);
    assert_int_equal(glob("{file,.file*}", GLOB_BRACE, NULL, &found), GLOB_NOMATCH);
    sp_on_any_rank(false);
}

static void ranks_write_side_by_side(void **state)
{
    const int32_t own = 10 + sp_test_rank();
    int32_t found[MOST_RANKS + 1];
    shardplan_writer *writer;
    shardplan_tensors *file;
    (void)state;
    assert_ok(create("file", &ranks, 1, &writer), &error);
    assert_int_equal(shardplan_writer_write(writer, 0, sp_test_rank(), 1, &own), SHARDPLAN_OK);
    assert_int_equal(access("file", F_OK), -1);
    assert_ok(shardplan_writer_commit(writer, &error), &error);
    assert_int_equal(shardplan_writer_write(writer, 0, length - 1, 1, &own), SHARDPLAN_INVALID);
    assert_fails(shardplan_writer_commit(writer, &error), &error, SHARDPLAN_INVALID, "only once");
    shardplan_writer_destroy(writer);
    assert_ok(shardplan_tensors_open("file", &file, &error), &error);
    assert_ok(shardplan_tensors_read(file, 0, 0, length, ranks.type, found, &error), &error);
    for (int rank = 0; rank < length; rank++)
        assert_int_equal(found[rank], rank < sp_test_size() ? 10 + rank : 0);
    shardplan_tensors_close(file);
}

static void one_ranks_bad_write_fails_the_commit_on_all(void **state)
{
    const int32_t values[2] = {0};
    shardplan_writer *writer;
    (void)state;
    assert_ok(create("file", &ranks, 1, &writer), &error);
    if (sp_test_rank() == sp_test_size() - 1)
        shardplan_writer_write(writer, 0, length - 1, 2, values);
    assert_fails(shardplan_writer_commit(writer, &error), &error, SHARDPLAN_INVALID,
                 "2 cannot be written from element 3");
    shardplan_writer_destroy(writer);
    assert_nothing_was_left();
}

static void bad_contents_are_refused(void **state)
{
    static const int64_t huge[] = {INT64_MAX / 2, 1}, negative = -1;
    const struct {
        shardplan_tensor second;
        const char *says;
    } cases[] = {
        {{.name = "ranks"}, "\"ranks\" is already taken"},
        {{.name = "__metadata__"}, "already taken"},
        {{.name = "\xc3"}, "not UTF-8"},
        {{.name = NULL}, "tensors[1] needs a name"},
        {{.name = "a", .type = SHARDPLAN_TENSOR_OTHER}, "a known type"},
        {{.name = "a", .axes = 1, .shape = &negative}, "negative"},
        {{.name = "a", .axes = 2, .shape = huge}, "2^63"},
    };
    shardplan_writer *writer;
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        const shardplan_tensor tensors[] = {ranks, cases[c].second};
        assert_fails(create("file", tensors, 2, &writer), &error, SHARDPLAN_INVALID, cases[c].says);
        assert_null(writer);
    }
    assert_nothing_was_left();
}

static void a_pipe_is_refused_without_waiting_for_a_reader(void **state)
{
    shardplan_writer *writer;
    (void)state;
    if (sp_test_rank() == 0)
        assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_fails(create("pipe", &ranks, 1, &writer), &error, SHARDPLAN_IO_ERROR, "is a stream");
}

static void ranks_must_mean_the_same_file(void **state)
{
    shardplan_writer *writer;
    (void)state;
    if (sp_test_size() == 1)
        return;
    assert_fails(create(sp_test_rank() ? "other" : "file", &ranks, 1, &writer), &error,
                 SHARDPLAN_INVALID, "the same path");
    assert_fails(create("file", &ranks, sp_test_rank() != 1, &writer), &error, SHARDPLAN_INVALID,
                 "ranks 0 and 1 differ");
    assert_nothing_was_left();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_IN_SHARED_FOLDER(ranks_write_side_by_side),
        TEST_IN_SHARED_FOLDER(one_ranks_bad_write_fails_the_commit_on_all),
        TEST_IN_SHARED_FOLDER(bad_contents_are_refused),
        TEST_IN_SHARED_FOLDER(a_pipe_is_refused_without_waiting_for_a_reader),
        TEST_IN_SHARED_FOLDER(ranks_must_mean_the_same_file),
    };
    return SP_RUN_ON_RANKS(tests, 1, MOST_RANKS);
}
