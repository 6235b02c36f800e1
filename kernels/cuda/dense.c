/* The GEMM, through cuBLAS. That is not linked, since loading it is slow and only dense layers need
 * it; and it is never unloaded. */
#include "kernels/cuda/dense.h"

#include "base/alloc.h"
#include "base/library.h"
#include "kernels/cuda/queue.h"

#include <cublas_v2.h>

#ifndef SP_CUBLAS_LIBRARY
#define QUOTED(text) #text
#define LIBRARY_NAME(major) "libcublas.so." QUOTED(major)
#define SP_CUBLAS_LIBRARY LIBRARY_NAME(CUBLAS_VER_MAJOR)
#endif

/* cuBLAS repeats its bits only where streams that run side by side have a workspace each. */
enum { WORKSPACE_BYTES = 4 << 20 };

#define CUBLAS_FUNCTIONS(each)                                                                     \
    each(cublasCreate_v2) each(cublasDestroy_v2) each(cublasSetMathMode) each(cublasSetStream_v2)  \
        each(cublasSetWorkspace_v2) each(cublasSgemm_v2)

struct sp_cublas {
    cublasHandle_t handle;
    CUBLAS_FUNCTIONS(SP_FUNCTION_POINTER)
};

static shardplan_status start(struct sp_cublas *blas, const sp_gpu *gpu, shardplan_error **error)
{
    void *library = dlopen(SP_CUBLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!SP_FIND_FUNCTIONS(library, blas, CUBLAS_FUNCTIONS))
        return sp_fail(error, SHARDPLAN_DEVICE_ERROR,
                       "dense layers on cuda need cuBLAS, which did not load (%s); install it, or "
                       "add its folder to LD_LIBRARY_PATH",
                       dlerror());
    CUcontext before = sp_gpu_enter(gpu);
    cublasStatus_t code = blas->cublasCreate_v2(&blas->handle);
    if (code == CUBLAS_STATUS_SUCCESS) {
        code = blas->cublasSetMathMode(blas->handle, gpu->tf32 ? CUBLAS_TF32_TENSOR_OP_MATH
                                                               : CUBLAS_DEFAULT_MATH);
        if (code != CUBLAS_STATUS_SUCCESS)
            (void)blas->cublasDestroy_v2(blas->handle);
    }
    sp_gpu_leave(gpu, before);
    if (code == CUBLAS_STATUS_ALLOC_FAILED)
        return sp_out_of_memory(error, "cuBLAS");
    if (code != CUBLAS_STATUS_SUCCESS)
        return sp_fail(error, SHARDPLAN_DEVICE_ERROR, "GPU %d: cuBLAS did not start (status %d)",
                       gpu->number, (int)code);
    return SHARDPLAN_OK;
}

static void gemm(sp_queue *queue, const sp_gemm *job)
{
    const sp_sweep fill = {.formula = SP_SAME,
                           .outer = job->rows,
                           .middle = job->columns,
                           .inner = 1,
                           .in = {{.data = job->bias, .middle = 1}},
                           .out = job->out,
                           .out_stride = job->columns};
    if (job->bias || job->inner == 0)
        sp_cuda_map(queue, &fill);
    if (job->inner == 0 || !sp_cuda_ok(queue))
        return;

    /* cuBLAS is column-major, so it gets the transposed product, b' a'. */
    const struct sp_cublas *blas = ((sp_gpu *)queue->device)->blas;
    const float alpha = 1, beta = job->bias ? 1 : 0;
    cublasStatus_t code = blas->cublasSetStream_v2(blas->handle, sp_cuda_stream(queue));
    if (code == CUBLAS_STATUS_SUCCESS) /* setting the stream forgets it */
        code = blas->cublasSetWorkspace_v2(blas->handle, ((sp_cuda_queue *)queue)->blas_workspace,
                                           WORKSPACE_BYTES);
    if (code == CUBLAS_STATUS_SUCCESS)
        code = blas->cublasSgemm_v2(
            blas->handle, job->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
            job->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, job->columns, job->rows, job->inner,
            &alpha, job->b, job->transpose_b ? job->inner : job->columns, job->a,
            job->transpose_a ? job->rows : job->inner, &beta, job->out, job->columns);
    sp_cuda_queued(queue, cudaSuccess, "a GEMM");
    if (code != CUBLAS_STATUS_SUCCESS)
        sp_cuda_fail(queue, SHARDPLAN_DEVICE_ERROR, "a GEMM failed (cuBLAS status %d)", (int)code);
}

shardplan_status sp_cuda_dense_ops(sp_queue *queue, const struct sp_dense_ops **out,
                                   shardplan_error **error)
{
    static const sp_dense_ops ops = {.gemm = gemm, .map = sp_cuda_map, .fold = sp_cuda_fold};
    sp_gpu *gpu = (sp_gpu *)queue->device;
    void **workspace = &((sp_cuda_queue *)queue)->blas_workspace;
    if (!*workspace && !(*workspace = gpu->ops.alloc(queue->device, WORKSPACE_BYTES)))
        return sp_out_of_memory(error, "cuBLAS");
    if (!gpu->blas) {
        struct sp_cublas *blas = SP_NEW(struct sp_cublas, 1);
        const shardplan_status status =
            blas ? start(blas, gpu, error) : sp_out_of_memory(error, "cuBLAS");
        if (status != SHARDPLAN_OK) {
            free(blas);
            return status;
        }
        gpu->blas = blas;
    }
    *out = &ops;
    return SHARDPLAN_OK;
}

void sp_cuda_dense_close(sp_gpu *gpu)
{
    if (!gpu->blas)
        return;
    CUcontext before = sp_gpu_enter(gpu);
    (void)gpu->blas->cublasDestroy_v2(gpu->blas->handle);
    sp_gpu_leave(gpu, before);
    free(gpu->blas);
}
