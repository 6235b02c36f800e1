#include "kernels/cpu/kernels.h"

#include "kernels/cpu/isa.h"

void SP_ISA(sp_use_kernels)(sp_device_ops *ops)
{
    SP_ISA(sp_use_array_kernels)(ops);
    SP_ISA(sp_use_check_kernel)(ops);
    SP_ISA(sp_use_bucketize_kernel)(ops);
    SP_ISA(sp_use_pool_kernels)(ops);
    SP_ISA(sp_use_merge_kernels)(ops);
    SP_ISA(sp_use_update_kernels)(ops);
}
