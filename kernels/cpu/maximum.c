#include "kernels/cpu/maximum.h"

#include "kernels/cpu/bags.h"

typedef struct {
    sp_range bags;
    size_t first_column; /* of the cell, with which the matrix starts */
    size_t column, columns;
} panel;

SP_INLINE void max_panel(size_t vectors, shardplan_dtype dtype, const sp_lookup *lookup, panel p)
{
    const sp_lookup l = *lookup; /* a copy, as the stores could alias it */
    const sp_strip strip = sp_strip_of(&l.cell, dtype, p.first_column + p.column);
    const uint32_t ahead = sp_rows_ahead(sp_values_bytes(dtype, p.columns));
    uint32_t i = sp_bag_start(l.list.offsets, (size_t)p.bags.offset);
    for (int64_t bag = p.bags.offset; bag < p.bags.offset + p.bags.size; bag++) {
        sp_vector best[SP_PANEL_VECTORS], winners[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors) {
            best[v] = (sp_vector){0};
            winners[v] = (sp_vector)((sp_bit_vector){0} + SP_NONE);
        }
        sp_int_vector is_first = ~(sp_int_vector){0};
        for (const uint32_t end = sp_bag_start(l.list.offsets, (size_t)bag + 1); i < end; i++) {
            const uint32_t later = l.list.ids[SP_MIN(i + ahead, l.list.count - 1)] - l.first_row;
            sp_prefetch_in(strip, dtype, later < l.cell.rows ? later : 0, vectors, p.columns,
                           false);
            sp_prefetch_list(l.list.ids + i);
            if (!sp_takes_part(&l, l.list.ids[i] - l.first_row))
                continue;
            const sp_open_row row = sp_open_in(strip, dtype, l.list.ids[i] - l.first_row);
            const sp_vector position =
                (sp_vector)((sp_bit_vector){0} + (l.list.positions ? l.list.positions[i] : i));
            SP_EACH_VECTOR (v, vectors) {
                const sp_vector value =
                    sp_values(row, dtype, v * SP_LANES, sp_panel_lanes(v, vectors, p.columns));
                /* Not >=: on a tie the first id must get the gradient, as in PyTorch. */
                const sp_int_vector wins = sp_exceeding(value, best[v]) | is_first;
                best[v] = sp_select(wins, value, best[v]);
                winners[v] = sp_select(wins, position, winners[v]);
            }
            is_first = (sp_int_vector){0};
        }
        const sp_bag_matrix *out = &l.matrix;
        sp_store_panel(vectors, (float *)out->values + bag * out->stride + p.column, out->stride,
                       best, p.columns);
        if (out->winners)
            sp_store_panel(vectors, (float *)(out->winners + bag * out->winner_stride + p.column),
                           out->winner_stride, winners, p.columns);
    }
}

SP_INLINE void max_stored(shardplan_dtype dtype, const sp_lookup *lookup, sp_range bags,
                          sp_range columns)
{
    const size_t width = (size_t)columns.size;
    for (panel p = {bags, .first_column = (size_t)columns.offset}; p.column < width;
         p.column += p.columns) {
        p.columns = sp_panel_columns(width - p.column);
        SP_FOR_PANEL(p.columns, max_panel, dtype, lookup, p)
    }
}

void SP_ISA(sp_max_bags)(const sp_lookup *lookup, sp_range bags, sp_range columns)
{
    SP_FOR_DTYPE(lookup->cell.dtype, max_stored, lookup, bags, columns)
}
