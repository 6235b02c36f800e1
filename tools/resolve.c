#include "tools/commands.h"
#include "tools/paths.h"
#include "tools/plan_file.h"

#include <stdio.h>
#include <string.h>

int tool_resolve(int argc, char **argv)
{
    bool with_shards = false;
    const char *output = "-", *from = NULL;
    const tool_flag flags[] = {
        {"shards", .help = "list each table's shards", .on = &with_shards},
        {"from", "OLD", "move few bytes from the resolved plan OLD", .text = &from},
        {"output", "FILE", "write to FILE, whole or not at all", .letter = 'o', .text = &output},
        {0}};
    const tool_command command = {.name = "shardplan resolve",
                                  .usage = "PLAN [--from OLD] [--shards] [-o FILE]",
                                  .summary = "Prints the plan with a directive on every table.",
                                  .flags = flags,
                                  .min_operands = 1,
                                  .max_operands = 1};
    tool_arguments arguments;
    const int status = tool_parse(&command, argc, argv, &arguments);
    if (status != TOOL_CONTINUE)
        return status;
    if (from && strcmp(from, "-") == 0 && strcmp(arguments.operands[0], "-") == 0)
        return tool_wrong_usage(&command, "PLAN and --from cannot share standard input");
    shardplan_error *error = NULL;
    char *text = NULL;
    const tool_result result = {"-o", strcmp(output, "-") == 0 ? NULL : output};
    if (from && !tool_same_file(from, arguments.operands[0]) &&
        !tool_spare_file(result, "--from", from, &error))
        return tool_finish(&command, error);
    /* The flags describe the new plan alone. */
    shardplan_plan *previous =
        from ? tool_load_plan(&(tool_arguments){.allow_overflow = true}, from, &error) : NULL;
    arguments.previous = previous;
    shardplan_plan *plan = error ? NULL : tool_load_plan(&arguments, arguments.operands[0], &error);
    shardplan_plan_destroy(previous);
    if (plan)
        tool_warn_of_card(&command, plan);
    if (plan && !result.path)
        shardplan_plan_to_json(plan, with_shards, &text, &error);
    else if (plan && tool_spare_profile(result, arguments.operands[0], plan, &error))
        shardplan_plan_save(plan, with_shards, output, &error);
    tool_print_result(text);
    shardplan_plan_destroy(plan);
    return tool_finish(&command, error);
}
