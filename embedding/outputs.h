/* The caller's outputs and gradients: checks them, and points the jobs at them. */
#ifndef SP_EMBEDDING_OUTPUTS_H
#define SP_EMBEDDING_OUTPUTS_H

#include "embedding/inputs.h"
#include "embedding/overlap.h"

/* A job's matrix that is a column band of a feature's. */
typedef struct {
    sp_bag_matrix *matrix;
    size_t job;
    int64_t first_column;
} sp_output_binding;

typedef struct {
    const sp_inputs *inputs;
    shardplan_matrix *matrices; /* [layout->jobs]: as last given, and then the distinct route's */
    uint64_t types; /* a hash of their dtypes, which all ranks must share; 0 if all are fp32 */
    sp_output_binding *bindings;
    size_t binding_count;
    sp_extent *extents; /* scratch, one per feature */
} sp_outputs;

void sp_outputs_init(sp_outputs *outputs, const sp_inputs *inputs, sp_arena *host);
/* Faults go to *error, and are not yet agreed on. */
void sp_read_outputs(sp_outputs *outputs, const shardplan_matrices *theirs, bool backward,
                     shardplan_error **error);
void sp_bind_outputs(const sp_outputs *outputs);

#endif
