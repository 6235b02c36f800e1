#include "tools/job.h"

#include "tools/plan_file.h"

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const double quiet_seconds = 0.5, redraw_seconds = 0.1;

double job_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* mpirun gives its ranks a pipe, so there it is mpirun's own standard error that counts. */
static bool is_watched(const tool_job *job)
{
    if (!job->comm)
        return isatty(STDERR_FILENO);
    char link[64], target[64] = "";
    (void)snprintf(link, sizeof link, "/proc/%ld/fd/%d", (long)getppid(), STDERR_FILENO);
    return readlink(link, target, sizeof target - 1) > 0 &&
           (strncmp(target, "/dev/pts/", 9) == 0 || strncmp(target, "/dev/tty", 8) == 0);
}

static void clear_progress(tool_job *job)
{
    if (job->progress_on_screen)
        (void)fputs("\r\033[K", stderr);
    job->progress_on_screen = false;
}

void job_progress(tool_job *job, const char *what, int64_t done, int64_t total)
{
    if (done >= total) {
        clear_progress(job);
    } else if (job->shows_progress && job_now() >= job->next_progress_at) {
        (void)fprintf(stderr, "\r%s: %s %d%%\033[K", job->command.name, what,
                      (int)(100 * (double)done / (double)total));
        job->progress_on_screen = true;
        job->next_progress_at = job_now() + redraw_seconds;
    }
}

static void relay_progress(void *job, const char *what, int64_t done, int64_t total)
{
    job_progress(job, what, done, total);
}

bool job_fail(tool_job *job, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tool_vfail(&job->error, format, arguments);
    va_end(arguments);
    return false;
}

void job_warn(tool_job *job, shardplan_error *warnings)
{
    clear_progress(job);
    for (size_t i = 0; job->rank == 0 && i < shardplan_error_count(warnings); i++)
        (void)fprintf(stderr, "%s: warning: %s\n", job->command.name,
                      shardplan_error_fault(warnings, i));
    shardplan_error_destroy(warnings);
}

void *job_alloc(tool_job *job, size_t count, size_t size)
{
    if (job->error)
        return NULL;
    void *array = calloc(count ? count : 1, size);
    if (!array)
        job_fail(job, "rank %d is out of memory for %zu items of %zu bytes", job->rank, count,
                 size);
    return array;
}

bool job_agree(tool_job *job)
{
    /* Ranks leave a failed job by different paths, so they must not wait for each other again. */
    if (job->all_failed)
        return false;
    shardplan_error *own = job->error;
    job->error = NULL;
    job->all_failed =
        shardplan_comm_agree(job->comm, shardplan_error_status(own), shardplan_error_message(own),
                             &job->error) != SHARDPLAN_OK;
    shardplan_error_destroy(own);
    return !job->all_failed;
}

void *job_all_gather(tool_job *job, const void *own, size_t bytes)
{
    void *all = job_alloc(job, (size_t)job->size, bytes ? bytes : 1);
    if (job_agree(job) &&
        shardplan_comm_all_gather(job->comm, own, all, bytes, &job->error) == SHARDPLAN_OK)
        return all;
    free(all);
    return NULL;
}

/* Rank 0 has said what is wrong with its own arguments, but cannot see the others'. */
static int agree_on_arguments(tool_job *job, int own)
{
    int *all = job_all_gather(job, &own, sizeof own);
    int status = all ? all[0] : TOOL_FAILURE;
    for (int rank = 1; status == TOOL_CONTINUE && rank < job->size; rank++) {
        if (all[rank] != TOOL_CONTINUE)
            status = tool_wrong_usage(&job->command,
                                      "rank %d cannot run with its arguments, which differ from "
                                      "rank 0's; give every rank the same",
                                      rank);
    }
    free(all);
    return status;
}

int job_start(tool_job *job, const tool_command *command, int argc, char **argv)
{
    memset(job, 0, sizeof *job);
    job->command = *command;
    /* A write past the limit on file size then fails with a message, instead of killing us. */
    (void)signal(SIGXFSZ, SIG_IGN);
    if (shardplan_comm_world(&job->comm, &job->error) != SHARDPLAN_OK)
        return TOOL_FAILURE;
    job->rank = shardplan_comm_rank(job->comm);
    job->size = shardplan_comm_size(job->comm);
    job->command.silent = job->rank != 0;
    job->shows_progress = job->rank == 0 && is_watched(job);
    job->next_progress_at = job_now() + quiet_seconds;
    job->command.has_ranks = true;
    const int status = tool_parse(&job->command, argc, argv, &job->arguments);
    (void)shardplan_comm_set_timeout(job->comm, job->arguments.timeout_seconds, NULL);
    return agree_on_arguments(job, status);
}

#define SAME_ARGUMENTS "; give every rank the same arguments"

static void compare_setting(tool_job *job, const job_setting *own, const job_setting *first,
                            const job_setting *other, int rank)
{
    if (first->whole == other->whole && first->real == other->real)
        return;
    if (own->kind == JOB_SWITCH)
        job_fail(job, "rank %d has %s and rank %d has not" SAME_ARGUMENTS, first->whole ? 0 : rank,
                 own->name, first->whole ? rank : 0);
    else if (own->kind == JOB_WHOLE)
        job_fail(job, "%s differs: %" PRId64 " on rank 0 and %" PRId64 " on rank %d" SAME_ARGUMENTS,
                 own->name, first->whole, other->whole, rank);
    else
        job_fail(job, "%s differs: %.15g on rank 0 and %.15g on rank %d" SAME_ARGUMENTS, own->name,
                 first->real, other->real, rank);
}

bool job_compare(tool_job *job, const job_setting *settings, size_t count)
{
    /* Only the values of these are read: their names point into other processes. */
    job_setting *all = job_all_gather(job, settings, count * sizeof *all);
    for (int rank = 1; all && !job->error && rank < job->size; rank++) {
        for (size_t i = 0; i < count; i++)
            compare_setting(job, &settings[i], &all[i], &all[(size_t)rank * count + i], rank);
    }
    free(all);
    return !job->error;
}

bool job_load_plan(tool_job *job)
{
    const char *path = job->arguments.operands[0];
    if (job->size > 1 && strcmp(path, "-") == 0)
        job_fail(job, "standard input reaches only one rank; give the plan as a file");
    else
        job->plan = tool_load_plan(&job->arguments, path, &job->error);
    return job_agree(job);
}

bool job_create_runtime(tool_job *job, shardplan_options options)
{
    shardplan_runtime_info info = {.size = sizeof info};
    options.size = sizeof options;
    options.progress = relay_progress;
    options.progress_context = job;
    if (shardplan_runtime_create(job->plan, job->comm, &options, &job->runtime, &job->error) !=
        SHARDPLAN_OK)
        return false;
    clear_progress(job);
    shardplan_runtime_describe(job->runtime, &info);
    if (info.notice && job->rank == 0)
        (void)fprintf(stderr, "%s: %s\n", job->command.name, info.notice);
    return true;
}

static void name_subject(tool_job *job)
{
    shardplan_error *faults = job->error;
    job->error = NULL;
    for (size_t i = 0; i < shardplan_error_count(faults); i++)
        job_fail(job, "%s: %s", job->subject, shardplan_error_fault(faults, i));
    shardplan_error_destroy(faults);
}

int job_finish(tool_job *job, int status)
{
    job_agree(job);
    clear_progress(job);
    if (job->subject)
        name_subject(job);
    /* Rank 0 may be the silent one, and is then not there to speak for all. */
    if (shardplan_error_status(job->error) == SHARDPLAN_TRANSPORT_ERROR)
        job->command.silent = false;
    const int outcome = tool_finish(&job->command, job->error);
    /* mpirun ends all ranks when the first exits with a failure, so none leaves before that. */
    (void)shardplan_comm_agree(job->comm, SHARDPLAN_OK, NULL, NULL);
    shardplan_runtime_destroy(job->runtime);
    shardplan_plan_destroy(job->plan);
    shardplan_comm_destroy(job->comm);
    return status == TOOL_CONTINUE || status == TOOL_SUCCESS ? outcome : status;
}
