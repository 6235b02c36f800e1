#include "kernels/cpu/gather.h"

#include "kernels/cpu/bags.h"

/* A row wider than a panel is read panel by panel, for this many ids at a time, so that its parts
 * still leave memory together. */
enum { IDS_PER_ROUND = 16 };

typedef struct {
    size_t column, columns;
    uint32_t first_bag, end_bag;
    uint32_t ahead, last_id;
} panel;

/* A plain panel has whole vectors, no weights, and rows that straddle no extra cache line. The
 * fewer instructions a row takes, the more rows the processor keeps in flight. */
SP_INLINE void sum_panel(size_t vectors, shardplan_dtype dtype, bool plain, const sp_gather *from,
                         panel p)
{
    const sp_gather g = *from; /* a copy, as the stores could alias it */
    const size_t columns = plain ? vectors * SP_LANES : p.columns;
    const sp_strip strip = sp_strip_of(g.cell, dtype, (size_t)g.columns.offset + p.column);
    uint32_t i = sp_bag_start(g.offsets, p.first_bag);
    for (size_t bag = p.first_bag; bag < p.end_bag; bag++) {
        float *out = g.out + (int64_t)bag * g.stride + p.column;
        sp_vector sums[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors)
            sums[v] = !plain && g.resumes
                          ? sp_load(out + v * SP_LANES, sp_panel_lanes(v, vectors, columns))
                          : (sp_vector){0};
        for (const uint32_t end = sp_bag_start(g.offsets, bag + 1); i < end; i++) {
            sp_prefetch_in(strip, dtype, g.ids[SP_MIN(i + p.ahead, p.last_id)], vectors, columns,
                           plain);
            sp_prefetch_list(g.ids + i);
            const sp_open_row row = sp_open_in(strip, dtype, g.ids[i]);
            const sp_vector weight = sp_broadcast(!plain && g.weights ? g.weights[i] : 1);
            SP_EACH_VECTOR (v, vectors) {
                const sp_vector value =
                    sp_values(row, dtype, v * SP_LANES, sp_panel_lanes(v, vectors, columns));
                sums[v] = plain ? sums[v] + value : sp_multiply_add(value, weight, sums[v]);
            }
        }
        if (g.scales) {
            SP_EACH_VECTOR (v, vectors)
                sums[v] *= g.scales[bag];
        }
        if (g.streams) {
            SP_EACH_VECTOR (v, vectors)
                sp_stream(out + v * SP_LANES, sums[v]);
        } else {
            sp_store_panel(vectors, out, g.stride, sums, columns);
        }
    }
}

SP_INLINE void sum_stored_panel(shardplan_dtype dtype, const sp_gather *gather, panel p)
{
    if (p.columns % SP_LANES == 0 && !gather->weights && !gather->resumes &&
        (sp_is_quantized(dtype) || sp_has_aligned_rows(gather->cell))) {
        SP_FOR_PANEL(p.columns, sum_panel, dtype, true, gather, p)
    } else {
        SP_FOR_PANEL(p.columns, sum_panel, dtype, false, gather, p)
    }
}

/* Bags of one id, with nothing to multiply: a copy, in a third of the instructions. */
SP_INLINE void copy_panel(size_t vectors, shardplan_dtype dtype, bool streams,
                          const sp_gather *from, panel p)
{
    const sp_gather g = *from;
    const sp_strip strip = sp_strip_of(g.cell, dtype, (size_t)g.columns.offset + p.column);
    float *out = g.out + p.first_bag * g.stride + p.column;
    for (uint32_t i = p.first_bag; i < p.end_bag; i++, out += g.stride) {
        sp_prefetch_in(strip, dtype, g.ids[SP_MIN(i + p.ahead, p.last_id)], vectors, p.columns,
                       streams);
        sp_prefetch_list(g.ids + i);
        if (!streams)
            sp_prefetch_output(out, g.stride, vectors, p.columns);
        const sp_open_row row = sp_open_in(strip, dtype, g.ids[i]);
        SP_EACH_VECTOR (v, vectors) {
            const unsigned lanes = streams ? SP_LANES : sp_panel_lanes(v, vectors, p.columns);
            sp_write(out + v * SP_LANES, sp_values(row, dtype, v * SP_LANES, lanes), lanes,
                     streams);
        }
    }
}

SP_INLINE void copy_stored_panel(shardplan_dtype dtype, const sp_gather *gather, panel p)
{
    if (gather->streams) {
        SP_FOR_PANEL(p.columns, copy_panel, dtype, true, gather, p)
    } else {
        SP_FOR_PANEL(p.columns, copy_panel, dtype, false, gather, p)
    }
}

void SP_ISA(sp_sum_bags)(const sp_gather *gather)
{
    const sp_cell *cell = gather->cell;
    const size_t width = (size_t)gather->columns.size;
    const uint32_t first_id = sp_bag_start(gather->offsets, gather->first_bag);
    const uint32_t end_id = sp_bag_start(gather->offsets, gather->end_bag);
    /* A quantized row has no alignment, and so takes up to two lines more than its bytes. */
    const size_t fetched = cell->row_bytes + (sp_is_quantized(cell->dtype) ? 2 * SP_LINE_BYTES : 0);
    panel p = {.ahead = sp_rows_ahead(fetched), .last_id = end_id - 1};
    for (uint32_t i = first_id; i < SP_MIN(first_id + p.ahead, end_id); i++)
        sp_prefetch(sp_row(cell, gather->ids[i]), cell->row_bytes);

    const bool copies = !gather->offsets && !gather->weights && !gather->scales;
    const uint32_t bags = gather->end_bag - gather->first_bag;
    uint32_t round = bags;
    if (sp_panel_columns(width) < width && end_id - first_id > IDS_PER_ROUND)
        round = (uint32_t)((uint64_t)bags * IDS_PER_ROUND / (end_id - first_id)) + 1;
    for (p.first_bag = gather->first_bag; p.first_bag < gather->end_bag; p.first_bag = p.end_bag) {
        p.end_bag = SP_MIN(p.first_bag + round, gather->end_bag);
        for (p.column = 0; p.column < width; p.column += p.columns) {
            p.columns = sp_panel_columns(width - p.column);
            if (copies) {
                SP_FOR_DTYPE(cell->dtype, copy_stored_panel, gather, p)
            } else {
                SP_FOR_DTYPE(cell->dtype, sum_stored_panel, gather, p)
            }
        }
    }
}
