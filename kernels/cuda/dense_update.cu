/* Applies a rule to whole rows, from a dense gradient. */
#include "kernels/cuda/rules.cuh"

namespace sp
{
namespace
{

struct DenseUpdate {
    sp_dense_update job;
    bool is_whole;
};

template <class Rule, bool Whole>
SP_DEVICE void update_row(const sp_dense_update &job, const Team &team, uint32_t row)
{
    const sp_cell &cell = job.cell;
    const float *gradient = job.gradient + size_t{row} * (cell.width + job.has_marks);
    float before = 0, squares = 0;
    if (job.square_sums) {
        team.for_columns(cell.width, [&](Columns columns) {
            squares += dot(load(gradient, columns), load(gradient, columns));
        });
        squares = team.sum(squares);
        if (team.lane == 0)
            job.square_sums[row] = squares;
    }
    if (job.square_sums || (job.has_marks && gradient[cell.width] == 0))
        return;
    const auto for_pieces = [&](auto use) {
        team.for_columns(cell.width, [&](Columns columns) {
            RowPiece<Rule, Whole> piece = {Quad<Whole>::load(cell, row, columns)};
            use(columns, piece, piece.g_of(cell, job.rule, load(gradient, columns)));
        });
    };
    if constexpr (Rule::has_row_state) {
        /* One thread alone touches the state, so no other can read it too late. */
        before = team.sum(team.lane == 0 ? cell.state[Rule::element_states][row] : 0);
        for_pieces([&](Columns, auto &, const Floats &g) { squares += dot(g, g); });
        squares = team.sum(squares);
    }
    const float rate = rate_of_row<Rule>(cell, job.rule, row, before, squares, team.lane == 0);
    for_pieces([&](Columns columns, auto &piece, const Floats &g) {
        piece.load_states(cell, row, columns);
        piece.update(cell, job.rule, row, columns, g, rate);
    });
}

/* A team per row, in the jobs of one type. */
template <class Rule>
__global__ void update_dense_kernel(Grid grid, const DenseUpdate *updates,
                                    shardplan_optimizer_type type)
{
    const Share share = grid.share();
    const DenseUpdate update = updates[share.job];
    const Team team(team_size(update.job.cell.width));
    const uint64_t row = share.thread() / team.size;
    if (update.job.rule.type != type || row >= update.job.cell.rows)
        return;
    if (update.is_whole)
        update_row<Rule, true>(update.job, team, row);
    else
        update_row<Rule, false>(update.job, team, row);
}

void update_dense(sp_queue *queue, const sp_dense_update *jobs, size_t count)
{
    Staged<DenseUpdate> updates{count};
    Deal grid(count);
    Upload upload;
    if (count == 0 || !upload.pack(queue, updates, grid))
        return;
    uint32_t types = 0;
    for (size_t j = 0; j < count; j++) {
        updates.host[j].job = jobs[j];
        updates.host[j].is_whole = is_whole(jobs[j].cell);
        types |= 1U << jobs[j].rule.type;
    }
    grid.deal(updates, [](const DenseUpdate &update) {
        const sp_cell &cell = update.job.cell;
        return cell.width > 0 ? blocks_for(uint64_t{cell.rows} * team_size(cell.width)) : 0;
    });
    upload.send(queue);
    for_rules(types, [&](shardplan_optimizer_type type, auto rule) {
        grid.launch(queue, upload, update_dense_kernel<decltype(rule)>, upload[updates], type);
    });
}

} // namespace
} // namespace sp

void sp_use_cuda_dense_update(sp_device_ops *ops)
{
    ops->update_dense = sp::update_dense;
}
