#include "planner/spmd/moves.h"

static const shardplan_dtensor *own_tensor(const sp_schedule *schedule, const sp_instruction *at,
                                           sp_side side)
{
    return sp_tensor_of(schedule, side == SP_SENDING ? at->in[0] : at->out);
}

/* One side's tensor is cut where the other side's is split. */
static int cut_dim(const sp_schedule *schedule, const sp_instruction *at, sp_side side)
{
    const sp_side other = side == SP_SENDING ? SP_RECEIVING : SP_SENDING;
    return sp_split_dim(own_tensor(schedule, at, other), sp_axis_of(at));
}

sp_block sp_peer_block(const sp_schedule *schedule, const sp_instruction *instruction, sp_side side,
                       const sp_position *position, int peer)
{
    const sp_piece piece = sp_piece_of(own_tensor(schedule, instruction, side), position);
    const int dim = cut_dim(schedule, instruction, side);
    if (dim < 0) {
        const int64_t all = sp_product(piece.sizes, 0, piece.dims);
        return (sp_block){.rows = 1, .columns = all, .stride = all};
    }
    const int64_t inner = sp_product(piece.sizes, dim + 1, piece.dims);
    const sp_range chunk =
        sp_chunk(piece.sizes[dim], position->sizes[sp_axis_of(instruction)], peer);
    const int64_t rows = sp_product(piece.sizes, 0, dim);
    return (sp_block){.offset = rows ? sp_multiply(chunk.offset, inner) : 0,
                      .rows = rows,
                      .columns = sp_multiply(chunk.size, inner),
                      .stride = sp_multiply(piece.sizes[dim], inner)};
}

bool sp_is_contiguous(const sp_schedule *schedule, const sp_instruction *instruction, sp_side side)
{
    return sp_peer_block(schedule, instruction, side, &schedule->mesh, 0).rows <= 1;
}

int64_t sp_staged_floats(const sp_schedule *schedule, const sp_instruction *instruction,
                         sp_side side)
{
    const int64_t floats =
        sp_piece_elements(own_tensor(schedule, instruction, side), &schedule->mesh);
    if (instruction->action == SP_REDUCE_SCATTER && side == SP_RECEIVING)
        return sp_multiply(floats, schedule->mesh.sizes[sp_axis_of(instruction)]);
    return sp_is_contiguous(schedule, instruction, side) ? 0 : floats;
}

static void count_bytes(int64_t *bytes, int64_t floats)
{
    *bytes = sp_add(*bytes, sp_multiply(floats, sizeof(float)));
}

static void count_exchange(const sp_schedule *schedule, const sp_instruction *at,
                           const sp_position *position, sp_traffic *traffic)
{
    const int axis = sp_axis_of(at);
    traffic->collectives++;
    for (int peer = 0; peer < position->sizes[axis]; peer++) {
        const sp_block block = sp_peer_block(schedule, at, SP_SENDING, position, peer);
        if (peer != position->coordinates[axis])
            count_bytes(&traffic->sent_bytes, sp_multiply(block.rows, block.columns));
    }
    for (sp_side side = SP_SENDING; side <= SP_RECEIVING; side++) {
        if (!sp_is_contiguous(schedule, at, side))
            count_bytes(&traffic->copied_bytes,
                        sp_piece_elements(own_tensor(schedule, at, side), position));
    }
}

static void count_all_reduce(const sp_schedule *schedule, const sp_instruction *at,
                             const sp_position *position, sp_traffic *traffic)
{
    const int64_t floats = sp_piece_elements(sp_tensor_of(schedule, at->out), position);
    const int64_t own_share = floats / sp_group_size(position, at->axes);
    const int copies = sp_is_joined(schedule, at) ? 2 : !at->in_place;
    traffic->collectives += !at->joins_next;
    count_bytes(&traffic->sent_bytes, sp_multiply(floats - own_share, 2));
    count_bytes(&traffic->copied_bytes, sp_multiply(floats, copies));
}

void sp_count_traffic(const sp_schedule *schedule, const sp_instruction *at,
                      const sp_position *position, sp_traffic *traffic)
{
    const bool copies = at->action == SP_COPY || at->action == SP_BARRIER ||
                        at->action == SP_SLICE || at->action == SP_KEEP_ONCE;
    if (at->action == SP_ALL_REDUCE)
        count_all_reduce(schedule, at, position, traffic);
    else if (sp_is_exchange(at->action))
        count_exchange(schedule, at, position, traffic);
    else if (copies && !at->in_place)
        count_bytes(&traffic->copied_bytes,
                    sp_piece_elements(sp_tensor_of(schedule, at->out), position));
}

sp_traffic sp_schedule_traffic(const sp_schedule *schedule, const sp_position *position,
                               bool backward)
{
    sp_traffic traffic = {0};
    for (size_t i = 0; i < schedule->count; i++) {
        if (schedule->instructions[i].backward == backward)
            sp_count_traffic(schedule, &schedule->instructions[i], position, &traffic);
    }
    return traffic;
}
