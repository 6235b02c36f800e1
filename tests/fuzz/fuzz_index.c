/* Any bytes give an index or an error, and the same behind a byte-order mark. */
#include "base/safetensors/weights.h"
#include "tests/fuzz/files.h"

#include <fcntl.h>

/* Beside the files that seed_index leaves. */
static const char path[] = "build-fuzz/index.corpus.files/index.json";

static size_t count_files(const char *mark, const uint8_t *data, size_t size)
{
    const int descriptor = open(path, O_WRONLY | O_CREAT, 0600);
    if (!sp_write_fully(descriptor, mark, strlen(mark), -1) ||
        !sp_write_fully(descriptor, data, size, -1) ||
        ftruncate(descriptor, (off_t)(strlen(mark) + size)) != 0)
        abort();
    close(descriptor);
    shardplan_weights *weights;
    shardplan_error *error = NULL;
    shardplan_weights_open((const char *[]){path}, 1, &weights, &error);
    check_outcome(weights, error);
    size_t count = 0;
    while (shardplan_weights_file(weights, count))
        count++;
    assert(!weights || count > 0);
    shardplan_weights_close(weights);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* No name may lead out of that folder. */
    if (memchr(data, '/', size) || memchr(data, '2', size))
        return -1;
    const size_t count = count_files("", data, size);
    if (size > 0 && data[0] == '{' && count_files("\xef\xbb\xbf", data, size) != count)
        abort();
    return 0;
}
