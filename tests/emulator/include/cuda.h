/* The part of the CUDA driver that the module uses, with the real names, types and numbers. */
#ifndef SP_TESTS_EMULATOR_CUDA_H
#define SP_TESTS_EMULATOR_CUDA_H

#include "base/common.h"

SP_BEGIN_C

typedef enum { CUDA_SUCCESS = 0 } CUresult;
typedef enum { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2 } CUmemorytype;
typedef enum {
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
} CUpointer_attribute;

typedef struct CUctx_st *CUcontext;
typedef unsigned long long CUdeviceptr;

/* Found by cudaGetDriverEntryPointByVersion, and never linked. */
CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr pointer);

SP_END_C
#endif
