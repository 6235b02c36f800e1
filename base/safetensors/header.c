#include "base/safetensors/header.h"

#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/json/write.h"
#include "base/safetensors/file.h"

#include <errno.h>
#include <string.h>

enum { WIDEST_ELEMENT = 8 };

static bool is_writable(const shardplan_tensor *tensor)
{
    bool ok = tensor->name && sp_tensor_type_of(tensor->type) && tensor->axes <= SP_MOST_AXES &&
              (tensor->shape || tensor->axes == 0);
    for (size_t axis = 0; ok && axis < tensor->axes; axis++)
        ok = tensor->shape[axis] >= 0;
    return ok;
}

/* The format allows no gaps, so wider types go first to keep every tensor aligned. */
static shardplan_status place_tensors(sp_tensors_header *header, const char *path,
                                      const shardplan_tensor *tensors, shardplan_error **error)
{
    for (size_t i = 0; i < header->count; i++) {
        if (!is_writable(&tensors[i]))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "%s: tensors[%zu] needs a name, a known type and up to %d axes, none of "
                           "negative length",
                           path, i, SP_MOST_AXES);
        header->places[i].elements = sp_shape_elements(tensors[i].axes, tensors[i].shape);
        header->places[i].element_bytes = (int64_t)sp_tensor_type_of(tensors[i].type)->bytes;
    }
    for (int64_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (sp_tensor_place *place = header->places; place < header->places + header->count;
             place++) {
            if (place->element_bytes != width)
                continue;
            place->offset = header->data_bytes;
            header->data_bytes = sp_add(place->offset, sp_multiply(place->elements, width));
        }
    }
    if (sp_add(header->data_bytes, SP_MOST_HEADER_BYTES + SP_LENGTH_BYTES) == SP_TOO_LARGE)
        return sp_fail(error, SHARDPLAN_INVALID, "%s would pass 2^63 bytes", path);
    return SHARDPLAN_OK;
}

/* Takes over `value`. Clear errno before making it, to tell bad text from a lack of memory. */
static shardplan_status add_member(json_t *object, const char *key, json_t *value, const char *path,
                                   const char *what, shardplan_error **error)
{
    const bool twice = json_object_get(object, key) != NULL;
    const size_t longest = SP_MAX(key ? strlen(key) : 0, json_string_length(value));
    if (json_object_set_new(object, key, value) != 0)
        return errno == ENOMEM
                   ? sp_out_of_memory(error, "a tensor file's header")
                   : sp_fail(error, SHARDPLAN_INVALID, "%s: a %s is NULL or not UTF-8", path, what);
    if (longest > SP_MOST_TEXT_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: a %s has %zu bytes; allowed: up to %d", path,
                       what, longest, SP_MOST_TEXT_BYTES);
    if (twice)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the %s \"%s\" is already taken", path, what,
                       key);
    return SHARDPLAN_OK;
}

static json_t *tensor_entry(const shardplan_tensor *tensor, const sp_tensor_place *place)
{
    json_t *shape = json_array();
    bool ok = true;
    for (size_t axis = 0; ok && axis < tensor->axes; axis++)
        ok = sp_append(shape, json_integer(tensor->shape[axis]));
    const json_int_t begin = place->offset, end = begin + place->elements * place->element_bytes;
    return json_pack("{ss so s[II]}", "dtype", sp_tensor_type_of(tensor->type)->name, "shape",
                     sp_keep_if(ok, shape), "data_offsets", begin, end);
}

static shardplan_status add_members(json_t *root, const sp_tensors_header *header, const char *path,
                                    const shardplan_tensor *tensors, sp_metadata metadata,
                                    shardplan_error **error)
{
    json_t *texts = json_object();
    if (json_object_set_new(root, SP_METADATA_KEY, texts) != 0)
        return sp_out_of_memory(error, "a tensor file's header");
    shardplan_status status = SHARDPLAN_OK;
    errno = 0;
    for (size_t i = 0; status == SHARDPLAN_OK && i < metadata.count; i++)
        status = add_member(texts, metadata.keys[i], json_string(metadata.values[i]), path,
                            "metadata key or value", error);
    for (size_t i = 0; status == SHARDPLAN_OK && i < header->count; i++)
        status = add_member(root, tensors[i].name, tensor_entry(&tensors[i], &header->places[i]),
                            path, "tensor name", error);
    if (metadata.count == 0)
        json_object_del(root, SP_METADATA_KEY);
    return status;
}

static shardplan_status encode(sp_text *bytes, json_t *root, const char *path,
                               shardplan_error **error)
{
    static const char spaces[] = "        ";
    sp_text_append(bytes, spaces, SP_LENGTH_BYTES);
    sp_put_json(bytes, json_incref(root), JSON_COMPACT);
    sp_text_append(bytes, spaces, sp_round_up(bytes->length, WIDEST_ELEMENT) - bytes->length);
    if (bytes->failed)
        return sp_out_of_memory(error, "a tensor file's header");
    const uint64_t length = bytes->length - SP_LENGTH_BYTES;
    if (length > SP_MOST_HEADER_BYTES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: the names and metadata take %zu bytes; allowed: up to %d", path,
                       (size_t)length, SP_MOST_HEADER_BYTES);
    memcpy(bytes->data, &length, sizeof length);
    return SHARDPLAN_OK;
}

shardplan_status sp_tensors_header_create(sp_tensors_header *header, const char *path,
                                          const shardplan_tensor *tensors, size_t count,
                                          sp_metadata metadata, shardplan_error **error)
{
    *header = (sp_tensors_header){.count = count};
    if (SP_MAX(count, metadata.count) > SP_MOST_HEADER_ENTRIES)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %zu tensors and %zu metadata keys; allowed: up to %d of each", path,
                       count, metadata.count, SP_MOST_HEADER_ENTRIES);
    header->places = SP_NEW(sp_tensor_place, count);
    json_t *root = json_object();
    shardplan_status status = header->places && root
                                  ? place_tensors(header, path, tensors, error)
                                  : sp_out_of_memory(error, "a tensor file's header");
    if (status == SHARDPLAN_OK)
        status = add_members(root, header, path, tensors, metadata, error);
    if (status == SHARDPLAN_OK)
        status = encode(&header->bytes, root, path, error);
    json_decref(root);
    return status;
}

void sp_tensors_header_destroy(sp_tensors_header *header)
{
    free(header->bytes.data);
    free(header->places);
    *header = (sp_tensors_header){0};
}
