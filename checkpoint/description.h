/* What a file says of a table, so that it can be served without a plan: those of the table's plan
 * keys that decide a lookup, as JSON. */
#ifndef SP_CHECKPOINT_DESCRIPTION_H
#define SP_CHECKPOINT_DESCRIPTION_H

#include "base/safetensors/weights.h"
#include "planner/plan/parameters.h"

void sp_put_description(sp_text *out, const shardplan_plan *plan, const sp_table *table);

/* A plan for one rank, of the tables that the files describe. */
shardplan_status sp_described_plan(const sp_weight_source *files, shardplan_plan **out,
                                   shardplan_error **error);

/* Fails unless the tensor holds floats, or the parameter's own quantized rows. */
shardplan_status sp_check_row_format(sp_text *scratch, const sp_tensor_entry *tensor,
                                     const sp_parameter *parameter, shardplan_error **error);

/* The second axis that such a tensor must have. */
static inline int64_t sp_width_in(const sp_tensor_entry *tensor, const sp_parameter *parameter)
{
    return tensor->type == SHARDPLAN_TENSOR_U8 && sp_is_quantized(parameter->dtype)
               ? sp_row_bytes(parameter->dtype, parameter->columns)
               : parameter->columns;
}

#endif
