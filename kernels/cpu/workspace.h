/* Where each row update sorts, within the queue's workspace. */
#ifndef SP_KERNELS_CPU_WORKSPACE_H
#define SP_KERNELS_CPU_WORKSPACE_H

#include "kernels/cpu/sort.h"

/* Sums on their way to the rows lie on a thread's stack, unless one row is wider than this. */
enum { SP_STACK_FLOATS = 8192 };

typedef struct {
    char *start;
    size_t bytes;
} sp_region;

typedef struct {
    sp_sorted_ids sorted; /* its arrays lie in the region */
    sp_region region;
    /* One thread sorts and updates it in one go, while the sorted ids are in its cache. Other jobs
     * are sorted first, and shared out. */
    bool is_solo;
} sp_update_place;

typedef struct {
    sp_update_place *places;
    sp_region *warm;    /* [threads]: the largest region that each has finished with */
    float *thread_rows; /* [threads][thread_floats], for rows too wide for the stack */
    size_t thread_floats;
} sp_update_memory;

size_t sp_update_workspace(const sp_device *device, const sp_row_update *jobs, size_t count,
                           const sp_lookup *lookups);
/* For a second pass, it only finds what the first left. */
sp_update_memory sp_place_updates(const sp_queue *queue, const sp_row_update *jobs, size_t count,
                                  const sp_lookup *lookups, bool second_pass);
/* Arrays for a solo job: in the thread's warm region if that is large enough, which halves the
 * time of the sort. */
sp_sorted_ids sp_warm_arrays(const sp_row_update *job, const sp_lookup *lookups, sp_region own,
                             sp_region *warm);

#endif
