#include "exchange/window.h"

#include "base/text.h"

#include <errno.h>
#include <string.h>

static const char what[] = "a step's messages";

void sp_window_init(sp_window *window, sp_arena *host, const sp_transport *transport)
{
    *window = (sp_window){0};
    if (transport && transport->shares_among) {
        const int rank = transport->shares_among->rank, count = transport->local_size;
        *window = (sp_window){transport->shares_among, rank - rank % count, count, NULL};
    }
    window->sides = SP_TAKE(host, sp_window_side, window->count);
}

static void release_own(sp_window_side *side, sp_budget *budget)
{
    sp_budget_refund(budget, (int64_t)side->own.bytes);
    sp_shared_unmap(&side->own);
}

void sp_window_release(sp_window *window, sp_budget *budget)
{
    for (int i = 0; window->sides && i < window->count; i++) {
        sp_window_side *side = &window->sides[i];
        release_own(side, budget);
        sp_shared_unmap(&side->theirs);
        sp_budget_refund(budget, side->borrowed_bytes);
        side->borrowed_bytes = 0;
    }
}

void sp_window_measure(sp_window *window)
{
    for (int i = 0; i < window->count; i++)
        window->sides[i].to = window->sides[i].from = (sp_arena){0};
}

static shardplan_status sharing_failed(const sp_window *window, uint64_t bytes,
                                       shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                   "rank %d could not map %s of shared memory: %s; with SHARDPLAN_SHARED_MEMORY=0 "
                   "it sends copies instead",
                   window->comm->rank, sp_format_bytes((int64_t)bytes).text, strerror(errno));
}

static shardplan_status grow(const sp_window *window, sp_window_side *side, sp_budget *budget,
                             shardplan_error **error)
{
    const int64_t bytes = sp_with_headroom(budget, (int64_t)side->to.used);
    const shardplan_status status = sp_budget_charge(budget, bytes, what, error);
    if (status != SHARDPLAN_OK || sp_shared_create((size_t)bytes, &side->own, &side->told))
        return status;
    sp_budget_refund(budget, bytes);
    return sharing_failed(window, (uint64_t)bytes, error);
}

static shardplan_status borrow(const sp_window *window, sp_window_side *side, sp_budget *budget,
                               shardplan_error **error)
{
    /* A neighbour that gave no address has a failure of its own to tell. */
    if (side->hears && side->heard.bytes > 0 && !sp_shared_open(side->heard, &side->theirs))
        return sharing_failed(window, side->heard.bytes, error);
    if ((int64_t)side->from.used <= side->borrowed_bytes)
        return SHARDPLAN_OK;
    const int64_t more = sp_with_headroom(budget, (int64_t)side->from.used) - side->borrowed_bytes;
    const shardplan_status status = sp_budget_charge(budget, more, what, error);
    side->borrowed_bytes += status == SHARDPLAN_OK ? more : 0;
    return status;
}

static sp_span span_if(bool wanted, void *data, size_t bytes)
{
    return (sp_span){data, wanted ? bytes : 0};
}

shardplan_status sp_window_place(sp_window *window, sp_budget *budget, shardplan_error **error)
{
    sp_window_side *const sides = window->sides, *const end = sides + window->count;
    shardplan_status status = SHARDPLAN_OK;
    for (sp_window_side *side = sides; side < end; side++) {
        if ((side->tells = side->to.used > side->own.bytes))
            release_own(side, budget);
        if ((side->hears = side->from.used > side->theirs.bytes))
            sp_shared_unmap(&side->theirs);
        if (side->tells && status == SHARDPLAN_OK)
            status = grow(window, side, budget, error);
        sp_comm_post(window->comm, window->first_rank + (int)(side - sides),
                     span_if(side->tells, &side->told, sizeof side->told),
                     span_if(side->hears, &side->heard, sizeof side->heard));
    }
    shardplan_status spoken = sp_comm_exchange(window->comm, error);
    for (sp_window_side *side = sides; side < end && spoken == SHARDPLAN_OK; side++) {
        if (status == SHARDPLAN_OK)
            status = borrow(window, side, budget, error);
        sp_comm_post(window->comm, window->first_rank + (int)(side - sides),
                     span_if(side->hears, &side->heard, 1), span_if(side->tells, &side->signal, 1));
    }
    /* Once the neighbour has opened it, the file can be closed. */
    spoken = spoken == SHARDPLAN_OK ? sp_comm_exchange(window->comm, error) : spoken;
    for (sp_window_side *side = sides; side < end; side++) {
        sp_shared_withdraw(&side->told);
        side->to = (sp_arena){.base = side->own.data};
        side->from = (sp_arena){.base = side->theirs.data};
    }
    return spoken == SHARDPLAN_OK ? status : spoken;
}

shardplan_status sp_window_hand_over(sp_window *window, const sp_span *send, const sp_span *receive,
                                     shardplan_error **error)
{
    for (int rank = window->first_rank; rank < window->first_rank + window->count; rank++) {
        sp_window_side *side = sp_window_side_of(window, rank);
        if (side)
            sp_comm_post(window->comm, rank, span_if(send[rank].bytes > 0, &side->tells, 1),
                         span_if(receive[rank].bytes > 0, &side->signal, 1));
    }
    return sp_comm_exchange(window->comm, error);
}
