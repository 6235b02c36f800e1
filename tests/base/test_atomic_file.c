#include "base/atomic_file.h"
#include "tests/support/folder.h"
#include "tests/support/testing.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static shardplan_error *error;

static void put(const char *path, const char *text)
{
    assert_ok(sp_write_whole_file(path, text, strlen(text), &error), &error);
}

static void assert_holds(const char *path, const char *text)
{
    char found[64] = "";
    const int descriptor = open(path, O_RDONLY);
    assert_true(read(descriptor, found, sizeof found - 1) >= 0);
    close(descriptor);
    assert_string_equal(found, text);
}

static int count_files(void)
{
    DIR *folder = opendir(".");
    int count = -2;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static mode_t mode_of(const char *path)
{
    struct stat status;
    assert_int_equal(lstat(path, &status), 0);
    return status.st_mode;
}

static void a_new_file_follows_the_umask_and_an_older_one_keeps_its_mode(void **state)
{
    (void)state;
    const mode_t mask = umask(027);
    put("file", "old");
    assert_int_equal(mode_of("file"), S_IFREG | 0640);
    assert_int_equal(chmod("file", 0604), 0);
    put("file", "new");
    umask(mask);
    assert_int_equal(mode_of("file"), S_IFREG | 0604);
    assert_holds("file", "new");
    assert_int_equal(count_files(), 1);
}

static void links_are_followed_even_to_a_file_that_is_not_there(void **state)
{
    (void)state;
    assert_int_equal(mkdir("folder", 0700), 0);
    assert_int_equal(symlink("folder/inner", "outer"), 0);
    assert_int_equal(symlink("file", "folder/inner"), 0);
    put("outer", "old");
    put("outer", "new");
    assert_true(S_ISLNK(mode_of("outer")) && S_ISLNK(mode_of("folder/inner")));
    assert_holds("folder/file", "new");
}

static void the_longest_name_works(void **state)
{
    char name[NAME_MAX + 1] = "";
    (void)state;
    memset(name, 'n', NAME_MAX);
    put(name, "text");
    assert_holds(name, "text");
}

static void a_pipe_is_written_in_place(void **state)
{
    char found[8] = "";
    (void)state;
    assert_int_equal(mkfifo("pipe", 0600), 0);
    const int reader = open("pipe", O_RDONLY | O_NONBLOCK);
    put("pipe", "text");
    assert_int_equal(read(reader, found, sizeof found), 4);
    close(reader);
    assert_true(S_ISFIFO(mode_of("pipe")));
}

static void standard_output_that_appends_to_a_file_loses_nothing(void **state)
{
    (void)state;
    put("log", "old ");
    fflush(stdout);
    const int saved = dup(STDOUT_FILENO), log = open("log", O_WRONLY | O_APPEND);
    dup2(log, STDOUT_FILENO);
    const shardplan_status status = sp_write_whole_file("/proc/self/fd/1", "new", 3, &error);
    dup2(saved, STDOUT_FILENO);
    close(saved);
    close(log);
    assert_ok(status, &error);
    assert_holds("log", "old new");
}

static void bad_paths_are_refused(void **state)
{
    static const struct {
        const char *path, *says;
    } cases[] = {
        {"missing/file", "missing/file: cannot write: its folder does not exist"},
        {"missing/", "its folder does not exist"},
        {".", "Is a directory"},
        {"file/file", "Not a directory"},
        {"loop", "symbolic links"},
    };
    (void)state;
    put("file", "old");
    assert_int_equal(symlink("loop", "loop"), 0);
    for (size_t c = 0; c < SP_COUNT(cases); c++)
        assert_fails(sp_write_whole_file(cases[c].path, "new", 3, &error), &error,
                     SHARDPLAN_IO_ERROR, cases[c].says);
    assert_fails(sp_write_whole_file("", "new", 3, &error), &error, SHARDPLAN_INVALID, "empty");
    assert_int_equal(count_files(), 2);
}

static void a_write_that_fails_half_way_leaves_the_older_file_alone(void **state)
{
    struct rlimit limit;
    (void)state;
    put("file", "old");
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, limit.rlim_max});
    const shardplan_status status = sp_write_whole_file("file", "too long", 8, &error);
    setrlimit(RLIMIT_FSIZE, &limit);
    assert_fails(status, &error, SHARDPLAN_IO_ERROR, "File too large");
    assert_holds("file", "old");
    assert_int_equal(count_files(), 1);
}

static void a_dead_writers_file_is_removed_and_a_live_writers_is_not(void **state)
{
    sp_atomic_file live, dead;
    (void)state;
    const pid_t child = fork();
    if (child == 0) {
        sp_atomic_open(&dead, "file", NULL);
        sp_atomic_name(&dead, NULL);
        raise(SIGKILL);
    }
    assert_int_equal(waitpid(child, NULL, 0), child);
    assert_int_equal(count_files(), 1);
    assert_ok(sp_atomic_open(&live, "file", &error), &error);
    assert_ok(sp_atomic_name(&live, &error), &error);
    assert_int_equal(count_files(), 1);
    put("file", "first");
    assert_true(sp_write_fully(live.descriptor, "second", 6, 0));
    assert_holds("file", "first");
    assert_ok(sp_atomic_commit(&live, &error), &error);
    sp_atomic_close(&live);
    assert_holds("file", "second");
    assert_int_equal(count_files(), 1);
}

/* On SMB, any lock keeps other descriptors from writing what it covers. */
static void the_writers_lock_covers_no_data(void **state)
{
    sp_atomic_file file;
    struct flock data = {.l_type = F_WRLCK, .l_len = INT64_MAX / 2};
    (void)state;
    assert_ok(sp_atomic_open(&file, "file", &error), &error);
    assert_ok(sp_atomic_name(&file, &error), &error);
    const int other = open(file.temporary, O_WRONLY);
    assert_int_equal(fcntl(other, F_OFD_GETLK, &data), 0);
    assert_int_equal(data.l_type, F_UNLCK);
    assert_int_equal(flock(other, LOCK_EX | LOCK_NB), 0);
    close(other);
    sp_atomic_close(&file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SP_TEST_IN_FOLDER(a_new_file_follows_the_umask_and_an_older_one_keeps_its_mode),
        SP_TEST_IN_FOLDER(links_are_followed_even_to_a_file_that_is_not_there),
        SP_TEST_IN_FOLDER(the_longest_name_works),
        SP_TEST_IN_FOLDER(a_pipe_is_written_in_place),
        SP_TEST_IN_FOLDER(standard_output_that_appends_to_a_file_loses_nothing),
        SP_TEST_IN_FOLDER(bad_paths_are_refused),
        SP_TEST_IN_FOLDER(a_write_that_fails_half_way_leaves_the_older_file_alone),
        SP_TEST_IN_FOLDER(a_dead_writers_file_is_removed_and_a_live_writers_is_not),
        SP_TEST_IN_FOLDER(the_writers_lock_covers_no_data),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
