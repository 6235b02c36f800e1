/* Which tensor of a file holds which parameter's weights. */
#ifndef SP_CHECKPOINT_SEARCH_H
#define SP_CHECKPOINT_SEARCH_H

#include "base/safetensors/weights.h"
#include "checkpoint/contents.h"

/* A later claim beats an earlier one. */
typedef enum { SP_NO_CLAIM, SP_ENDS_IN_NAME, SP_HAS_NAME, SP_SAVED_FOR_NAME, SP_HAS_KEY } sp_claim;

typedef struct {
    const sp_tensor_entry *tensor; /* or NULL */
    const sp_tensor_entry *rival;  /* NULL, or one with the same claim */
    sp_claim claim;
} sp_found;

/* Fills found[parameter]. Test scratch->failed afterwards. */
void sp_search_source(const sp_checkpoint_contents *contents, const sp_weight_source *source,
                      sp_found *found, sp_text *scratch);

#endif
