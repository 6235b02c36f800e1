/* The machine's GPUs, as many as SHARDPLAN_EMULATED_GPUS says, and the current one. */
#include "tests/emulator/emulator.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

sp_emulator_controls sp_emulator = {
    0, 0, 0, 0, 0, 0, 0, 0, 0, -1, 1, emulator::create_stream, emulator::capture, emulator::replay};

void emulator::refuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA emulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

int emulator::current_gpu()
{
    if (sp_emulator.current_gpu < 0)
        refuse("a call while no GPU is current");
    return sp_emulator.current_gpu;
}

int emulator::bus_of(int gpu)
{
    return gpu / sp_emulator.slices_per_card;
}

static int gpu_count()
{
    const char *count = getenv("SHARDPLAN_EMULATED_GPUS");
    if (!count)
        emulator::refuse("this module is for tests; use it through tests/with-cuda-emulator");
    return static_cast<int>(strtol(count, nullptr, 10));
}

static int checked_gpu(int device)
{
    if (device < 0 || device >= gpu_count())
        emulator::refuse("there is no GPU %d", device);
    return device;
}

/* A context is its GPU's number plus 1, so that NULL is none. */
static int get_context(void **context)
{
    *context = reinterpret_cast<void *>(intptr_t{sp_emulator.current_gpu + 1});
    return 0;
}

static int set_context(void *context)
{
    sp_emulator.current_gpu = static_cast<int>(reinterpret_cast<intptr_t>(context)) - 1;
    return 0;
}

const char *cudaGetErrorString(cudaError_t)
{
    return "an emulated failure";
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = 13000;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned,
                                             unsigned long long, void *)
{
    *function = nullptr;
    const auto offer = [=](const char *name, auto found) {
        if (strcmp(symbol, name) == 0)
            *function = reinterpret_cast<void *>(found);
    };
    offer("cuCtxGetCurrent", get_context);
    offer("cuCtxSetCurrent", set_context);
    offer("cuPointerGetAttributes", emulator::describe_pointer);
    offer("cuMemGetAllocationGranularity", cuMemGetAllocationGranularity);
    offer("cuMemAddressReserve", cuMemAddressReserve);
    offer("cuMemAddressFree", cuMemAddressFree);
    offer("cuMemCreate", cuMemCreate);
    offer("cuMemRelease", cuMemRelease);
    offer("cuMemMap", cuMemMap);
    offer("cuMemUnmap", cuMemUnmap);
    offer("cuMemSetAccess", cuMemSetAccess);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = gpu_count();
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device)
{
    *properties = {size_t{1} << 30, emulator::bus_of(checked_gpu(device)), 0, 0};
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    sp_emulator.current_gpu = checked_gpu(device);
    return cudaSuccess;
}
