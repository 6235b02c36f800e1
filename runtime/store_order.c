#include "runtime/store_order.h"

#include <stdlib.h>

static bool is_before(const sp_ranked_row *a, const sp_ranked_row *b)
{
    const int64_t left = sp_step_of(a->stamp), right = sp_step_of(b->stamp);
    return left < right || (left == right && a->key < b->key);
}

static int compare(const void *a, const void *b)
{
    return is_before(b, a) - is_before(a, b);
}

/* Quickselect: moves the lower half of the rows to the front, and the highest of those to its end.
 */
static void keep_lower_half(sp_ranked_row *rows, size_t half)
{
    for (size_t low = 0, end = 2 * half; end - low > 1;) {
        const sp_ranked_row pivot = rows[(low + end) / 2];
        size_t below = low;
        rows[(low + end) / 2] = rows[end - 1];
        for (size_t i = low; i < end - 1; i++) {
            const sp_ranked_row row = rows[i];
            rows[i] = rows[below];
            rows[below] = row;
            below += is_before(&row, &pivot);
        }
        rows[end - 1] = rows[below];
        rows[below] = pivot;
        low = below < half ? below + 1 : low;
        end = below + 1 < half ? end : SP_MAX(below, low);
    }
}

/* Ranks the lowest rows past `after`, which may be NULL. */
static void rank_rows(sp_store *store, sp_queue *queue, bool by_age, const sp_ranked_row *after)
{
    const uint32_t slots = store->map.slots, piece = sp_piece_rows(slots);
    const size_t half = sp_ranked_rows(slots);
    const int64_t spared = sp_coming_stamp(store);
    const sp_entry *entries = store->host_piece;
    sp_ranked_row *rows = store->oldest.rows, bound = {.stamp = SP_VACANT};
    size_t count = 0;
    for (uint32_t first = 1; first < slots; first += piece) {
        const uint32_t run = SP_MIN(piece, slots - first);
        queue->device->ops->download(queue, store->host_piece, store->map.entries + first,
                                     run * sizeof *entries);
        for (uint32_t i = 0; i < run; i++) {
            const int64_t stamp = entries[i].stamp;
            const sp_ranked_row row = {by_age ? stamp : 0, entries[i].key, first + i};
            if (!is_before(&row, &bound) || stamp == SP_VACANT || (by_age && stamp == spared) ||
                (after && !is_before(after, &row)))
                continue;
            rows[count++] = row;
            if (count == 2 * half) {
                keep_lower_half(rows, count = half);
                bound = rows[half - 1];
            }
        }
    }
    qsort(rows, count, sizeof *rows, compare);
    store->oldest = (sp_ranking){rows, 0, count, count, sp_step_of(spared)};
}

/* Of the ranking's first rows, forgets those that have been named or dropped since. */
static void check_ranking(sp_store *store, sp_queue *queue, size_t wanted)
{
    sp_ranking *oldest = &store->oldest;
    const size_t piece = sp_piece_rows(store->map.slots);
    const size_t count =
        SP_MIN(SP_MIN(SP_MAX(2 * wanted, 64), piece), oldest->count - oldest->first);
    sp_ranked_row *rows = oldest->rows + oldest->first;
    sp_entry *entries = store->host_piece;
    uint32_t *slots = (uint32_t *)(entries + piece);
    for (size_t i = 0; i < count; i++)
        slots[i] = rows[i].slot;
    sp_store_read(store, queue, store->map.entries, sizeof *entries, slots, count, entries);
    for (size_t i = count; i-- > 0;) {
        if (entries[i].stamp == rows[i].stamp && entries[i].key == rows[i].key)
            rows[count - ++oldest->checked] = rows[i];
    }
    oldest->first += count - oldest->checked;
}

/* A step count that was set back would give named rows a place among the ranked ones. */
static void forget_if_set_back(sp_store *store)
{
    if (sp_step_of(sp_coming_stamp(store)) < store->oldest.step)
        store->oldest.first = store->oldest.count = 0;
}

size_t sp_oldest_rows(sp_store *store, sp_queue *queue, size_t wanted, const sp_ranked_row **rows)
{
    sp_ranking *oldest = &store->oldest;
    forget_if_set_back(store);
    while (oldest->checked == 0 && oldest->first < oldest->count)
        check_ranking(store, queue, wanted);
    if (oldest->checked == 0 && store->held > sp_spared_rows(store) + store->victim_count) {
        const sp_ranked_row last = store->last_victim;
        rank_rows(store, queue, true, store->victim_count > 0 ? &last : NULL);
    }
    *rows = oldest->rows + oldest->first;
    return oldest->checked;
}

void sp_choose_victims(sp_store *store, size_t count)
{
    sp_ranking *oldest = &store->oldest;
    for (oldest->checked -= count; count > 0; count--) {
        store->last_victim = oldest->rows[oldest->first++];
        store->vacant[store->vacant_count + store->victim_count++] = store->last_victim.slot;
    }
}

void sp_end_choosing(sp_store *store, bool keeps)
{
    sp_ranking *oldest = &store->oldest;
    /* Rows that were spared, and so not ranked, may come before these. */
    while (oldest->count > oldest->first &&
           (!keeps || sp_step_of(oldest->rows[oldest->count - 1].stamp) >= oldest->step))
        oldest->count--;
    oldest->checked = 0;
    store->victim_count = keeps ? store->victim_count : 0;
}

void sp_expire_rows(sp_store *store, sp_queue *queue)
{
    const sp_ranking *oldest = &store->oldest;
    const int64_t limit =
        store->runtime->states[store->table].steps - store->layout->table->expire_after;
    forget_if_set_back(store);
    while (oldest->first == oldest->count ||
           sp_step_of(oldest->rows[oldest->first].stamp) <= limit) {
        const sp_ranked_row *rows;
        const size_t count = sp_oldest_rows(store, queue, store->victim_count, &rows);
        size_t expired = 0;
        while (expired < count && sp_step_of(rows[expired].stamp) <= limit)
            expired++;
        if (expired == 0)
            break;
        sp_choose_victims(store, expired);
    }
    sp_end_choosing(store, true);
    sp_store_drop_victims(store, queue);
}

void sp_order_by_key(sp_store *store, sp_queue *queue)
{
    do {
        const sp_ranked_row last = store->last_victim;
        rank_rows(store, queue, false, store->victim_count > 0 ? &last : NULL);
        sp_choose_victims(store, SP_MIN(store->oldest.count, store->held - store->victim_count));
    } while (store->oldest.count > 0 && store->victim_count < store->held);
    sp_end_choosing(store, false);
}
