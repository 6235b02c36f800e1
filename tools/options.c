#include "tools/options.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool tool_vfail(shardplan_error **error, const char *format, va_list arguments)
{
    char *message;
    const bool formatted = vasprintf(&message, format, arguments) >= 0;
    shardplan_error_add(error, SHARDPLAN_INVALID,
                        formatted ? message : "out of memory for a message");
    if (formatted)
        free(message);
    return false;
}

bool tool_fail(shardplan_error **error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tool_vfail(error, format, arguments);
    va_end(arguments);
    return false;
}

void tool_print_text(FILE *stream, const char *text)
{
    shardplan_error *escaped = NULL;
    shardplan_error_add(&escaped, SHARDPLAN_INVALID, text);
    (void)fputs(shardplan_error_message(escaped), stream);
    shardplan_error_destroy(escaped);
}

void tool_print_result(char *text)
{
    if (text)
        (void)fputs(text, stdout);
    shardplan_text_destroy(text);
}

int tool_wrong_usage(const tool_command *command, const char *format, ...)
{
    if (command->silent)
        return TOOL_WRONG_USAGE;
    shardplan_error *fault = NULL;
    va_list arguments;
    va_start(arguments, format);
    tool_vfail(&fault, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "%s: %s\nUsage: %s %s\nTry '%s --help'.\n", command->name,
                  shardplan_error_message(fault), command->name, command->usage, command->name);
    shardplan_error_destroy(fault);
    return TOOL_WRONG_USAGE;
}

int tool_finish(const tool_command *command, shardplan_error *error)
{
    for (size_t i = 0; !command->silent && i < shardplan_error_count(error); i++)
        (void)fprintf(stderr, "%s: %s\n", command->name, shardplan_error_fault(error, i));
    int status = error ? TOOL_FAILURE : TOOL_SUCCESS;
    shardplan_error_destroy(error);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        (void)fprintf(stderr, "%s: cannot write to standard output: %s\n", command->name,
                      strerror(errno));
        status = TOOL_FAILURE;
    }
    return status;
}

static bool parse_whole(const char *text, int64_t min, int64_t max, int64_t *out)
{
    char *end;
    errno = 0;
    const long long value = strtoll(text, &end, 10);
    if (end == text || *end || isspace((unsigned char)*text) || errno || value < min || value > max)
        return false;
    *out = value;
    return true;
}

bool tool_parse_real(const char *text, double *out)
{
    char *end;
    const double value = strtod(text, &end);
    if (end == text || *end || isspace((unsigned char)*text) || !isfinite(value))
        return false;
    *out = value;
    return true;
}

static bool parse_dtype(const char *text, shardplan_dtype *out)
{
    static const char *const aliases[] = {
        [SHARDPLAN_FP32] = "float32", [SHARDPLAN_FP16] = "float16", [SHARDPLAN_BF16] = "bfloat16"};
    for (shardplan_dtype dtype = SHARDPLAN_FP32; dtype <= SHARDPLAN_BF16; dtype++) {
        if (strcasecmp(text, shardplan_dtype_name(dtype)) == 0 ||
            strcasecmp(text, aliases[dtype]) == 0) {
            *out = dtype;
            return true;
        }
    }
    return false;
}

static void print_flags(const char *heading, const tool_flag *flags)
{
    if (flags)
        printf("\n%s:\n", heading);
    for (const tool_flag *flag = flags; flag && flag->name; flag++) {
        const int width = (flag->letter ? printf("  -%c, ", flag->letter) : printf("      ")) +
                          printf("--%s %s", flag->name, flag->value ? flag->value : "");
        printf("%*s %s\n", width < 30 ? 30 - width : 0, "", flag->help);
    }
}

static int add_to_list(const tool_command *command, tool_list *list, const char *value)
{
    const char **items =
        (const char **)realloc((void *)list->items, (list->count + 1) * sizeof *items);
    if (!items) {
        (void)fprintf(stderr, "%s: out of memory\n", command->name);
        return TOOL_FAILURE;
    }
    items[list->count++] = value;
    list->items = items;
    return TOOL_CONTINUE;
}

static int set_flag(const tool_command *command, const tool_flag *flag, const char *value)
{
    if (flag->on)
        *flag->on = true;
    else if (!value || !*value)
        return tool_wrong_usage(command, "--%s needs a value, %s", flag->name, flag->value);
    else if (flag->list)
        return add_to_list(command, flag->list, value);
    else if (flag->text)
        *flag->text = value;
    else if (flag->positive && (!tool_parse_real(value, flag->positive) || *flag->positive <= 0))
        return tool_wrong_usage(command, "--%s is \"%s\"; allowed: a number above 0", flag->name,
                                value);
    else if (flag->dtype && !parse_dtype(value, flag->dtype))
        return tool_wrong_usage(command, "--%s is \"%s\"; allowed: fp32, fp16, bf16", flag->name,
                                value);
    else if (flag->number && !parse_whole(value, flag->min, flag->max, flag->number))
        return tool_wrong_usage(
            command, "--%s is \"%s\"; allowed: a whole number from %" PRId64 " to %" PRId64,
            flag->name, value, flag->min, flag->max);
    return TOOL_CONTINUE;
}

enum { MOST_FLAGS = 64, OPERAND = 1, WITHOUT_LETTER = UCHAR_MAX + 1 };

/* A command's flags as getopt_long() takes them. It gives back an index of `flags`. */
typedef struct {
    const tool_flag *flags[WITHOUT_LETTER + MOST_FLAGS];
    struct option options[MOST_FLAGS + 1];
    char letters[2 * MOST_FLAGS + 3];
    int count;
} flag_table;

static void add_flags(flag_table *table, const tool_flag *flags)
{
    for (const tool_flag *flag = flags; flag && flag->name; flag++) {
        assert(table->count < MOST_FLAGS);
        const int code = flag->letter ? (unsigned char)flag->letter : WITHOUT_LETTER + table->count;
        table->flags[code] = flag;
        table->options[table->count++] =
            (struct option){flag->name, flag->on ? no_argument : required_argument, NULL, code};
        if (flag->letter)
            (void)sprintf(strchr(table->letters, '\0'), flag->on ? "%c" : "%c:", flag->letter);
    }
}

/* An abbreviation is refused, as it would change its meaning when a flag is added. */
static bool spells_out(const char *word, const tool_flag *flag)
{
    return word[1] == '-' ? strcspn(word + 2, "=") == strlen(flag->name) : word[2] == '\0';
}

/* Gathers the operands at the start of the words. */
static int read_words(const tool_command *command, const flag_table *table, int argc, char **argv,
                      tool_arguments *out)
{
    int status = TOOL_CONTINUE, code;
    tool_list *open_list = NULL; /* takes the words past the last operand, as a glob gives */
    out->operands = argv + 1;
    optind = 0;
    for (int at = 1; status == TOOL_CONTINUE &&
                     (code = getopt_long(argc, argv, table->letters, table->options, NULL)) != -1;
         at = optind) {
        if (code == OPERAND) {
            if (open_list && out->operand_count == command->max_operands)
                status = add_to_list(command, open_list, optarg);
            else
                out->operands[out->operand_count++] = optarg;
            continue;
        }
        const bool has_fault = code == '?' || code == ':';
        const tool_flag *flag = table->flags[has_fault ? (optopt > 0 ? optopt : 0) : code];
        if (!flag || !spells_out(argv[at], flag))
            return tool_wrong_usage(command, "unknown flag %s", argv[at]);
        if (code == '?')
            return tool_wrong_usage(command, "--%s takes no value", flag->name);
        open_list = flag->list;
        status = set_flag(command, flag, has_fault ? NULL : optarg);
    }
    while (optind < argc)
        out->operands[out->operand_count++] = argv[optind++];
    return status;
}

static int check_arguments(const tool_command *command, const char *device, const char *memory,
                           tool_arguments *out)
{
    if (device) {
        out->has_device = true;
        out->device = strcasecmp(device, "cuda") == 0 ? SHARDPLAN_CUDA : SHARDPLAN_CPU;
        if (strcasecmp(device, shardplan_device_name(out->device)) != 0)
            return tool_wrong_usage(command, "--device is \"%s\"; allowed: cpu, cuda", device);
    }
    shardplan_error *error = NULL;
    if (memory && shardplan_parse_bytes(memory, &out->memory_per_rank, &error) != SHARDPLAN_OK) {
        tool_wrong_usage(command, "--memory-per-rank: %s", shardplan_error_message(error));
        shardplan_error_destroy(error);
        return TOOL_WRONG_USAGE;
    }
    if (out->operand_count < command->min_operands)
        return tool_wrong_usage(command, "a plan file is missing");
    if (out->operand_count > command->max_operands)
        return tool_wrong_usage(command, "one argument too many: %s",
                                out->operands[command->max_operands]);
    return TOOL_CONTINUE;
}

int tool_parse(const tool_command *command, int argc, char **argv, tool_arguments *out)
{
    const char *device = NULL, *memory = NULL;
    bool help = false, version = false;
    *out = (tool_arguments){0};
    const tool_flag overrides[] = {
        {"world-size", "N", "ranks", .number = &out->world_size, .min = 1, .max = INT_MAX},
        {"local-size", "N", "ranks per host", .number = &out->local_size, .min = 1, .max = INT_MAX},
        {"device", "cpu|cuda", "where the tables lie", .text = &device},
        {"memory-per-rank", "BYTES", "such as 80GiB", .text = &memory},
        {"batch-size", "N", "bags per rank", .number = &out->batch_size, .min = 1,
         .max = INT64_MAX},
        {"unpin", .help = "treat every table as auto", .on = &out->unpin},
        {0}};
    const tool_flag others[] = {{"timeout", "SECONDS", "to wait for a silent rank (600)",
                                 .positive = &out->timeout_seconds},
                                {"help", .help = "print this help", .letter = 'h', .on = &help},
                                {"version", .help = "print the version", .on = &version},
                                {0}};
    const tool_flag *general = others + !command->has_ranks;
    flag_table table = {.letters = "-:"}; /* operands in their order, and no messages */
    add_flags(&table, command->flags);
    add_flags(&table, overrides);
    add_flags(&table, general);
    const int status = read_words(command, &table, argc, argv, out);
    if (status != TOOL_CONTINUE)
        return status;
    if (!help && !version)
        return check_arguments(command, device, memory, out);
    if (help && !command->silent) {
        printf("Usage: %s %s\n\n%s\n", command->name, command->usage, command->summary);
        print_flags("Flags", command->flags);
        print_flags("Flags that override the plan", overrides);
        print_flags("Other flags", general);
    } else if (!command->silent) {
        printf("%.*s %s\n", (int)strcspn(command->name, " "), command->name, shardplan_version());
    }
    return tool_finish(command, NULL);
}
