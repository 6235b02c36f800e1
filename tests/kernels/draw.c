/* Random cells, matrices and lookups, in the rig's memory. */
#include "base/row_format.h"
#include "tests/kernels/rig.h"
#include "tests/support/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { EMPTY_JOB = 3 };

uint32_t rig_draw(rig *r, uint32_t low, uint32_t high)
{
    return (uint32_t)sp_draw_between(&r->dice, low, high);
}

bool rig_one_in(rig *r, int n)
{
    return sp_one_in(&r->dice, n);
}

float rig_value(rig *r, float low, float high)
{
    if (r->coarse)
        return low + (high - low) * (float)rig_draw(r, 0, 4) / 4;
    return sp_draw_float(&r->dice, low, high);
}

float *rig_floats(rig *r, const char *name, size_t count, float low, float high)
{
    float *values = SP_TEST_NEW(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = rig_value(r, low, high);
    return rig_take(r, name, values, count, sizeof *values, RIG_FP32);
}

uint32_t rig_job_width(rig *r, int job)
{
    return job < EMPTY_JOB ? r->width : rig_draw(r, 1, 40);
}

uint32_t rig_job_bags(rig *r, int job)
{
    if (job == EMPTY_JOB)
        return 0;
    if (r->large && job == r->round % 3)
        return rig_draw(r, 2500, 3000) + (r->huge ? 20000 : 0);
    return rig_draw(r, 1, r->width > 128 ? 5 : 20);
}

shardplan_dtype rig_job_dtype(int job)
{
    return (shardplan_dtype)(job % 3);
}

shardplan_dtype rig_job_format(rig *r, int job)
{
    return rig_one_in(r, 3) ? rig_draw(r, SHARDPLAN_INT8, SHARDPLAN_INT4) : rig_job_dtype(job);
}

static void *draw_values(rig *r, size_t count, shardplan_dtype dtype)
{
    void *values = sp_test_alloc(count, sp_dtype_bytes(dtype));
    for (size_t i = 0; i < count; i++)
        sp_store_weight(values, dtype, i, rig_value(r, -1, 1));
    return values;
}

static sp_cell quantized_cell(rig *r, uint32_t rows, uint32_t width, shardplan_dtype dtype)
{
    const size_t bytes = (size_t)sp_row_bytes(dtype, width);
    char *weights = SP_TEST_NEW(char, rows *bytes);
    for (size_t row = 0; row < rows; row++) {
        float *values = draw_values(r, width, SHARDPLAN_FP32);
        assert_int_equal(sp_quantize_row(dtype, values, width, weights + row * bytes), width);
        free(values);
    }
    return (sp_cell){.weights = rig_take(r, "weights", weights, rows * bytes, 1, RIG_EXACT),
                     .rows = rows,
                     .width = width,
                     .dtype = dtype,
                     .row_bytes = (uint32_t)bytes};
}

void rig_track(rig *r, sp_cell *cell)
{
    const size_t words = (cell->rows + 31) / 32;
    if (r->round % 2 == 0)
        cell->changed = rig_take(r, "changed rows", SP_TEST_NEW(uint32_t, words), words,
                                 sizeof(uint32_t), RIG_EXACT);
}

sp_cell rig_cell(rig *r, uint32_t rows, uint32_t width, shardplan_dtype dtype,
                 shardplan_optimizer_type optimizer)
{
    if (sp_is_quantized(dtype))
        return quantized_cell(r, rows, width, dtype);
    const size_t count = (size_t)rows * width;
    void *weights = draw_values(r, count, dtype);
    sp_cell cell = {.rows = rows, .width = width, .dtype = dtype};
    cell.row_bytes = width * sp_dtype_bytes(dtype);
    cell.weights = rig_take(r, "weights", weights, count, sp_dtype_bytes(dtype), RIG_FP32 + dtype);
    /* Sums of squares stay away from 0, where the rules magnify every rounding. */
    if (optimizer == SHARDPLAN_ADAM || optimizer == SHARDPLAN_ROWWISE_ADAM) {
        cell.state[0] = rig_floats(r, "exp_avg", count, -1, 1);
        cell.state[1] =
            rig_floats(r, "exp_avg_sq", optimizer == SHARDPLAN_ADAM ? count : rows, 0.25F, 1);
    } else if (optimizer == SHARDPLAN_ADAGRAD || optimizer == SHARDPLAN_ROWWISE_ADAGRAD) {
        cell.state[0] =
            rig_floats(r, "sum", optimizer == SHARDPLAN_ADAGRAD ? count : rows, 0.25F, 1);
    }
    return cell;
}

static uint32_t draw_stride(rig *r, uint32_t width)
{
    return width + (r->aligned ? 16 * rig_draw(r, 0, 1) : rig_draw(r, 0, 3));
}

/* The last row ends with its last column, not with its stride. */
static size_t strided_count(uint32_t bags, uint32_t width, int64_t stride)
{
    return bags ? (bags - 1) * (size_t)stride + width : 0;
}

sp_bag_matrix rig_matrix(rig *r, uint32_t bags, uint32_t width, bool filled)
{
    sp_bag_matrix matrix = {.stride = draw_stride(r, width)};
    const size_t count = strided_count(bags, width, matrix.stride);
    matrix.dtype = r->round % 3 == 1 || r->round % 8 == 6 ? rig_draw(r, 0, 2) : SHARDPLAN_FP32;
    void *values = filled ? draw_values(r, count, matrix.dtype) : NULL;
    matrix.values = rig_take(r, filled ? "matrix" : "results", values, count,
                             sp_dtype_bytes(matrix.dtype), RIG_FP32 + matrix.dtype);
    return matrix;
}

void rig_add_winners(rig *r, sp_bag_matrix *matrix, uint32_t bags, uint32_t width, uint32_t *packed)
{
    matrix->winner_stride = draw_stride(r, width);
    const size_t count = strided_count(bags, width, matrix->winner_stride);
    uint32_t *winners = packed ? SP_TEST_NEW(uint32_t, count) : NULL;
    for (size_t bag = 0; packed && bag < bags; bag++)
        memcpy(winners + bag * matrix->winner_stride, packed + bag * width, width * sizeof *packed);
    matrix->winners = rig_take(r, "winners", winners, count, sizeof *winners, RIG_EXACT);
    free(packed);
}

uint32_t *rig_host_offsets(rig *r, uint32_t bags)
{
    static const uint32_t long_lengths[] = {SP_LONG_BAG,         SP_LONG_BAG + 1,
                                            2 * SP_LONG_BAG - 1, 2 * SP_LONG_BAG,
                                            3 * SP_LONG_BAG + 9, 10 * SP_LONG_BAG};
    uint32_t *offsets = SP_TEST_NEW(uint32_t, bags + 1);
    const uint32_t longest = rig_one_in(r, 10) ? 0 : rig_draw(r, 1, 9);
    const uint32_t long_bag = r->width <= 128 ? rig_draw(r, 0, 3 * bags) : SP_NONE;
    for (uint32_t bag = 0; bag < bags; bag++) {
        const bool is_long = bag == long_bag || (r->long_bags && rig_one_in(r, 2));
        const uint32_t length = !is_long       ? rig_draw(r, 0, longest)
                                : r->long_bags ? SP_DRAW_FROM(&r->dice, long_lengths)
                                               : rig_draw(r, 30, 140);
        offsets[bag + 1] = offsets[bag] + length;
    }
    return offsets;
}

rig_band rig_draw_band(rig *r)
{
    rig_band band = {.rows = r->large ? rig_draw(r, 300, 3000) : rig_draw(r, 1, 24),
                     .padding = SP_NONE};
    band.masked = rig_one_in(r, 2);
    if (band.masked)
        band.first_row = rig_one_in(r, 4) ? INT32_MAX - 2 * band.rows : rig_draw(r, 0, 50);
    if (rig_one_in(r, 2))
        band.padding = rig_draw(r, 0, band.rows - 1);
    return band;
}

static uint32_t draw_id(rig *r, const rig_band *band)
{
    if (band->hot && !rig_one_in(r, 4))
        return band->first_row + band->rows / 2;
    if (band->padding != SP_NONE && rig_one_in(r, 8))
        return band->first_row + band->padding;
    const uint32_t margin = band->masked ? band->rows / 2 + 1 : 0;
    return rig_draw(r, band->first_row - SP_MIN(margin, band->first_row),
                    band->first_row + band->rows - 1 + margin);
}

/* Any id of the bag may have won, also one in another band. */
static uint32_t *draw_winners(rig *r, const sp_list *host, uint32_t width)
{
    uint32_t *winners = SP_TEST_NEW(uint32_t, host->bags * width);
    for (uint32_t bag = 0; bag < host->bags; bag++) {
        const uint32_t start = host->offsets ? host->offsets[bag] : bag;
        const uint32_t end = host->offsets ? host->offsets[bag + 1] : bag + 1;
        for (uint32_t column = 0; column < width; column++) {
            uint32_t winner = start < end ? rig_draw(r, start, end - 1) : SP_NONE;
            if (host->positions && winner != SP_NONE)
                winner = host->positions[winner] + rig_one_in(r, 5);
            winners[bag * width + column] = winner;
        }
    }
    return winners;
}

static sp_list draw_host_list(rig *r, const rig_band *band, uint32_t bags, bool with_positions)
{
    sp_list list = {.bags = bags, .offsets = rig_one_in(r, 4) ? NULL : rig_host_offsets(r, bags)};
    list.count = list.offsets ? list.offsets[bags] : bags;
    list.has_long_bag = r->long_bags != rig_one_in(r, 8); /* a wrong hint only costs time */
    list.ids = SP_TEST_NEW(uint32_t, list.count);
    list.positions = with_positions ? SP_TEST_NEW(uint32_t, list.count) : NULL;
    for (uint32_t i = 0; i < list.count; i++) {
        list.ids[i] = draw_id(r, band);
        if (with_positions)
            list.positions[i] = 3 * i + rig_draw(r, 0, 2);
    }
    return list;
}

static uint32_t *take_indexes(rig *r, const char *name, uint32_t *host, size_t count)
{
    return host ? rig_take(r, name, host, count, sizeof *host, RIG_EXACT) : NULL;
}

sp_lookup rig_lookup(rig *r, const rig_band *band, uint32_t bags, uint32_t width, bool backward)
{
    sp_lookup lookup = {.first_row = band->first_row, .padding = band->padding};
    lookup.is_max = rig_one_in(r, 3);
    lookup.factor = rig_one_in(r, 3) ? -0.75F : 1;
    const sp_list host = draw_host_list(r, band, bags, lookup.is_max && rig_one_in(r, 2));
    lookup.matrix = rig_matrix(r, bags, width, backward);
    if (lookup.is_max && (backward || !rig_one_in(r, 3)))
        rig_add_winners(r, &lookup.matrix, bags, width,
                        backward ? draw_winners(r, &host, width) : NULL);
    lookup.list = host;
    lookup.list.ids = take_indexes(r, "ids", host.ids, host.count);
    lookup.list.offsets = take_indexes(r, "offsets", host.offsets, bags + 1);
    lookup.list.positions = take_indexes(r, "positions", host.positions, host.count);
    if (!lookup.is_max && rig_one_in(r, 3))
        lookup.list.weights = rig_floats(r, "id weights", host.count, -1, 1);
    if (!lookup.is_max && rig_one_in(r, 3))
        lookup.scales = rig_floats(r, "scales", bags, 0, 1);
    return lookup;
}
