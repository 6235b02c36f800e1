#include "tools/commands.h"
#include "tools/options.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name, *help;
    int (*run)(int argc, char **argv);
} subcommands[] = {
    {"validate", "report every fault of some plans", tool_validate},
    {"resolve", "print a plan with a directive on every table", tool_resolve},
    {"explain", "show memory, traffic and predicted time", tool_explain},
    {"diff", "show what moves from one plan to another", tool_diff},
    {"profile", "measure a plan's ids in batch files", tool_profile},
};
enum { SUBCOMMAND_COUNT = sizeof subcommands / sizeof subcommands[0] };

static const tool_command command = {.name = "shardplan", .usage = "COMMAND [FLAG...] PLAN..."};

static void print_help(void)
{
    printf(
        "Usage: %s %s\n\nChecks and completes plans for sharding embedding tables. A PLAN of - is "
        "standard input.\n\nCommands:\n",
        command.name, command.usage);
    for (int i = 0; i < SUBCOMMAND_COUNT; i++)
        printf("  %-10s%s\n", subcommands[i].name, subcommands[i].help);
    printf("\n'shardplan COMMAND --help' lists a command's flags, and 'shardplan --version' prints "
           "the version.\n");
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return tool_wrong_usage(&command, "a command is missing");
    for (int i = 0; i < SUBCOMMAND_COUNT; i++) {
        if (strcmp(argv[1], subcommands[i].name) == 0)
            return subcommands[i].run(argc - 1, argv + 1);
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        print_help();
    else if (strcmp(argv[1], "--version") == 0)
        printf("shardplan %s\n", shardplan_version());
    else
        return tool_wrong_usage(&command, "%s is not a command", argv[1]);
    return tool_finish(&command, NULL);
}
