#include "tools/commands.h"
#include "tools/plan_file.h"

#include <stdio.h>

static void print_count(size_t count, const char *noun)
{
    printf("%zu %s%s", count, noun, count == 1 ? "" : "s");
}

static void print_summary(const char *path, const shardplan_plan *plan)
{
    shardplan_topology topology = {.size = sizeof topology};
    shardplan_plan_topology(plan, &topology);
    tool_print_text(stdout, path);
    printf(": valid, ");
    print_count(shardplan_plan_table_count(plan), "table");
    if (shardplan_plan_layer_count(plan) > 0) {
        printf(" and ");
        print_count(shardplan_plan_layer_count(plan), "layer");
    }
    printf(" on ");
    print_count((size_t)topology.world_size, "rank");
    printf("\n");
}

int tool_validate(int argc, char **argv)
{
    const tool_command command = {.name = "shardplan validate",
                                  .usage = "PLAN...",
                                  .summary = "Reports every fault of each plan.",
                                  .min_operands = 1,
                                  .max_operands = SIZE_MAX};
    tool_arguments arguments;
    int status = tool_parse(&command, argc, argv, &arguments);
    if (status != TOOL_CONTINUE)
        return status;
    status = TOOL_SUCCESS;
    for (size_t i = 0; i < arguments.operand_count; i++) {
        shardplan_error *error = NULL;
        shardplan_plan *plan = tool_load_plan(&arguments, arguments.operands[i], &error);
        if (plan) {
            tool_warn_of_card(&command, plan);
            print_summary(arguments.operands[i], plan);
        }
        shardplan_plan_destroy(plan);
        if (tool_finish(&command, error) != TOOL_SUCCESS)
            status = TOOL_FAILURE;
    }
    return status;
}
