/* The files of a run: what can be known of them before any work, loading, and saving. All calls
 * but the last are collective. */
#ifndef SP_TOOLS_RUN_FILES_H
#define SP_TOOLS_RUN_FILES_H

#include "tools/job.h"

#include <shardplan/checkpoint.h>

typedef struct {
    /* From the flags. */
    tool_list inputs, weight_paths;
    const char *output, *save, *save_changes;
    bool weights_only, warm_start, no_verify;
    int64_t accumulate;

    shardplan_weights *weights; /* or NULL */
    int64_t training_steps;     /* among the inputs */
    bool saves_over_weights;
    const char **metadata_keys, **metadata_values; /* that carry over from the weights */
    size_t metadata_count;
} run_files;

/* Finds what would otherwise fail, or destroy a file, after hours of work. Needs the plan. */
bool files_check(tool_job *job, run_files *files);
/* Both need the runtime. */
bool files_load(tool_job *job, const run_files *files);
bool files_save(tool_job *job, const run_files *files);
void files_close(run_files *files);

#endif
