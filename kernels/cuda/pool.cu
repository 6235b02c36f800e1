/* Pooling. A team takes a run of bags, and each of its threads adds 4 columns of their rows in the
 * ids' order. The team reads and tests each id once, into a window in shared memory.
 *
 * A long bag would keep those few threads busy while the card idles. So its list is also cut into
 * spans of SP_LONG_BAG ids, each pooled like a bag, and a second kernel joins a bag's spans. A span
 * holds at most the end of one long bag and the start of another, so it has two slots. */
#include "kernels/cuda/lists.cuh"
#include "kernels/cuda/tuning.h"

#include "base/arena.h"

namespace sp
{
namespace
{

constexpr uint32_t span_ids = SP_LONG_BAG;
constexpr uint32_t window_ids_per_thread = 8;
static_assert(window_ids_per_thread % SP_POOL_IN_FLIGHT == 0);

struct Pooling {
    sp_lookup lookup;
    sp_bag_matrix spans; /* where the list has long bags */
    uint32_t unit;       /* the columns of one load */
    uint32_t team_size;  /* any number, so that no thread lacks columns */
    uint32_t strips;     /* blocks that share a row, if it is too wide for one */
    uint32_t bags_per_run;
    uint32_t bag_blocks; /* the blocks behind these take the spans */
};

SP_SHARED_INLINE uint32_t span_count(const sp_list &list)
{
    return list.has_long_bag && list.offsets ? (list.count + span_ids - 1) / span_ids : 0;
}

/* What a team pools: the ids from `first` to `stop`, into the rows from `bag` on. */
struct Run {
    uint32_t first = 0, stop = 0, bag = SP_NONE, bag_end = 0;
};

SP_DEVICE Run run_of_bags(const Pooling &job, uint32_t number)
{
    const sp_list &list = job.lookup.list;
    if (uint64_t{number} * job.bags_per_run >= list.bags)
        return {};
    const uint32_t bag = number * job.bags_per_run,
                   last = SP_MIN(bag + job.bags_per_run, list.bags);
    const Run run = {bag_start(list.offsets, bag), bag_start(list.offsets, last), bag,
                     bag_start(list.offsets, bag + 1)};
    return span_count(list) > 0 && run.stop - run.first > span_ids ? Run{} : run;
}

/* Slot 2 s is for a long bag that began before span s, and the next for one that begins in it. */
SP_DEVICE Run run_of_span(const sp_list &list, uint32_t slot)
{
    if (slot / 2 >= span_count(list))
        return {};
    const uint32_t start = slot / 2 * span_ids;
    const uint32_t end = SP_MIN(start + span_ids, list.count);
    const uint32_t bag = piece_of(list.offsets, list.bags, slot % 2 ? end - 1 : start);
    const uint32_t first = __ldg(&list.offsets[bag]), stop = __ldg(&list.offsets[bag + 1]);
    if (stop - first <= span_ids || (first >= start) != slot % 2)
        return {};
    return {SP_MAX(first, start), SP_MIN(stop, end), slot, end};
}

/* One thread's columns of the bag that it is at. */
template <bool IsMax> struct Pooled {
    Floats values = {};
    Words winners = repeat(SP_NONE);

    SP_DEVICE void compare(int column, float value, uint32_t winner)
    {
        /* Not >=: on a tie the first id must get the gradient. */
        if (winners.at[column] == SP_NONE || sp_exceeds(value, values.at[column])) {
            values.at[column] = value;
            winners.at[column] = winner;
        }
    }

    /* `beside` is the row's weight as bits, or for max its position. */
    SP_DEVICE void take(const Floats &row, uint32_t beside)
    {
        if (!IsMax)
            add(values, row, __uint_as_float(beside));
#pragma unroll
        for (int i = 0; IsMax && i < 4; i++)
            compare(i, row.at[i], beside);
    }

    SP_DEVICE void finish(const sp_lookup &lookup, uint32_t bag, Columns columns)
    {
        store_values(lookup.matrix, bag, columns, times(values, scale_of(lookup.scales, bag)));
        if (IsMax && lookup.matrix.winners)
            store(winners_of(lookup.matrix, bag), columns, winners);
        *this = {};
    }
};

/* An id as its team's window has it. */
struct alignas(8) Entry {
    uint32_t row; /* or SP_NONE */
    uint32_t beside;
};

/* A block's shared memory. The job lies here, and not in the registers that the rows need. */
struct Board {
    Pooling job;
    /* One more for each team, so that a warp's windows start in different banks. */
    Entry entries[block_threads * (window_ids_per_thread + 1)];

    SP_DEVICE Entry *window()
    {
        return entries + threadIdx.x / job.team_size * (job.team_size * window_ids_per_thread + 1);
    }
};

/* Takes the ids from run.first on, and gives where they end. */
template <bool IsMax> SP_DEVICE uint32_t fill_window(Board &board, const Run &run)
{
    const sp_lookup &lookup = board.job.lookup;
    const uint32_t size = board.job.team_size, lane = threadIdx.x % size;
    const uint32_t ids = SP_MIN(run.stop - run.first, size * window_ids_per_thread);
    Entry found[window_ids_per_thread];
#pragma unroll
    for (uint32_t k = 0; k < window_ids_per_thread; k++) {
        const uint32_t index = run.first + SP_MIN(lane + k * size, ids - 1);
        found[k] = {__ldg(&lookup.list.ids[index]),
                    IsMax ? position_of(lookup.list, index)
                          : __float_as_uint(scale_of(lookup.list.weights, index))};
    }
#pragma unroll
    for (uint32_t k = 0; k < window_ids_per_thread; k++) {
        const uint32_t place = lane + k * size;
        board.window()[place] = {place < ids ? row_of(lookup, found[k].row) : SP_NONE,
                                 found[k].beside};
    }
    return run.first + ids;
}

/* Takes the window's ids, which end at `end`. The loads cross the bags' borders. */
template <class Table, bool IsMax>
SP_DEVICE void gather(Board &board, const Table &table, Run &run, uint32_t end, Columns columns,
                      Pooled<IsMax> &pooled)
{
    constexpr int count = IsMax ? in_flight : SP_POOL_IN_FLIGHT;
    const sp_lookup &lookup = board.job.lookup;
#pragma unroll 1
    for (const Entry *entries = board.window(); run.first < end;
         entries += count, run.first += count) {
        Stored rows[count] = {};
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (entries[k].row != SP_NONE)
                rows[k] = table.template load<true>(entries[k].row);
        }
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (entries[k].row == SP_NONE)
                continue;
#pragma unroll 1
            for (; run.first + k >= run.bag_end;
                 run.bag_end = bag_start(lookup.list.offsets, ++run.bag + 1))
                pooled.finish(lookup, run.bag, columns);
            pooled.take(table.decode(rows[k]), entries[k].beside);
        }
    }
}

/* The whole block must call this. */
template <bool IsMax, bool IsQuantized>
SP_DEVICE void pool_run(Board &board, Run run, Columns columns)
{
    Pooled<IsMax> pooled;
    do {
        const uint32_t end = run.first < run.stop ? fill_window<IsMax>(board, run) : 0;
        __syncthreads();
        const sp_cell &cell = board.job.lookup.cell;
        const auto take = [&](auto table) { gather(board, table, run, end, columns, pooled); };
        if constexpr (IsQuantized) {
            if (board.job.unit == 4)
                with_quantized_piece<true>(cell, columns, take);
            else
                with_quantized_piece<false>(cell, columns, take);
        } else {
            with_format(cell.dtype, [&](auto format) {
                using Format = decltype(format);
                if (board.job.unit == 4)
                    take(Piece<Format, 4>(cell, columns));
                else if (!IsMax && board.job.unit == 2)
                    take(Piece<Format, 2>(cell, columns));
                else
                    take(Piece<Format, 1>(cell, columns));
            });
        }
    } while (__syncthreads_or(run.first < run.stop));
    if (run.bag == SP_NONE)
        return;
    do
        pooled.finish(board.job.lookup, run.bag, columns);
    while (++run.bag % board.job.bags_per_run != 0 && run.bag < board.job.lookup.list.bags);
}

/* Maxima and quantized rows have kernels of their own, so that sums of floats have registers for
 * more rows. */
template <bool IsMax, bool IsQuantized>
__global__ void __launch_bounds__(block_threads, SP_POOL_BLOCKS)
    pool_kernel(Grid grid, const Pooling *jobs)
{
    __shared__ Board board;
    const Share share = grid.share();
    const Pooling &job = jobs[share.job];
    const bool takes_spans = share.block >= job.bag_blocks;
    if (threadIdx.x == 0) {
        board.job = job;
        if (takes_spans) {
            board.job.lookup.matrix = job.spans;
            board.job.lookup.scales = nullptr;
        }
    }
    const uint32_t block = share.block - (takes_spans ? job.bag_blocks : 0), size = job.team_size;
    const uint32_t team = threadIdx.x / size, teams = block_threads / size;
    const uint32_t number = block / job.strips * teams + team;
    const uint32_t piece = block % job.strips * size + threadIdx.x % size;
    Run run = {};
    if (team < teams)
        run = takes_spans ? run_of_span(job.lookup.list, number) : run_of_bags(job, number);
    __syncthreads();
    /* The last strip may pass the row's end. Such threads repeat its last piece, and store nothing.
     */
    const uint32_t width = job.lookup.cell.width;
    pool_run<IsMax, IsQuantized>(
        board, run, {4 * SP_MIN(piece, quads_of(width) - 1), columns_from(4 * piece, width).left});
}

template <bool IsMax> SP_DEVICE void join_spans(const Pooling &job, uint32_t span, Columns columns)
{
    const sp_list &list = job.lookup.list;
    const Run start = run_of_span(list, 2 * span + 1);
    if (start.bag == SP_NONE)
        return;
    const uint32_t bag = piece_of(list.offsets, list.bags, start.first);
    const uint32_t end = (__ldg(&list.offsets[bag + 1]) - 1) / span_ids + 1;
    constexpr int count = IsMax ? 1 : SP_POOL_IN_FLIGHT;
    Pooled<IsMax> pooled;
    for (uint32_t first = span; first < end; first += count) {
        Floats values[count] = {};
        const auto slot = [=](int k) { return 2 * (first + k) + (first + k == span); };
#pragma unroll
        for (int k = 0; k < count; k++) {
            if (first + k < end)
                values[k] = load<true>(
                    static_cast<float *>(job.spans.values) + slot(k) * job.spans.stride, columns);
        }
#pragma unroll
        for (int k = 0; !IsMax && k < count; k++)
            add(pooled.values, values[k]);
        const Words winners = IsMax ? load<true>(winners_of(job.spans, slot(0)), columns) : Words{};
#pragma unroll
        for (int i = 0; IsMax && i < 4; i++) {
            if (winners.at[i] != SP_NONE)
                pooled.compare(i, values[0].at[i], winners.at[i]);
        }
    }
    pooled.finish(job.lookup, bag, columns);
}

/* A thread per span and 4 columns, which has work only if a long bag begins there. */
__global__ void join_spans_kernel(Grid grid, const Pooling *jobs)
{
    const Share share = grid.share();
    const Pooling &job = jobs[share.job];
    const uint32_t width = job.lookup.cell.width, span = share.thread() / quads_of(width);
    const Columns columns = columns_from(share.thread() % quads_of(width) * 4, width);
    if (job.lookup.is_max)
        join_spans<true>(job, span, columns);
    else
        join_spans<false>(job, span, columns);
}

sp_bag_matrix take_spans(const sp_lookup &lookup, sp_arena *workspace)
{
    const int64_t stride = 4 * quads_of(lookup.cell.width);
    const size_t count = 2 * stride * span_count(lookup.list);
    if (count == 0)
        return {};
    float *values = SP_TAKE(workspace, float, count);
    return {values, lookup.is_max ? SP_TAKE(workspace, uint32_t, count) : nullptr, stride, stride,
            SHARDPLAN_FP32};
}

size_t pool_workspace(const sp_lookup *lookups, size_t count)
{
    sp_arena workspace = {};
    for (size_t j = 0; j < count; j++)
        take_spans(lookups[j], &workspace);
    return workspace.used;
}

/* Gives the job's blocks. */
uint64_t lay_out(Pooling &job)
{
    const sp_cell &cell = job.lookup.cell;
    const sp_list &list = job.lookup.list;
    job.unit = has_units_of(cell, 4) ? 4 : has_units_of(cell, 2) ? 2 : 1;
    const uint32_t pieces = quads_of(cell.width);
    job.strips = blocks_for(pieces);
    job.team_size = sp_divide_up(pieces, job.strips);
    const uint64_t enough = uint64_t{SP_POOL_RUN_IDS} * list.bags / SP_MAX(list.count, 1);
    job.bags_per_run = span_count(list) > 0 ? 1 : SP_MAX(SP_MIN(enough, SP_POOL_RUN_IDS), 1);
    const auto blocks = [&](uint64_t runs) {
        return sp_divide_up(runs, block_threads / job.team_size) * job.strips;
    };
    const uint64_t bag_blocks = blocks(sp_divide_up(list.bags, job.bags_per_run));
    job.bag_blocks = static_cast<uint32_t>(bag_blocks);
    return bag_blocks + blocks(2 * span_count(list));
}

template <bool IsMax, bool IsQuantized> uint64_t blocks_of_kind(Pooling &job)
{
    const sp_lookup &lookup = job.lookup;
    return lookup.is_max == IsMax && sp_is_quantized(lookup.cell.dtype) == IsQuantized
               ? lay_out(job)
               : 0;
}

void pool(sp_queue *queue, const sp_lookup *lookups, size_t count)
{
    Staged<Pooling> jobs{count};
    Deal sums(count), maxima(count), quantized_sums(count), quantized_maxima(count), joins(count);
    Upload upload;
    sp_arena workspace = {
        static_cast<char *>(sp_cuda_workspace(queue, pool_workspace(lookups, count))), 0};
    if (count == 0 ||
        !upload.pack(queue, jobs, sums, maxima, quantized_sums, quantized_maxima, joins))
        return;
    for (size_t j = 0; j < count; j++) {
        jobs.host[j].lookup = lookups[j];
        jobs.host[j].spans = take_spans(lookups[j], &workspace);
    }
    sums.deal(jobs, blocks_of_kind<false, false>);
    maxima.deal(jobs, blocks_of_kind<true, false>);
    quantized_sums.deal(jobs, blocks_of_kind<false, true>);
    quantized_maxima.deal(jobs, blocks_of_kind<true, true>);
    joins.deal(jobs, [](const Pooling &job) {
        return blocks_for(uint64_t{span_count(job.lookup.list)} * quads_of(job.lookup.cell.width));
    });
    upload.send(queue);
    sums.launch(queue, upload, pool_kernel<false, false>, upload[jobs]);
    maxima.launch(queue, upload, pool_kernel<true, false>, upload[jobs]);
    quantized_sums.launch(queue, upload, pool_kernel<false, true>, upload[jobs]);
    quantized_maxima.launch(queue, upload, pool_kernel<true, true>, upload[jobs]);
    joins.launch(queue, upload, join_spans_kernel, upload[jobs]);
}

} // namespace
} // namespace sp

void sp_use_cuda_pool(sp_device_ops *ops)
{
    ops->pool_workspace = sp::pool_workspace;
    ops->pool = sp::pool;
}
