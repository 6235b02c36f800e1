/* Sorting pairs in a queue's workspace: 16 bytes each, and a little scratch. */
#ifndef SP_KERNELS_CUDA_SORTER_H
#define SP_KERNELS_CUDA_SORTER_H

#include "kernels/cuda/cub.h"
#include "kernels/device.h"

SP_BEGIN_C

typedef struct {
    uint64_t pairs;
    size_t own_bytes;   /* that the caller keeps throughout */
    size_t spare_bytes; /* that it needs only after the sort */
} sp_sort_size;

/* The pairs start on side 0, and end on either. The scratch lies between the two, so it joins the
 * other side as spare room. */
typedef struct {
    sp_pairs sides[2];
    int sorted;      /* the side */
    void *spares[2]; /* by that side */
    void *own, *scratch;
    size_t scratch_bytes;
} sp_sorter;

size_t sp_sorter_bytes(const sp_device *device, sp_sort_size size);
/* Lays one out, the same way each time. False if the queue has failed. */
bool sp_sorter_open(sp_queue *queue, sp_sort_size size, sp_sorter *out);
/* Sorts `count` pairs from `first` on, whose keys are all below `key_limit`. Several such runs go
 * from the first to the last. */
void sp_sorter_sort(sp_queue *queue, sp_sorter *sorter, uint32_t first, uint32_t count,
                    uint64_t key_limit);
/* As sp_cub_running_sum(), on at most as many values as there are pairs. */
void sp_sorter_running_sum(sp_queue *queue, const sp_sorter *sorter, uint32_t *values,
                           uint32_t count);

SP_END_C
#endif
