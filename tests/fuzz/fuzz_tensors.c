/* Any bytes give a tensor file or an error. All that an open file lists can be read, and written
 * to a header that reads the same. */
#include "base/safetensors/header.h"
#include "tests/fuzz/files.h"

static void read_tensor(const shardplan_tensors *file, size_t index)
{
    shardplan_tensor about = {.size = sizeof about};
    shardplan_tensors_describe(file, index, &about);
    assert(shardplan_tensors_find(file, about.name) == (int64_t)index);
    if (about.type == SHARDPLAN_TENSOR_OTHER)
        return;
    assert(about.elements <= file->bytes);
    for (shardplan_tensor_type as = 0; sp_tensor_type_of(as); as++) {
        void *out = malloc((size_t)about.elements * sp_tensor_type_of(as)->bytes + 1);
        shardplan_error *error = NULL;
        const bool read =
            shardplan_tensors_read(file, index, 0, about.elements, as, out, &error) == SHARDPLAN_OK;
        const bool overflows = strstr(shardplan_error_message(error), "which is too large for");
        assert(sp_can_convert(about.type, as) ? read || overflows : !read);
        check_outcome(read, error);
        free(out);
    }
}

static const shardplan_tensors *original;

static void compare_with_original(const char *path)
{
    shardplan_tensors *copy;
    if (shardplan_tensors_open(path, &copy, NULL) != SHARDPLAN_OK)
        abort();
    assert(copy->count == original->count && copy->metadata_count == original->metadata_count);
    for (size_t i = 0; i < copy->count; i++)
        assert(strcmp(copy->tensors[i].name, original->tensors[i].name) == 0);
    for (size_t i = 0; i < copy->metadata_count; i++)
        assert(strcmp(copy->metadata[i].key, original->metadata[i].key) == 0 &&
               strcmp(copy->metadata[i].value, original->metadata[i].value) == 0);
    shardplan_tensors_close(copy);
}

static void write_again(const shardplan_tensors *file)
{
    sp_tensors_header header = {.tensors = file->tensors,
                                .count = file->count,
                                .metadata = file->metadata,
                                .metadata_count = file->metadata_count};
    original = file;
    if (file->count > 0 && sp_lay_out_header(&header, "copy", NULL) == SHARDPLAN_OK) {
        void *zeros = calloc((size_t)header.data_bytes + 1, 1);
        try_one_file(compare_with_original, header.bytes.data, header.bytes.length, zeros,
                     (size_t)header.data_bytes);
        free(zeros);
    }
    free(header.bytes.data);
}

static void try_file(const char *path)
{
    shardplan_tensors *file;
    shardplan_error *error = NULL;
    shardplan_tensors_open(path, &file, &error);
    check_outcome(file, error);
    for (size_t i = 0; file && i < shardplan_tensors_count(file); i++)
        read_tensor(file, i);
    if (file)
        write_again(file);
    shardplan_tensors_close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    try_as_tensor_files(try_file, data, size);
    return 0;
}
