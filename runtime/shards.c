#include "runtime/shards.h"

#include "base/alloc.h"
#include "base/arena.h"
#include "base/random.h"
#include "base/row_format.h"
#include "base/sized.h"
#include "planner/plan/memory.h"

#include <string.h>

enum { FILL_PIECE_BYTES = 64 << 20 };

static bool list_shards(shardplan_runtime *runtime)
{
    size_t capacity = 0;
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        const sp_grid *grid = &runtime->parameters[p].grid;
        sp_parameter_state *state = &runtime->states[p];
        state->first_shard = runtime->shard_count;
        state->learning_rate = runtime->parameters[p].optimizer.learning_rate;
        const int64_t cells = grid->row_bands * grid->column_bands;
        for (int64_t cell = 0; cell < cells; cell++) {
            const int distance = runtime->rank - grid->ranks[cell];
            const int copy = distance / grid->copy_stride;
            if (distance < 0 || distance % grid->copy_stride != 0 || copy >= grid->copies)
                continue;
            const sp_shard shard = sp_grid_shard(grid, cell);
            if (shard.rows.size == 0 || shard.columns.size == 0)
                continue;
            if (!sp_reserve(&runtime->shards, &capacity, runtime->shard_count + 1,
                            sizeof *runtime->shards))
                return false;
            runtime->shards[runtime->shard_count++] =
                (sp_stored_shard){.parameter = p,
                                  .index = copy * cells + cell,
                                  .rows = shard.rows,
                                  .columns = shard.columns};
            state->shard_count++;
        }
    }
    return true;
}

static sp_memory shard_bytes(const shardplan_runtime *runtime, const sp_stored_shard *shard,
                             int64_t rows)
{
    const sp_parameter *parameter = &runtime->parameters[shard->parameter];
    return sp_storage_memory(parameter->dtype, parameter->optimizer.type, rows,
                             shard->columns.size);
}

static int64_t state_width(const shardplan_runtime *runtime, const sp_stored_shard *shard,
                           int array)
{
    return sp_state_width(runtime->parameters[shard->parameter].optimizer.type, array,
                          shard->columns.size);
}

size_t sp_array_row_bytes(const shardplan_runtime *runtime, const sp_stored_shard *shard, int array)
{
    return array == 0 ? (size_t)shard_bytes(runtime, shard, 1).weights
                      : (size_t)state_width(runtime, shard, array - 1) * sizeof(float);
}

/* A dynamic table's are its stores'. */
static int64_t fixed_rows(const shardplan_runtime *runtime, const sp_stored_shard *shard)
{
    return runtime->parameters[shard->parameter].ids == SHARDPLAN_IDS_DYNAMIC ? 0
                                                                              : shard->rows.size;
}

static size_t place_shards(shardplan_runtime *runtime, void *memory)
{
    sp_arena arena = {.base = memory};
    for (size_t i = 0; i < runtime->shard_count; i++) {
        sp_stored_shard *shard = &runtime->shards[i];
        const int64_t rows = fixed_rows(runtime, shard);
        shard->weights = SP_TAKE(&arena, char, shard_bytes(runtime, shard, rows).weights);
        for (int s = 0; s < SP_MAX_STATES && state_width(runtime, shard, s) > 0; s++)
            shard->state[s] = SP_TAKE(&arena, float, rows *state_width(runtime, shard, s));
        if (rows > 0 && shard->parameter < runtime->plan->table_count &&
            sp_can_change(&runtime->plan->tables[shard->parameter]))
            shard->changed = SP_TAKE(&arena, uint32_t, sp_mark_bytes(rows) / 4);
    }
    return arena.used;
}

shardplan_status sp_shards_create(shardplan_runtime *runtime, shardplan_error **error)
{
    if (!sp_list_parameters(runtime->plan, &runtime->parameters, &runtime->parameter_count))
        return sp_out_of_memory(error, "the list of parameters");
    runtime->states = SP_NEW(sp_parameter_state, runtime->parameter_count);
    if (!runtime->states || !list_shards(runtime))
        return sp_out_of_memory(error, "the list of shards");
    const shardplan_status status =
        sp_buffer_create(&runtime->budget, &runtime->storage, (int64_t)place_shards(runtime, NULL),
                         "weights and optimizer state", error);
    place_shards(runtime, runtime->storage.data);
    return status;
}

void sp_shards_destroy(shardplan_runtime *runtime)
{
    sp_buffer_release(&runtime->budget, &runtime->storage);
    sp_buffer_release(&runtime->budget, &runtime->layer_gradients);
    free(runtime->loaded);
    free(runtime->shards);
    free(runtime->states);
    sp_parameters_destroy(runtime->parameters, runtime->parameter_count);
}

sp_cell sp_shard_cell(const shardplan_runtime *runtime, const sp_stored_shard *shard, int64_t first,
                      int64_t rows)
{
    const shardplan_dtype dtype = runtime->parameters[shard->parameter].dtype;
    const int64_t row_bytes = sp_row_bytes(dtype, shard->columns.size);
    sp_cell cell = {.weights = (char *)shard->weights + first * row_bytes,
                    .rows = (uint32_t)rows,
                    .width = (uint32_t)shard->columns.size,
                    .dtype = dtype,
                    .row_bytes = (uint32_t)row_bytes};
    for (int s = 0; s < SP_MAX_STATES && shard->state[s]; s++)
        cell.state[s] = shard->state[s] + first * state_width(runtime, shard, s);
    /* A GPU always marks, since a graph keeps the arguments of its capture. */
    if (shard->changed &&
        (sp_has_base(runtime, shard->parameter) || !runtime->device->ops->host_memory))
        cell.changed = shard->changed + first / 32;
    return cell;
}

/* `fill` says which rows. */
static void fill_cell(const shardplan_runtime *runtime, sp_queue *queue,
                      const sp_stored_shard *shard, sp_fill fill, sp_filling how)
{
    const sp_parameter *parameter = &runtime->parameters[shard->parameter];
    const uint64_t key = sp_hash(runtime->options.seed, parameter->owner, strlen(parameter->owner));
    fill.key = sp_hash(key, parameter->role, strlen(parameter->role));
    fill.first_column = shard->columns.offset;
    fill.row_width = (uint32_t)parameter->columns;
    fill.cell.changed = NULL;
    if (how == SP_SEED_WEIGHTS) {
        fill.low = (float)parameter->init_min;
        fill.span = (float)(parameter->init_max - parameter->init_min);
    }
    if (how != SP_KEEP_WEIGHTS)
        runtime->device->ops->fill(queue, &fill, 1);

    for (int s = 0; s < SP_MAX_STATES && shard->state[s]; s++) {
        const uint32_t width = (uint32_t)state_width(runtime, shard, s);
        const sp_fill state = {.cell = {.weights = fill.cell.state[s],
                                        .rows = fill.cell.rows,
                                        .width = width,
                                        .row_bytes = width * sizeof(float)},
                               .padding = SP_NONE,
                               .low = (float)parameter->optimizer.initial_accumulator_value,
                               .rows = fill.rows};
        runtime->device->ops->fill(queue, &state, 1);
    }
}

static void fill_rows(shardplan_runtime *runtime, const sp_stored_shard *shard, sp_range rows,
                      sp_filling how)
{
    const sp_range in_table = {shard->rows.offset + rows.offset, rows.size};
    const sp_fill fill = {
        .cell = sp_shard_cell(runtime, shard, rows.offset, rows.size),
        .first_row = in_table.offset,
        .padding = sp_row_within(runtime->parameters[shard->parameter].padding_row, in_table)};
    fill_cell(runtime, runtime->queue, shard, fill, how);
}

void sp_fill_slots(const shardplan_runtime *runtime, sp_queue *queue, const sp_stored_shard *shard,
                   const uint32_t *slots, const uint64_t *keys, uint32_t count, sp_filling how)
{
    const sp_fill fill = {.cell = sp_shard_cell(runtime, shard, 0, count),
                          .padding = SP_NONE,
                          .rows = slots,
                          .keys = keys};
    fill_cell(runtime, queue, shard, fill, how);
}

static shardplan_status fill_shards(shardplan_runtime *runtime, size_t first, size_t count,
                                    sp_filling how, shardplan_error **error)
{
    const sp_device_ops *ops = runtime->device->ops;
    shardplan_status status = ops->queue_reserve(
        runtime->queue, (1 + SP_MAX_STATES) * sizeof(sp_fill) + sizeof(sp_copy), error);
    int64_t total = 0, done = 0;
    for (size_t i = first; i < first + count; i++)
        total += sp_memory_total(
            shard_bytes(runtime, &runtime->shards[i], fixed_rows(runtime, &runtime->shards[i])));
    for (size_t i = first; i < first + count; i++) {
        const sp_stored_shard *shard = &runtime->shards[i];
        const int64_t row_bytes = sp_memory_total(shard_bytes(runtime, shard, 1));
        const int64_t piece = sp_divide_up(FILL_PIECE_BYTES, row_bytes);
        for (int64_t row = 0; status == SHARDPLAN_OK && row < fixed_rows(runtime, shard);
             row += piece) {
            const sp_range rows = {row, SP_MIN(piece, shard->rows.size - row)};
            ops->begin(runtime->queue, NULL);
            fill_rows(runtime, shard, rows, how);
            if (row == 0 && shard->changed)
                ops->copy(
                    runtime->queue,
                    &(sp_copy){shard->changed, NULL, (uint64_t)sp_mark_bytes(shard->rows.size)}, 1);
            status = ops->end(runtime->queue, error);
            if (status == SHARDPLAN_OK)
                status = ops->wait(runtime->queue, error);
            done += rows.size * row_bytes;
            sp_runtime_progress(runtime, "filling tables", done, total);
        }
    }
    return status;
}

shardplan_status sp_shards_fill(shardplan_runtime *runtime, shardplan_error **error)
{
    return fill_shards(runtime, 0, runtime->shard_count,
                       runtime->options.skip_init ? SP_ZERO_WEIGHTS : SP_SEED_WEIGHTS, error);
}

shardplan_status sp_shards_reset(shardplan_runtime *runtime, size_t parameter, bool with_weights,
                                 shardplan_error **error)
{
    const sp_parameter_state *state = &runtime->states[parameter];
    return fill_shards(runtime, state->first_shard, state->shard_count,
                       with_weights ? SP_SEED_WEIGHTS : SP_KEEP_WEIGHTS, error);
}

size_t shardplan_runtime_shard_count(const shardplan_runtime *runtime)
{
    if (!runtime)
        return 0;
    const size_t tables = runtime->plan->table_count;
    return tables < runtime->parameter_count ? runtime->states[tables].first_shard
                                             : runtime->shard_count;
}

shardplan_status shardplan_runtime_shard(const shardplan_runtime *runtime, size_t index,
                                         shardplan_local_shard *out)
{
    if (index >= shardplan_runtime_shard_count(runtime))
        return SHARDPLAN_INVALID;
    const sp_stored_shard *shard = &runtime->shards[index];
    const sp_parameter *parameter = &runtime->parameters[shard->parameter];
    const sp_state_array *arrays = sp_optimizer_kinds[parameter->optimizer.type].state;
    const shardplan_local_shard view = {.table = shard->parameter,
                                        .row_offset = shard->rows.offset,
                                        .column_offset = shard->columns.offset,
                                        .rows = fixed_rows(runtime, shard),
                                        .columns = shard->columns.size,
                                        .weights = shard->weights,
                                        .row_stride = shard->columns.size,
                                        .state = shard->state[0],
                                        .second_state = shard->state[1],
                                        .state_stride = arrays[0].per_row ? 1 : shard->columns.size,
                                        .dtype = parameter->dtype,
                                        .second_state_stride =
                                            arrays[1].per_row ? 1 : shard->columns.size,
                                        .state_name = arrays[0].name,
                                        .second_state_name = arrays[1].name,
                                        .state_per_row = arrays[0].per_row,
                                        .second_state_per_row = arrays[1].per_row};
    return sp_write_sized(out, &view, sizeof view);
}
