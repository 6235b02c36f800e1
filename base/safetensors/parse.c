/* Hands jansson a header in short runs of entries. The tree of a whole one is too large to hold on
 * every rank: 460 MiB for 100,000 tables with Adam, and fifty times its size for a hostile one. */
#include "base/json/parse.h"
#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/random.h"
#include "base/safetensors/file.h"
#include "base/unicode.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* An escape takes up to six bytes, so whatever is written can be read. */
enum {
    MOST_STRING_BYTES = 8 * SP_MOST_TEXT_BYTES,
    MOST_ENTRY_BYTES = 1 << 16,
    RUN_BYTES = 1 << 14
};

static const char spaces[] = " \t\r\n", what[] = "a tensor file's header";

typedef struct {
    shardplan_tensors *file;
    shardplan_error **error;
    const char *text, *at, *end; /* a NUL stands at the end */
    bool hides_nuls;             /* in this run */
} parser;

/* jansson refuses U+0000 in a key. So it reads as U+0001 and '0', and U+0001 as U+0001 and '1'. */
static void put_hiding_nuls(sp_text *out, const char *start, const char *end)
{
    static const char escape[] = "\\u000";
    for (const char *c = start; c < end; c += *c == '\\' ? 2 : 1) {
        const char *digit = c + strlen(escape);
        if (strncmp(c, escape, strlen(escape)) != 0 || (*digit != '0' && *digit != '1'))
            continue;
        sp_text_append(out, start, (size_t)(digit - start));
        sp_put(out, "1");
        start = digit;
    }
    sp_text_append(out, start, (size_t)(end - start));
}

static char *copy_string(const parser *in, const char *string)
{
    char *copy = strdup(string), *end = copy;
    for (; copy && *string; string++) {
        if (!in->hides_nuls || *string != 1)
            *end++ = *string;
        else if (*++string == '1')
            *end++ = 1;
        else
            end = stpcpy(end, SP_INNER_NUL);
    }
    if (copy)
        *end = '\0';
    return copy;
}

static shardplan_status refuse(const parser *in, const char *at, const char *reason)
{
    return sp_fail(in->error, SHARDPLAN_INVALID,
                   "%s: the safetensors header is damaged at byte %td: %s", in->file->path,
                   SP_LENGTH_BYTES + at - in->text, reason);
}

static shardplan_status refuse_count(const parser *in)
{
    return sp_fail(in->error, SHARDPLAN_INVALID,
                   "%s has too many tensors or metadata keys; allowed: up to %d of each",
                   in->file->path, SP_MOST_HEADER_ENTRIES);
}

/* Makes room for one more tensor or text. */
static shardplan_status grow(const parser *in, void *array, size_t *capacity, size_t count,
                             size_t size)
{
    if (count == SP_MOST_HEADER_ENTRIES)
        return refuse_count(in);
    return sp_reserve(array, capacity, count + 1, size) ? SHARDPLAN_OK
                                                        : sp_out_of_memory(in->error, what);
}

static shardplan_status read_metadata(const parser *in, json_t *texts)
{
    shardplan_tensors *file = in->file;
    const char *key;
    const json_t *value;
    if (!json_is_object(texts) && !json_is_null(texts))
        return sp_fail(in->error, SHARDPLAN_INVALID, "%s: the metadata must be an object or null",
                       file->path);
    json_object_foreach(texts, key, value)
    {
        const shardplan_status status =
            json_is_string(value)
                ? grow(in, &file->metadata, &file->metadata_capacity, file->metadata_count,
                       sizeof *file->metadata)
                : sp_fail(in->error, SHARDPLAN_INVALID,
                          "%s: metadata values must be strings, unlike that of \"%s\"", file->path,
                          key);
        if (status != SHARDPLAN_OK)
            return status;
        const sp_metadata_entry entry = {copy_string(in, key),
                                         copy_string(in, json_string_value(value))};
        file->metadata[file->metadata_count++] = entry;
        if (!entry.key || !entry.value)
            return sp_out_of_memory(in->error, what);
    }
    return SHARDPLAN_OK;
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
    int64_t ends[2] = {0};
    if (!json_is_object(value))
        return "expected a tensor's entry";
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

static shardplan_status read_tensor(const parser *in, const char *name, const json_t *value)
{
    shardplan_tensors *file = in->file;
    sp_tensor_entry tensor;
    int64_t shape[SP_MOST_AXES];
    const char *fault = read_fields(value, shape, &tensor);
    if (fault)
        return sp_fail(in->error, SHARDPLAN_INVALID, "%s: tensor \"%s\": %s", file->path, name,
                       fault);
    const shardplan_status status =
        grow(in, &file->tensors, &file->capacity, file->count, sizeof tensor);
    if (status != SHARDPLAN_OK)
        return status;
    tensor.name = copy_string(in, name);
    tensor.file = file;
    tensor.shape = sp_duplicate(shape, tensor.axes, sizeof *shape);
    file->tensors[file->count++] = tensor;
    return tensor.name && tensor.shape ? check_extent(file, &tensor, in->error)
                                       : sp_out_of_memory(in->error, what);
}

/* Steps to the comma or bracket that ends a run. Only metadata, which is flat, may be long. */
static shardplan_status skip_run(parser *in, size_t *longest_token)
{
    const char *start = in->at, *entry = start;
    bool is_flat = true;
    for (int depth = 0, commas = 0;;) {
        const char *token = in->at, first = *token;
        if (first == '\0')
            return refuse(in, token, "it ends inside a value");
        if (depth == 0 && (first == '}' || first == ']' ||
                           (first == ',' && token - start > RUN_BYTES &&
                            token[1 + strspn(token + 1, spaces)] == '"')))
            return SHARDPLAN_OK;
        if (depth == 0) {
            entry = token;
            commas = 0;
            is_flat = true;
        }
        depth += (first == '{' || first == '[') - (first == '}' || first == ']');
        is_flat &= depth < 2 && first != '[';
        in->at = first == '"' ? sp_skip_json_string(token, in->end)
                              : token + SP_MAX(strcspn(token, "\"{}[],"), 1);
        *longest_token = SP_MAX(*longest_token, (size_t)(in->at - token));
        if ((first == '"' && in->at - token > MOST_STRING_BYTES) ||
            (!is_flat && in->at - entry > MOST_ENTRY_BYTES))
            return refuse(in, token, "a tensor's entry is over 64 KiB, or a string over 16 MiB");
        if (first == ',' && ++commas > SP_MOST_HEADER_ENTRIES)
            return refuse_count(in);
    }
}

static shardplan_status read_run(parser *in)
{
    static const char opening[] = "{\"\":{"; /* apart from the member that sp_load_json() adds */
    static const char nul[] = "\\u0000";
    const char *start = ++in->at, *name;
    size_t longest_token = 0;
    shardplan_status status = skip_run(in, &longest_token);
    if (status != SHARDPLAN_OK)
        return status;
    sp_text run = {0};
    sp_put(&run, opening);
    in->hides_nuls = memmem(start, (size_t)(in->at - start), nul, strlen(nul));
    if (in->hides_nuls)
        put_hiding_nuls(&run, start, in->at);
    else
        sp_text_append(&run, start, (size_t)(in->at - start));
    longest_token += in->hides_nuls ? longest_token / strlen(nul) : 0;
    sp_put(&run, *in->at == ']' ? "]" : "}}");
    json_error_t fault;
    json_t *value, *holder = run.failed ? NULL
                                        : sp_load_json(run.data, run.length, longest_token,
                                                       JSON_REJECT_DUPLICATES, &fault);
    if (!holder)
        status =
            run.failed || errno == ENOMEM
                ? sp_out_of_memory(in->error, what)
                : refuse(in,
                         start + SP_MIN(fault.position - (int)strlen(opening), in->at + 1 - start),
                         fault.text);
    free(run.data);
    json_t *entries = json_object_get(holder, "");
    json_object_foreach(entries, name, value)
    {
        if (status == SHARDPLAN_OK)
            status = strcmp(name, SP_METADATA_KEY) == 0 ? read_metadata(in, value)
                                                        : read_tensor(in, name, value);
    }
    json_decref(holder);
    return status;
}

shardplan_status sp_parse_tensors_header(shardplan_tensors *file, shardplan_error **error)
{
    const size_t length = (size_t)file->data_start - SP_LENGTH_BYTES;
    char *text = SP_NEW(char, length + 1);
    if (!text)
        return sp_out_of_memory(error, what);
    shardplan_status status = sp_tensors_read_bytes(file, SP_LENGTH_BYTES, length, text, error);
    parser in = {file, error, text, text + strspn(text, spaces), text + length, false};
    file->header_hash = sp_hash(0, text, length);
    if (status == SHARDPLAN_OK && *in.at != '{')
        status = refuse(&in, in.at, "expected '{'");
    while (status == SHARDPLAN_OK && *in.at != '}')
        status = read_run(&in);
    if (status == SHARDPLAN_OK && in.at + 1 + strspn(in.at + 1, spaces) < in.end)
        status = refuse(&in, in.at + 1, "only spaces may follow the closing '}'");
    free(text);
    return status;
}
