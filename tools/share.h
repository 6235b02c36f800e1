/* Which bags and ids of a batch are this rank's, found without reading any other rank's. */
#ifndef SP_TOOLS_SHARE_H
#define SP_TOOLS_SHARE_H

#include "tools/batch/file.h"
#include "tools/job.h"

/* Of one feature. */
typedef struct {
    piece bags, ids;
    int64_t *offsets; /* [bags.count + 1], from 0; NULL where all bags have one length */
} share;

/* Refuses, from the header, more bags than this rank can take. */
bool share_check_limits(tool_job *job, const batch_file *batch);
/* After a batch was opened, or failed to be: checks that, and that all ranks have one version of
 * it. Collective. */
bool share_agree_on_batch(tool_job *job, const batch_file *batch);
/* Gives one for each feature, or NULL after a failure. Collective. */
share *shares_read(tool_job *job, const batch_file *batch);
void shares_destroy(share *shares, size_t count);

#endif
