#ifndef SP_KERNELS_CPU_DENSE_H
#define SP_KERNELS_CPU_DENSE_H

#include "kernels/dense.h"

/* Loads OpenBLAS on its first call. */
shardplan_status sp_cpu_dense_ops(sp_queue *queue, const struct sp_dense_ops **out,
                                  shardplan_error **error);

void sp_cpu_map(sp_queue *queue, const sp_sweep *job);
void sp_cpu_fold(sp_queue *queue, const sp_sweep *job);

#endif
