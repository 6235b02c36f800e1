#include "tools/share.h"

#include "tools/batch/bags.h"

#include <shardplan/checkpoint.h>

#include <inttypes.h>
#include <stdlib.h>

/* The library keeps an offset of this size for each bag, even an empty one. */
enum { MOST_BAGS_PER_RANK = INT32_MAX - 1, LEAST_BYTES_PER_BAG = 4 };

static piece own_bags(const tool_job *job, const batch_feature *feature)
{
    const int64_t total = feature->bags, step = total / job->size + (total % job->size != 0);
    const int64_t first = step == 0 || job->rank > total / step ? total : step * job->rank;
    return (piece){first, step < total - first ? step : total - first};
}

/* A few bytes can stand for any number of empty bags, so this comes before any allocation. */
bool share_check_limits(tool_job *job, const batch_file *batch)
{
    shardplan_memory memory = {.size = sizeof memory};
    shardplan_plan_rank_memory(job->plan, job->rank, &memory);
    int64_t bytes = 0;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const batch_feature *feature = &batch->features[f];
        if (feature->bags > (int64_t)MOST_BAGS_PER_RANK * job->size)
            return job_fail(
                job, "%s: tensor \"%s\" has %" PRId64 " bags; allowed: up to %d per rank",
                batch->path, batch_bag_source(feature), feature->bags, MOST_BAGS_PER_RANK);
        bytes += own_bags(job, feature).count * LEAST_BYTES_PER_BAG;
        if (memory.limit_bytes && bytes > memory.limit_bytes)
            return job_fail(job,
                            "%s: tensor \"%s\" has %" PRId64 " bags, so rank %d needs over %" PRId64
                            " bytes; allowed by memory_per_rank: %" PRId64,
                            batch->path, batch_bag_source(feature), feature->bags, job->rank, bytes,
                            memory.limit_bytes);
    }
    return true;
}

bool share_agree_on_batch(tool_job *job, const batch_file *batch)
{
    if (!job->error)
        share_check_limits(job, batch);
    return job_agree(job) &&
           shardplan_comm_compare_file(job->comm, batch->file, &job->error) == SHARDPLAN_OK;
}

static bool read_share(tool_job *job, const batch_file *batch, const batch_feature *feature,
                       share *out)
{
    const piece bags = out->bags = own_bags(job, feature);
    if (feature->bag_length >= 0) {
        out->ids = (piece){bags.first * feature->bag_length, bags.count * feature->bag_length};
        return true;
    }
    int64_t *offsets = out->offsets = job_alloc(job, (size_t)bags.count + 1, sizeof *offsets);
    if (!offsets || !batch_read_bags(batch, feature, bags, offsets, &job->error))
        return false;
    out->ids = (piece){offsets[0], offsets[bags.count] - offsets[0]};
    for (int64_t i = 0; i <= bags.count; i++)
        offsets[i] -= out->ids.first;
    return true;
}

/* With lengths alone, a rank's ids start where those of the ranks before it end. */
static bool place_by_lengths(tool_job *job, const batch_file *batch, const int64_t *counts,
                             share *shares)
{
    for (size_t f = 0; f < batch->feature_count; f++) {
        const batch_feature *feature = &batch->features[f];
        if (!batch_has(&feature->lengths) || batch_has(&feature->offsets))
            continue;
        int64_t total = 0;
        for (int rank = 0; rank < job->size; rank++) {
            if (rank == job->rank)
                shares[f].ids.first = total;
            total = batch_add_up_to_most(total, counts[(size_t)rank * batch->feature_count + f]);
        }
        if (!batch_check_total(batch, feature, total, &job->error))
            return false;
    }
    return true;
}

share *shares_read(tool_job *job, const batch_file *batch)
{
    const size_t count = batch->feature_count;
    share *shares = job_alloc(job, count, sizeof *shares);
    int64_t *own = job_alloc(job, count, sizeof *own);
    for (size_t f = 0;
         shares && own && f < count && read_share(job, batch, &batch->features[f], &shares[f]); f++)
        own[f] = shares[f].ids.count;
    int64_t *all = job_all_gather(job, own, count * sizeof *own);
    const bool ok = all && shares && place_by_lengths(job, batch, all, shares);
    free(own);
    free(all);
    if (ok)
        return shares;
    shares_destroy(shares, count);
    return NULL;
}

void shares_destroy(share *shares, size_t count)
{
    for (size_t f = 0; shares && f < count; f++)
        free(shares[f].offsets);
    free(shares);
}
