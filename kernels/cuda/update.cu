/* Sums each row's gradient and applies the rule, in an order that depends on nothing but the ids.
 *
 * A tile's sorted ids are dealt evenly to its teams, whichever rows they name, and the team that
 * has a row's last id updates the row. The ids of a row that goes on behind them are a team's tail,
 * which it sums first, for the later teams. A kernel before does the same for whole tiles: those
 * sums are the carries. So a hot row is summed by all who hold its ids, and each gradient is read
 * once. */
#include "kernels/cuda/rules.cuh"
#include "kernels/cuda/sorted.cuh"
#include "kernels/cuda/tuning.h"

namespace sp
{
namespace
{

/* In place of a rule: the sums go to a dense gradient, or are measured. */
struct NoRule : Sgd {
};

/* An id's gradient. */
struct Term {
    const void *values;
    const uint32_t *winners; /* or NULL; else only the columns that `position` won count */
    float factor;
    uint32_t position;
    shardplan_dtype dtype;

    template <bool Whole> SP_DEVICE Stored fetch(Columns columns) const
    {
        return load_values<Whole>(values, dtype, columns);
    }

    SP_DEVICE void add_to(Floats &sum, const Stored &stored, Columns columns) const
    {
        Floats loaded = decode_values(dtype, stored);
        if (winners) {
            const Words won = load(winners, columns);
#pragma unroll
            for (int i = 0; i < 4; i++)
                loaded.at[i] = won.at[i] == position ? loaded.at[i] : 0;
        }
        add(sum, loaded, factor);
    }
};

SP_DEVICE Term term_of(const SortedIds &ids, uint32_t index)
{
    const uint32_t value = __ldg(&ids.all.sorted.values[ids.update.first_pair + index]);
    const Source *sources = ids.all.sources + ids.update.job.first_lookup;
    const Source &source =
        sources[first_not(1, ids.update.job.lookups,
                          [&](uint32_t l) { return __ldg(&sources[l].first_value) <= value; }) -
                1];
    const sp_lookup &lookup = source.lookup;
    const uint32_t id = value - source.first_value,
                   bag = source.bags ? __ldg(&source.bags[id]) : id;
    return {sp_bag_values(&lookup.matrix, bag),
            lookup.is_max ? winners_of(lookup.matrix, bag) : nullptr,
            scale_of(lookup.list.weights, id) * (scale_of(lookup.scales, bag) * lookup.factor),
            lookup.is_max ? position_of(lookup.list, id) : 0, lookup.matrix.dtype};
}

/* A block's shared memory. The job lies here, and not in the registers that the rows need. */
struct Tile {
    Update update;
    const float *carries; /* of the earlier tiles that hold the first row */
    uint32_t carry_count;
    uint32_t rows[block_threads + 1]; /* and that of the next tile's first id */
    Term terms[block_threads];
    Floats tails[block_threads], carried[block_threads];
    /* At a row's last id, for a rule with a state per row. To measure, each thread's own. */
    float squares[block_threads], row_states[block_threads];
    float warp_sums[block_threads / warp_threads][SP_UPDATE_IN_FLIGHT];

    /* Of the ids from `low` to `high`, the first whose row is at least `row`. */
    SP_DEVICE uint32_t start_of(uint32_t row, uint32_t low, uint32_t high) const
    {
        return first_not(low, high, [&](uint32_t i) { return rows[i] < row; });
    }
};

/* A team has as many ids as threads. One sweep over them covers 4 columns for each thread. */
struct Chunk : Team {
    uint32_t first, end;

    SP_DEVICE explicit Chunk(const Tile &tile)
        : Team(team_size(tile.update.job.cell.width, block_threads)), first(threadIdx.x - lane),
          end(first + size)
    {
    }

    SP_DEVICE uint32_t tail(const Tile &tile) const
    {
        return tile.start_of(tile.rows[end], first, end);
    }
};

constexpr uint32_t sweep_columns = 4 * block_threads;
static_assert(block_threads >= SP_MEASURED_IDS);

SP_DEVICE size_t carry_floats(const Update &update)
{
    return 4 * quads_of(update.job.cell.width);
}

template <bool Whole>
SP_DEVICE Floats sum_terms(const Term *terms, uint32_t first, uint32_t end, Columns columns)
{
    Floats sum = {};
#pragma unroll 1
    for (; first < end && columns.left > 0; first += in_flight) {
        Stored values[in_flight] = {};
#pragma unroll
        for (int k = 0; k < in_flight; k++) {
            if (first + k < end)
                values[k] = terms[first + k].fetch<Whole>(columns);
        }
#pragma unroll
        for (int k = 0; k < in_flight; k++) {
            if (first + k < end)
                terms[first + k].add_to(sum, values[k], columns);
        }
    }
    return sum;
}

/* Adds this lane's entry of each team, from that of id `first` up to that of id `end`. */
SP_DEVICE void add_teams(Floats &sum, const Floats *sums, const Team &team, uint32_t first,
                         uint32_t end)
{
    for (uint32_t i = (first & ~(team.size - 1)) + team.lane; i < end; i += team.size)
        add(sum, sums[i]);
}

/* A block per tile, which has work only if its last row goes on in the next. */
__global__ void __launch_bounds__(block_threads) carry_kernel(Grid grid, Updates all)
{
    __shared__ Tile tile;
    const Share share = grid.share();
    const Update &update = all.updates[share.job];
    const SortedIds ids = {all, update};
    const uint32_t first = share.block * block_threads, leaving = ids.row(first + block_threads);
    if (update.job.action == SP_RENORM || leaving == update.job.cell.rows ||
        leaving != ids.row(first + block_threads - 1))
        return;
    if (threadIdx.x == 0)
        tile.update = update;
    tile.rows[threadIdx.x] = ids.row(first + threadIdx.x);
    if (tile.rows[threadIdx.x] == leaving)
        tile.terms[threadIdx.x] = term_of(ids, first + threadIdx.x);
    __syncthreads();
    const Chunk chunk(tile);
    const uint32_t start = tile.start_of(leaving, 0, block_threads), width = update.job.cell.width;
    float *carry = all.carries + update.first_carry + share.block * carry_floats(update);
    for (uint32_t column = 0; column < width; column += sweep_columns) {
        const Columns columns = columns_from(column + 4 * chunk.lane, width);
        const uint32_t own = SP_MAX(start, chunk.first);
        tile.tails[threadIdx.x] = update.is_whole
                                      ? sum_terms<true>(tile.terms, own, chunk.end, columns)
                                      : sum_terms<false>(tile.terms, own, chunk.end, columns);
        __syncthreads();
        if (chunk.first == 0 && columns.left > 0) {
            Floats sum = {};
            add_teams(sum, tile.tails, chunk, start, block_threads);
            store<true>(carry, columns, sum);
        }
        __syncthreads();
    }
}

/* How many tiles before this one hold its first row. Most rows are short, so look near first. */
SP_DEVICE uint32_t count_carries(const SortedIds &ids, uint32_t number)
{
    const uint32_t row = ids.row(number * block_threads);
    const auto holds = [&](uint32_t back) {
        return back < number && ids.row((number - back) * block_threads - 1) == row;
    };
    uint32_t reach = 0;
    while (holds(reach))
        reach = 2 * reach + 1;
    return first_not((reach + 1) / 2, reach, holds);
}

/* Leaves the team's tail and its share of the carries for the others. */
template <bool Whole> SP_DEVICE void share_sums(Tile &tile, const Chunk &chunk, Columns columns)
{
    if (tile.rows[chunk.end] != tile.rows[block_threads])
        tile.tails[threadIdx.x] =
            sum_terms<Whole>(tile.terms, chunk.tail(tile), chunk.end, columns);
    const uint32_t teams = block_threads / chunk.size;
    Floats sum = {};
#pragma unroll 4
    for (uint32_t c = chunk.first / chunk.size; c < tile.carry_count && columns.left > 0;
         c += teams)
        add(sum, load<true>(tile.carries + c * carry_floats(tile.update), columns));
    tile.carried[threadIdx.x] = sum;
}

/* What others have summed of the team's first row. */
SP_DEVICE Floats sum_before(const Tile &tile, const Chunk &chunk)
{
    Floats sum = {};
    const uint32_t start = tile.start_of(tile.rows[chunk.first], 0, chunk.first);
    if (start == 0)
        add_teams(sum, tile.carried, chunk, 0,
                  SP_MIN(tile.carry_count, block_threads / chunk.size) * chunk.size);
    if (start < chunk.first)
        add_teams(sum, tile.tails, chunk, start, chunk.first);
    return sum;
}

/* Replaces each value with its sum over the team. The whole block must call this. */
template <int Count> SP_DEVICE void sum_in_team(Tile &tile, const Chunk &chunk, float *values)
{
#pragma unroll
    for (int k = 0; k < Count; k++)
        values[k] = chunk.sum(values[k]);
    if (chunk.size <= warp_threads)
        return;
#pragma unroll
    for (int k = 0; k < Count; k++) {
        if (threadIdx.x % warp_threads == 0)
            tile.warp_sums[threadIdx.x / warp_threads][k] = values[k];
        values[k] = 0;
    }
    __syncthreads();
    for (uint32_t warp = chunk.first / warp_threads; warp < chunk.end / warp_threads; warp++) {
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] += tile.warp_sums[warp][k];
    }
    __syncthreads();
}

/* A rule with a state per row needs the row's sum of g^2 first. One sweep does both, unless the row
 * is wider than a sweep or has columns in other cells. */
struct Sweep {
    Columns columns;
    bool measures, applies;
};

template <class Rule, bool Whole>
SP_DEVICE void finish_row(Tile &tile, uint32_t last_id, Columns columns,
                          RowPiece<Rule, Whole> &piece, const Floats &g, float squares)
{
    const sp_row_update &job = tile.update.job;
    const uint32_t row = tile.rows[last_id];
    if constexpr (std::is_same_v<Rule, NoRule>) {
        if (job.action == SP_MEASURE) {
            tile.squares[threadIdx.x] += dot(g, g);
            return;
        }
        float *out = job.dense + size_t{row} * (job.cell.width + job.has_marks);
        store(out, columns, g);
        if (columns.first == 0 && job.has_marks)
            out[job.cell.width] = 1;
    } else {
        const float before = Rule::has_row_state ? tile.row_states[last_id] : 0;
        piece.update(
            job.cell, job.rule, row, columns, g,
            rate_of_row<Rule>(job.cell, job.rule, row, before, squares, columns.first == 0));
    }
}

/* The gradients of several ids, and the rows that end among them, are all on their way at once. */
template <class Rule, bool Whole> SP_DEVICE void sweep_chunk(Tile &tile, Sweep sweep)
{
    constexpr int count = Rule::element_states > 0 ? SP_UPDATE_IN_FLIGHT / 2 : SP_UPDATE_IN_FLIGHT;
    constexpr bool has_rule = !std::is_same_v<Rule, NoRule>;
    const sp_row_update &job = tile.update.job;
    const Chunk chunk(tile);
    const Columns columns = sweep.columns;
    share_sums<Whole>(tile, chunk, columns);
    __syncthreads();
    const uint32_t stop = columns.left > 0 ? chunk.tail(tile) : chunk.first;
    Floats sum = stop > chunk.first ? sum_before(tile, chunk) : Floats{};
#pragma unroll 1
    for (uint32_t first = chunk.first; first < chunk.end; first += count) {
        Stored loaded[count] = {};
        Floats g[count];
        RowPiece<Rule, Whole> pieces[count];
        float squares[count] = {};
        uint32_t ends = 0; /* a bit for each id that is its row's last */
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (first + k >= stop)
                continue;
            loaded[k] = tile.terms[first + k].template fetch<Whole>(columns);
            ends |= (tile.rows[first + k] != tile.rows[first + k + 1]) << k;
        }
        Quad<Whole>::with_loader(job.cell, columns, [&](auto load_row) {
#pragma unroll
            for (int k = 0; has_rule && k < count; k++) {
                if ((!sweep.applies && job.rule.decay == 0) || !(ends & 1 << k))
                    continue;
                pieces[k].weights = load_row(tile.rows[first + k]);
                pieces[k].load_states(job.cell, tile.rows[first + k], columns);
            }
        });
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (first + k < stop)
                tile.terms[first + k].add_to(sum, loaded[k], columns);
            g[k] = has_rule ? pieces[k].g_of(job.cell, job.rule, sum) : sum;
            if (ends & 1 << k)
                sum = {};
            squares[k] = Rule::has_row_state ? dot(g[k], g[k]) : 0;
        }
        if (Rule::has_row_state && sweep.measures)
            sum_in_team<count>(tile, chunk, squares);
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (!(ends & 1 << k))
                continue;
            if (Rule::has_row_state && !sweep.measures)
                squares[k] = tile.squares[first + k];
            if (sweep.applies)
                finish_row(tile, first + k, columns, pieces[k], g[k], squares[k]);
            else if (chunk.lane == 0)
                tile.squares[first + k] += squares[k];
        }
    }
}

SP_SHARED_INLINE bool is_due(const sp_row_update &job, shardplan_optimizer_type type,
                             bool second_pass)
{
    return job.action != SP_RENORM && (!second_pass || job.row_sums) &&
           type == (job.action == SP_APPLY_RULE ? job.rule.type : SHARDPLAN_NO_OPTIMIZER);
}

/* Finding an id's gradient is a chain of loads, so all threads do that at once. */
template <class Rule>
SP_DEVICE void load_tile(Tile &tile, const SortedIds &ids, uint32_t number, bool second_pass)
{
    const Update &update = ids.update;
    const uint32_t first = number * block_threads, index = first + threadIdx.x;
    const uint32_t row = ids.row(index), next_row = ids.row(index + 1);
    tile.rows[threadIdx.x] = row;
    if (row < update.job.cell.rows)
        tile.terms[threadIdx.x] = term_of(ids, index);
    if (std::is_same_v<Rule, NoRule>)
        tile.squares[threadIdx.x] = 0;
    if (Rule::has_row_state && row != next_row) {
        tile.row_states[threadIdx.x] = update.job.cell.state[Rule::element_states][row];
        tile.squares[threadIdx.x] = second_pass ? *ids.row_sum(index, row) : 0;
    }
    if (threadIdx.x == 0)
        tile.update = update;
    if (threadIdx.x == block_threads - 1) {
        tile.rows[block_threads] = next_row;
        tile.carry_count = count_carries(ids, number);
        tile.carries = ids.all.carries + update.first_carry +
                       (number - tile.carry_count) * carry_floats(update);
    }
}

/* A block per tile, in the jobs of one type. */
template <class Rule>
__global__ void __launch_bounds__(block_threads, SP_UPDATE_BLOCKS)
    update_kernel(Grid grid, Updates all, shardplan_optimizer_type type, bool second_pass)
{
    __shared__ Tile tile;
    const Share share = grid.share();
    const SortedIds ids = {all, all.updates[share.job]};
    const uint32_t first = share.block * block_threads;
    if (!is_due(ids.update.job, type, second_pass) ||
        ids.row(first) == ids.row(first + block_threads))
        return;
    load_tile<Rule>(tile, ids, share.block, second_pass);
    __syncthreads();

    const sp_row_update &job = tile.update.job;
    const uint32_t sweeps = (job.cell.width + sweep_columns - 1) / sweep_columns;
    const bool only_measures = job.row_sums && !second_pass;
    const bool measures_first =
        Rule::has_row_state && !second_pass && (only_measures || sweeps > 1);
    const uint32_t end = only_measures ? sweeps : 2 * sweeps;
#pragma unroll 1
    for (uint32_t turn = measures_first ? 0 : sweeps; turn < end; turn++) {
        const uint32_t column = turn % sweeps * sweep_columns + 4 * Chunk(tile).lane;
        const Sweep sweep = {columns_from(column, job.cell.width),
                             turn < sweeps || (!second_pass && sweeps == 1), turn >= sweeps};
        if (tile.update.is_whole)
            sweep_chunk<Rule, true>(tile, sweep);
        else
            sweep_chunk<Rule, false>(tile, sweep);
        __syncthreads();
    }
    if (std::is_same_v<Rule, NoRule> && job.action == SP_MEASURE && threadIdx.x < warp_threads) {
        float squares = 0;
        for (uint32_t i = threadIdx.x; i < block_threads; i += warp_threads)
            squares += tile.squares[i];
        squares = Team(warp_threads).sum(squares);
        if (threadIdx.x == 0)
            job.square_sums[share.block] = squares;
    }
    const uint32_t row = tile.rows[threadIdx.x];
    if (Rule::has_row_state && only_measures && row != tile.rows[threadIdx.x + 1])
        *SortedIds{all, tile.update}.row_sum(first + threadIdx.x, row) = tile.squares[threadIdx.x];
}

} // namespace

void launch_updates(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Update> &updates, const Updates &all, bool second_pass)
{
    uint32_t types = 0;
    bool without_rule = false;
    for (size_t j = 0; j < updates.count; j++) {
        const sp_row_update &job = updates.host[j].job;
        types |= is_due(job, job.rule.type, second_pass) << job.rule.type;
        without_rule |= is_due(job, SHARDPLAN_NO_OPTIMIZER, second_pass);
    }
    if (!second_pass && (types != 0 || without_rule))
        tiles.launch(queue, upload, carry_kernel, all);
    if (without_rule)
        tiles.launch(queue, upload, update_kernel<NoRule>, all, SHARDPLAN_NO_OPTIMIZER,
                     second_pass);
    for_rules(types, [&](shardplan_optimizer_type type, auto rule) {
        tiles.launch(queue, upload, update_kernel<decltype(rule)>, all, type, second_pass);
    });
}

} // namespace sp
