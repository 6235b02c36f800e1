/* Settles, from the headers, where each tensor of a runtime is to come from. */
#ifndef SP_CHECKPOINT_MATCH_H
#define SP_CHECKPOINT_MATCH_H

#include "base/safetensors/weights.h"
#include "checkpoint/contents.h"
#include "checkpoint/origin.h"

/* The plan's tensors in one source. */
typedef struct {
    const shardplan_tensors *file; /* one that has some, or NULL */
    bool are_spread;               /* over several of its files */
} sp_source_use;

typedef struct {
    sp_checkpoint_contents contents; /* with the rows that the files have */
    sp_origin *origins;              /* beside its tensors */
    int64_t *steps;                  /* by parameter; -1 where the files have no count */
    int64_t *latest;     /* by parameter: the greatest last step, once the rows are surveyed */
    sp_source_use *uses; /* by source */
    shardplan_error *warnings;
} sp_match;

/* Not collective. Whatever the outcome, end with sp_match_destroy(). */
shardplan_status sp_match_create(sp_match *match, const shardplan_runtime *runtime,
                                 const shardplan_weights *weights,
                                 const shardplan_checkpoint_options *options,
                                 shardplan_error **error);
void sp_match_destroy(sp_match *match);

#endif
