/* Where each visit sorts, within the queue's workspace. */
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
    sp_sorted_visit sorted; /* its arrays lie in the region */
    sp_region region;
    /* One thread sorts and visits it in one go, while the sorted ids are in its cache. Other visits
     * are sorted first, and shared out. */
    bool is_solo;
} sp_visit_place;

typedef struct {
    sp_visit_place *places;
    sp_region *warm;    /* [threads]: the largest region that each has finished with */
    float *thread_rows; /* [threads][thread_floats], for rows too wide for the stack */
    size_t thread_floats;
} sp_visit_memory;

size_t sp_visit_workspace(const sp_device *device, const sp_visit *jobs, size_t count,
                          const sp_lookup *lookups);
/* For a second pass, it only finds what the first left. */
sp_visit_memory sp_place_visits(const sp_queue *queue, const sp_visit *jobs, size_t count,
                                const sp_lookup *lookups, bool second_pass);
/* Arrays for a solo visit: in the thread's warm region if that is large enough, which halves the
 * time of the sort. */
sp_sorted_visit sp_warm_arrays(const sp_visit *job, const sp_lookup *lookups, sp_region own,
                               sp_region *warm);

#endif
