#include "kernels/cuda/sorter.h"

#include "base/arithmetic.h"
#include "kernels/cuda/queue.h"

#include <inttypes.h>

static size_t side_bytes(sp_sort_size size)
{
    return 2 * sp_round_up(size.pairs, 4) * sizeof(uint32_t);
}

static size_t bytes_with(sp_sort_size size, size_t scratch_bytes)
{
    const size_t spare = SP_MAX(side_bytes(size) + scratch_bytes, size.spare_bytes);
    return sp_round_up(size.own_bytes, 16) + side_bytes(size) + sp_round_up(spare, 16);
}

size_t sp_sorter_bytes(const sp_device *device, sp_sort_size size)
{
    if (size.pairs == 0)
        return 0;
    /* CUB asks the current GPU how to tile. If that fails here, it fails in the sort too. */
    const int items = (int)SP_MIN(size.pairs, SP_MAX_IDS);
    size_t sort_bytes = 0, sum_bytes = 0;
    int side;
    CUcontext before = sp_gpu_enter((const sp_gpu *)device);
    (void)sp_cub_sort(NULL, &sort_bytes, (sp_pairs[2]){{0}}, &side, items, 32, NULL);
    (void)sp_cub_running_sum(NULL, &sum_bytes, NULL, items, NULL);
    sp_gpu_leave((const sp_gpu *)device, before);
    return bytes_with(size, SP_MAX(sort_bytes, sum_bytes));
}

static sp_pairs side_at(char *start, sp_sort_size size)
{
    return (sp_pairs){(uint32_t *)start, (uint32_t *)(start + side_bytes(size) / 2)};
}

bool sp_sorter_open(sp_queue *queue, sp_sort_size size, sp_sorter *out)
{
    *out = (sp_sorter){0};
    if (size.pairs > SP_MAX_IDS)
        sp_cuda_fail(queue, SHARDPLAN_DEVICE_ERROR,
                     "a stage has %" PRIu64 " ids to sort; allowed: up to %d; use a smaller batch",
                     size.pairs, SP_MAX_IDS);
    char *own = size.pairs > 0 ? sp_cuda_workspace(queue, bytes_with(size, 0)) : NULL;
    if (own) {
        char *first = own + sp_round_up(size.own_bytes, 16), *scratch = first + side_bytes(size);
        char *second = own + queue->workspace_bytes / 16 * 16 - side_bytes(size);
        *out = (sp_sorter){.sides = {side_at(first, size), side_at(second, size)},
                           .spares = {scratch, first},
                           .own = own,
                           .scratch = scratch,
                           .scratch_bytes = (size_t)(second - scratch)};
    }
    return sp_cuda_ok(queue);
}

static sp_pairs pairs_from(sp_pairs pairs, uint32_t first)
{
    return (sp_pairs){pairs.keys + first, pairs.values + first};
}

void sp_sorter_sort(sp_queue *queue, sp_sorter *sorter, uint32_t first, uint32_t count,
                    uint64_t key_limit)
{
    if (count == 0 || !sp_cuda_ok(queue))
        return;
    int bits = 1, side = 0;
    while (key_limit > UINT64_C(1) << bits)
        bits++;
    size_t bytes = sorter->scratch_bytes;
    const sp_pairs sides[] = {pairs_from(sorter->sides[0], first),
                              pairs_from(sorter->sides[1], first)};
    sp_cuda_queued(
        queue,
        sp_cub_sort(sorter->scratch, &bytes, sides, &side, (int)count, bits, sp_cuda_stream(queue)),
        "sorting ids");
    if (first == 0)
        sorter->sorted = side;
    if (side == sorter->sorted)
        return;
    sp_cuda_transfer(queue, sides[!side].keys, sides[side].keys, count * sizeof(uint32_t));
    sp_cuda_transfer(queue, sides[!side].values, sides[side].values, count * sizeof(uint32_t));
}

void sp_sorter_running_sum(sp_queue *queue, const sp_sorter *sorter, uint32_t *values,
                           uint32_t count)
{
    if (count == 0 || !sp_cuda_ok(queue))
        return;
    size_t bytes = sorter->scratch_bytes;
    sp_cuda_queued(
        queue,
        sp_cub_running_sum(sorter->scratch, &bytes, values, (int)count, sp_cuda_stream(queue)),
        "counting bags");
}
