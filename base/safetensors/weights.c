#include "base/safetensors/weights.h"

#include "base/alloc.h"
#include "base/atomic_file.h"
#include "base/json/parse.h"

#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static const char what[] = "a list of weight files";

bool sp_names_an_index(const char *path)
{
    static const char ending[] = "index.json";
    const size_t length = strlen(path);
    return length >= strlen(ending) && strcasecmp(path + length - strlen(ending), ending) == 0;
}

static const char *passed_index_limit(const char *text, size_t length, size_t *longest_string)
{
    size_t values = 0;
    *longest_string = 0;
    for (const char *c = text, *end = text + length; c < end;) {
        const char *next = *c == '"' ? sp_skip_json_string(c, end) : c + 1;
        *longest_string = SP_MAX(*longest_string, (size_t)(next - c));
        values += *c == ',' || *c == '[' || *c == '{';
        c = next;
    }
    return values > SP_MOST_HEADER_ENTRIES
               ? "the index holds too many values; allowed: at most 1048576 (2^20)"
               : NULL;
}

/* Gives the map's file names, sorted and each once. */
static shardplan_status list_files(const char *path, json_t *map, const char **names, size_t *count,
                                   shardplan_error **error)
{
    const char *tensor;
    const json_t *file;
    size_t listed = 0;
    json_object_foreach(map, tensor, file)
    {
        const char *name = json_string_value(file);
        if (!name || !*name || strlen(name) != json_string_length(file))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "%s: weight_map[\"%s\"] must be a file's name, in quotes", path, tensor);
        names[listed++] = name;
    }
    sp_sort_by_name((void *)names, listed, sizeof *names);
    for (size_t i = 0; i < listed; i++) {
        if (i == 0 || strcmp(names[i], names[*count - 1]) != 0)
            names[(*count)++] = names[i];
    }
    return SHARDPLAN_OK;
}

static shardplan_status open_listed(sp_weight_source *source, const json_t *map, const char *name,
                                    shardplan_error **error)
{
    sp_text path = {0};
    sp_text_append(&path, source->path, name[0] == '/' ? 0 : sp_folder_length(source->path));
    sp_put(&path, name);
    shardplan_tensors *file = NULL;
    shardplan_error *fault = NULL;
    const shardplan_status status = path.failed ? sp_out_of_memory(&fault, what)
                                                : shardplan_tensors_open(path.data, &file, &fault);
    if (file)
        source->files[source->count++] = file;
    else
        sp_add_fault(error, status, "%s: %s", source->path, shardplan_error_message(fault));
    for (size_t i = 0; file && i < file->count; i++) {
        const char *home = json_string_value(json_object_get(map, file->tensors[i].name));
        file->tensors[i].is_stale = home && strcmp(home, name) != 0;
    }
    shardplan_error_destroy(fault);
    free(path.data);
    return status;
}

static shardplan_status open_map(sp_weight_source *source, json_t *map, shardplan_error **error)
{
    if (json_object_size(map) == 0)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s lists no tensors; expected {\"weight_map\": {TENSOR: FILE, ...}}",
                       source->path);
    size_t count = 0;
    const char **names = SP_NEW(const char *, json_object_size(map));
    shardplan_status status =
        names ? list_files(source->path, map, names, &count, error) : sp_out_of_memory(error, what);
    source->files = SP_NEW(shardplan_tensors *, count);
    if (status == SHARDPLAN_OK && !source->files)
        status = sp_out_of_memory(error, what);
    for (size_t i = 0; status == SHARDPLAN_OK && i < count; i++)
        status = open_listed(source, map, names[i], error);
    free((void *)names);
    return status;
}

static shardplan_status open_index(sp_weight_source *source, shardplan_error **error)
{
    struct stat about;
    if (stat(source->path, &about) == 0 && !S_ISREG(about.st_mode))
        return sp_fail(error, SHARDPLAN_IO_ERROR, "%s must be a regular file, to serve as an index",
                       source->path);
    json_t *index = NULL;
    shardplan_status status = sp_parse_object_file(source->path, passed_index_limit, &index, error);
    if (status == SHARDPLAN_OK)
        status = open_map(source, json_object_get(index, "weight_map"), error);
    json_decref(index);
    return status;
}

static shardplan_status open_source(sp_weight_source *source, const char *path,
                                    shardplan_error **error)
{
    source->path = strdup(path ? path : "");
    if (source->path && sp_names_an_index(source->path))
        return open_index(source, error);
    source->files = SP_NEW(shardplan_tensors *, 1);
    if (!source->path || !source->files)
        return sp_out_of_memory(error, what);
    source->count = 1;
    return shardplan_tensors_open(path, source->files, error);
}

shardplan_status shardplan_weights_open(const char *const *paths, size_t count,
                                        shardplan_weights **out, shardplan_error **error)
{
    *out = NULL;
    if (!paths || count == 0)
        return sp_fail(error, SHARDPLAN_INVALID, "shardplan_weights_open: no file is given");
    shardplan_weights *weights = SP_NEW(shardplan_weights, 1);
    if (weights)
        weights->sources = SP_NEW(sp_weight_source, count);
    shardplan_status status =
        weights && weights->sources ? SHARDPLAN_OK : sp_out_of_memory(error, what);
    for (size_t i = 0; status == SHARDPLAN_OK && i < count; i++)
        status = open_source(&weights->sources[weights->count++], paths[i], error);
    if (status == SHARDPLAN_OK)
        *out = weights;
    else
        shardplan_weights_close(weights);
    return status;
}

void shardplan_weights_close(shardplan_weights *weights)
{
    if (!weights)
        return;
    for (size_t s = 0; s < weights->count; s++) {
        for (size_t f = 0; f < weights->sources[s].count; f++)
            shardplan_tensors_close(weights->sources[s].files[f]);
        free((void *)weights->sources[s].files);
        free(weights->sources[s].path);
    }
    free(weights->sources);
    free(weights);
}

const shardplan_tensors *shardplan_weights_file(const shardplan_weights *weights, size_t index)
{
    for (size_t s = 0; weights && s < weights->count; index -= weights->sources[s++].count) {
        if (index < weights->sources[s].count)
            return weights->sources[s].files[index];
    }
    return NULL;
}

const sp_tensor_entry *sp_source_tensor(const sp_weight_source *source, const char *name)
{
    for (size_t f = 0; f < source->count; f++) {
        const sp_tensor_entry *tensor = sp_find_tensor(source->files[f], name);
        if (tensor && !tensor->is_stale)
            return tensor;
    }
    return NULL;
}
