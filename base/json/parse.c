#include "base/json/parse.h"

#include "base/alloc.h"
#include "base/json/write.h"
#include "base/unicode.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_FILE_BYTES = 256 << 20 };

static bool is_one_of(char c, const char *set)
{
    return c != '\0' && strchr(set, c);
}

/* The last byte before `c` that is not white space, or the text's first. */
static const char *before_spaces(const char *text, const char *c)
{
    while (c > text && is_one_of(*--c, " \t\r\n"))
        ;
    return c;
}

static void describe_repeated_key(sp_text *out, const char *text, const char *closing_quote)
{
    const char *key = closing_quote;
    while (key - 2 > text && (key[-1] != '"' || key[-2] == '\\'))
        key--;
    sp_put(out, "the key ");
    sp_put_quoted(out, key, (size_t)(closing_quote - key), SP_SHOWN_BYTES);
    sp_put(out, " is repeated; an object may have each key once");
}

typedef struct {
    size_t line, column;
} place;

static place place_of(const char *text, const char *at)
{
    place found = {.line = 1};
    for (const char *c = text; c <= at; c++) {
        if (c > text && c[-1] == '\n')
            found = (place){.line = found.line + 1};
        found.column += (*c & 0xc0) != 0x80; /* a character may take several bytes */
    }
    return found;
}

/* jansson's own words quote the token, which may hold anything. */
static void put_printable(sp_text *out, const char *words)
{
    for (const char *c = words; *c;) {
        const size_t valid = sp_utf8_length(c, (size_t)(sp_next_character(c) - c));
        if (valid == 0 || sp_is_control(c))
            sp_put(out, "?");
        else
            sp_text_append(out, c, valid);
        c += SP_MAX(valid, 1);
    }
}

/* `last` ends the token that jansson could not use. The commonest causes get plainer words. */
static void describe_syntax(sp_text *out, const char *text, const char *last,
                            const json_error_t *fault)
{
    const enum json_error_code code = json_error_code(fault);
    if (code == json_error_invalid_utf8) {
        sp_put(out, "the text is not valid UTF-8; save the file in that encoding");
    } else if (code == json_error_duplicate_key) {
        describe_repeated_key(out, text, last);
    } else if (code == json_error_premature_end_of_input) {
        sp_put(out, "the text ends too soon; is the file cut short?");
    } else if (is_one_of(*last, "/#")) {
        sp_put(out, "JSON has no comments; put the text in a \"description\" key");
    } else if (is_one_of(*last, "]}") && *before_spaces(text, last) == ',') {
        sp_text_printf(out, "a trailing comma stands before this '%c'; remove it from line %zu",
                       *last, place_of(text, before_spaces(text, last)).line);
    } else {
        sp_put(out, "not valid JSON: ");
        put_printable(out, fault->text);
    }
}

static shardplan_status refuse_syntax(const char *text, size_t length, const char *source,
                                      const json_error_t *fault, shardplan_error **error)
{
    const char *last = text + SP_MIN((size_t)SP_MAX(fault->position, 1), length) - 1;
    const place at = place_of(text, last);
    sp_text cause = {0};
    describe_syntax(&cause, text, last, fault);
    const shardplan_status status =
        cause.failed ? sp_out_of_memory(error, source)
                     : sp_fail(error, SHARDPLAN_INVALID, "%s: line %zu, column %zu: %s", source,
                               at.line, at.column, cause.data);
    free(cause.data);
    return status;
}

static shardplan_status parse_utf8(const char *text, size_t length, const char *source,
                                   sp_json_guard *guard, json_t **document, shardplan_error **error)
{
    if (length == 0)
        return sp_fail(error, SHARDPLAN_INVALID, "%s is empty; allowed: a JSON object", source);
    size_t longest;
    const char *limit = guard(text, length, &longest);
    if (limit)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: %s", source, limit);

    enum { LONGEST_NUMBER = 1000 };
    longest = SP_MAX(longest, (size_t)LONGEST_NUMBER);
    /* A NUL in a string and a number past 64 bits are let in, to be refused with their paths. */
    const size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_ANY | JSON_ALLOW_NUL;
    json_error_t fault = {0};
    json_t *value = sp_load_json(text, length, longest, flags, &fault);
    if (!value && json_error_code(&fault) == json_error_numeric_overflow)
        value = sp_load_json(text, length, longest, flags | JSON_DECODE_INT_AS_REAL, &fault);
    if (!value && errno == ENOMEM)
        return sp_out_of_memory(error, source);
    if (!value)
        return refuse_syntax(text, length, source, &fault, error);
    if (!json_is_object(value)) {
        const char *found = json_is_array(value) ? "a list" : "a single value";
        json_decref(value);
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s holds %s; allowed: an object, such as {\"version\": 1, ...}", source,
                       found);
    }
    *document = value;
    return SHARDPLAN_OK;
}

static shardplan_status parse_utf16(const char *text, size_t length, const char *source,
                                    sp_json_guard *guard, json_t **document,
                                    shardplan_error **error)
{
    sp_text utf8 = {0};
    shardplan_status status;
    const bool converted = sp_append_utf16(&utf8, text, length);
    if (utf8.failed || (!converted && errno == ENOMEM))
        status = sp_out_of_memory(error, source);
    else if (!converted)
        status =
            sp_fail(error, SHARDPLAN_INVALID,
                    "%s starts as UTF-16, but holds half a character; save it as UTF-8", source);
    else
        status = parse_utf8(utf8.data, utf8.length, source, guard, document, error);
    free(utf8.data);
    return status;
}

static shardplan_status refuse_size(const char *source, shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_INVALID, "%s is too large; allowed: at most 256 MiB (%d bytes)",
                   source, MAX_FILE_BYTES);
}

static bool starts_with(const char *text, size_t length, const char *mark)
{
    return length >= strlen(mark) && memcmp(text, mark, strlen(mark)) == 0;
}

shardplan_status sp_parse_object(const char *text, size_t length, const char *source,
                                 sp_json_guard *guard, json_t **document, shardplan_error **error)
{
    if (length > MAX_FILE_BYTES)
        return refuse_size(source, error);
    if (length >= 4 && memmem(text, 4, "\0\0", 2))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is binary data or UTF-32; allowed: JSON text in UTF-8", source);
    if (starts_with(text, length, "\xfe\xff") || starts_with(text, length, "\xff\xfe"))
        return parse_utf16(text, length, source, guard, document, error);
    /* JSON starts within ASCII, so in UTF-16 one of its first two bytes is 0. */
    if (length >= 2 && memchr(text, '\0', 2))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s has a zero byte at its start, as UTF-16 without a byte-order mark has; "
                       "allowed: UTF-8, or UTF-16 with the mark",
                       source);
    const size_t mark = starts_with(text, length, "\xef\xbb\xbf") ? 3 : 0;
    return parse_utf8(text + mark, length - mark, source, guard, document, error);
}

static shardplan_status refuse_file(const char *path, shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_IO_ERROR, "cannot read %s: %s", path, strerror(errno));
}

/* A pipe has no size, so reading also stops once it is past the limit. */
static shardplan_status read_all(int file, const char *path, sp_text *text, shardplan_error **error)
{
    struct stat about;
    if (fstat(file, &about) != 0)
        return refuse_file(path, error);
    if (about.st_size > MAX_FILE_BYTES)
        return refuse_size(path, error);
    text->failed = !sp_reserve(&text->data, &text->capacity, (size_t)about.st_size + 1, 1);
    while (!text->failed) {
        char block[1 << 14];
        const ssize_t count = read(file, block, sizeof block);
        if (count == 0)
            return SHARDPLAN_OK;
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return refuse_file(path, error);
        if (text->length + (size_t)count > MAX_FILE_BYTES)
            return refuse_size(path, error);
        sp_text_append(text, block, (size_t)count);
    }
    return sp_out_of_memory(error, path);
}

const char *sp_source_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

shardplan_status sp_parse_object_file(const char *path, sp_json_guard *guard, json_t **document,
                                      shardplan_error **error)
{
    const char *source = sp_source_name(path);
    const int file =
        source == path ? open(path, O_RDONLY | O_CLOEXEC) : fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    if (file < 0)
        return refuse_file(source, error);
    sp_text text = {0};
    shardplan_status status = read_all(file, source, &text, error);
    close(file);
    if (status == SHARDPLAN_OK)
        status = sp_parse_object(text.data, text.length, source, guard, document, error);
    free(text.data);
    return status;
}
