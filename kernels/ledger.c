#include "kernels/ledger.h"

#include "base/arithmetic.h"
#include "base/text.h"
#include "planner/plan/memory.h"

#include <inttypes.h>

shardplan_status sp_ledger_charge(sp_ledger *ledger, int64_t bytes, const char *what,
                                  shardplan_error **error)
{
    if (bytes > ledger->limit - ledger->held)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "rank %d needs %s for %s beside the %s that it holds, but memory_per_rank "
                       "is %" PRId64 " bytes (%s); raise it or use a smaller batch",
                       ledger->rank, sp_format_bytes(bytes).text, what,
                       sp_format_bytes(ledger->held).text, ledger->limit,
                       sp_format_bytes(ledger->limit).text);
    ledger->held += bytes;
    ledger->peak = SP_MAX(ledger->peak, ledger->held);
    return SHARDPLAN_OK;
}

void sp_ledger_refund(sp_ledger *ledger, int64_t bytes)
{
    ledger->held -= bytes;
}

int64_t sp_with_headroom(const sp_ledger *ledger, int64_t bytes)
{
    /* Near the limit, other buffers need the room more. */
    const bool has_room = sp_multiply(bytes, 16) <= ledger->limit - ledger->held;
    return has_room ? sp_add(bytes, bytes / 16) : bytes;
}

shardplan_status sp_buffer_create(sp_ledger *ledger, sp_buffer *buffer, int64_t bytes,
                                  const char *what, shardplan_error **error)
{
    if (bytes == 0)
        return SHARDPLAN_OK;
    const int64_t peak = ledger->peak;
    const shardplan_status status = sp_ledger_charge(ledger, bytes, what, error);
    if (status != SHARDPLAN_OK)
        return status;
    buffer->data = ledger->device->ops->alloc(ledger->device, (size_t)bytes);
    if (!buffer->data) {
        sp_ledger_refund(ledger, bytes);
        ledger->peak = peak;
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "rank %d is out of memory: it could not allocate %s for %s", ledger->rank,
                       sp_format_bytes(bytes).text, what);
    }
    buffer->bytes = (size_t)bytes;
    return SHARDPLAN_OK;
}

shardplan_status sp_buffer_reserve(sp_ledger *ledger, sp_buffer *buffer, int64_t bytes,
                                   const char *what, shardplan_error **error)
{
    if (bytes <= (int64_t)buffer->bytes)
        return SHARDPLAN_OK;
    sp_buffer_release(ledger, buffer);
    return sp_buffer_create(ledger, buffer, sp_with_headroom(ledger, bytes), what, error);
}

void sp_buffer_release(sp_ledger *ledger, sp_buffer *buffer)
{
    if (buffer->data)
        ledger->device->ops->free(ledger->device, buffer->data, buffer->bytes);
    sp_ledger_refund(ledger, (int64_t)buffer->bytes);
    *buffer = (sp_buffer){0};
}
