/* Reads a header as a stream, handing jansson one short value at a time. Given the whole header of
 * 100,000 tables with Adam (40 MB), it takes 460 MiB on every rank where this takes 90, and a
 * hostile header could take fifty times its size. */
#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/json/load.h"
#include "base/safetensors/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* An escape takes up to six bytes, so whatever is written can be read. */
enum { MOST_STRING_BYTES = 8 * SP_MOST_TEXT_BYTES, MOST_ENTRY_BYTES = 1 << 16, END = -1 };

static const char holder_start[] = "{\"\":";

typedef struct {
    shardplan_tensors *file;
    shardplan_error **error;
    shardplan_status status; /* the first failure, after which the header reads as ended */
    int64_t at;              /* in the file */
    sp_text value;
    size_t used, filled;
    unsigned char buffer[1 << 14];
} parser;

typedef void member_reader(parser *in, const char *key);

static void refuse(parser *in, const char *reason)
{
    if (in->status == SHARDPLAN_OK)
        in->status = sp_fail(in->error, SHARDPLAN_INVALID,
                             "%s: the safetensors header is damaged at byte %" PRId64 ": %s",
                             in->file->path, in->at, reason);
}

static void out_of_memory(parser *in)
{
    if (in->status == SHARDPLAN_OK)
        in->status = sp_out_of_memory(in->error, "a tensor file's header");
}

static int peek(parser *in)
{
    const int64_t left = in->file->data_start - in->at;
    if (in->status == SHARDPLAN_OK && in->used == in->filled && left > 0) {
        in->used = 0;
        in->filled = SP_MIN((size_t)left, sizeof in->buffer);
        in->status = sp_tensors_read_bytes(in->file, in->at, in->filled, in->buffer, in->error);
    }
    return in->status == SHARDPLAN_OK && left > 0 ? in->buffer[in->used] : END;
}

static void advance(parser *in)
{
    in->used++;
    in->at++;
}

static int peek_past_spaces(parser *in)
{
    int next;
    while ((next = peek(in)) == ' ' || next == '\n' || next == '\r' || next == '\t')
        advance(in);
    return next;
}

static bool accept(parser *in, char wanted)
{
    if (peek_past_spaces(in) != wanted)
        return false;
    advance(in);
    return true;
}

/* Copies the value that comes next, as the only member of an object. Unless it starts with
 * `opening` it is refused as `otherwise`. */
static bool cut_value(parser *in, char opening, const char *otherwise)
{
    const size_t most_bytes = opening == '{' ? MOST_ENTRY_BYTES : MOST_STRING_BYTES;
    if (peek_past_spaces(in) != opening)
        refuse(in, otherwise);
    in->value.length = 0;
    sp_text_append(&in->value, holder_start, strlen(holder_start));
    bool quoted = false, escaped = false, open = true;
    int depth = 0;
    while (open) {
        const int first = peek(in);
        if (first == END || first == '\0') {
            refuse(in, "it ends inside a value");
            return false;
        }
        const size_t from = in->used;
        for (; open && in->used < in->filled && in->buffer[in->used]; advance(in)) {
            const int next = in->buffer[in->used];
            depth += quoted ? 0 : (next == '{') - (next == '}');
            quoted = quoted != (next == '"' && !escaped);
            escaped = quoted && next == '\\' && !escaped;
            open = quoted || depth > 0;
        }
        sp_text_append(&in->value, (const char *)&in->buffer[from], in->used - from);
        if (in->value.length > most_bytes) {
            refuse(in, "a tensor's entry is over 64 KiB, or a string over 16 MiB");
            return false;
        }
    }
    sp_text_append(&in->value, "}", 1);
    if (in->value.failed)
        out_of_memory(in);
    return in->status == SHARDPLAN_OK;
}

static json_t *parse_cut_value(parser *in)
{
    json_error_t fault;
    json_t *holder = sp_load_json(in->value.data, in->value.length, in->value.length,
                                  JSON_REJECT_DUPLICATES, &fault);
    if (!holder && errno == ENOMEM)
        out_of_memory(in);
    else if (!holder)
        refuse(in, fault.text);
    json_t *value = json_incref(json_object_get(holder, ""));
    json_decref(holder);
    return value;
}

static json_t *read_string(parser *in, const char *otherwise)
{
    return cut_value(in, '"', otherwise) ? parse_cut_value(in) : NULL;
}

static void read_object(parser *in, member_reader *read_member)
{
    if (!accept(in, '{'))
        refuse(in, "expected '{'");
    if (accept(in, '}'))
        return;
    do {
        json_t *key = read_string(in, "expected a name in quotes");
        if (key && accept(in, ':'))
            read_member(in, json_string_value(key));
        else
            refuse(in, "expected ':'");
        json_decref(key);
    } while (accept(in, ','));
    if (!accept(in, '}'))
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
    json_t *value = read_string(in, "metadata values must be strings");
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

typedef struct {
    char type_name[16];
    size_t axes;
    int64_t shape[SP_MOST_AXES], offsets[2];
} entry_fields;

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

/* Gives NULL, or what is wrong. */
static const char *check_fields(const json_t *value, entry_fields *out)
{
    const char *type = json_string_value(json_object_get(value, "dtype"));
    const json_t *axes = json_object_get(value, "shape");
    const json_t *offsets = json_object_get(value, "data_offsets");
    if (!type)
        return "dtype must be a string";
    if (!read_counts(axes, SP_MOST_AXES, out->shape))
        return "shape must be a list of up to 64 whole numbers, each 0 or more";
    if (json_array_size(offsets) != 2 || !read_counts(offsets, 2, out->offsets) ||
        out->offsets[0] > out->offsets[1])
        return "data_offsets must be [begin, end], with 0 <= begin <= end";
    out->axes = json_array_size(axes);
    (void)snprintf(out->type_name, sizeof out->type_name, "%s", type);
    return NULL;
}

static bool read_fields(parser *in, const char *name, entry_fields *fields)
{
    if (!cut_value(in, '{', "expected a tensor's entry"))
        return false;
    json_t *value = parse_cut_value(in);
    const char *fault = check_fields(value, fields);
    if (value && fault)
        in->status = sp_fail(in->error, SHARDPLAN_INVALID, "%s: tensor \"%s\": %s", in->file->path,
                             name, fault);
    json_decref(value);
    return !fault;
}

static void read_tensor(parser *in, const char *name)
{
    shardplan_tensors *file = in->file;
    entry_fields fields;
    if (!read_fields(in, name, &fields) ||
        !grow(in, &file->tensors, &file->capacity, file->count, sizeof *file->tensors))
        return;
    sp_tensor_entry *tensor = &file->tensors[file->count++];
    *tensor =
        (sp_tensor_entry){.name = strdup(name),
                          .name_length = strlen(name),
                          .axes = fields.axes,
                          .shape = sp_duplicate(fields.shape, fields.axes, sizeof *fields.shape),
                          .elements = sp_shape_elements(fields.axes, fields.shape),
                          .begin = fields.offsets[0],
                          .end = fields.offsets[1],
                          .type = sp_tensor_type_named(fields.type_name)};
    memcpy(tensor->type_name, fields.type_name, strlen(fields.type_name) + 1);
    if (tensor->name && tensor->shape)
        in->status = check_extent(file, tensor, in->error);
    else
        out_of_memory(in);
}

static void read_entry(parser *in, const char *name)
{
    if (strcmp(name, SP_METADATA_KEY) != 0) {
        read_tensor(in, name);
    } else if (!accept(in, 'n')) {
        read_object(in, read_metadata_text);
    } else if (!accept(in, 'u') || !accept(in, 'l') || !accept(in, 'l')) {
        refuse(in, "expected an object or null");
    }
}

shardplan_status sp_parse_tensors_header(shardplan_tensors *file, shardplan_error **error)
{
    parser in = {.file = file, .error = error, .at = SP_LENGTH_BYTES};
    read_object(&in, read_entry);
    if (peek_past_spaces(&in) != END)
        refuse(&in, "only spaces may follow the closing '}'");
    free(in.value.data);
    return in.status;
}
