/* The scalar reference: each kernel in its plainest form, sharing no code with the tuned ones. */
#ifndef SP_KERNELS_REFERENCE_REFERENCE_H
#define SP_KERNELS_REFERENCE_REFERENCE_H

#include "kernels/device.h"

/* Sets fill, copy, reduce, and check_ids through update_dense. They run at once, on host memory. */
void sp_use_reference_kernels(sp_device_ops *ops);

#endif
