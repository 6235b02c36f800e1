/* The kernels that read the rows of a lookup: pooling, and the gradient of per-id weights. */
#include "kernels/cpu/bags.h"
#include "kernels/cpu/gather.h"
#include "kernels/cpu/maximum.h"

/* Masked ids are filtered a window at a time, as a branch per id would be mispredicted. */
enum { WINDOW_IDS = 4096, WINDOW_BAGS = 1024 };
enum { NARROWED_FLOATS = 16384 };

typedef struct {
    const sp_lookup *lookups;
    bool streams;
} pool_call;

typedef struct {
    uint32_t ids[WINDOW_IDS + SP_LANES], offsets[WINDOW_BAGS + 1];
    float weights[WINDOW_IDS + SP_LANES];
} window;

/* Appends those of ids `from` to `to` that take part, after the `kept` that the window has. */
static uint32_t filter(const sp_lookup *lookup, uint32_t from, uint32_t to, window *w,
                       uint32_t kept)
{
    const sp_lookup l = *lookup;
    for (uint32_t i = from; i < to; i += SP_LANES) {
        const unsigned count = sp_lanes_at(i, to);
        sp_prefetch_line(sp_bytes_after(l.list.ids + i, sizeof w->ids));
        const sp_bit_vector rows = (sp_bit_vector)sp_load(l.list.ids + i, count) - l.first_row;
        const unsigned chosen =
            sp_lane_bits((rows < l.cell.rows) & (rows != l.padding)) & ((1U << count) - 1);
        if (l.list.weights)
            sp_store_chosen(w->weights + kept, sp_load(l.list.weights + i, count), chosen);
        kept += sp_store_chosen(w->ids + kept, (sp_vector)rows, chosen);
    }
    return kept;
}

/* Sums as many of the gather's bags as fit a window, or one longer bag. Returns how many. */
static uint32_t sum_window(const sp_lookup *lookup, const sp_gather *all, uint32_t first, window *w)
{
    const uint32_t *offsets = lookup->list.offsets, start = sp_bag_start(offsets, first);
    const float *scales = all->scales ? all->scales + first : NULL;
    sp_gather g = {.cell = all->cell,
                   .columns = all->columns,
                   .ids = w->ids,
                   .offsets = w->offsets,
                   .weights = all->weights ? w->weights : NULL,
                   .scales = scales,
                   .out = all->out + first * all->stride,
                   .stride = all->stride};
    w->offsets[0] = 0;
    for (uint32_t bag = first; bag < SP_MIN(all->end_bag, first + WINDOW_BAGS) &&
                               sp_bag_start(offsets, bag + 1) - start <= WINDOW_IDS;
         bag++, g.end_bag++)
        w->offsets[g.end_bag + 1] =
            filter(lookup, sp_bag_start(offsets, bag), sp_bag_start(offsets, bag + 1), w,
                   w->offsets[g.end_bag]);
    if (g.end_bag > 0) {
        g.streams = all->streams;
        SP_ISA(sp_sum_bags)(&g);
        return g.end_bag;
    }
    g.end_bag = 1;
    for (uint32_t i = start, end = offsets[first + 1]; i < end; i += WINDOW_IDS, g.resumes = true) {
        w->offsets[1] = filter(lookup, i, SP_MIN(i + WINDOW_IDS, end), w, 0);
        g.scales = i + WINDOW_IDS >= end ? scales : NULL;
        SP_ISA(sp_sum_bags)(&g);
    }
    return 1;
}

static __attribute__((noinline)) void sum_filtered(const sp_lookup *lookup, const sp_gather *all)
{
    window w;
    for (uint32_t bag = all->first_bag; bag < all->end_bag;)
        bag += sum_window(lookup, all, bag, &w);
}

static void sum_bags(const sp_lookup *lookup, sp_range bags, sp_range columns, bool streams)
{
    const sp_bag_matrix *out = &lookup->matrix;
    const sp_gather all = {.cell = &lookup->cell,
                           .columns = columns,
                           .ids = lookup->list.ids,
                           .offsets = lookup->list.offsets,
                           .weights = lookup->list.weights,
                           .scales = lookup->scales,
                           .out = out->values,
                           .stride = out->stride,
                           .first_bag = (uint32_t)bags.offset,
                           .end_bag = (uint32_t)(bags.offset + bags.size),
                           .streams = streams &&
                                      sp_fills_lines(out->values, out->stride, lookup->cell.width)};
    if (lookup->all_inside && lookup->first_row == 0 && lookup->padding == SP_NONE)
        SP_ISA(sp_sum_bags)(&all);
    else
        sum_filtered(lookup, &all);
}

/* Inlined, since GCC drops calls of a function that only prefetches. */
SP_INLINE void prefetch_after(const sp_lookup *lookup, uint32_t i, uint32_t ahead)
{
    const uint32_t row =
        lookup->list.ids[SP_MIN(i + ahead, lookup->list.count - 1)] - lookup->first_row;
    sp_prefetch_list(lookup->list.ids + i);
    if (row < lookup->cell.rows)
        sp_prefetch(sp_row(&lookup->cell, row), lookup->cell.row_bytes);
}

/* The matrix starts with the first of the columns. */
static void pool_floats(const sp_lookup *lookup, sp_range bags, sp_range columns, bool streams)
{
    if (lookup->is_max)
        SP_ISA(sp_max_bags)(lookup, bags, columns);
    else
        sum_bags(lookup, bags, columns, streams);
}

SP_INLINE void narrow_rows(shardplan_dtype dtype, const sp_lookup *part, sp_range bags,
                           const sp_bag_matrix *to, size_t column)
{
    const size_t width = (size_t)part->matrix.stride;
    for (int64_t bag = bags.offset; bag < bags.offset + bags.size; bag++) {
        const float *from = sp_bag_values(&part->matrix, bag);
        void *row = sp_bag_values(to, bag);
        for (size_t c = 0; c < width; c += SP_LANES)
            sp_store_stored(row, dtype, column + c, sp_load(from + c, sp_lanes_at(c, width)),
                            sp_lanes_at(c, width));
    }
}

/* 16-bit results pass through the cache as floats, so that the gathers need no code for them. */
static __attribute__((noinline)) void pool_narrow(const sp_lookup *lookup, sp_range bags)
{
    _Alignas(SP_LINE_BYTES) float floats[NARROWED_FLOATS];
    const size_t width = lookup->cell.width;
    for (size_t column = 0; column < width; column += NARROWED_FLOATS) {
        sp_lookup part = *lookup;
        const sp_range columns = {(int64_t)column,
                                  SP_MIN((int64_t)(width - column), NARROWED_FLOATS)};
        part.matrix.dtype = SHARDPLAN_FP32;
        part.matrix.stride = columns.size;
        part.matrix.winners = part.matrix.winners ? part.matrix.winners + column : NULL;
        for (sp_range some = {bags.offset, 0}; some.offset < bags.offset + bags.size;
             some.offset += some.size) {
            some.size =
                SP_MIN(NARROWED_FLOATS / columns.size, bags.offset + bags.size - some.offset);
            part.matrix.values = (void *)sp_bytes_after(
                floats, -(size_t)(some.offset * columns.size) * sizeof *floats);
            pool_floats(&part, some, columns, false);
            SP_FOR_FLOAT_TYPE(lookup->matrix.dtype, narrow_rows, &part, some, &lookup->matrix,
                              column)
        }
    }
}

static void pool_share(const void *context, size_t index, sp_share share)
{
    const pool_call *call = context;
    const sp_lookup *lookup = &call->lookups[index];
    const sp_range bags = sp_share_of(share, lookup->list.bags);
    if (lookup->matrix.dtype == SHARDPLAN_FP32)
        pool_floats(lookup, bags, (sp_range){0, lookup->cell.width}, call->streams);
    else
        pool_narrow(lookup, bags);
}

static uint64_t lookup_bytes(const void *context, size_t index)
{
    const sp_lookup *lookup = &((const pool_call *)context)->lookups[index];
    return lookup->list.count * (uint64_t)SP_MAX(lookup->cell.row_bytes, SP_LINE_BYTES) +
           lookup->list.bags * (uint64_t)lookup->cell.width * sizeof(float);
}

static void pool(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    uint64_t written = 0;
    for (const sp_lookup *lookup = lookups; lookup < lookups + count; lookup++) {
        written += lookup->list.bags * (uint64_t)lookup->cell.width * sizeof(float);
        /* In a tiny batch the waits for memory can only overlap across tables. */
        if (lookup->list.count > 0)
            prefetch_after(lookup, 0, 0);
    }
    const pool_call call = {lookups, written > SP_STREAMING_BYTES};
    sp_run_tasks(&(sp_tasks){&call, count, lookup_bytes, pool_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

static float dot(const sp_cell *cell, uint32_t row, const void *gradient, shardplan_dtype dtype)
{
    const sp_open_row weights = sp_open(sp_row(cell, row), cell->dtype, cell->row_bytes);
    sp_vector sum = {0};
    for (size_t c = 0; c < cell->width; c += SP_LANES) {
        const unsigned lanes = sp_lanes_at(c, cell->width);
        sum = sp_multiply_add(sp_values(weights, cell->dtype, c, lanes),
                              sp_load_stored(gradient, dtype, c, lanes), sum);
    }
    return sp_sum_lanes(sum);
}

static void dot_share(const void *context, size_t index, sp_share share)
{
    const sp_lookup *lookup = &((const pool_call *)context)->lookups[index];
    const sp_list *list = &lookup->list;
    const sp_range bags = sp_share_of(share, list->bags);
    const uint32_t ahead = sp_rows_ahead(lookup->cell.row_bytes);
    for (int64_t bag = bags.offset; bag < bags.offset + bags.size; bag++) {
        const void *gradient = sp_bag_values(&lookup->matrix, bag);
        const uint32_t end = sp_bag_start(list->offsets, (size_t)bag + 1);
        for (uint32_t i = sp_bag_start(list->offsets, (size_t)bag); i < end; i++) {
            const uint32_t row = list->ids[i] - lookup->first_row;
            prefetch_after(lookup, i, ahead);
            lookup->id_values[i] = sp_takes_part(lookup, row)
                                       ? dot(&lookup->cell, row, gradient, lookup->matrix.dtype)
                                       : 0;
        }
    }
}

static uint64_t dot_bytes(const void *context, size_t index)
{
    return ((const pool_call *)context)->lookups[index].id_values ? lookup_bytes(context, index)
                                                                  : 0;
}

static void weight_gradients(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    const pool_call call = {.lookups = lookups};
    sp_run_tasks(&(sp_tasks){&call, count, dot_bytes, dot_share, SP_SHARE_BYTES},
                 queue->device->threads);
}

void SP_ISA(sp_use_pool_kernels)(sp_device_ops *ops)
{
    ops->pool = pool;
    ops->weight_gradients = weight_gradients;
}
