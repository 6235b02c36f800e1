/* Checks the caller's bounds and ids in one kernel, and counts what each band will get in another.
 * Each block writes its findings straight to the host, which spares a copy before the wait. */
#include "kernels/cuda/features.cuh"

namespace sp
{
namespace
{

constexpr uint32_t ids_per_turn = 8;
constexpr uint32_t shared_bands = 1024;

/* A fault is its place, and for an id also this bit: so the least is the one to report. */
constexpr unsigned long long at_an_id = 1ULL << 63, no_fault = ~0ULL;
constexpr uint32_t some_bag_is_not_one_id = 1, some_bag_is_long = 2;

struct alignas(16) Findings {
    unsigned long long fault;
    uint32_t flags, unused;
};

/* Where a feature's ids lie in their array, if its bounds are sound. */
struct alignas(16) Extent {
    uint64_t first, ids;
};

/* Sums of lengths stick at the top, which is past any capacity. A negative length counts as huge.
 */
SP_DEVICE uint64_t add_lengths(uint64_t a, uint64_t b)
{
    return a + b < a ? UINT64_MAX : a + b;
}

/* The sum of `mine` over the block's threads before this one; `total` is that over all. */
SP_DEVICE uint64_t sum_before(uint64_t mine, uint64_t &total)
{
    __shared__ uint64_t warp_sums[block_threads / warp_threads];
    const uint32_t lane = threadIdx.x % warp_threads, warp = threadIdx.x / warp_threads;
    uint64_t before = 0;
    for (uint32_t distance = 1; distance < warp_threads; distance *= 2) {
        const uint64_t other = __shfl_xor_sync(UINT32_MAX, mine, static_cast<int>(distance));
        before = add_lengths(before, lane & distance ? other : 0);
        mine = add_lengths(mine, other);
    }
    __syncthreads();
    if (lane == 0)
        warp_sums[warp] = mine;
    __syncthreads();
    total = 0;
    for (uint32_t each = 0; each < SP_COUNT(warp_sums); each++) {
        before = add_lengths(before, each < warp ? warp_sums[each] : 0);
        total = add_lengths(total, warp_sums[each]);
    }
    return before;
}

/* Without a sign, so that a negative one is past the capacity too. */
SP_DEVICE uint64_t bound_at(const sp_feature_job &job, uint64_t place)
{
    return integer_at(job.bounds, job.wide_bounds, static_cast<int64_t>(place));
}

/* A block's bags. */
struct Bags {
    uint32_t first, end;

    SP_DEVICE Bags(const sp_feature_job &job, const Share &share)
    {
        const uint32_t each = (job.bags + share.blocks - 1) / share.blocks;
        first = SP_MIN(share.block * each, job.bags);
        end = SP_MIN(first + each, job.bags);
    }
};

__global__ void sum_lengths_kernel(Grid grid, const sp_feature_job *jobs, uint64_t *block_sums)
{
    const Share share = grid.share();
    const sp_feature_job job = jobs[share.job];
    if (job.form != SP_BY_LENGTHS)
        return;
    const Bags bags(job, share);
    uint64_t mine = 0, total;
    for (uint32_t bag = bags.first + threadIdx.x; bag < bags.end; bag += block_threads)
        mine = add_lengths(mine, bound_at(job, bag));
    sum_before(mine, total);
    if (threadIdx.x == 0)
        block_sums[blockIdx.x] = total;
}

/* The lengths of the feature's first so many blocks. */
SP_DEVICE uint64_t sum_blocks(const Share &share, const uint64_t *block_sums, uint32_t blocks)
{
    uint64_t mine = 0, total;
    for (uint32_t block = threadIdx.x; block < blocks; block += block_threads)
        mine = add_lengths(mine, block_sums[blockIdx.x - share.block + block]);
    sum_before(mine, total);
    return total;
}

/* Every block finds it for itself, so none waits for those that check the bounds. */
SP_DEVICE Extent extent_of(const sp_feature_job &job, const Share &share,
                           const uint64_t *block_sums)
{
    if (job.form == SP_BY_OFFSETS)
        return {bound_at(job, 0), bound_at(job, job.bags) - bound_at(job, 0)};
    return {0, job.form == SP_BY_LENGTHS ? sum_blocks(share, block_sums, share.blocks)
                                         : job.bags * static_cast<uint64_t>(job.bag_length)};
}

/* The ids that are safe to read. */
SP_DEVICE uint32_t readable_ids(const sp_feature_job &job, const Extent &extent)
{
    const uint64_t capacity = job.capacity;
    const bool fits = extent.first <= capacity && extent.ids <= capacity - extent.first;
    return fits && extent.ids <= SP_MAX_IDS ? static_cast<uint32_t>(extent.ids) : 0;
}

SP_DEVICE void check_bounds(const sp_feature_job &job, const Share &share, uint64_t first_id,
                            const uint64_t *block_sums, Findings &found)
{
    const bool by_offsets = job.form == SP_BY_OFFSETS, by_lengths = job.form == SP_BY_LENGTHS;
    const uint64_t capacity = job.capacity;
    const Bags bags(job, share);
    if (share.thread() == 0 && first_id > capacity)
        found.fault = 0;
    if (share.thread() == 0 && !job.unpooled)
        job.offsets[0] = 0;
    uint64_t earlier = by_lengths ? sum_blocks(share, block_sums, share.block) : 0;
    for (uint32_t tile = bags.first; tile < bags.end; tile += block_threads) {
        const uint64_t bag = tile + threadIdx.x;
        const uint64_t bound = bag < bags.end && job.bounds ? bound_at(job, bag) : 0;
        uint64_t start = by_offsets ? bound : bag * job.bag_length, in_tile;
        if (by_lengths) {
            start = add_lengths(earlier, sum_before(bound, in_tile));
            earlier = add_lengths(earlier, in_tile);
        }
        if (bag >= bags.end)
            continue;
        const uint64_t end = by_offsets ? bound_at(job, bag + 1)
                                        : add_lengths(start, by_lengths ? bound : job.bag_length);
        if (end < start || end > capacity)
            found.fault = SP_MIN(found.fault, bag + by_offsets);
        found.flags |= (end - start != 1 ? some_bag_is_not_one_id : 0) |
                       (end - start > SP_LONG_BAG ? some_bag_is_long : 0);
        if (!job.unpooled)
            job.offsets[bag + 1] = static_cast<uint32_t>(end - first_id);
    }
}

SP_DEVICE bool is_valid(const sp_feature_job &job, int64_t id)
{
    return job.has_raw_ids || (id >= 0 && id < job.rows);
}

template <class Id>
SP_DEVICE void check_range(const sp_feature_job &job, const Share &share, const Extent &extent,
                           Findings &found)
{
    const uint32_t count = readable_ids(job, extent), stride = share.blocks * block_threads;
    const bool keeps = job.own_ids && count <= job.room;
    for (uint32_t first = share.thread(); first < count; first += ids_per_turn * stride) {
        Id ids[ids_per_turn] = {};
#pragma unroll
        for (uint32_t k = 0; k < ids_per_turn; k++) {
            if (first + k * stride < count)
                ids[k] =
                    __ldg(static_cast<const Id *>(job.ids) + extent.first + first + k * stride);
        }
#pragma unroll
        for (uint32_t k = 0; k < ids_per_turn; k++) {
            const uint32_t index = first + k * stride;
            if (index < count && !is_valid(job, ids[k]))
                found.fault = SP_MIN(found.fault, at_an_id | (extent.first + index));
            if (index < count && keeps)
                job.own_ids[index] = static_cast<uint32_t>(sp_row_named(&job, ids[k]));
        }
    }
    if (!keeps || !job.weights || !job.own_weights)
        return;
#pragma unroll 4
    for (uint32_t index = share.thread(); index < count; index += stride)
        job.own_weights[index] = __ldg(&job.weights[extent.first + index]);
}

/* With `least_fault` it writes only that: the job in its high half, and the id's place. */
__global__ void check_kernel(Grid grid, const sp_feature_job *jobs, const uint64_t *block_sums,
                             Extent *extents, Findings *findings, unsigned long long *least_fault)
{
    __shared__ Findings of_block;
    if (threadIdx.x == 0)
        of_block = {no_fault, 0, 0};
    __syncthreads();
    const Share share = grid.share();
    const sp_feature_job job = jobs[share.job];
    const Extent extent = extent_of(job, share, block_sums);
    Findings found = {no_fault, 0, 0};
    if (job.wide_ids)
        check_range<int64_t>(job, share, extent, found);
    else
        check_range<int32_t>(job, share, extent, found);
    check_bounds(job, share, extent.first, block_sums, found);
    if (found.fault != no_fault)
        atomicMin(&of_block.fault, found.fault);
    if (found.flags != 0)
        atomicOr(&of_block.flags, found.flags);
    __syncthreads();
    if (least_fault) {
        if (threadIdx.x == 0 && of_block.fault != no_fault)
            atomicMin(least_fault, uint64_t{share.job} << 32 | (of_block.fault & UINT32_MAX));
        return;
    }
    if (threadIdx.x == 0)
        findings[blockIdx.x] = of_block;
    if (share.thread() == 0)
        extents[share.job] = extent;
}

/* Looking back only to the band's previous id takes about min(length, bands) reads, and no table of
 * bags by bands. */
SP_DEVICE bool is_bags_first_in_band(const sp_feature_job &job, uint32_t index, uint32_t band)
{
    const int64_t low = __ldg(&job.cuts[band]);
    const int64_t high = band + 1 < job.bands ? __ldg(&job.cuts[band + 1]) : INT64_MAX;
    for (const uint32_t start = start_of_bag_with(job, index); index > start; index--) {
        const int64_t id = id_at(job, index - 1);
        if (id >= low && id < high)
            return false;
    }
    return true;
}

/* Bad offsets or ids give bad counts, which nobody reads. */
SP_DEVICE void count_ids(const sp_feature_job &job, const Share &share, sp_band_count *counts)
{
    for (uint32_t index = share.thread(); index < job.checked.count;
         index += share.blocks * block_threads) {
        const int64_t id = id_at(job, index);
        const uint32_t band = band_of(job, id);
        atomicAdd(&counts[band].ids, 1U);
        if (is_valid(job, id) && is_bags_first_in_band(job, index, band))
            atomicAdd(&counts[band].bags, 1U);
    }
}

/* With few bands, all threads would meet at the same counters, so a block counts by itself first.
 */
SP_DEVICE void count_in_block(const sp_feature_job &job, const Share &share, sp_band_count *counts)
{
    __shared__ sp_band_count own[shared_bands];
    for (uint32_t band = threadIdx.x; band < job.bands; band += block_threads)
        own[band] = {0, 0};
    __syncthreads();
    count_ids(job, share, own);
    __syncthreads();
    for (uint32_t band = threadIdx.x; band < job.bands; band += block_threads) {
        if (own[band].ids > 0) {
            atomicAdd(&counts[band].ids, own[band].ids);
            atomicAdd(&counts[band].bags, own[band].bags);
        }
    }
}

__global__ void count_bands_kernel(Grid grid, const sp_feature_job *jobs,
                                   const uint64_t *block_sums, sp_band_count *counts)
{
    const Share share = grid.share();
    sp_feature_job job = jobs[share.job];
    if (!job.cuts)
        return;
    const Extent extent = extent_of(job, share, block_sums);
    job.checked.first = static_cast<int64_t>(extent.first);
    job.checked.count = readable_ids(job, extent);
    if (job.bands <= shared_bands)
        count_in_block(job, share, counts + job.first_band);
    else
        count_ids(job, share, counts + job.first_band);
}

/* Only the device knows how many ids there are, and a shared array's capacity says little, so the
 * blocks stride over them. Their findings must fit the room that every queue has. */
uint64_t blocks_of(const sp_feature_job &job, size_t features)
{
    const uint64_t guess = job.own_ids ? job.room : (1 << 16) + 16 * uint64_t{job.bags};
    const uint64_t ids = SP_MIN(guess, static_cast<uint64_t>(job.capacity));
    const uint64_t wanted =
        SP_MAX(blocks_for(ids, job.cuts ? 1 : ids_per_turn), blocks_for(job.bags));
    const uint64_t most = SP_MAX(2048 / features, 8);
    return SP_MAX(SP_MIN(wanted, most), 1);
}

/* The workspace has the sums of lengths, and then the bands' counts. */
struct Needs {
    size_t blocks = 0, bands = 0;
    bool has_lengths = false;

    Needs(const sp_feature_job *jobs, size_t count)
    {
        for (const sp_feature_job *job = jobs; job < jobs + count; job++) {
            blocks += blocks_of(*job, count);
            bands = job->cuts ? SP_MAX(bands, size_t{job->first_band} + job->bands) : bands;
            has_lengths |= job->form == SP_BY_LENGTHS;
        }
    }

    size_t sums() const
    {
        return has_lengths ? blocks : 0;
    }

    size_t bytes() const
    {
        return sums() * sizeof(uint64_t) + bands * sizeof(sp_band_count);
    }
};

size_t check_workspace(const sp_device *, const sp_feature_job *jobs, size_t count)
{
    return Needs(jobs, count).bytes();
}

sp_checked_ids fault_at(sp_queue *queue, sp_input_fault fault, const void *array, bool wide,
                        unsigned long long place)
{
    int64_t wide_value = 0;
    int32_t value = 0;
    if (wide)
        queue->device->ops->download(
            queue, &wide_value, static_cast<const int64_t *>(array) + place, sizeof wide_value);
    else
        queue->device->ops->download(queue, &value, static_cast<const int32_t *>(array) + place,
                                     sizeof value);
    return {0, 0, false, false, fault, static_cast<int64_t>(place), wide ? wide_value : value};
}

sp_checked_ids conclude(sp_queue *queue, const sp_feature_job &job, const Extent &extent,
                        const Findings *of_blocks, const Findings *end)
{
    Findings all = {no_fault, 0, 0};
    for (const Findings *found = of_blocks; found < end; found++)
        all = {SP_MIN(all.fault, found->fault), all.flags | found->flags, 0};
    if (all.fault < at_an_id)
        return fault_at(queue, job.form == SP_BY_OFFSETS ? SP_BAD_OFFSET : SP_BAD_LENGTH,
                        job.bounds, job.wide_bounds, all.fault);
    if (extent.ids > SP_MAX_IDS)
        return {0, 0, false, false, SP_TOO_MANY_IDS, 0, static_cast<int64_t>(extent.ids)};
    if (all.fault != no_fault)
        return fault_at(queue, SP_BAD_ID, job.ids, job.wide_ids, all.fault - at_an_id);
    sp_checked_ids checked = {};
    checked.first = static_cast<int64_t>(extent.first);
    checked.count = static_cast<uint32_t>(extent.ids);
    checked.one_per_bag = !(all.flags & some_bag_is_not_one_id);
    checked.has_long_bag = all.flags & some_bag_is_long;
    return checked;
}

void check_ids(sp_queue *queue, const sp_feature_job *features, size_t count,
               sp_checked_ids *results, sp_band_count *band_counts, size_t band_count)
{
    /* What a failed queue leaves. */
    for (size_t j = 0; j < count; j++)
        results[j] = {};
    for (size_t band = 0; band < band_count; band++)
        band_counts[band] = {};

    const Needs needs(features, count);
    const size_t count_bytes = needs.bands * sizeof(sp_band_count);
    auto *block_sums = static_cast<uint64_t *>(sp_cuda_workspace(queue, needs.bytes()));
    Staged<sp_feature_job> jobs{count, features};
    Deal grid(count);
    Upload upload;
    upload.answer_bytes = count * sizeof(Extent) + needs.blocks * sizeof(Findings) + count_bytes;
    if (count == 0 || !upload.pack(queue, jobs, grid))
        return;
    auto *extents = reinterpret_cast<Extent *>(upload.answers());
    auto *findings = reinterpret_cast<Findings *>(extents + count);
    void *counted = findings + needs.blocks;
    grid.deal(jobs, [=](sp_feature_job &job) {
        job.checked = {};
        return blocks_of(job, count);
    });

    upload.send(queue);
    if (needs.has_lengths)
        grid.launch(queue, upload, sum_lengths_kernel, upload[jobs], block_sums);
    grid.launch(queue, upload, check_kernel, upload[jobs], block_sums, extents, findings, nullptr);
    if (needs.bands > 0) {
        auto *counts = reinterpret_cast<sp_band_count *>(block_sums + needs.sums());
        sp_cuda_queued(queue, cudaMemsetAsync(counts, 0, count_bytes, sp_cuda_stream(queue)),
                       "clearing counts");
        grid.launch(queue, upload, count_bands_kernel, upload[jobs], block_sums, counts);
        sp_cuda_transfer(queue, counted, counts, count_bytes);
    }
    if (queue->device->ops->wait(queue, nullptr) != SHARDPLAN_OK)
        return;

    for (size_t j = 0; j < count; j++)
        results[j] = conclude(queue, features[j], extents[j], findings + grid.host[j],
                              findings + grid.host[j + 1]);
    if (count_bytes > 0)
        memcpy(band_counts, counted, count_bytes);
}

__global__ void raise_alarm_kernel(const sp_feature_job *jobs, sp_alarm *alarm,
                                   volatile sp_late_fault *late)
{
    if (threadIdx.x > 0)
        return;
    const uint64_t fault = alarm->scratch;
    alarm->is_raised = fault != no_fault;
    if (fault == no_fault || late->is_set)
        return;
    const sp_feature_job &job = jobs[fault >> 32];
    late->job = fault >> 32;
    late->place = fault & UINT32_MAX;
    late->value = integer_at(job.ids, job.wide_ids, fault & UINT32_MAX);
    __threadfence_system();
    late->is_set = 1;
}

void check_ids_later(sp_queue *queue, const sp_feature_job *features, size_t count, sp_alarm *alarm)
{
    Staged<sp_feature_job> jobs{count, features};
    Deal grid(count);
    Upload upload;
    sp_late_fault *late = sp_cuda_late_fault(queue);
    if (!upload.pack(queue, jobs, grid))
        return;
    grid.deal(jobs, [=](const sp_feature_job &job) { return blocks_of(job, count); });
    upload.send(queue);
    sp_cuda_queued(queue, cudaMemsetAsync(alarm, 0xff, sizeof *alarm, sp_cuda_stream(queue)),
                   "clearing an alarm");
    grid.launch(queue, upload, check_kernel, upload[jobs], nullptr, nullptr, nullptr,
                reinterpret_cast<unsigned long long *>(&alarm->scratch));
    launch(queue, raise_alarm_kernel, 1, upload[jobs], alarm, late);
}

/* A block per list, as it hardly ever has work. */
__global__ void erase_kernel(const sp_list *lists, const sp_alarm *alarm)
{
    const sp_list list = lists[blockIdx.x];
    for (uint32_t i = threadIdx.x; alarm->is_raised != 0 && i < list.count; i += block_threads)
        list.ids[i] = SP_NONE;
}

void erase_ids(sp_queue *queue, const sp_list *received, size_t count, const sp_alarm *alarm)
{
    Staged<sp_list> lists{count, received};
    Upload upload;
    if (count == 0 || !upload.pack(queue, lists))
        return;
    upload.send(queue);
    launch(queue, erase_kernel, count, upload[lists], alarm);
}

} // namespace
} // namespace sp

void sp_use_cuda_check_ids(sp_device_ops *ops)
{
    ops->check_workspace = sp::check_workspace;
    ops->check_ids = sp::check_ids;
    ops->check_ids_later = sp::check_ids_later;
    ops->erase_ids = sp::erase_ids;
}
