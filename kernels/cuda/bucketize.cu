/* Writes the lists. Bucketizing is a stable sort by band, so it needs no table of bands by bags:
 * in the sorted order each band is one run, and so is each of its partial bags. */
#include "kernels/cuda/features.cuh"
#include "kernels/cuda/sorter.h"

#include <algorithm>

namespace sp
{
namespace
{

/* The sort keeps the bucketized features in order, so each has the same pairs before and after. */
struct Feature {
    sp_feature_job job;
    uint32_t first_pair, first_key;
};

SP_SHARED_INLINE uint32_t bag_count(const sp_feature_job &job)
{
    return job.unpooled ? job.checked.count : job.bags;
}

SP_DEVICE uint32_t start_of_bag(const sp_feature_job &job, uint32_t bag)
{
    return has_one_id_per_bag(job) ? bag : __ldg(&job.offsets[bag]);
}

SP_DEVICE float mean_scale(const sp_feature_job &job, uint32_t bag)
{
    const uint32_t start = start_of_bag(job, bag), end = start_of_bag(job, bag + 1);
    uint32_t ids = end - start;
    for (uint32_t index = start; job.padding >= 0 && index < end; index++)
        ids -= id_at(job, index) == job.padding;
    return ids > 0 ? 1 / static_cast<float>(ids) : 0;
}

SP_DEVICE void put_id(const sp_feature_job &job, uint32_t index, int64_t first_row,
                      const sp_list &list, uint32_t place)
{
    if (list.ids)
        list.ids[place] = static_cast<uint32_t>(id_at(job, index) - first_row);
    if (list.keys)
        list.keys[place] = sp_mix(raw_id_at(job, index));
    if (list.weights)
        list.weights[place] = __ldg(&job.weights[job.checked.first + index]);
    if (list.positions)
        list.positions[place] = index;
}

/* Thread i takes id i and bag i. That finishes a feature that is not bucketized. */
__global__ void read_features_kernel(Grid grid, const Feature *features, const sp_list *lists,
                                     sp_pairs unsorted)
{
    const Share share = grid.share();
    const Feature feature = features[share.job];
    const sp_feature_job &job = feature.job;
    const uint32_t i = share.thread(), bags = bag_count(job);
    if (job.scales && i < bags)
        job.scales[i] = mean_scale(job, i);
    if (!job.cuts) {
        const sp_list list = lists[job.first_band];
        if (i < job.checked.count)
            put_id(job, i, 0, list, i);
        if (list.offsets && i <= bags)
            list.offsets[i] = start_of_bag(job, i);
    } else if (i < job.checked.count) {
        unsorted.keys[feature.first_pair + i] = feature.first_key + band_of(job, id_at(job, i));
        unsorted.values[feature.first_pair + i] = i;
    }
}

/* Finds the pair where each band starts, and marks with 1 those that start a partial bag. */
__global__ void mark_starts_kernel(Grid grid, const Feature *features, sp_pairs sorted,
                                   uint32_t *band_starts, uint32_t *marks)
{
    const Share share = grid.share();
    const Feature feature = features[share.job];
    if (share.thread() >= feature.job.checked.count)
        return;
    const uint32_t pair = feature.first_pair + share.thread(), key = sorted.keys[pair];
    const bool starts_band = pair == 0 || sorted.keys[pair - 1] != key;
    if (starts_band)
        band_starts[key] = pair;
    marks[pair] = starts_band ||
                  sorted.values[pair - 1] < start_of_bag_with(feature.job, sorted.values[pair]);
}

/* bags_so_far is the running sum of the marks. */
__global__ void fill_bands_kernel(Grid grid, const Feature *features, const sp_list *lists,
                                  sp_pairs sorted, const uint32_t *band_starts,
                                  const uint32_t *bags_so_far)
{
    const Share share = grid.share();
    const Feature feature = features[share.job];
    const sp_feature_job &job = feature.job;
    if (share.thread() >= job.checked.count)
        return;
    const uint32_t pair = feature.first_pair + share.thread(), key = sorted.keys[pair];
    const uint32_t band = key - feature.first_key, index = sorted.values[pair];
    const uint32_t place = pair - band_starts[key];
    const uint32_t slot = bags_so_far[pair] - bags_so_far[pair - place];
    const bool starts_bag = place == 0 || bags_so_far[pair] != bags_so_far[pair - 1];
    const bool ends_band = share.thread() + 1 == job.checked.count || sorted.keys[pair + 1] != key;

    const sp_list list = lists[job.first_band + band];
    put_id(job, index, job.cuts[band], list, place);
    job.picks[index] = {band, starts_bag ? slot : SP_NONE};
    if (job.places)
        job.places[index] = place;
    if (list.offsets && starts_bag)
        list.offsets[slot] = place;
    if (list.offsets && ends_band)
        list.offsets[slot + 1] = place + 1;
}

uint32_t pairs_of(const sp_feature_job &job)
{
    return job.cuts ? job.checked.count : 0;
}

/* The sort's own array has the pair where each band starts. */
sp_sort_size sort_size(const sp_feature_job *jobs, size_t count)
{
    sp_sort_size size = {};
    for (size_t j = 0; j < count; j++) {
        size.pairs += pairs_of(jobs[j]);
        size.own_bytes += jobs[j].cuts ? jobs[j].bands * sizeof(uint32_t) : 0;
    }
    return size;
}

size_t bucketize_workspace(const sp_device *device, const sp_feature_job *jobs, size_t count)
{
    return sp_sorter_bytes(device, sort_size(jobs, count));
}

uint64_t reading_blocks(const sp_feature_job &job, const sp_list *lists)
{
    const uint64_t bags = bag_count(job);
    if (bags == 0)
        return 0;
    if (job.cuts || lists[job.first_band].ids || lists[job.first_band].keys)
        return blocks_for(SP_MAX(bags + 1, job.checked.count));
    return job.scales ? blocks_for(bags) : 0;
}

void bucketize(sp_queue *queue, const sp_feature_job *jobs, size_t count, const sp_list *band_lists,
               size_t band_count)
{
    const auto is_read = [=](const sp_feature_job &job) { return reading_blocks(job, band_lists); };
    const sp_sort_size size = sort_size(jobs, count);
    Staged<Feature> features{count};
    Staged<sp_list> lists{band_count, band_lists};
    Deal all(count), bucketized(count);
    Upload upload;
    sp_sorter sorter;
    if (std::none_of(jobs, jobs + count, is_read) || !sp_sorter_open(queue, size, &sorter) ||
        !upload.pack(queue, features, lists, all, bucketized))
        return;
    uint32_t pairs = 0, keys = 0;
    for (size_t j = 0; j < count; j++) {
        features.host[j] = {jobs[j], pairs, keys};
        pairs += pairs_of(jobs[j]);
        keys += jobs[j].cuts ? jobs[j].bands : 0;
    }
    all.deal(features, [=](const Feature &each) { return reading_blocks(each.job, band_lists); });
    bucketized.deal(features, [](const Feature &each) { return blocks_for(pairs_of(each.job)); });

    upload.send(queue);
    all.launch(queue, upload, read_features_kernel, upload[features], upload[lists],
               sorter.sides[0]);
    sp_sorter_sort(queue, &sorter, 0, pairs, keys);
    const sp_pairs sorted = sorter.sides[sorter.sorted];
    uint32_t *marks = sorter.sides[!sorter.sorted].keys;
    auto *band_starts = static_cast<uint32_t *>(sorter.own);
    bucketized.launch(queue, upload, mark_starts_kernel, upload[features], sorted, band_starts,
                      marks);
    sp_sorter_running_sum(queue, &sorter, marks, pairs);
    bucketized.launch(queue, upload, fill_bands_kernel, upload[features], upload[lists], sorted,
                      band_starts, marks);
}

} // namespace
} // namespace sp

void sp_use_cuda_bucketize(sp_device_ops *ops)
{
    ops->bucketize_workspace = sp::bucketize_workspace;
    ops->bucketize = sp::bucketize;
}
