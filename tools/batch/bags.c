#include "tools/batch/bags.h"

#include <inttypes.h>

enum { COMPARED_AT_ONCE = 4096 };

const char *batch_bag_source(const batch_feature *feature)
{
    if (batch_has(&feature->offsets))
        return feature->offsets.about.name;
    return batch_has(&feature->lengths) ? feature->lengths.about.name : feature->ids.about.name;
}

static bool read_integers(const batch_file *batch, const batch_tensor *tensor, piece elements,
                          int64_t *out, shardplan_error **error)
{
    return shardplan_tensors_read(batch->file, tensor->index, elements.first, elements.count,
                                  SHARDPLAN_TENSOR_I64, out, error) == SHARDPLAN_OK;
}

bool batch_check_last_offset(const batch_file *batch, const batch_feature *feature,
                             shardplan_error **error)
{
    const int64_t ids = feature->ids.about.elements;
    int64_t last;
    if (!read_integers(batch, &feature->offsets, (piece){feature->bags, 1}, &last, error))
        return false;
    return last == ids ||
           tool_fail(error,
                     "%s: %s[%" PRId64 "] is %" PRId64
                     "; offsets must end at the number of ids, %" PRId64 "%s",
                     batch->path, feature->offsets.about.name, feature->bags, last, ids,
                     last < ids ? ", but these stop short" BATCH_LAST_OFFSET_HINT : "");
}

static bool read_offsets(const batch_file *batch, const batch_feature *feature, piece bags,
                         int64_t *offsets, shardplan_error **error)
{
    if (!read_integers(batch, &feature->offsets, (piece){bags.first, bags.count + 1}, offsets,
                       error))
        return false;
    for (int64_t i = 0; i <= bags.count; i++) {
        int64_t bound = i ? offsets[i - 1] : 0;
        const char *rule = NULL;
        if (bags.first + i == 0 && offsets[i] != 0) {
            rule = "offsets must start at";
        } else if (offsets[i] < bound) {
            rule = "offsets must not fall, so it must be at least";
        } else if (offsets[i] > feature->ids.about.elements) {
            rule = "offsets must not pass the number of ids,";
            bound = feature->ids.about.elements;
        }
        if (rule)
            return tool_fail(error, "%s: %s[%" PRId64 "] is %" PRId64 "; %s %" PRId64, batch->path,
                             feature->offsets.about.name, bags.first + i, offsets[i], rule, bound);
    }
    return true;
}

static bool compare_lengths(const batch_file *batch, const batch_feature *feature, piece bags,
                            const int64_t *offsets, shardplan_error **error)
{
    int64_t lengths[COMPARED_AT_ONCE];
    for (int64_t i = 0; i < bags.count; i++) {
        const int64_t left = bags.count - i, at = i % COMPARED_AT_ONCE;
        const piece run = {bags.first + i, left < COMPARED_AT_ONCE ? left : COMPARED_AT_ONCE};
        if (at == 0 && !read_integers(batch, &feature->lengths, run, lengths, error))
            return false;
        if (lengths[at] != offsets[i + 1] - offsets[i])
            return tool_fail(error,
                             "%s: %s[%" PRId64 "] is %" PRId64 ", but %s give that bag %" PRId64
                             " ids; both may be given only if they agree",
                             batch->path, feature->lengths.about.name, run.first, lengths[at],
                             feature->offsets.about.name, offsets[i + 1] - offsets[i]);
    }
    return true;
}

static bool read_lengths(const batch_file *batch, const batch_feature *feature, piece bags,
                         int64_t *offsets, shardplan_error **error)
{
    offsets[0] = 0;
    if (!read_integers(batch, &feature->lengths, bags, offsets + 1, error))
        return false;
    for (int64_t i = 0; i < bags.count; i++) {
        if (offsets[i + 1] < 0 || offsets[i + 1] > feature->ids.about.elements)
            return tool_fail(error,
                             "%s: %s[%" PRId64 "] is %" PRId64
                             "; allowed: 0 to the number of ids, %" PRId64,
                             batch->path, feature->lengths.about.name, bags.first + i,
                             offsets[i + 1], feature->ids.about.elements);
        offsets[i + 1] = batch_add_up_to_most(offsets[i], offsets[i + 1]);
    }
    return true;
}

bool batch_read_bags(const batch_file *batch, const batch_feature *feature, piece bags,
                     int64_t *offsets, shardplan_error **error)
{
    if (!batch_has(&feature->offsets))
        return read_lengths(batch, feature, bags, offsets, error);
    return read_offsets(batch, feature, bags, offsets, error) &&
           (!batch_has(&feature->lengths) || compare_lengths(batch, feature, bags, offsets, error));
}

bool batch_check_total(const batch_file *batch, const batch_feature *feature, int64_t ids,
                       shardplan_error **error)
{
    return ids == feature->ids.about.elements ||
           tool_fail(error, "%s: %s add up to %" PRId64 ", but %s has %" PRId64 " ids", batch->path,
                     feature->lengths.about.name, ids, feature->ids.about.name,
                     feature->ids.about.elements);
}
