/* What the commands share: their flags and their exit statuses.
 *
 *     const tool_flag flags[] = {{"json", .help = "print JSON", .on = &json}, {0}};
 *     const tool_command command = {"shardplan-bench", "PLAN", "Times a plan.", flags, 1, 1};
 *     tool_arguments arguments;
 *     int status = tool_parse(&command, argc, argv, &arguments);
 *     if (status != TOOL_CONTINUE)
 *         return status;
 */
#ifndef SP_TOOLS_OPTIONS_H
#define SP_TOOLS_OPTIONS_H

#include <shardplan/plan.h>

#include <stdarg.h>
#include <stdio.h>

enum { TOOL_CONTINUE = -1, TOOL_SUCCESS = 0, TOOL_FAILURE = 1, TOOL_WRONG_USAGE = 2 };

/* The values of a flag that may be repeated. Start from {0}, and free() `items`. */
typedef struct {
    const char **items;
    size_t count;
} tool_list;

/* A flag sets what one of its pointers names, and leaves that alone if it is not given. */
typedef struct {
    const char *name;  /* without its dashes */
    const char *value; /* as the help names it, such as "FILE"; NULL with `on` */
    const char *help;
    char letter; /* of its short form, or 0 */
    bool *on;
    const char **text;
    int64_t *number; /* a whole one, from min to max */
    int64_t min, max;
    double *positive;
    shardplan_dtype *dtype; /* of floats */
    tool_list *list;
} tool_flag;

typedef struct {
    const char *name;       /* such as "shardplan resolve" */
    const char *usage;      /* what follows the name in the help's first line */
    const char *summary;    /* for the help */
    const tool_flag *flags; /* its own, up to one without a name; or NULL */
    size_t min_operands, max_operands;
    bool silent;    /* prints nothing, as suits every rank but one */
    bool has_ranks; /* and so takes --timeout */
} tool_command;

typedef struct {
    char **operands;
    size_t operand_count;
    /* The flags that override a plan; 0 where not given. */
    int64_t world_size, local_size, memory_per_rank, batch_size;
    shardplan_device device;
    bool has_device, unpin;
    double timeout_seconds; /* 0 where not given */
    /* No common flag sets these, but a command may. */
    int64_t max_rows, accumulate;
    const shardplan_plan *previous;
    bool allow_overflow;
} tool_arguments;

/* Reads the command's flags, the overriding ones, --help and --version. Gives TOOL_CONTINUE, or the
 * status to exit with once it has printed what there is to say. */
int tool_parse(const tool_command *command, int argc, char **argv, tool_arguments *out);

/* Adds a fault, and gives false. */
bool tool_fail(shardplan_error **error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
bool tool_vfail(shardplan_error **error, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));

/* Prints a user's text, such as a file's name, so that it cannot steer the terminal. */
void tool_print_text(FILE *stream, const char *text);

/* Prints a text of the library's, which may be NULL, and destroys it. */
void tool_print_result(char *text);

/* Prints a fault of usage, and gives TOOL_WRONG_USAGE. */
int tool_wrong_usage(const tool_command *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Takes all of `text`, as a finite number, or fails. */
bool tool_parse_real(const char *text, double *out);

/* Prints an error's faults, destroys it and gives the exit status. With NULL that is success,
 * unless standard output could not be written. */
int tool_finish(const tool_command *command, shardplan_error *error);

#endif
