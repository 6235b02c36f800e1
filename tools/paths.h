/* Keeps a command's results from replacing the files that it reads. */
#ifndef SP_TOOLS_PATHS_H
#define SP_TOOLS_PATHS_H

#include "tools/options.h"

/* A file to write. Without a path there is none. */
typedef struct {
    const char *flag, *path;
} tool_result;

/* Whether both lead to one regular file, which need not exist yet. */
bool tool_same_file(const char *a, const char *b);

/* Each fails if the result would replace that file. `what` names it in the message. */
bool tool_spare_file(tool_result result, const char *what, const char *path,
                     shardplan_error **error);
bool tool_spare_batches(tool_result result, const tool_list *inputs, shardplan_error **error);
bool tool_spare_plan(tool_result result, const char *plan_path, shardplan_error **error);
bool tool_spare_profile(tool_result result, const char *plan_path, const shardplan_plan *plan,
                        shardplan_error **error);

#endif
