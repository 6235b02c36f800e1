/* The subcommands that describe plans. Both take a plan that is past its memory. */
#include "tools/commands.h"
#include "tools/paths.h"
#include "tools/plan_file.h"

#include <shardplan/explain.h>
#include <shardplan/spmd.h>

#include <stdio.h>
#include <string.h>

static shardplan_format format_of(bool json)
{
    return json ? SHARDPLAN_FORMAT_JSON : SHARDPLAN_FORMAT_TEXT;
}

static void explain(const shardplan_plan *plan, shardplan_format format, const char *svg,
                    char **text, shardplan_error **error)
{
    shardplan_report *report;
    if (shardplan_report_create(plan, &report, error) == SHARDPLAN_OK &&
        (!svg || shardplan_report_save(report, SHARDPLAN_FORMAT_SVG, svg, error) == SHARDPLAN_OK))
        shardplan_report_render(report, format, text, error);
    shardplan_report_destroy(report);
}

int tool_explain(int argc, char **argv)
{
    bool json = false, schedule = false;
    const char *svg = NULL;
    const tool_flag flags[] = {
        {"json", .help = "print JSON", .on = &json},
        {"svg", "FILE", "also draw the ranks, to FILE; - prints only that", .text = &svg},
        {"schedule", .help = "print the dense layers' schedule instead", .on = &schedule},
        {0}};
    const tool_command command = {
        .name = "shardplan explain",
        .usage = "PLAN [--json] [--svg FILE] [--schedule]",
        .summary = "Prints memory, traffic and predicted time, by rank and by table.",
        .flags = flags,
        .min_operands = 1,
        .max_operands = 1};
    tool_arguments arguments;
    const int status = tool_parse(&command, argc, argv, &arguments);
    if (status != TOOL_CONTINUE)
        return status;
    if (schedule && (json || svg))
        return tool_wrong_usage(&command, "--schedule goes with neither --json nor --svg");
    const bool prints_svg = svg && strcmp(svg, "-") == 0;
    if (prints_svg && json)
        return tool_wrong_usage(&command, "--json and --svg - cannot share standard output");
    shardplan_error *error = NULL;
    char *text = NULL;
    arguments.allow_overflow = true;
    const char *path = arguments.operands[0];
    const tool_result drawing = {"--svg", svg};
    shardplan_plan *plan = tool_load_plan(&arguments, path, &error);
    if (plan && schedule)
        shardplan_schedule_explain(plan, &text, &error);
    else if (plan && prints_svg)
        explain(plan, SHARDPLAN_FORMAT_SVG, NULL, &text, &error);
    else if (plan && tool_spare_plan(drawing, path, &error) &&
             tool_spare_profile(drawing, path, plan, &error))
        explain(plan, format_of(json), svg, &text, &error);
    tool_print_result(text);
    shardplan_plan_destroy(plan);
    return tool_finish(&command, error);
}

int tool_diff(int argc, char **argv)
{
    bool json = false;
    const tool_flag flags[] = {{"json", .help = "print JSON", .on = &json}, {0}};
    const tool_command command = {
        .name = "shardplan diff",
        .usage = "OLD NEW [--json]",
        .summary = "Prints which tables move, how many bytes, and the change in predicted time.",
        .flags = flags,
        .min_operands = 2,
        .max_operands = 2};
    tool_arguments arguments;
    const int status = tool_parse(&command, argc, argv, &arguments);
    if (status != TOOL_CONTINUE)
        return status;
    shardplan_diff *diff = NULL;
    shardplan_error *error = NULL;
    char *text = NULL;
    arguments.allow_overflow = true;
    shardplan_plan *before = tool_load_plan(&arguments, arguments.operands[0], &error);
    shardplan_plan *after = tool_load_plan(&arguments, arguments.operands[1], &error);
    if (before && after && shardplan_diff_create(before, after, &diff, &error) == SHARDPLAN_OK)
        shardplan_diff_render(diff, format_of(json), &text, &error);
    tool_print_result(text);
    shardplan_diff_destroy(diff);
    shardplan_plan_destroy(before);
    shardplan_plan_destroy(after);
    return tool_finish(&command, error);
}
