#ifndef SP_TOOLS_PLAN_FILE_H
#define SP_TOOLS_PLAN_FILE_H

#include "tools/options.h"

/* Applies the flags that override a plan. */
void tool_override(const tool_arguments *arguments, shardplan_builder *builder);
/* The plan in a file, or on standard input for "-", with the overriding flags applied. NULL adds to
 * `error`. */
shardplan_plan *tool_load_plan(const tool_arguments *arguments, const char *path,
                               shardplan_error **error);
/* Says on standard error which ranks pass their card's memory. */
void tool_warn_of_card(const tool_command *command, const shardplan_plan *plan);

#endif
