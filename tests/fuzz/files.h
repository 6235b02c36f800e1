/* Makes a fuzzer's input a file. */
#ifndef SP_TESTS_FUZZ_FILES_H
#define SP_TESTS_FUZZ_FILES_H

#include "base/atomic_file.h"

#include <shardplan/plan.h>

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void try_one_file(void (*try_file)(const char *path), const void *start,
                                size_t start_bytes, const void *rest, size_t rest_bytes)
{
    char path[32];
    const int descriptor = memfd_create("fuzz", 0);
    if (!sp_write_fully(descriptor, start, start_bytes, -1) ||
        !sp_write_fully(descriptor, rest, rest_bytes, -1))
        abort();
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    try_file(path);
    close(descriptor);
}

/* A mutation seldom keeps the length right, so the input also serves as a header up to a NUL. That
 * NUL is the first byte of the data. */
static inline void try_as_tensor_files(void (*try_file)(const char *path), const uint8_t *data,
                                       size_t size)
{
    const uint64_t length = strnlen((const char *)data, size);
    try_one_file(try_file, NULL, 0, data, size);
    try_one_file(try_file, &length, sizeof length, data, size);
}

/* There is an error exactly after a failure, and it is safe on a terminal. Destroys it. */
static inline void check_outcome(bool succeeded, shardplan_error *error)
{
    const char *message = shardplan_error_message(error);
    assert(succeeded == !error && !strpbrk(message, "\x1b\r\b") && !strstr(message, "\xc2\x9b"));
    shardplan_error_destroy(error);
}

/* The text is written with ' for ". */
static inline shardplan_plan *make_plan(char *text)
{
    shardplan_builder *builder;
    shardplan_plan *plan = NULL;
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    if (shardplan_builder_from_json(text, strlen(text), NULL, &builder, NULL) ||
        shardplan_construct_plan(builder, &plan, NULL))
        abort();
    shardplan_builder_destroy(builder);
    return plan;
}

#endif
