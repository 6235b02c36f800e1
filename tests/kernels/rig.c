#include "tests/kernels/rig.h"

#include "base/alloc.h"
#include "tests/support/weights.h"

#include <math.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) ((void)0)
#endif

/* As a float of any width the sentinel is huge, so reading one spoils the result. */
enum { SENTINEL = 0xfb, GUARD_BYTES = 256, QUEUE_BYTES = 1 << 20 };

static const uint32_t widths[] = {1,   2,   3,   4,   5,   7,   8,   9,   12,   15,  16,
                                  17,  24,  31,  32,  33,  48,  63,  64,  65,   96,  100,
                                  127, 128, 129, 192, 255, 256, 260, 512, 1000, 1031};
static const uint32_t large_widths[] = {16, 19, 48};
enum { HUGE_ROUND = SP_COUNT(widths) + SP_COUNT(large_widths) - 1 };

struct rig_array {
    const char *name;
    unsigned char *device, *result; /* with the guards */
    size_t start, bytes;
    rig_match match;
};

static size_t guarded_bytes(const rig_array *array)
{
    return array->start + array->bytes + GUARD_BYTES;
}

static void *place(rig *r, const char *name, const void *host, size_t start, size_t bytes,
                   rig_match match)
{
    assert_true(sp_reserve(&r->arrays, &r->capacity, r->count + 1, sizeof *r->arrays));
    rig_array *array = &r->arrays[r->count++];
    *array = (rig_array){.name = name, .start = start, .bytes = bytes, .match = match};
    const size_t total = guarded_bytes(array);
    array->device = r->ops->alloc(r->queue->device, total);
    assert_non_null(array->device);
    array->result = memset(sp_test_alloc(total, 1), SENTINEL, total);
    if (host)
        memcpy(array->result + start, host, bytes);
    r->ops->upload(r->queue, array->device, array->result, total);
    ASAN_POISON_MEMORY_REGION(array->device, start);
    ASAN_POISON_MEMORY_REGION(array->device + start + bytes, GUARD_BYTES);
    return array->device + start;
}

void *rig_put(rig *r, const char *name, const void *host, size_t count, size_t size,
              rig_match match)
{
    const size_t shift = r->aligned ? 0 : size * rig_draw(r, 0, 5);
    return place(r, name, host, GUARD_BYTES + shift, count * size, match);
}

void *rig_take(rig *r, const char *name, void *host, size_t count, size_t size, rig_match match)
{
    void *device = rig_put(r, name, host, count, size, match);
    free(host);
    return device;
}

void rig_leave_unspecified(rig *r, const void *array)
{
    for (size_t i = 0; i < r->count; i++) {
        if (r->arrays[i].device + r->arrays[i].start == array)
            r->arrays[i].match = RIG_UNSPECIFIED;
    }
}

void rig_workspace(rig *r, size_t bytes)
{
    r->queue->workspace = place(r, "workspace", NULL, GUARD_BYTES, bytes, RIG_UNSPECIFIED);
    r->queue->workspace_bytes = bytes;
}

static void collect(rig *r, rig_array *array)
{
    const size_t total = guarded_bytes(array);
    ASAN_UNPOISON_MEMORY_REGION(array->device, total);
    r->ops->download(r->queue, array->result, array->device, total);
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        if (array->result[array->start - 1 - i] != SENTINEL ||
            array->result[array->start + array->bytes + i] != SENTINEL)
            fail_msg("round %d: a sentinel beside %s was overwritten", r->round, array->name);
    }
}

static rig play_round(sp_device *device, rig_scenario *scenario, int round)
{
    const int large = round - (int)SP_COUNT(widths);
    rig r = {.ops = device->ops,
             .dice = {.seed = (uint64_t)round},
             .round = round,
             .width = large >= 0 ? large_widths[large] : widths[round],
             .large = large >= 0,
             .huge = round == HUGE_ROUND,
             .tolerance = 2e-5F};
    r.aligned = r.width % 4 == 0 && round % 5 != 3;
    r.coarse = rig_one_in(&r, 3);
    shardplan_error *error = NULL;
    assert_ok(r.ops->queue_create(device, &r.queue, &error), &error);
    assert_ok(r.ops->queue_reserve(r.queue, QUEUE_BYTES, &error), &error);
    r.ops->begin(r.queue, NULL);
    scenario(&r);
    assert_ok(r.ops->wait(r.queue, &error), &error);
    for (size_t i = 0; i < r.count; i++)
        collect(&r, &r.arrays[i]);
    assert_ok(r.ops->end(r.queue, &error), &error);
    r.ops->queue_destroy(r.queue);
    for (size_t i = 0; i < r.count; i++)
        r.ops->free(device, r.arrays[i].device, guarded_bytes(&r.arrays[i]));
    return r;
}

static void compare_bits(const rig *r, size_t index, const rig_array *want, const char *other)
{
    const rig_array *got = &r->arrays[index];
    for (size_t i = got->start; i < got->start + got->bytes; i++) {
        if (got->result[i] != want->result[i])
            fail_msg("round %d, width %u: byte %zu of %s (array %zu) is %#x; %s has %#x", r->round,
                     r->width, i - got->start, got->name, index, got->result[i], other,
                     want->result[i]);
    }
}

/* Two roundings of nearly equal floats may be neighbours. That must be rare, or the device does not
 * round to nearest. */
static void compare_numbers(const rig *r, size_t index, const rig_array *want)
{
    static const float unit[] = {[RIG_FP32] = 0, [RIG_FP16] = 0x1p-10F, [RIG_BF16] = 0x1p-7F};
    const rig_array *got = &r->arrays[index];
    const shardplan_dtype dtype = (shardplan_dtype)(got->match - RIG_FP32);
    const size_t count = got->bytes / sp_dtype_bytes(dtype);
    size_t neighbours = 0;
    for (size_t i = 0; i < count; i++) {
        const float a = sp_load_weight(got->result + got->start, dtype, i);
        const float b = sp_load_weight(want->result + want->start, dtype, i);
        const float excess = fabsf(a - b) - r->tolerance * (1 + fabsf(b));
        neighbours += excess > 0;
        if (!(excess <= unit[got->match] * fabsf(b)) || neighbours > 2 + count / 200)
            fail_msg("round %d, width %u: %s[%zu] (array %zu) is %.9g; the reference has %.9g",
                     r->round, r->width, got->name, i, index, a, b);
    }
}

static void compare(const rig *got, const rig *want, bool same_bits)
{
    assert_int_equal(got->count, want->count);
    for (size_t i = 0; i < got->count; i++) {
        const rig_array *array = &got->arrays[i], *other = &want->arrays[i];
        if (array->match == RIG_UNSPECIFIED)
            continue;
        assert_int_equal(array->bytes, other->bytes);
        if (memcmp(array->result, other->result, guarded_bytes(array)) == 0)
            continue;
        if (same_bits || array->match == RIG_EXACT)
            compare_bits(got, i, other, same_bits ? "the first run" : "the reference");
        else
            compare_numbers(got, i, other);
    }
}

static void release(rig *r)
{
    for (size_t i = 0; i < r->count; i++)
        free(r->arrays[i].result);
    free(r->arrays);
}

void rig_play(const rig_devices *devices, rig_scenario *scenario)
{
    for (int round = 0; round < HUGE_ROUND + devices->first->ops->host_memory; round++) {
        rig reference = play_round(devices->reference, scenario, round);
        rig first = play_round(devices->first, scenario, round);
        compare(&first, &reference, false);
        if (first.large || round % 4 == 0) {
            rig second = play_round(devices->second, scenario, round);
            compare(&second, &first, true);
            release(&second);
        }
        release(&reference);
        release(&first);
    }
}
