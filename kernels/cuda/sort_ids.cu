/* Sorts a call's ids by row, so that the update and max_norm change each row once. */
#include "kernels/cuda/rules.cuh"
#include "kernels/cuda/sorted.cuh"
#include "kernels/cuda/sorter.h"

namespace sp
{
namespace
{

constexpr uint32_t pairs_per_thread = 4, pairs_per_block = pairs_per_thread * block_threads;

/* The block's bags write their number over their ids, so no id searches for its bag. */
__global__ void make_pairs_kernel(Grid grid, const Source *sources, sp_pairs pairs)
{
    __shared__ uint32_t bags[pairs_per_block];
    const Share share = grid.share();
    const Source source = sources[share.job];
    const sp_list &list = source.lookup.list;
    const uint32_t first = share.block * pairs_per_block;
    const uint32_t count = SP_MIN(list.count - first, pairs_per_block);
    uint32_t ids[pairs_per_thread];
#pragma unroll
    for (uint32_t k = 0; k < pairs_per_thread; k++)
        ids[k] = __ldg(&list.ids[first + SP_MIN(threadIdx.x + k * block_threads, count - 1)]);
    uint32_t bag = list.offsets ? piece_of(list.offsets, list.bags, first) : first;
    for (bag += threadIdx.x; bag < list.bags && bag_start(list.offsets, bag) < first + count;
         bag += block_threads) {
        const uint32_t end = SP_MIN(bag_start(list.offsets, bag + 1) - first, count);
        for (uint32_t i = SP_MAX(bag_start(list.offsets, bag), first) - first; i < end; i++)
            bags[i] = bag;
    }
    __syncthreads();
#pragma unroll
    for (uint32_t k = 0; k < pairs_per_thread; k++) {
        const uint32_t i = threadIdx.x + k * block_threads, index = first + i;
        if (i >= count)
            break;
        const uint32_t row = row_of(source.lookup, ids[k]);
        pairs.keys[source.first_pair + index] =
            source.first_key + SP_MIN(row, source.lookup.cell.rows);
        pairs.values[source.first_pair + index] =
            source.first_value + (source.bags ? index : bags[i]);
        if (source.bags)
            source.bags[index] = bags[i];
    }
}

bool sorts_indexes(const sp_row_update &job, const sp_lookup &lookup)
{
    return job.action != SP_RENORM && (lookup.list.weights || lookup.is_max);
}

/* A call's needs, up to some job. The workspace has the kept bags, and then the sorter. */
struct Totals {
    uint64_t pairs = 0, kept_bags = 0, carries = 0;

    void add(const sp_row_update &job, const sp_lookup *lookups)
    {
        const uint64_t before = pairs;
        for (uint32_t l = job.first_lookup; l < job.first_lookup + job.lookups; l++) {
            pairs += lookups[l].list.count;
            kept_bags += sorts_indexes(job, lookups[l]) ? lookups[l].list.count : 0;
        }
        if (job.action != SP_RENORM)
            carries += (pairs - before) / block_threads * 4 * quads_of(job.cell.width);
    }

    Totals() = default;

    Totals(const sp_row_update *jobs, size_t count, const sp_lookup *lookups)
    {
        for (size_t j = 0; j < count; j++)
            add(jobs[j], lookups);
    }

    sp_sort_size size() const
    {
        return {pairs, kept_bags * sizeof(uint32_t), carries * sizeof(float)};
    }
};

size_t update_workspace(const sp_device *device, const sp_row_update *jobs, size_t count,
                        const sp_lookup *lookups)
{
    return sp_sorter_bytes(device, Totals(jobs, count, lookups).size());
}

uint64_t key_end(const Update &update)
{
    return uint64_t{update.first_key} + (update.ids > 0 ? update.job.cell.rows + uint64_t{1} : 0);
}

bool is_whole(const sp_bag_matrix &matrix)
{
    return is_aligned(matrix.values, 4 * sp_float_bytes(matrix.dtype)) && matrix.stride % 4 == 0;
}

/* Where 32 bits do not hold all keys, they start again from 0. */
void lay_out(const sp_row_update *jobs, const Staged<Update> &updates, const sp_lookup *lookups,
             Source *sources, uint32_t *kept_bags)
{
    Totals totals;
    uint32_t keys = 0, values = 0;
    for (size_t j = 0; j < updates.count; j++) {
        const sp_row_update &job = jobs[j];
        Update &update = updates.host[j];
        update.job = job;
        update.first_carry = totals.carries;
        update.first_pair = static_cast<uint32_t>(totals.pairs);
        update.first_key = uint64_t{keys} + job.cell.rows < UINT32_MAX ? keys : 0;
        update.is_whole = sp::is_whole(job.cell);
        for (uint32_t l = job.first_lookup; l < job.first_lookup + job.lookups; l++) {
            const sp_list &list = lookups[l].list;
            const bool by_index = sorts_indexes(job, lookups[l]);
            sources[l] = {lookups[l],
                          by_index ? kept_bags : nullptr,
                          update.first_pair + update.ids,
                          list.count,
                          update.first_key,
                          values};
            kept_bags += by_index ? list.count : 0;
            values += by_index ? list.count : list.bags;
            update.ids += list.count;
            update.is_whole &= list.count == 0 || is_whole(lookups[l].matrix);
        }
        totals.add(job, lookups);
        keys = static_cast<uint32_t>(key_end(update));
    }
}

/* One sort for each run of jobs whose keys rise: nearly always one in all. */
void sort_by_row(sp_queue *queue, sp_sorter *sorter, const Staged<Update> &updates)
{
    uint32_t first = 0;
    for (size_t j = 0; j < updates.count; j++) {
        if (j + 1 < updates.count && updates.host[j + 1].first_key > 0)
            continue;
        const uint32_t end = updates.host[j].first_pair + updates.host[j].ids;
        sp_sorter_sort(queue, sorter, first, end - first, key_end(updates.host[j]));
        first = end;
    }
}

void update_rows(sp_queue *queue, const sp_row_update *jobs, size_t count, const sp_lookup *lookups,
                 size_t lookup_count, bool second_pass)
{
    Staged<Update> updates{count};
    Staged<Source> sources{lookup_count};
    Deal pairs(lookup_count), tiles(count);
    Upload upload;
    sp_sorter sorter;
    if (count == 0 || !sp_sorter_open(queue, Totals(jobs, count, lookups).size(), &sorter) ||
        !upload.pack(queue, updates, sources, pairs, tiles))
        return;
    lay_out(jobs, updates, lookups, sources.host, static_cast<uint32_t *>(sorter.own));
    pairs.deal(sources, [](const Source &each) { return blocks_for(each.ids, pairs_per_thread); });
    tiles.deal(updates, [](const Update &update) { return blocks_for(update.ids); });
    upload.send(queue);

    int &side = reinterpret_cast<sp_cuda_queue *>(queue)->sorted_side;
    if (!second_pass) {
        pairs.launch(queue, upload, make_pairs_kernel, upload[sources], sorter.sides[0]);
        sort_by_row(queue, &sorter, updates);
        side = sorter.sorted;
    }
    const Updates all = {upload[updates], upload[sources], sorter.sides[side],
                         static_cast<float *>(sorter.spares[side])};
    launch_updates(queue, upload, tiles, updates, all, second_pass);
    launch_renorms(queue, upload, tiles, updates, all, second_pass);
}

} // namespace
} // namespace sp

void sp_use_cuda_update(sp_device_ops *ops)
{
    ops->update_workspace = sp::update_workspace;
    ops->update_rows = sp::update_rows;
}
