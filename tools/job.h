/* What the commands that run under mpirun share: their ranks, a plan and a runtime, progress on a
 * terminal, and one report of a failure.
 *
 *     tool_job job;
 *     int status = job_start(&job, &command, argc, argv);
 *     if (status == TOOL_CONTINUE && job_load_plan(&job) && job_create_runtime(&job, options))
 *         ...
 *     return job_finish(&job, status);
 *
 * A job has failed once `error` is set; pass &job.error to the library. */
#ifndef SP_TOOLS_JOB_H
#define SP_TOOLS_JOB_H

#include "tools/options.h"

#include <shardplan/runtime.h>

typedef struct {
    tool_command command;
    tool_arguments arguments; /* the first operand is the plan */
    shardplan_comm *comm;
    int rank, size;
    shardplan_plan *plan;
    shardplan_runtime *runtime;
    shardplan_error *error;
    const char *subject; /* NULL, or what the error is about, such as a file */
    bool all_failed;
    bool shows_progress, progress_on_screen;
    double next_progress_at;
} tool_job;

/* Joins the other ranks and reads the arguments. Gives TOOL_CONTINUE, or the exit status of all. */
int job_start(tool_job *job, const tool_command *command, int argc, char **argv);
/* Prints the error on rank 0, releases the runtime and the plan, and gives the exit status:
 * `status` unless that is TOOL_CONTINUE. Collective. */
int job_finish(tool_job *job, int status);

/* An argument that ranks must share, or their calls would not match. */
typedef struct {
    const char *name;
    enum { JOB_SWITCH, JOB_WHOLE, JOB_REAL } kind;
    int64_t whole; /* also of a switch */
    double real;
} job_setting;

/* Fails on every rank, giving both sides, unless all have the same settings. Collective. */
bool job_compare(tool_job *job, const job_setting *settings, size_t count);

/* Both are collective. The runtime shows progress, and its notice is printed once. */
bool job_load_plan(tool_job *job);
bool job_create_runtime(tool_job *job, shardplan_options options);

/* Adds a fault on this rank alone, and gives false. */
bool job_fail(tool_job *job, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Prints each as a warning, on rank 0, and destroys them. */
void job_warn(tool_job *job, shardplan_error *warnings);
/* A zeroed array to free(), or NULL once the job has failed on this rank. */
void *job_alloc(tool_job *job, size_t count, size_t size);
/* Whether all is well on every rank; if not, all have the same error. Collective, so it belongs
 * between work that may fail on one rank and the next collective call. */
bool job_agree(tool_job *job);

/* Agrees, and gives every rank's `bytes` in an array to free(); NULL after a failure. Collective.
 */
void *job_all_gather(tool_job *job, const void *own, size_t bytes);

/* Seconds on a clock that never goes back. */
double job_now(void);

/* Draws one line, on rank 0 and only on a terminal. It goes once `done` reaches `total`. */
void job_progress(tool_job *job, const char *what, int64_t done, int64_t total);

#endif
