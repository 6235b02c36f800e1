/* Which bags and ids of a batch are this rank's, found without reading any other rank's. */
#include "tools/run/batch.h"

#include <inttypes.h>
#include <stdlib.h>

static piece chunk_of(int64_t total, int pieces, int index)
{
    const int64_t step = total / pieces + (total % pieces != 0);
    const int64_t first = step == 0 || index > total / step ? total : step * index;
    return (piece){first, step < total - first ? step : total - first};
}

static int64_t add_up_to_most(int64_t a, int64_t b)
{
    return b > INT64_MAX - a ? INT64_MAX : a + b;
}

static bool read_indexes(tool_job *job, const batch_file *batch, const batch_tensor *tensor,
                         int64_t count, int64_t *out)
{
    return shardplan_tensors_read(batch->file, tensor->index, batch->own_bags.first, count,
                                  SHARDPLAN_TENSOR_I64, out, &job->error) == SHARDPLAN_OK;
}

static bool read_offsets(tool_job *job, const batch_file *batch, batch_feature *feature)
{
    const piece bags = batch->own_bags;
    const int64_t ids = feature->ids.about.elements;
    int64_t *offsets = feature->own_offsets;
    if (!read_indexes(job, batch, &feature->offsets, bags.count + 1, offsets))
        return false;
    for (int64_t i = 0; i <= bags.count; i++) {
        const int64_t place = bags.first + i;
        int64_t bound = ids;
        const char *rule = NULL;
        if (place == 0 && offsets[i] != 0) {
            rule = "offsets must start at";
            bound = 0;
        } else if (offsets[i] < (i ? offsets[i - 1] : 0)) {
            rule = "offsets must not fall, so it must be at least";
            bound = i ? offsets[i - 1] : 0;
        } else if (place == batch->bags && offsets[i] != ids) {
            rule = "offsets must end at the number of ids,";
        } else if (offsets[i] > ids) {
            rule = "offsets must not pass the number of ids,";
        }
        if (rule)
            return job_fail(job, "%s: %s[%" PRId64 "] is %" PRId64 "; %s %" PRId64, batch->path,
                            feature->offsets.about.name, place, offsets[i], rule, bound);
    }
    feature->own_ids.first = offsets[0];
    for (int64_t i = 0; i <= bags.count; i++)
        offsets[i] -= feature->own_ids.first;
    return true;
}

static bool read_lengths(tool_job *job, const batch_file *batch, batch_feature *feature)
{
    int64_t *offsets = feature->own_offsets;
    if (!read_indexes(job, batch, &feature->lengths, batch->own_bags.count, offsets + 1))
        return false;
    for (int64_t i = 0; i < batch->own_bags.count; i++) {
        if (offsets[i + 1] < 0 || offsets[i + 1] > feature->ids.about.elements)
            return job_fail(job,
                            "%s: %s[%" PRId64 "] is %" PRId64
                            "; allowed: 0 to the number of ids, %" PRId64,
                            batch->path, feature->lengths.about.name, batch->own_bags.first + i,
                            offsets[i + 1], feature->ids.about.elements);
        offsets[i + 1] = add_up_to_most(offsets[i], offsets[i + 1]);
    }
    return true;
}

static bool read_bags(tool_job *job, const batch_file *batch, batch_feature *feature)
{
    const piece bags = batch->own_bags;
    feature->own_offsets = job_alloc(job, (size_t)bags.count + 1, sizeof *feature->own_offsets);
    if (!feature->own_offsets)
        return false;
    if (feature->offsets.about.name)
        return read_offsets(job, batch, feature);
    if (feature->lengths.about.name)
        return read_lengths(job, batch, feature);
    const int64_t length = feature->ids.about.shape[1];
    feature->own_ids.first = bags.first * length;
    for (int64_t i = 0; i <= bags.count; i++)
        feature->own_offsets[i] = i * length;
    return true;
}

/* With lengths, a rank's ids start where those of the ranks before it end. */
static bool place_by_lengths(tool_job *job, batch_file *batch, const int64_t *counts)
{
    for (size_t f = 0; f < batch->feature_count; f++) {
        batch_feature *feature = &batch->features[f];
        if (!feature->lengths.about.name)
            continue;
        int64_t total = 0;
        for (int rank = 0; rank < job->size; rank++) {
            if (rank == job->rank)
                feature->own_ids.first = total;
            total = add_up_to_most(total, counts[(size_t)rank * batch->feature_count + f]);
        }
        if (total != feature->ids.about.elements)
            return job_fail(job, "%s: %s add up to %" PRId64 ", but %s has %" PRId64 " ids",
                            batch->path, feature->lengths.about.name, total,
                            feature->ids.about.name, feature->ids.about.elements);
    }
    return true;
}

bool batch_find_piece(tool_job *job, batch_file *batch)
{
    const size_t features = batch->feature_count;
    int64_t *own = job_alloc(job, features, sizeof *own);
    batch->own_bags = chunk_of(batch->bags, job->size, job->rank);
    for (size_t f = 0; own && f < features && read_bags(job, batch, &batch->features[f]); f++)
        own[f] = batch->features[f].own_ids.count =
            batch->features[f].own_offsets[batch->own_bags.count];
    int64_t *all = job_all_gather(job, own, features * sizeof *own);
    const bool ok = all && place_by_lengths(job, batch, all);
    free(own);
    free(all);
    return ok;
}
