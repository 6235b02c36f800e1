/* What the library holds on a rank, against memory_per_rank. */
#ifndef SP_KERNELS_BUDGET_H
#define SP_KERNELS_BUDGET_H

#include "kernels/device.h"

typedef struct {
    sp_device *device;
    int rank;
    int64_t held, peak;
    int64_t limit; /* SP_TOO_LARGE for none */
} sp_budget;

/* Counts memory that is allocated elsewhere. `what` names it in the message. */
shardplan_status sp_budget_charge(sp_budget *budget, int64_t bytes, const char *what,
                                  shardplan_error **error);
void sp_budget_refund(sp_budget *budget, int64_t bytes);

/* What to allocate for a buffer that needs `bytes` now, and may need a little more next time. */
int64_t sp_with_headroom(const sp_budget *budget, int64_t bytes);

/* Device memory. Start from {0}. */
typedef struct {
    void *data;
    size_t bytes;
} sp_buffer;

/* Allocates exactly `bytes` into an empty buffer. */
shardplan_status sp_buffer_create(sp_budget *budget, sp_buffer *buffer, int64_t bytes,
                                  const char *what, shardplan_error **error);
/* Makes it hold at least `bytes`. Growing loses its content, and failing leaves it empty. */
shardplan_status sp_buffer_reserve(sp_budget *budget, sp_buffer *buffer, int64_t bytes,
                                   const char *what, shardplan_error **error);
void sp_buffer_release(sp_budget *budget, sp_buffer *buffer);

#endif
