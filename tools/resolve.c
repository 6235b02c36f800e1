#include "tools/commands.h"
#include "tools/paths.h"
#include "tools/plan_file.h"

#include <stdio.h>
#include <string.h>

int tool_resolve(int argc, char **argv)
{
    bool with_shards = false;
    const char *output = "-";
    const tool_flag flags[] = {
        {"shards", .help = "list each table's shards", .on = &with_shards},
        {"output", "FILE", "write to FILE, whole or not at all", .letter = 'o', .text = &output},
        {0}};
    const tool_command command = {.name = "shardplan resolve",
                                  .usage = "PLAN [--shards] [-o FILE]",
                                  .summary = "Prints the plan with a directive on every table.",
                                  .flags = flags,
                                  .min_operands = 1,
                                  .max_operands = 1};
    tool_arguments arguments;
    const int status = tool_parse(&command, argc, argv, &arguments);
    if (status != TOOL_CONTINUE)
        return status;
    shardplan_error *error = NULL;
    char *text = NULL;
    shardplan_plan *plan = tool_load_plan(&arguments, arguments.operands[0], &error);
    if (plan)
        tool_warn_of_card(&command, plan);
    if (plan && strcmp(output, "-") == 0)
        shardplan_plan_to_json(plan, with_shards, &text, &error);
    else if (plan &&
             tool_spare_profile((tool_result){"-o", output}, arguments.operands[0], plan, &error))
        shardplan_plan_save(plan, with_shards, output, &error);
    if (text)
        (void)fputs(text, stdout);
    shardplan_text_destroy(text);
    shardplan_plan_destroy(plan);
    return tool_finish(&command, error);
}
