#include "kernels/cuda/device.h"

#include "base/alloc.h"
#include "kernels/cuda/dense.h"

/* The version of the driver's functions that sp_gpu holds. */
enum { DRIVER_INTERFACE = 12000 };

static const char *foreign_memory(sp_device *device, const void *address, sp_known_memory *known)
{
    const sp_gpu *gpu = (sp_gpu *)device;
    unsigned type = 0, is_managed = 0;
    int owner = 0;
    CUdeviceptr start = 0;
    size_t bytes = 0;
    CUpointer_attribute asked[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&type, &is_managed, &owner, &start, &bytes};
    CUcontext before = sp_gpu_enter(gpu);
    const CUresult code =
        gpu->describe_pointer(SP_COUNT(asked), asked, answers, (uintptr_t)address);
    sp_gpu_leave(gpu, before);
    if (code != CUDA_SUCCESS)
        return "memory that the driver cannot describe";
    if (!is_managed && type != CU_MEMORYTYPE_DEVICE)
        return "host memory";
    if (!is_managed && owner != gpu->number)
        return "another GPU's memory";
    *known = (sp_known_memory){start, bytes};
    return NULL;
}

static void destroy(sp_device *device)
{
    sp_cuda_dense_close((sp_gpu *)device);
    free(device);
}

static shardplan_status no_gpu(const char *cause, cudaError_t code, shardplan_error **error)
{
    return sp_fail(error, SHARDPLAN_DEVICE_ERROR,
                   "device is cuda, but %s (CUDA error %d: %s); run where there is a usable GPU, "
                   "or pass --device cpu",
                   cause, (int)code, cudaGetErrorString(code));
}

shardplan_status sp_gpu_count(int *count, shardplan_error **error)
{
    int driver = 0;
    const cudaError_t code = cudaGetDeviceCount(count);
    if (code == cudaSuccess && *count > 0)
        return SHARDPLAN_OK;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0)
        return no_gpu("no NVIDIA driver is installed", code, error);
    if (code == cudaErrorInsufficientDriver)
        return no_gpu("the NVIDIA driver is too old for this build", code, error);
    return no_gpu("no GPU is visible", code == cudaSuccess ? cudaErrorNoDevice : code, error);
}

cudaError_t sp_find_in_driver(const char *name, void **function)
{
    const cudaError_t code =
        cudaGetDriverEntryPointByVersion(name, function, DRIVER_INTERFACE, cudaEnableDefault, NULL);
    return code == cudaSuccess && !*function ? cudaErrorInsufficientDriver : code;
}

static cudaError_t open_gpu(sp_gpu *gpu, uint64_t *bus_id)
{
    struct cudaDeviceProp properties;
    cudaError_t code = cudaGetDeviceProperties(&properties, gpu->number);
    if (code == cudaSuccess)
        code = sp_find_in_driver("cuCtxGetCurrent", (void **)&gpu->get_context);
    if (code == cudaSuccess)
        code = sp_find_in_driver("cuCtxSetCurrent", (void **)&gpu->set_context);
    if (code == cudaSuccess)
        code = sp_find_in_driver("cuPointerGetAttributes", (void **)&gpu->describe_pointer);
    if (code != cudaSuccess)
        return code;
    gpu->memory_bytes = properties.totalGlobalMem;
    *bus_id = (uint64_t)properties.pciDomainID << 16 | (uint64_t)properties.pciBusID << 8 |
              (uint64_t)properties.pciDeviceID;
    CUcontext before = NULL;
    (void)gpu->get_context(&before);
    code = cudaSetDevice(gpu->number);
    sp_gpu_leave(gpu, before);
    return code;
}

shardplan_status sp_gpu_create(int number, bool tf32, sp_device **out, uint64_t *bus_id,
                               shardplan_error **error)
{
    sp_gpu *gpu = SP_NEW(sp_gpu, 1);
    if (!gpu)
        return sp_out_of_memory(error, "a device");
    gpu->base = (sp_device){.ops = &gpu->ops, .name = "cuda", .threads = 1};
    gpu->number = number;
    gpu->tf32 = tf32;
    const cudaError_t code = open_gpu(gpu, bus_id);
    if (code != cudaSuccess) {
        free(gpu);
        return no_gpu("this rank's GPU cannot be opened", code, error);
    }
    gpu->ops = (sp_device_ops){
        .destroy = destroy, .foreign_memory = foreign_memory, .dense = sp_cuda_dense_ops};
    sp_use_cuda_queues(&gpu->ops);
    sp_use_cuda_resize(&gpu->ops);
    sp_use_cuda_dedupe(&gpu->ops);
    sp_use_cuda_map(&gpu->ops);
    sp_use_cuda_arrays(&gpu->ops);
    sp_use_cuda_check_ids(&gpu->ops);
    sp_use_cuda_bucketize(&gpu->ops);
    sp_use_cuda_pool(&gpu->ops);
    sp_use_cuda_weight_gradients(&gpu->ops);
    sp_use_cuda_merge(&gpu->ops);
    sp_use_cuda_update(&gpu->ops);
    sp_use_cuda_dense_update(&gpu->ops);
    *out = &gpu->base;
    return SHARDPLAN_OK;
}
