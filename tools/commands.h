/* The subcommands of `shardplan`. Each takes the words from its own name on, and gives the exit
 * status. */
#ifndef SP_TOOLS_COMMANDS_H
#define SP_TOOLS_COMMANDS_H

int tool_validate(int argc, char **argv);
int tool_resolve(int argc, char **argv);
int tool_explain(int argc, char **argv);
int tool_diff(int argc, char **argv);
int tool_profile(int argc, char **argv);

#endif
