/* What the CUDA device must get right beside its kernels' results: the order of its work, and the
 * limits of 32 bits. */
#include "base/half.h"
#include "exchange/backend.h"
#include "kernels/dense.h"
#include "tests/emulator/controls.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum { ARENA_BYTES = 64 << 10 };

static sp_emulator_controls *emulator;
static shardplan_error *error;
static sp_backend *backend;
static const sp_device_ops *ops;
static sp_queue *queue;
static char *arena; /* its second half is the workspace */
static size_t taken;

static int start(void **state)
{
    (void)state;
    const shardplan_options options = {.size = sizeof options};
    assert_ok(sp_cuda_backend_create(NULL, &options, &backend, &error), &error);
    ops = backend->device->ops;
    assert_ok(ops->queue_create(backend->device, &queue, &error), &error);
    assert_ok(ops->queue_reserve(queue, 4096, &error), &error);
    arena = ops->alloc(backend->device, ARENA_BYTES);
    taken = 0;
    queue->workspace = arena + ARENA_BYTES / 2;
    queue->workspace_bytes = ARENA_BYTES / 2;
    ops->begin(queue, NULL);
    return 0;
}

static int end(void **state)
{
    (void)state;
    const shardplan_status status = ops->end(queue, NULL);
    ops->queue_destroy(queue);
    ops->free(backend->device, arena, ARENA_BYTES);
    sp_backend_destroy(backend);
    return status != SHARDPLAN_OK;
}

static void *put(const void *host, size_t bytes)
{
    void *device = arena + taken;
    taken += (bytes + 15) / 16 * 16;
    ops->upload(queue, device, host, bytes);
    return device;
}

static uint32_t word_at(const uint32_t *device)
{
    uint32_t word = 0;
    ops->download(queue, &word, device, sizeof word);
    return word;
}

static void copy_word(uint32_t *to, const uint32_t *from)
{
    ops->copy(queue, &(sp_copy){to, from, sizeof *to}, 1);
}

static void a_wait_between_calls_enters_and_leaves_the_gpu(void **state)
{
    (void)state;
    uint32_t *words = put((uint32_t[]){7, 0}, 2 * sizeof *words);
    copy_word(&words[1], &words[0]);
    assert_ok(ops->end(queue, &error), &error);
    assert_ok(ops->wait(queue, &error), &error);
    assert_int_equal(emulator->current_gpu, -1);
    ops->begin(queue, NULL);
    assert_int_equal(word_at(&words[1]), 7);
}

static void work_follows_that_on_the_last_stream(void **state)
{
    (void)state;
    uint32_t *words = put((uint32_t[]){7, 0, 0, 0}, 4 * sizeof *words);
    for (int i = 1; i < 4; i++) {
        assert_ok(ops->end(queue, &error), &error);
        ops->begin(queue, emulator->create_stream());
        copy_word(&words[i], &words[i - 1]);
    }
    assert_int_equal(word_at(&words[3]), 7);
}

static void more_calls_than_were_reserved_for_all_run(void **state)
{
    (void)state;
    enum { CALLS = 4000 };
    uint32_t *words = put((uint32_t[CALLS + 1]){7}, (CALLS + 1) * sizeof *words);
    const long waits = emulator->waits, allocations = emulator->allocations;
    for (int i = 1; i <= CALLS; i++)
        copy_word(&words[i], &words[i - 1]);
    assert_in_range(emulator->waits - waits, 1, 3);
    assert_int_equal(emulator->allocations, allocations);
    assert_int_equal(word_at(&words[CALLS]), 7);
}

static void freeing_waits_for_the_work_that_uses_the_memory(void **state)
{
    (void)state;
    uint32_t *words = put((uint32_t[]){7, 0}, 2 * sizeof *words);
    uint32_t *passing = ops->alloc(backend->device, sizeof *passing);
    copy_word(passing, &words[0]);
    copy_word(&words[1], passing);
    assert_ok(ops->end(queue, &error), &error);
    ops->free(backend->device, passing, sizeof *passing);
    ops->begin(queue, NULL);
    assert_int_equal(word_at(&words[1]), 7);
}

static void a_queue_keeps_its_first_failure(void **state)
{
    (void)state;
    sp_queue *failing;
    assert_ok(ops->queue_create(backend->device, &failing, &error), &error);
    const sp_lookup lookup = {.list = {.bags = 1, .count = 1}};
    ops->begin(failing, NULL);
    const long launches = emulator->launches;
    ops->update_rows(failing, &(sp_row_update){.lookups = 1}, 1, &lookup, 1, false);
    ops->copy(failing, &(sp_copy){arena, NULL, 4}, 1);
    assert_fails(ops->wait(failing, &error), &error, SHARDPLAN_DEVICE_ERROR, "workspace");
    assert_fails(ops->end(failing, &error), &error, SHARDPLAN_DEVICE_ERROR, "workspace");
    assert_int_equal(emulator->launches, launches);
    ops->queue_destroy(failing);
}

/* cuBLAS repeats its bits only if no two streams share a workspace. */
static void gemms_on_two_streams_keep_apart(void **state)
{
    (void)state;
    float *numbers = put((float[]){2, 3, 0, 0}, 4 * sizeof *numbers), product = 0;
    sp_queue *queues[2];
    for (int i = 0; i < 2; i++) {
        const sp_dense_ops *dense;
        assert_ok(ops->queue_create(backend->device, &queues[i], &error), &error);
        assert_ok(ops->dense(queues[i], &dense, &error), &error);
        ops->begin(queues[i], emulator->create_stream());
        dense->gemm(queues[i], &(sp_gemm){.out = &numbers[2 + i],
                                          .a = &numbers[i],
                                          .b = &numbers[1],
                                          .rows = 1,
                                          .columns = 1,
                                          .inner = 1});
    }
    for (int i = 1; i >= 0; i--) {
        ops->download(queues[i], &product, &numbers[2 + i], sizeof product);
        assert_true(product == (float)(2 + i) * 3);
        assert_ok(ops->end(queues[i], &error), &error);
        ops->queue_destroy(queues[i]);
    }
}

static void too_many_ids_are_counted_and_not_read(void **state)
{
    (void)state;
    const int64_t offsets[] = {1, 2, INT64_C(1) << 32};
    const sp_feature_job job = {.bounds = put(offsets, sizeof offsets),
                                .offsets = put(offsets, sizeof offsets),
                                .capacity = INT64_MAX,
                                .bags = 2,
                                .wide_bounds = true,
                                .bands = 1};
    sp_checked_ids checked;
    sp_band_count count;
    ops->check_ids(queue, &job, 1, &checked, &count, 1);
    assert_int_equal(checked.fault, SP_TOO_MANY_IDS);
    assert_int_equal(checked.value, UINT32_MAX);
}

/* More blocks than one has threads, so that each thread adds several of the earlier blocks' sums.
 */
static void the_lengths_of_many_bags_are_summed(void **state)
{
    (void)state;
    enum { BAGS = 270000 };
    const size_t bytes = (BAGS + 1) * sizeof(int32_t);
    int32_t *lengths = SP_TEST_NEW(int32_t, BAGS + 1);
    for (int bag = 0; bag < BAGS; bag++)
        lengths[bag] = bag % 3;
    char *memory = ops->alloc(backend->device, 2 * bytes);
    ops->upload(queue, memory, lengths, bytes);
    const sp_feature_job job = {.bounds = memory,
                                .offsets = (uint32_t *)(memory + bytes),
                                .capacity = BAGS - 1,
                                .bags = BAGS,
                                .form = SP_BY_LENGTHS,
                                .bands = 1};
    sp_checked_ids checked;
    sp_band_count count;
    ops->check_ids(queue, &job, 1, &checked, &count, 1);
    assert_int_equal(checked.fault, SP_BAD_LENGTH);
    assert_int_equal(checked.place, BAGS - 1);
    ops->free(backend->device, memory, 2 * bytes);
    free(lengths);
}

/* Their rows are too many for one sort's keys, and their elements for 32-bit indexes. */
static void the_last_rows_of_huge_cells_are_updated(void **state)
{
    (void)state;
    enum { CELLS = 3, WIDTH = 3 };
    const uint32_t rows = INT32_MAX, ids[] = {rows - 1, 0, rows - 1};
    const size_t row_bytes = WIDTH * sizeof(uint16_t), bytes = rows * row_bytes;
    const float gradients[][WIDTH] = {{1, 2, 3}, {8, 8, 8}, {10, 20, 30}};
    uint16_t row[WIDTH] = {0};
    sp_row_update jobs[CELLS];
    sp_lookup lookups[CELLS];
    for (uint32_t c = 0; c < CELLS; c++) {
        const sp_cell cell = {
            ops->alloc(backend->device, bytes), {0}, rows, WIDTH, SHARDPLAN_FP16, row_bytes, NULL};
        assert_non_null(cell.weights);
        ops->upload(queue, (char *)cell.weights + bytes - row_bytes, row, row_bytes);
        jobs[c] = (sp_row_update){.cell = cell, .first_lookup = c, .lookups = 1};
        jobs[c].rule = (sp_rule){.type = SHARDPLAN_SGD, .scale = 1, .rate = (float)c + 1};
        lookups[c] = (sp_lookup){.cell = cell, .factor = 1, .padding = SP_NONE};
        lookups[c].list = (sp_list){.ids = put(ids, sizeof ids), .bags = 3, .count = 3};
        lookups[c].matrix =
            (sp_bag_matrix){put(gradients, sizeof gradients), NULL, WIDTH, 0, SHARDPLAN_FP32};
    }
    ops->update_rows(queue, jobs, CELLS, lookups, CELLS, false);
    for (int c = 0; c < CELLS; c++) {
        ops->download(queue, row, (char *)jobs[c].cell.weights + bytes - row_bytes, row_bytes);
        for (int column = 0; column < WIDTH; column++)
            assert_int_equal(row[column], sp_to_fp16(-11.0F * (column + 1) * (c + 1)));
        ops->free(backend->device, jobs[c].cell.weights, bytes);
    }
}

#define DEVICE_TEST(test) cmocka_unit_test_setup_teardown(test, start, end)

int main(void)
{
    const struct CMUnitTest tests[] = {
        DEVICE_TEST(a_wait_between_calls_enters_and_leaves_the_gpu),
        DEVICE_TEST(work_follows_that_on_the_last_stream),
        DEVICE_TEST(more_calls_than_were_reserved_for_all_run),
        DEVICE_TEST(freeing_waits_for_the_work_that_uses_the_memory),
        DEVICE_TEST(a_queue_keeps_its_first_failure),
        DEVICE_TEST(gemms_on_two_streams_keep_apart),
        DEVICE_TEST(too_many_ids_are_counted_and_not_read),
        DEVICE_TEST(the_lengths_of_many_bags_are_summed),
        DEVICE_TEST(the_last_rows_of_huge_cells_are_updated),
    };
    emulator = sp_find_emulator();
    cmocka_set_test_filter(getenv("TEST_FILTER"));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
