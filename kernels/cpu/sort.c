#include "kernels/cpu/sort.h"

#include "kernels/cpu/bags.h"
#include "kernels/cpu/prefetch.h"

#include <string.h>

enum { MOST_DIGIT_BITS = 11, LEAST_DIGIT_BITS = 4, PENDING_IDS = 512 };

static void write_terms(const sp_sorted_ids *sorted, uint32_t index, uint32_t first_term)
{
    const sp_lookup l = sorted->lookups[index];
    sp_term *terms = sorted->terms + first_term;
    if (!sp_has_term_per_id(&l)) {
        for (uint32_t bag = 0; bag < l.list.bags; bag++)
            terms[bag] = (sp_term){sp_bag_values(&l.matrix, bag),
                                   l.scales ? l.scales[bag] * l.factor : l.factor, index};
        return;
    }
    for (uint32_t bag = 0, t = 0; bag < l.list.bags; bag++) {
        const float scale = l.scales ? l.scales[bag] * l.factor : l.factor;
        for (const uint32_t end = sp_bag_start(l.list.offsets, bag + 1); t < end; t++) {
            terms[t] = (sp_term){sp_bag_values(&l.matrix, bag),
                                 l.list.weights ? l.list.weights[t] * scale : scale, index};
            if (l.is_max)
                sorted->max_terms[first_term + t] =
                    (sp_max_term){bag, l.list.positions ? l.list.positions[t] : t};
        }
    }
}

/* A share of a large job sorts a range of its rows, into the place where a whole sort would put
 * them. */
typedef struct {
    uint32_t first_row, rows;
} row_range;

static uint32_t count_within(const sp_lookup *lookups, uint32_t count, row_range range)
{
    uint32_t within = 0;
    for (const sp_lookup *lookup = lookups; range.rows > 0 && lookup < lookups + count; lookup++) {
        const uint32_t *ids = lookup->list.ids, padding = lookup->padding - range.first_row;
        const uint32_t first = lookup->first_row + range.first_row;
#pragma omp simd reduction(+ : within)
        for (size_t i = 0; i < lookup->list.count; i++)
            within += (ids[i] - first < range.rows) & (ids[i] - first != padding);
    }
    return within;
}

static uint32_t row_at(const sp_lookup *lookup, size_t i)
{
    sp_prefetch_list(lookup->list.ids + i);
    return lookup->list.ids[i] - lookup->first_row;
}

static sp_sorted_id *list_all_ids(const sp_lookup *lookup, uint32_t first_term, sp_sorted_id *out)
{
    const sp_lookup l = *lookup;
    const uint32_t *offsets = sp_has_term_per_id(&l) ? NULL : l.list.offsets;
    for (uint32_t term = 0, i = 0; offsets && term < l.list.bags; term++) {
        for (const uint32_t end = offsets[term + 1]; i < end; i++)
            out[i] = (uint64_t)row_at(&l, i) << 32 | (first_term + term);
    }
    const size_t single_ids = offsets ? 0 : l.list.count;
#pragma omp simd
    for (size_t i = 0; i < single_ids; i++)
        out[i] = (uint64_t)(l.list.ids[i] - l.first_row) << 32 | (first_term + i);
    return out + l.list.count;
}

/* Lists the lookup's ids within the range, and returns where the next would go. */
static sp_sorted_id *list_ids(const sp_lookup *lookup, uint32_t first_term, row_range range,
                              sp_sorted_id *out)
{
    const sp_lookup l = *lookup;
    if (l.all_inside && l.padding == SP_NONE && range.rows == l.cell.rows)
        return list_all_ids(lookup, first_term, out);
    const uint32_t *offsets = sp_has_term_per_id(&l) ? NULL : l.list.offsets;
    const uint32_t terms = sp_term_count(&l);
    /* Unwanted ids are written too, and the place after this share's last is another's. */
    sp_sorted_id pending[PENDING_IDS];
    size_t count = 0;
    for (uint32_t term = 0, i = 0; term < terms; term++) {
        for (const uint32_t end = sp_bag_start(offsets, term + 1); i < end; i++) {
            const uint32_t row = row_at(&l, i);
            pending[count] = (uint64_t)row << 32 | (first_term + term);
            count += (row - range.first_row < range.rows) & (row != l.padding);
            if (count == PENDING_IDS) {
                memcpy(out, pending, sizeof pending);
                out += count;
                count = 0;
            }
        }
    }
    memcpy(out, pending, count * sizeof *out);
    return out + count;
}

static unsigned bit_length(uint32_t value)
{
    return value ? 32 - (unsigned)__builtin_clz(value) : 0;
}

static void sort_by_digit(const sp_sorted_id *from, sp_sorted_id *to, size_t count, uint64_t base,
                          unsigned shift, unsigned bits)
{
    uint32_t starts[1U << MOST_DIGIT_BITS];
    const uint32_t mask = (1U << bits) - 1;
    memset(starts, 0, sizeof starts[0] << bits);
    for (size_t i = 0; i < count; i++)
        starts[(from[i] - base) >> shift & mask]++;
    for (uint32_t digit = 0, start = 0; digit <= mask; digit++) {
        const uint32_t size = starts[digit];
        starts[digit] = start;
        start += size;
    }
    for (size_t i = 0; i < count; i++) {
        const sp_sorted_id id = from[i];
        sp_sorted_id *place = &to[starts[(id - base) >> shift & mask]++];
        *place = id;
        sp_prefetch_line(sp_bytes_after(place, SP_LINE_BYTES));
    }
}

void sp_sort_share(const sp_row_update *job, const sp_lookup *lookups, sp_sorted_ids *sorted,
                   sp_share share)
{
    lookups += job->first_lookup;
    const sp_range rows = sp_share_of(share, job->cell.rows);
    const row_range range = {(uint32_t)rows.offset, (uint32_t)rows.size};
    const uint32_t before = count_within(lookups, job->lookups, (row_range){0, range.first_row});

    /* Least significant digit first, with fewer counters than ids, and ending in sorted->ids. */
    const unsigned bits = range.rows ? bit_length(range.rows - 1) : 0;
    const unsigned most =
        SP_MIN(SP_MAX(bit_length(sorted->listed / 2), LEAST_DIGIT_BITS), MOST_DIGIT_BITS);
    const unsigned passes = (bits + most - 1) / most;
    sp_sorted_id *const buffers[] = {sorted->ids + before, sorted->spare + before};
    sp_sorted_id *end = buffers[passes % 2];
    for (uint32_t i = 0, term = 0; i < job->lookups; term += sp_term_count(&lookups[i++])) {
        end = list_ids(&lookups[i], term, range, end);
        if (sorted->terms && i % share.count == share.index)
            write_terms(sorted, i, term);
    }
    const size_t count = (size_t)(end - buffers[passes % 2]);
    for (unsigned left = passes, shift = 0; left > 0; left--) {
        const unsigned digit_bits = (bits - shift + left - 1) / left;
        sort_by_digit(buffers[left % 2], buffers[(left - 1) % 2], count,
                      (uint64_t)range.first_row << 32, 32 + shift, digit_bits);
        shift += digit_bits;
    }
    if (share.index == share.count - 1)
        sorted->count = before + (uint32_t)count;
}
