/* A caller's bags and matrices, as a step and a served model both take them: what will not do, and
 * how to say so. */
#ifndef SP_EMBEDDING_BAGS_H
#define SP_EMBEDDING_BAGS_H

#include "embedding/overlap.h"
#include "kernels/device.h"
#include "planner/plan/plan.h"

#include <shardplan/runtime.h>

enum { SP_NO_RANK = -1 };

typedef struct {
    const shardplan_plan *plan;
    int rank;
    sp_queue *queue;
} sp_caller;

typedef struct {
    char text[24];
} sp_rank_text;
sp_rank_text sp_on_rank(int rank);

/* `caller` has a plan and a rank. */
#define SP_FEATURE_FAULT(caller, feature, error, format, ...)                                      \
    sp_add_fault(error, SHARDPLAN_INVALID, "feature \"%s\"%s: " format,                            \
                 (caller)->plan->feature_names[feature], sp_on_rank((caller)->rank).text,          \
                 __VA_ARGS__)

bool sp_read_input(const shardplan_inputs *theirs, size_t index, shardplan_input *out,
                   shardplan_error **error);
/* All that can be known without reading its arrays. */
void sp_check_input(const sp_caller *caller, size_t feature, const shardplan_input *input,
                    shardplan_error **error);
/* For one list. In place, and with its padding cleared, as a GPU knows a job by its bytes. */
void sp_set_job(sp_feature_job *job, const sp_table *table, const shardplan_input *input);
/* Words job->checked.fault, of input `index`. */
void sp_report_bad_bags(const sp_caller *caller, size_t feature, const sp_feature_job *job,
                        const shardplan_inputs *theirs, size_t index, shardplan_error **error);

shardplan_status sp_read_matrix(const shardplan_matrices *theirs, size_t index,
                                const sp_table *table, shardplan_matrix *out,
                                shardplan_error **error);
/* A gradient may be NULL where its table is frozen. */
void sp_check_matrix(const sp_caller *caller, size_t feature, const shardplan_matrix *matrix,
                     uint32_t rows, bool is_gradient, shardplan_error **error);

static inline sp_extent sp_extent_of(const shardplan_matrix *matrix, const sp_table *table,
                                     uint32_t rows, size_t feature)
{
    const size_t bytes = sp_float_bytes(matrix->dtype);
    return (sp_extent){(uintptr_t)matrix->data, (size_t)table->columns * bytes,
                       (size_t)matrix->row_stride * bytes, rows, feature};
}

/* Of outputs, or of the gradients of per-id weights. */
void sp_report_overlap(const sp_caller *caller, const size_t features[2], bool are_gradients,
                       shardplan_error **error);

#endif
