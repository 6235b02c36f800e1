/* Reads and checks the offsets and lengths of a feature, a piece of its bags at a time. */
#ifndef SP_TOOLS_BATCH_BAGS_H
#define SP_TOOLS_BATCH_BAGS_H

#include "tools/batch/tensors.h"

#define BATCH_LAST_OFFSET_HINT                                                                     \
    ", as PyTorch's offsets do without include_last_offset; append the number of ids"

/* The name of the tensor that gives the feature's number of bags. */
const char *batch_bag_source(const batch_feature *feature);

/* For a feature with offsets or lengths: fills offsets[0] to offsets[bags.count]. They are places
 * in the ids if the file has offsets. Otherwise they count from the piece's first id, and all
 * pieces' ids must pass batch_check_total(). */
bool batch_read_bags(const batch_file *batch, const batch_feature *feature, piece bags,
                     int64_t *offsets, shardplan_error **error);
bool batch_check_total(const batch_file *batch, const batch_feature *feature, int64_t ids,
                       shardplan_error **error);
bool batch_check_last_offset(const batch_file *batch, const batch_feature *feature,
                             shardplan_error **error);

static inline int64_t batch_add_up_to_most(int64_t a, int64_t b)
{
    return b > INT64_MAX - a ? INT64_MAX : a + b;
}

#endif
