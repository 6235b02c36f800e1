#include "planner/profile/sample.h"

#include "base/alloc.h"
#include "base/random.h"

#include <math.h>

/* HyperLogLog (Flajolet, Fusy, Gandouet and Meunier, 2007). */
enum { SKETCH_BITS = 12, REGISTERS = 1 << SKETCH_BITS };
enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

static void sketch_ids(uint8_t *sketch, const uint64_t *ids, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const uint64_t hash = sp_random_at(0, ids[i]);
        const uint8_t run = (uint8_t)(__builtin_clzll(hash | (REGISTERS - 1)) + 1);
        sketch[hash % REGISTERS] = SP_MAX(sketch[hash % REGISTERS], run);
    }
}

static bool make_room(sp_id_sample *sample, size_t more)
{
    const size_t needed = sample->count + SP_MIN(more, sample->most - sample->count);
    if (needed > sample->capacity) {
        const size_t capacity = SP_MIN(2 * needed, sample->most);
        uint64_t *ids = realloc(sample->ids, capacity * sizeof *ids);
        if (!ids)
            return false;
        sample->ids = ids;
        sample->capacity = capacity;
    }
    if (sample->sketch || more <= sample->most - sample->count)
        return true;
    sample->sketch = SP_NEW(uint8_t, REGISTERS);
    if (sample->sketch)
        sketch_ids(sample->sketch, sample->ids, sample->count);
    return sample->sketch != NULL;
}

bool sp_sample_ids(sp_id_sample *sample, const uint64_t *ids, size_t count)
{
    if (!make_room(sample, count))
        return false;
    if (sample->sketch)
        sketch_ids(sample->sketch, ids, count);
    for (size_t i = 0; i < count; i++) {
        /* A reservoir: draw n takes one of n places, of which the first `most` are kept. */
        const uint64_t n = ++sample->seen;
        const uint64_t place =
            n <= sample->most
                ? sample->count++
                : (uint64_t)(__extension__(unsigned __int128) sp_random_at(1, n) * n >> 64);
        if (place < sample->most)
            sample->ids[place] = ids[i];
    }
    return true;
}

void sp_sample_destroy(sp_id_sample *sample)
{
    free(sample->ids);
    free(sample->sketch);
}

/* Gives whichever of the two arrays ends up with the ids. */
static const uint64_t *radix_sort(uint64_t *ids, uint64_t *spare, size_t count)
{
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= ids[i];
    for (int shift = 0; shift < 64 && bits >> shift; shift += DIGIT_BITS) {
        size_t starts[DIGITS + 1] = {0};
        for (size_t i = 0; i < count; i++)
            starts[(ids[i] >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++)
            starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++)
            spare[starts[(ids[i] >> shift) % DIGITS]++] = ids[i];
        uint64_t *sorted = spare;
        spare = ids;
        ids = sorted;
    }
    return ids;
}

sp_id_count *sp_count_ids(const sp_id_sample *sample, size_t *count)
{
    uint64_t *copy = sp_duplicate(sample->ids, sample->count, sizeof *copy);
    uint64_t *spare = SP_NEW(uint64_t, sample->count);
    sp_id_count *counts = copy && spare ? SP_NEW(sp_id_count, sample->count) : NULL;
    const uint64_t *ids = counts ? radix_sort(copy, spare, sample->count) : NULL;
    *count = 0;
    for (size_t i = 0; counts && i < sample->count; i++) {
        if (i == 0 || ids[i] != ids[i - 1])
            counts[(*count)++].id = ids[i];
        counts[*count - 1].draws++;
    }
    free(copy);
    free(spare);
    return counts;
}

int64_t sp_estimate_distinct(const sp_id_sample *sample, size_t sampled)
{
    if (!sample->sketch)
        return (int64_t)sampled;
    double sum = 0, empty = 0;
    for (int i = 0; i < REGISTERS; i++) {
        sum += ldexp(1, -sample->sketch[i]);
        empty += sample->sketch[i] == 0;
    }
    double estimate = 0.7213 / (1 + 1.079 / REGISTERS) * REGISTERS * REGISTERS / sum;
    if (estimate < 3 * REGISTERS && empty > 0)
        estimate = REGISTERS * log(REGISTERS / empty);
    return llround(fmin(fmax(estimate, (double)sampled), (double)sample->seen));
}
