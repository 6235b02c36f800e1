/* What the files of the reference share. */
#ifndef SP_KERNELS_REFERENCE_KERNELS_H
#define SP_KERNELS_REFERENCE_KERNELS_H

#include "base/half.h"
#include "kernels/device.h"

void sp_use_reference_arrays(sp_device_ops *ops);
void sp_use_reference_route(sp_device_ops *ops);
void sp_use_reference_lookup(sp_device_ops *ops);
void sp_use_reference_update(sp_device_ops *ops);

static inline float sp_reference_load(const void *row, shardplan_dtype dtype, uint32_t column)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        return ((const float *)row)[column];
    case SHARDPLAN_FP16:
        return sp_from_fp16(((const uint16_t *)row)[column]);
    case SHARDPLAN_BF16:
        return sp_from_bf16(((const uint16_t *)row)[column]);
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        return (float)sp_whole_at(row, dtype, column);
    }
    __builtin_unreachable();
}

static inline void sp_reference_store(void *row, shardplan_dtype dtype, uint32_t column,
                                      float value)
{
    switch (dtype) {
    case SHARDPLAN_FP32:
        ((float *)row)[column] = value;
        break;
    case SHARDPLAN_FP16:
        ((uint16_t *)row)[column] = sp_to_fp16(value);
        break;
    case SHARDPLAN_BF16:
        ((uint16_t *)row)[column] = sp_to_bf16(value);
        break;
    case SHARDPLAN_INT8:
    case SHARDPLAN_INT4:
        __builtin_unreachable();
    }
}

static inline float sp_reference_weight(const sp_cell *cell, uint32_t row, uint32_t column)
{
    const char *stored = (const char *)cell->weights + (size_t)row * cell->row_bytes;
    const float value = sp_reference_load(stored, cell->dtype, column);
    if (!sp_is_quantized(cell->dtype))
        return value;
    const sp_scaling scaling = sp_scaling_of(stored, cell->dtype, cell->width);
    return fmaf(value, scaling.scale, scaling.bias);
}

static inline void sp_reference_set_weight(const sp_cell *cell, uint32_t row, uint32_t column,
                                           float value)
{
    sp_reference_store((char *)cell->weights + (size_t)row * cell->row_bytes, cell->dtype, column,
                       value);
    if (cell->changed)
        cell->changed[row / 32] |= 1U << row % 32;
}

static inline float sp_reference_value(const sp_bag_matrix *matrix, uint32_t bag, uint32_t column)
{
    return sp_reference_load(sp_bag_values(matrix, bag), matrix->dtype, column);
}

static inline uint32_t *sp_reference_winner(const sp_bag_matrix *matrix, uint32_t bag,
                                            uint32_t column)
{
    return &matrix->winners[bag * matrix->winner_stride + column];
}

/* Where a bag starts, and the one before it ends. */
static inline uint32_t sp_reference_start(const uint32_t *offsets, uint32_t bag)
{
    return offsets ? offsets[bag] : bag;
}

static inline uint32_t sp_reference_position(const sp_list *list, uint32_t index)
{
    return list->positions ? list->positions[index] : index;
}

/* The row that an id names, or SP_NONE if it takes no part. */
static inline uint32_t sp_reference_row(const sp_lookup *lookup, uint32_t index)
{
    const int64_t row = (int64_t)lookup->list.ids[index] - lookup->first_row;
    return row < 0 || row >= lookup->cell.rows || row == lookup->padding ? SP_NONE : (uint32_t)row;
}

#endif
