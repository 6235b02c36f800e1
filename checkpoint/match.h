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
    size_t *sources;     /* by parameter: where its weights come from; past the last for the seed */
    bool *stays;         /* by parameter: it is left as it is, since the files start with changes */
    sp_source_use *uses; /* by source */
    shardplan_error *warnings;
} sp_match;

/* Not collective. `contents` are yet to be listed. Whatever the outcome, end with
 * sp_match_destroy(). */
shardplan_status sp_match_create(sp_match *match, sp_checkpoint_contents contents,
                                 const shardplan_weights *weights,
                                 const shardplan_checkpoint_options *options,
                                 shardplan_error **error);
void sp_match_destroy(sp_match *match);

/* Has a parameter's state start afresh after all. */
void sp_leave_state(sp_match *match, size_t parameter);
/* By part. Gives whether the files have its weights. */
bool sp_origins_of(const sp_match *match, size_t parameter, sp_origin origins[SP_PARTS]);

#define SP_WARM_START "--warm-start (from C, warm_start)"
#define SP_OTHER_OPTIMIZER                                                                         \
    "%s: %s \"%s\" has the optimizer %s in the plan, but the file holds %s \"%s\"; use the "       \
    "file's "                                                                                      \
    "optimizer, or start afresh: this state with " SP_WARM_START                                   \
    ", or all state with --weights-only"

#endif
