#include "planner/cost/transfer.h"

#include "base/alloc.h"

/* How many of the ascending values are less than `limit`. */
static int64_t count_below(const int64_t *values, int64_t count, int64_t limit)
{
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (values[middle] < limit)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The bands from the first to the last that a range meets. It must not be empty. */
static sp_range bands_under(const int64_t *cuts, int64_t bands, sp_range range)
{
    const int64_t first = count_below(cuts + 1, bands, range.offset + 1);
    return (sp_range){first, count_below(cuts, bands, range.offset + range.size) - first};
}

static int64_t overlap(const int64_t *cut, sp_range range)
{
    return SP_MIN(cut[1], range.offset + range.size) - SP_MAX(cut[0], range.offset);
}

static int64_t key_of(const sp_grid *grid, int rank, int64_t row_band, int64_t column_band)
{
    return (rank * grid->row_bands + row_band) * grid->column_bands + column_band;
}

static int by_key(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

sp_holdings sp_list_holdings(const sp_grid *grid)
{
    const int64_t count = grid->row_bands * grid->column_bands;
    const sp_holdings held = {grid, SP_NEW(int64_t, count), count};
    if (!held.keys)
        return held;
    for (int64_t i = 0; i < count; i++)
        held.keys[i] = key_of(grid, grid->ranks[i], i % grid->row_bands, i / grid->row_bands);
    qsort(held.keys, (size_t)count, sizeof *held.keys, by_key);
    return held;
}

/* The first key that is no less than `key`, or the end of the keys. */
static const int64_t *seek(const sp_holdings *held, int64_t key)
{
    return held->keys + count_below(held->keys, held->count, key);
}

/* The bytes of a shard that its rank does not hold under the old grid. */
static double bytes_to_receive(const sp_table *table, shardplan_optimizer_type state,
                               const sp_holdings *held, sp_shard shard)
{
    const sp_grid *old = held->grid;
    if (shard.rows.size == 0 || shard.columns.size == 0 ||
        (old->copies > 1 && shard.rank < old->copies))
        return 0;
    const sp_range rows = bands_under(old->row_cuts, old->row_bands, shard.rows);
    const sp_range columns = bands_under(old->column_cuts, old->column_bands, shard.columns);
    const int64_t *end = seek(held, key_of(old, shard.rank, rows.offset + rows.size, 0));
    int64_t new_elements = shard.rows.size * shard.columns.size, new_rows = shard.rows.size;
    for (const int64_t *key = seek(held, key_of(old, shard.rank, rows.offset, 0)); key < end;) {
        const int64_t band = *key / old->column_bands % old->row_bands;
        const int64_t first = key_of(old, shard.rank, band, columns.offset);
        int64_t width = 0;
        for (key = seek(held, first); key < end && *key < first + columns.size; key++)
            width += overlap(&old->column_cuts[*key % old->column_bands], shard.columns);
        const int64_t height = width > 0 ? overlap(&old->row_cuts[band], shard.rows) : 0;
        new_elements -= height * width;
        new_rows -= height;
        key = seek(held, key_of(old, shard.rank, band + 1, 0));
    }
    const sp_state_bytes bytes = sp_state_bytes_of(state);
    const double width = (double)shard.columns.size;
    const double element =
        sp_mean_row_bytes(table->dtype, width) / width + (double)bytes.per_element;
    return (double)new_elements * element + (double)new_rows * (double)bytes.per_row;
}

double sp_transfer_bytes(const sp_table *table, shardplan_optimizer_type state,
                         const sp_holdings *held, const sp_grid *grid)
{
    double bytes = 0;
    for (int64_t i = 0; i < sp_grid_shard_count(grid); i++)
        bytes += bytes_to_receive(table, state, held, sp_grid_shard(grid, i));
    return bytes;
}
