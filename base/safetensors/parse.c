/* Cuts a header into names and entries, for jansson to read one at a time. The tree of a whole
 * header is too large to hold on every rank: 460 MiB for 100,000 tables with Adam, where this takes
 * 130, and up to fifty times its size for a hostile one. */
#include "base/json/parse.h"
#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/safetensors/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* An escape takes up to six bytes, so whatever is written can be read. */
enum { MOST_STRING_BYTES = 8 * SP_MOST_TEXT_BYTES, MOST_ENTRY_BYTES = 1 << 16 };

typedef struct {
    shardplan_tensors *file;
    shardplan_error **error;
    shardplan_status status; /* the first failure, after which the header reads as ended */
    const char *text, *at;   /* it ends in a NUL */
    sp_text value;
} parser;

typedef void member_reader(parser *in, const char *key);

static void refuse(parser *in, const char *reason)
{
    if (in->status == SHARDPLAN_OK)
        in->status = sp_fail(in->error, SHARDPLAN_INVALID,
                             "%s: the safetensors header is damaged at byte %td: %s",
                             in->file->path, SP_LENGTH_BYTES + in->at - in->text, reason);
}

static void out_of_memory(parser *in)
{
    if (in->status == SHARDPLAN_OK)
        in->status = sp_out_of_memory(in->error, "a tensor file's header");
}

static bool comes_next(parser *in, const char *wanted)
{
    in->at += strspn(in->at, " \t\r\n");
    return in->status == SHARDPLAN_OK && strncmp(in->at, wanted, strlen(wanted)) == 0;
}

static bool accept(parser *in, const char *wanted)
{
    const bool found = comes_next(in, wanted);
    in->at += found ? strlen(wanted) : 0;
    return found;
}

/* Steps past a string or an object. */
static void skip_value(parser *in)
{
    const char *start = in->at;
    const ptrdiff_t most_bytes = *start == '{' ? MOST_ENTRY_BYTES : MOST_STRING_BYTES;
    bool quoted = false, escaped = false;
    for (int depth = 0; in->status == SHARDPLAN_OK && (in->at == start || quoted || depth > 0);
         in->at++) {
        const char next = *in->at;
        if (next == '\0' || in->at - start == most_bytes) {
            refuse(in, next ? "a tensor's entry is over 64 KiB, or a string over 16 MiB"
                            : "it ends inside a value");
            return;
        }
        depth += quoted ? 0 : (next == '{') - (next == '}');
        quoted = quoted != (next == '"' && !escaped);
        escaped = quoted && next == '\\' && !escaped;
    }
}

/* The value that comes next. Unless it starts with `opening` it is refused as `otherwise`. */
static json_t *read_value(parser *in, const char *opening, const char *otherwise)
{
    if (!comes_next(in, opening))
        refuse(in, otherwise);
    const char *start = in->at;
    skip_value(in);
    if (in->status != SHARDPLAN_OK)
        return NULL;
    in->value.length = 0;
    sp_put(&in->value, "{\"\":"); /* sp_load_json() guards only objects */
    sp_text_append(&in->value, start, (size_t)(in->at - start));
    sp_put(&in->value, "}");
    json_error_t fault;
    json_t *holder = in->value.failed
                         ? NULL
                         : sp_load_json(in->value.data, in->value.length, in->value.length,
                                        JSON_REJECT_DUPLICATES, &fault);
    if (in->value.failed || (!holder && errno == ENOMEM))
        out_of_memory(in);
    else if (!holder)
        refuse(in, fault.text);
    json_t *value = json_incref(json_object_get(holder, ""));
    json_decref(holder);
    return value;
}

static void read_object(parser *in, member_reader *read_member)
{
    if (!accept(in, "{"))
        refuse(in, "expected '{'");
    if (accept(in, "}"))
        return;
    do {
        json_t *key = read_value(in, "\"", "expected a name in quotes");
        if (key && accept(in, ":"))
            read_member(in, json_string_value(key));
        else
            refuse(in, "expected ':'");
        json_decref(key);
    } while (accept(in, ","));
    if (!accept(in, "}"))
        refuse(in, "expected ',' or '}'");
}

/* Makes room for one more tensor or text. */
static bool grow(parser *in, void *array, size_t *capacity, size_t count, size_t size)
{
    if (count == SP_MOST_HEADER_ENTRIES)
        in->status = sp_fail(in->error, SHARDPLAN_INVALID,
                             "%s has too many tensors or metadata keys; allowed: up to %d of each",
                             in->file->path, SP_MOST_HEADER_ENTRIES);
    else if (!sp_reserve(array, capacity, count + 1, size))
        out_of_memory(in);
    return in->status == SHARDPLAN_OK;
}

static void read_metadata_text(parser *in, const char *key)
{
    shardplan_tensors *file = in->file;
    json_t *value = read_value(in, "\"", "metadata values must be strings");
    if (value && grow(in, &file->metadata, &file->metadata_capacity, file->metadata_count,
                      sizeof *file->metadata)) {
        const sp_metadata_entry entry = {strdup(key), strdup(json_string_value(value))};
        file->metadata[file->metadata_count++] = entry;
        if (!entry.key || !entry.value)
            out_of_memory(in);
    }
    json_decref(value);
}

static shardplan_status check_extent(const shardplan_tensors *file, const sp_tensor_entry *tensor,
                                     shardplan_error **error)
{
    const sp_tensor_type *type = sp_tensor_type_of(tensor->type);
    const int64_t given = tensor->end - tensor->begin;
    const int64_t needed = type ? sp_multiply(tensor->elements, (int64_t)type->bytes) : given;
    if (needed != given)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: tensor \"%s\" is %s %s, which takes %s%" PRId64
                       " bytes, but its data_offsets span %" PRId64,
                       file->path, tensor->name, tensor->type_name,
                       sp_describe_shape(tensor->axes, tensor->shape).text,
                       needed == SP_TOO_LARGE ? "over " : "", needed, given);
    if (tensor->end > file->bytes - file->data_start)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is cut short: it has %" PRId64
                       " bytes, but tensor \"%s\" (%s %s) ends at byte %" PRId64,
                       file->path, file->bytes, tensor->name, tensor->type_name,
                       sp_describe_shape(tensor->axes, tensor->shape).text,
                       sp_add(file->data_start, tensor->end));
    return SHARDPLAN_OK;
}

static bool read_counts(const json_t *list, size_t most, int64_t *counts)
{
    if (!json_is_array(list) || json_array_size(list) > most)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *count = json_array_get(list, i);
        counts[i] = json_integer_value(count);
        if (!json_is_integer(count) || counts[i] < 0)
            return false;
    }
    return true;
}

/* Leaves the name and the shape of *out to the caller. Gives NULL, or what is wrong. */
static const char *read_fields(const json_t *value, int64_t shape[SP_MOST_AXES],
                               sp_tensor_entry *out)
{
    const char *type = json_string_value(json_object_get(value, "dtype"));
    const json_t *axes = json_object_get(value, "shape"),
                 *offsets = json_object_get(value, "data_offsets");
    int64_t ends[2];
    if (!type)
        return "dtype must be a string";
    if (!read_counts(axes, SP_MOST_AXES, shape))
        return "shape must be a list of up to 64 whole numbers, each 0 or more";
    if (json_array_size(offsets) != 2 || !read_counts(offsets, 2, ends) || ends[0] > ends[1])
        return "data_offsets must be [begin, end], with 0 <= begin <= end";
    *out = (sp_tensor_entry){.axes = json_array_size(axes),
                             .begin = ends[0],
                             .end = ends[1],
                             .type = sp_tensor_type_named(type)};
    out->elements = sp_shape_elements(out->axes, shape);
    (void)snprintf(out->type_name, sizeof out->type_name, "%s", type);
    return NULL;
}

static void read_tensor(parser *in, const char *name)
{
    shardplan_tensors *file = in->file;
    sp_tensor_entry tensor;
    int64_t shape[SP_MOST_AXES];
    json_t *value = read_value(in, "{", "expected a tensor's entry");
    const char *fault = read_fields(value, shape, &tensor);
    if (value && fault)
        in->status =
            sp_fail(in->error, SHARDPLAN_INVALID, "%s: tensor \"%s\": %s", file->path, name, fault);
    json_decref(value);
    if (fault || !grow(in, &file->tensors, &file->capacity, file->count, sizeof *file->tensors))
        return;
    tensor.name = strdup(name);
    tensor.name_length = strlen(name);
    tensor.shape = sp_duplicate(shape, tensor.axes, sizeof *shape);
    file->tensors[file->count++] = tensor;
    if (tensor.name && tensor.shape)
        in->status = check_extent(file, &tensor, in->error);
    else
        out_of_memory(in);
}

static void read_entry(parser *in, const char *name)
{
    if (strcmp(name, SP_METADATA_KEY) != 0)
        read_tensor(in, name);
    else if (!comes_next(in, "n"))
        read_object(in, read_metadata_text);
    else if (!accept(in, "null"))
        refuse(in, "expected an object or null");
}

shardplan_status sp_parse_tensors_header(shardplan_tensors *file, shardplan_error **error)
{
    const size_t length = (size_t)file->data_start - SP_LENGTH_BYTES;
    char *text = SP_NEW(char, length + 1);
    if (!text)
        return sp_out_of_memory(error, "a tensor file's header");
    parser in = {file, error, sp_tensors_read_bytes(file, SP_LENGTH_BYTES, length, text, error),
                 text, .at = text};
    read_object(&in, read_entry);
    if (comes_next(&in, "") && in.at < text + length)
        refuse(&in, "only spaces may follow the closing '}'");
    free(in.value.data);
    free(text);
    return in.status;
}
