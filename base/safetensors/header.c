#include "base/safetensors/header.h"

#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/json/write.h"
#include "base/unicode.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A cache line, so that a mapped table's rows straddle no more of them than they must. */
enum { ALIGNMENT = 64 };

static const char what[] = "a tensor file's header";

sp_tensor_entry sp_new_tensor(const char *name, shardplan_tensor_type type, size_t axes,
                              const int64_t *shape)
{
    sp_tensor_entry tensor = {.name = (char *)name,
                              .axes = axes,
                              .shape = (int64_t *)shape,
                              .elements = sp_shape_elements(axes, shape),
                              .type = type};
    tensor.end = sp_multiply(tensor.elements, (int64_t)sp_tensor_type_of(type)->bytes);
    (void)snprintf(tensor.type_name, sizeof tensor.type_name, "%s", sp_tensor_type_of(type)->name);
    return tensor;
}

/* By its size, so that it holds for types that we only copy. */
static int64_t alignment_of(const sp_tensor_entry *tensor)
{
    const int64_t bytes = tensor->end - tensor->begin;
    int64_t width = ALIGNMENT;
    while (bytes % width != 0)
        width /= 2;
    return width;
}

/* The format allows no gaps, so the rounder sizes go first to keep every tensor aligned. */
static shardplan_status place_tensors(sp_tensors_header *header, const char *path,
                                      shardplan_error **error)
{
    sp_tensor_entry *const end = header->tensors + header->count;
    int64_t starts[ALIGNMENT + 1] = {0}; /* by alignment */
    header->data_bytes = 0;
    for (const sp_tensor_entry *tensor = header->tensors; tensor < end; tensor++) {
        header->data_bytes = sp_add(header->data_bytes, tensor->end - tensor->begin);
        for (int64_t width = alignment_of(tensor) / 2; width > 0; width /= 2)
            starts[width] = sp_add(starts[width], tensor->end - tensor->begin);
    }
    if (sp_add(header->data_bytes, SP_MOST_HEADER_BYTES + SP_LENGTH_BYTES) == SP_TOO_LARGE)
        return sp_fail(error, SHARDPLAN_INVALID, "%s would pass 2^63 bytes", path);
    for (sp_tensor_entry *tensor = header->tensors; tensor < end; tensor++) {
        int64_t *start = &starts[alignment_of(tensor)];
        tensor->end += *start - tensor->begin;
        tensor->begin = *start;
        *start = tensor->end;
    }
    return SHARDPLAN_OK;
}

static bool is_utf8(const char *text)
{
    for (const char *nul; (nul = strstr(text, SP_INNER_NUL)); text = nul + strlen(SP_INNER_NUL)) {
        if (!sp_is_text(text, (size_t)(nul - text), true))
            return false;
    }
    return sp_is_text(text, strlen(text), true);
}

static shardplan_status check_text(const char *text, const char *path, const char *role,
                                   const char *owner, shardplan_error **error)
{
    if (!text || !is_utf8(text))
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the %s \"%.256s\" is NULL or not UTF-8", path,
                       role, owner ? owner : "");
    if (strlen(text) > SP_MOST_TEXT_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: the %s \"%.256s\" has %zu bytes; allowed: up to %d", path, role, owner,
                       strlen(text), SP_MOST_TEXT_BYTES);
    return SHARDPLAN_OK;
}

static shardplan_status check_names(const char **names, size_t count, const char *path,
                                    const char *role, shardplan_error **error)
{
    for (size_t i = 0; i < count; i++) {
        if (check_text(names[i], path, role, names[i], error) != SHARDPLAN_OK)
            return SHARDPLAN_INVALID;
    }
    const char *twice = sp_sort_by_name((void *)names, count, sizeof *names);
    return twice ? sp_fail(error, SHARDPLAN_INVALID, "%s: the %s \"%s\" is already taken", path,
                           role, twice)
                 : SHARDPLAN_OK;
}

static shardplan_status check_texts(const sp_tensors_header *header, const char *path,
                                    shardplan_error **error)
{
    const char **names = SP_NEW(const char *, SP_MAX(header->count + 1, header->metadata_count));
    if (!names)
        return sp_out_of_memory(error, what);
    for (size_t i = 0; i <= header->count; i++)
        names[i] = i < header->count ? header->tensors[i].name : SP_METADATA_KEY;
    shardplan_status status = check_names(names, header->count + 1, path, "tensor name", error);
    for (size_t i = 0; status == SHARDPLAN_OK && i < header->metadata_count; i++) {
        names[i] = header->metadata[i].key;
        status = check_text(header->metadata[i].value, path, "metadata value of", names[i], error);
    }
    if (status == SHARDPLAN_OK)
        status = check_names(names, header->metadata_count, path, "metadata key", error);
    free((void *)names);
    return status;
}

static void put_string(sp_text *out, const char *before, const char *text)
{
    sp_put(out, before);
    sp_put_quoted(out, text, strlen(text), SIZE_MAX);
}

/* Not by jansson, which takes no U+0000 in a key, and would hold a tree many times the size. */
static void put_members(sp_text *out, const sp_tensors_header *header)
{
    for (size_t i = 0; i < header->metadata_count; i++) {
        put_string(out, i ? "," : "\"" SP_METADATA_KEY "\":{", header->metadata[i].key);
        put_string(out, ":", header->metadata[i].value);
    }
    sp_put(out, header->metadata_count ? "}" : "");
    for (size_t i = 0; i < header->count; i++) {
        const sp_tensor_entry *tensor = &header->tensors[i];
        put_string(out, i || header->metadata_count ? "," : "", tensor->name);
        put_string(out, ":{\"dtype\":", tensor->type_name);
        sp_put(out, ",\"shape\":[");
        for (size_t axis = 0; axis < tensor->axes; axis++)
            sp_text_printf(out, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
        sp_text_printf(out, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", tensor->begin,
                       tensor->end);
    }
}

static shardplan_status encode(sp_tensors_header *header, const char *path, shardplan_error **error)
{
    sp_text *bytes = &header->bytes;
    bytes->length = 0;
    sp_text_printf(bytes, "%*s", SP_LENGTH_BYTES, "");
    sp_put(bytes, "{");
    put_members(bytes, header);
    sp_put(bytes, "}");
    sp_text_printf(bytes, "%*s", (int)(sp_round_up(bytes->length, ALIGNMENT) - bytes->length), "");
    if (bytes->failed)
        return sp_out_of_memory(error, what);
    const uint64_t length = bytes->length - SP_LENGTH_BYTES;
    if (length > SP_MOST_HEADER_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: the names and metadata take %zu bytes; allowed: up to %d", path,
                       (size_t)length, SP_MOST_HEADER_BYTES);
    memcpy(bytes->data, &length, sizeof length);
    return SHARDPLAN_OK;
}

shardplan_status sp_lay_out_header(sp_tensors_header *header, const char *path,
                                   shardplan_error **error)
{
    if (SP_MAX(header->count, header->metadata_count) > SP_MOST_HEADER_ENTRIES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %zu tensors and %zu metadata keys; allowed: up to %d of each", path,
                       header->count, header->metadata_count, SP_MOST_HEADER_ENTRIES);
    shardplan_status status = place_tensors(header, path, error);
    if (status == SHARDPLAN_OK)
        status = check_texts(header, path, error);
    return status == SHARDPLAN_OK ? encode(header, path, error) : status;
}
