/* Reading the caller's bags, to check and to bucketize them. */
#ifndef SP_KERNELS_CUDA_FEATURES_CUH
#define SP_KERNELS_CUDA_FEATURES_CUH

#include "kernels/cuda/launch.cuh"

namespace sp
{

SP_DEVICE int64_t integer_at(const void *array, bool wide, int64_t index)
{
    if (wide)
        return __ldg(static_cast<const int64_t *>(array) + index);
    return __ldg(static_cast<const int32_t *>(array) + index);
}

/* Id number `index` of the bags, which start at job.checked.first. */
SP_DEVICE int64_t raw_id_at(const sp_feature_job &job, uint32_t index)
{
    return integer_at(job.ids, job.wide_ids, job.checked.first + index);
}

SP_DEVICE int64_t id_at(const sp_feature_job &job, uint32_t index)
{
    return sp_row_named(&job, raw_id_at(job, index));
}

SP_DEVICE uint32_t band_of(const sp_feature_job &job, int64_t id)
{
    return piece_of(job.cuts, job.bands, id);
}

SP_SHARED_INLINE bool has_one_id_per_bag(const sp_feature_job &job)
{
    return job.unpooled || job.checked.one_per_bag;
}

/* The index of the first id in the bag of id number `index`. */
SP_DEVICE uint32_t start_of_bag_with(const sp_feature_job &job, uint32_t index)
{
    if (has_one_id_per_bag(job) || (index < job.bags && __ldg(&job.offsets[index]) == index))
        return index;
    return __ldg(&job.offsets[piece_of(job.offsets, job.bags, index)]);
}

} // namespace sp
#endif
