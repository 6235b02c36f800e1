/* The little of OpenBLAS that is used, so that building needs none. */
#ifndef SP_KERNELS_CPU_BLAS_H
#define SP_KERNELS_CPU_BLAS_H

#include "base/common.h"

enum { CblasRowMajor = 101, CblasColMajor = 102, CblasNoTrans = 111, CblasTrans = 112 };

SP_BEGIN_C
void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc);
int openblas_get_num_threads(void);
void openblas_set_num_threads(int threads);
void *blas_memory_alloc(int unused);
void blas_memory_free(void *buffer);
SP_END_C

#endif
