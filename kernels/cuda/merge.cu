/* Between whole bags and their partial bags. A thread takes 4 columns of one bag. */
#include "kernels/cuda/lists.cuh"

namespace sp
{
namespace
{

/* The partial bags of one whole bag, as picks `first` to `end`. */
struct Picks {
    const sp_pick *picks;
    uint32_t bag, first, end;

    SP_DEVICE Picks(const sp_merge &job, uint32_t whole_bag)
        : picks(job.picks), bag(whole_bag), first(picks ? bag_start(job.offsets, bag) : 0),
          end(picks ? bag_start(job.offsets, bag + 1) : job.parts)
    {
    }

    SP_DEVICE sp_pick at(uint32_t index) const
    {
        if (index >= end)
            return {0, SP_NONE};
        return picks ? picks[index] : sp_pick{index, bag};
    }
};

SP_DEVICE Floats sum_parts(const Picks &picks, const sp_bag_matrix *parts, Columns columns)
{
    Floats sum = {};
    for (uint32_t first = picks.first; first < picks.end; first += in_flight) {
        Stored values[in_flight] = {};
        shardplan_dtype dtypes[in_flight] = {};
#pragma unroll
        for (int k = 0; k < in_flight; k++) {
            const sp_pick pick = picks.at(first + k);
            if (pick.slot == SP_NONE)
                continue;
            dtypes[k] = parts[pick.band].dtype;
            values[k] =
                load_values(sp_bag_values(&parts[pick.band], pick.slot), dtypes[k], columns);
        }
#pragma unroll
        for (int k = 0; k < in_flight; k++)
            add(sum, decode_values(dtypes[k], values[k]));
    }
    return sum;
}

SP_DEVICE Floats best_of_parts(const Picks &picks, const sp_bag_matrix *parts, Columns columns,
                               Words &best_winners)
{
    Floats best = {};
    for (uint32_t index = picks.first; index < picks.end; index++) {
        const sp_pick pick = picks.at(index);
        if (pick.slot == SP_NONE)
            continue;
        const sp_bag_matrix part = parts[pick.band];
        const Floats values = values_of(part, pick.slot, columns);
        const Words winners = part.winners ? load(winners_of(part, pick.slot), columns) : Words{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const bool beats =
                best_winners.at[i] == SP_NONE || sp_exceeds(values.at[i], best.at[i]) ||
                (!sp_exceeds(best.at[i], values.at[i]) && winners.at[i] < best_winners.at[i]);
            if (winners.at[i] != SP_NONE && beats) {
                best.at[i] = values.at[i];
                best_winners.at[i] = winners.at[i];
            }
        }
    }
    return best;
}

struct Combine {
    static SP_DEVICE void run(const sp_merge &job, const sp_bag_matrix *parts, uint32_t bag,
                              Columns columns)
    {
        const Picks picks(job, bag);
        Words winners = repeat(SP_NONE);
        const Floats values = job.is_max ? best_of_parts(picks, parts, columns, winners)
                                         : sum_parts(picks, parts, columns);
        store_values(job.whole, bag, columns, times(values, scale_of(job.scales, bag)));
        if (job.is_max && job.whole.winners)
            store(winners_of(job.whole, bag), columns, winners);
    }
};

struct Spread {
    static SP_DEVICE void run(const sp_merge &job, const sp_bag_matrix *parts, uint32_t bag,
                              Columns columns)
    {
        const Picks picks(job, bag);
        const Floats values = times(values_of(job.whole, bag, columns), scale_of(job.scales, bag));
        const Words winners =
            job.whole.winners ? load(winners_of(job.whole, bag), columns) : Words{};
        for (uint32_t index = picks.first; index < picks.end; index++) {
            const sp_pick pick = picks.at(index);
            if (pick.slot == SP_NONE)
                continue;
            const sp_bag_matrix part = parts[pick.band];
            store_values(part, pick.slot, columns, values);
            if (job.whole.winners && part.winners)
                store(winners_of(part, pick.slot), columns, winners);
        }
    }
};

template <class Direction>
__global__ void merge_kernel(Grid grid, const sp_merge *jobs, const sp_bag_matrix *parts)
{
    const Share share = grid.share();
    const sp_merge job = jobs[share.job];
    const uint64_t bag = share.thread() / quads_of(job.width);
    if (bag < job.bags)
        Direction::run(job, parts + job.first_part, bag,
                       columns_from(share.thread() % quads_of(job.width) * 4, job.width));
}

template <class Direction>
void merge(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
           size_t part_count)
{
    run_jobs(
        queue, merge_kernel<Direction>, {count, jobs},
        [](const sp_merge &job) { return blocks_for(uint64_t{job.bags} * quads_of(job.width)); },
        Staged<sp_bag_matrix>{part_count, parts});
}

} // namespace
} // namespace sp

void sp_use_cuda_merge(sp_device_ops *ops)
{
    ops->combine = sp::merge<sp::Combine>;
    ops->spread = sp::merge<sp::Spread>;
}
