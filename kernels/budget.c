#include "kernels/budget.h"

#include "base/arithmetic.h"
#include "base/text.h"
#include "planner/plan/memory.h"

#include <inttypes.h>

shardplan_status sp_budget_charge(sp_budget *budget, int64_t bytes, const char *what,
                                  shardplan_error **error)
{
    if (bytes > budget->limit - budget->held)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "rank %d needs %s for %s beside the %s that it holds, but memory_per_rank "
                       "is %" PRId64 " bytes (%s); raise it or use a smaller batch",
                       budget->rank, sp_format_bytes(bytes).text, what,
                       sp_format_bytes(budget->held).text, budget->limit,
                       sp_format_bytes(budget->limit).text);
    budget->held += bytes;
    budget->peak = SP_MAX(budget->peak, budget->held);
    return SHARDPLAN_OK;
}

void sp_budget_refund(sp_budget *budget, int64_t bytes)
{
    budget->held -= bytes;
}

int64_t sp_with_headroom(const sp_budget *budget, int64_t bytes)
{
    /* Near the limit, other buffers need the room more. */
    const bool has_room = sp_multiply(bytes, 16) <= budget->limit - budget->held;
    return has_room ? sp_add(bytes, bytes / 16) : bytes;
}

shardplan_status sp_buffer_create(sp_budget *budget, sp_buffer *buffer, int64_t bytes,
                                  const char *what, shardplan_error **error)
{
    if (bytes == 0)
        return SHARDPLAN_OK;
    const int64_t peak = budget->peak;
    const shardplan_status status = sp_budget_charge(budget, bytes, what, error);
    if (status != SHARDPLAN_OK)
        return status;
    buffer->data = budget->device->ops->alloc(budget->device, (size_t)bytes);
    if (!buffer->data) {
        sp_budget_refund(budget, bytes);
        budget->peak = peak;
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "rank %d is out of memory: it could not allocate %s for %s", budget->rank,
                       sp_format_bytes(bytes).text, what);
    }
    buffer->bytes = (size_t)bytes;
    return SHARDPLAN_OK;
}

shardplan_status sp_buffer_reserve(sp_budget *budget, sp_buffer *buffer, int64_t bytes,
                                   const char *what, shardplan_error **error)
{
    if (bytes <= (int64_t)buffer->bytes)
        return SHARDPLAN_OK;
    sp_buffer_release(budget, buffer);
    return sp_buffer_create(budget, buffer, sp_with_headroom(budget, bytes), what, error);
}

void sp_buffer_release(sp_budget *budget, sp_buffer *buffer)
{
    if (buffer->data)
        budget->device->ops->free(budget->device, buffer->data, buffer->bytes);
    sp_budget_refund(budget, (int64_t)buffer->bytes);
    *buffer = (sp_buffer){0};
}
