#include "embedding/replicas.h"

void sp_replicas_init(sp_replicas *replicas, const sp_row_updates *rows, sp_arena *host)
{
    sp_context *step = rows->step;
    size_t cells = 0;
    for (size_t t = 0; t < step->plan->table_count; t++)
        cells += step->layout->tables[t].replicated ? step->layout->tables[t].cell_count : 0;
    *replicas = (sp_replicas){.step = step, .rows = rows};
    replicas->jobs = SP_TAKE(host, sp_dense_update, cells);
    replicas->spans = SP_TAKE(host, sp_span, 2 * step->plan->world_size);
    replicas->pieces = SP_TAKE(host, const float *, step->plan->world_size);
}

static size_t gradient_values(const sp_cell *cell)
{
    return sp_round_up((size_t)cell->rows * (cell->width + 1), 4);
}

/* Pieces start at multiples of 16 bytes. */
static sp_span piece_of(const sp_replicas *replicas, int rank)
{
    const sp_range quads =
        sp_chunk((int64_t)replicas->values / 4, replicas->step->plan->world_size, rank);
    return (sp_span){replicas->gradients ? replicas->gradients + 4 * quads.offset : NULL,
                     (size_t)quads.size * 4 * sizeof(float)};
}

void sp_measure_replicas(sp_replicas *replicas)
{
    const sp_row_updates *rows = replicas->rows;
    replicas->values = replicas->row_count = 0;
    for (size_t i = 0; i < rows->count; i++) {
        if (rows->jobs[i].action == SP_ACCUMULATE) {
            replicas->values += gradient_values(rows->cells[i]);
            replicas->row_count += rows->cells[i]->rows;
        }
    }
}

shardplan_status sp_place_replicas(sp_replicas *replicas, shardplan_error **error)
{
    const sp_row_updates *rows = replicas->rows;
    shardplan_runtime *runtime = replicas->step->runtime;
    if (replicas->values == 0)
        return SHARDPLAN_OK;
    sp_measure_replicas(replicas);
    const size_t inbox = piece_of(replicas, 0).bytes * (size_t)(runtime->plan->world_size - 1);
    const shardplan_status status = sp_buffer_reserve(
        &runtime->budget, &replicas->buffer, (int64_t)(replicas->values * sizeof(float) + inbox),
        "the gradients of replicated tables", error);
    if (status != SHARDPLAN_OK)
        return status;
    float *next = replicas->gradients = replicas->buffer.data;
    for (size_t i = 0; i < rows->count; i++) {
        if (rows->jobs[i].action != SP_ACCUMULATE)
            continue;
        rows->jobs[i].dense = next;
        next += gradient_values(rows->cells[i]);
    }
    replicas->inbox = next;
    return runtime->transport->ops->reserve(runtime->transport, inbox, inbox, error);
}

void sp_replicas_release(sp_replicas *replicas)
{
    if (replicas->step)
        sp_buffer_release(&replicas->step->runtime->budget, &replicas->buffer);
    replicas->gradients = NULL;
}

void sp_clear_replica_gradients(const sp_replicas *replicas)
{
    const sp_copy zeros = {.to = replicas->gradients, .bytes = replicas->values * sizeof(float)};
    if (zeros.bytes > 0)
        replicas->step->ops->copy(replicas->step->queue, &zeros, 1);
}

static shardplan_status exchange(sp_context *step, const sp_span *send, const sp_span *receive,
                                 shardplan_error **error)
{
    sp_count_sent(step, SP_STAGE_ALL_REDUCE, send);
    return sp_exchanges_copy(&step->exchanges, step->runtime->transport, step->queue, send, receive,
                             error);
}

static shardplan_status all_reduce(const sp_replicas *replicas, shardplan_error **error)
{
    const int self = replicas->step->rank, ranks = replicas->step->plan->world_size;
    sp_span *pieces = replicas->spans, *mine = pieces + ranks;
    const sp_span own = piece_of(replicas, self);
    float *slot = replicas->inbox;
    for (int rank = 0; rank < ranks; rank++) {
        pieces[rank] = piece_of(replicas, rank);
        mine[rank] = (sp_span){rank == self ? own.data : slot, own.bytes};
        slot += rank == self ? 0 : own.bytes / sizeof(float);
        replicas->pieces[rank] = mine[rank].data;
    }
    const shardplan_status status = exchange(replicas->step, pieces, mine, error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_reduction sum = {
        .out = own.data, .count = own.bytes / sizeof(float), .arrays = (uint32_t)ranks};
    replicas->step->ops->reduce(replicas->step->queue, &sum, 1, replicas->pieces, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++)
        mine[rank] = own;
    return exchange(replicas->step, mine, pieces, error);
}

shardplan_status sp_update_replicas(const sp_replicas *replicas, float *square_sums,
                                    shardplan_error **error)
{
    if (replicas->values == 0)
        return SHARDPLAN_OK;
    const shardplan_status status = all_reduce(replicas, error);
    if (status != SHARDPLAN_OK)
        return status;
    size_t count = 0;
    for (size_t i = 0; i < replicas->rows->count; i++) {
        const sp_row_update *update = &replicas->rows->jobs[i];
        if (update->action != SP_ACCUMULATE)
            continue;
        replicas->jobs[count++] = (sp_dense_update){.cell = *replicas->rows->cells[i],
                                                    .rule = update->rule,
                                                    .gradient = update->dense,
                                                    .has_marks = true,
                                                    .square_sums = square_sums};
        square_sums = square_sums ? square_sums + replicas->rows->cells[i]->rows : NULL;
    }
    replicas->step->ops->update_dense(replicas->step->queue, replicas->jobs, count);
    sp_end_stage(replicas->step, SP_STAGE_ALL_REDUCE);
    return SHARDPLAN_OK;
}
