/* A stand-in for cuBLAS, over CBLAS. It refuses what cuBLAS refuses, and in TF32 mode it really
 * drops the factors' low bits. It also refuses a use whose bits cuBLAS does not promise to repeat.
 */
#include "base/half.h"
#include "kernels/cpu/blas.h"
#include "tests/emulator/emulator.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <map>
#include <vector>

struct cublasContext {
    int gpu;
    decltype(cblas_sgemm) *sgemm;
    cudaStream_t stream = nullptr;
    cublasMath_t mode = CUBLAS_DEFAULT_MATH;
    void *workspace = nullptr;
};

namespace
{

struct Matrix {
    const float *data;
    int rows, columns, stride; /* column-major, as it is stored */

    bool is_valid() const
    {
        return rows >= 0 && columns >= 0 && stride >= SP_MAX(rows, 1);
    }

    size_t extent() const
    {
        return rows && columns ? size_t(columns - 1) * stride + rows : 0;
    }

    std::vector<float> read(cublasMath_t mode) const
    {
        std::vector<float> values(data, data + extent());
        for (float &value : values)
            value = mode == CUBLAS_DEFAULT_MATH ? value
                                                : sp_bits_float(sp_float_bits(value) & ~0x1fffU);
        return values;
    }
};

/* By their workspace, or by the handle whose pool they share. */
std::map<const void *, long> queued_gemms, started_gemms;

cublasContext &on_its_gpu(cublasHandle_t handle)
{
    if (handle->gpu != emulator::current_gpu())
        emulator::refuse("a cuBLAS handle is used on another GPU than its own");
    return *handle;
}

} // namespace

const char *sp_emulator_path(void)
{
    Dl_info info;
    return dladdr(&sp_emulator, &info) ? info.dli_fname : "";
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    /* Not linked, so that tests of tables do not start its threads. */
    void *library = dlopen(SP_CBLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        emulator::refuse("%s", dlerror());
    *handle =
        new cublasContext{emulator::current_gpu(),
                          reinterpret_cast<decltype(cblas_sgemm) *>(dlsym(library, "cblas_sgemm"))};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    delete &on_its_gpu(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    on_its_gpu(handle).mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream)
{
    on_its_gpu(handle).stream = stream;
    handle->workspace = nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes)
{
    emulator::require_device_memory(workspace, bytes);
    on_its_gpu(handle).workspace = workspace;
    return reinterpret_cast<uintptr_t>(workspace) % 256 == 0 ? CUBLAS_STATUS_SUCCESS
                                                             : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, int m, int n, int k, const float *alpha,
                              const float *a, int lda, const float *b, int ldb, const float *beta,
                              float *c, int ldc)
{
    const Matrix left = transa ? Matrix{a, k, m, lda} : Matrix{a, m, k, lda};
    const Matrix right = transb ? Matrix{b, n, k, ldb} : Matrix{b, k, n, ldb};
    for (const Matrix &matrix : {left, right, Matrix{c, m, n, ldc}}) {
        if (!matrix.is_valid())
            return CUBLAS_STATUS_INVALID_VALUE;
        if (matrix.extent() > 0)
            emulator::require_device_memory(matrix.data, matrix.extent() * sizeof(float));
    }
    const cublasContext context = on_its_gpu(handle);
    const void *workspace = context.workspace ? context.workspace : handle;
    const long number = queued_gemms[workspace]++;
    emulator::enqueue_kernel(context.stream, [=, scale = *alpha, kept = *beta] {
        if (started_gemms[workspace]++ != number)
            emulator::refuse("GEMMs on streams that run side by side share a workspace");
        context.sgemm(CblasColMajor, transa ? CblasTrans : CblasNoTrans,
                      transb ? CblasTrans : CblasNoTrans, m, n, k, scale,
                      left.read(context.mode).data(), lda, right.read(context.mode).data(), ldb,
                      kept, c, ldc);
    });
    return CUBLAS_STATUS_SUCCESS;
}
