/* What benchmarks/kit/probe.py calls of the driver and of NCCL. An allocation holds one int, and
 * each MOCK_ variable that is set changes one answer. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COMPUTE_MODE = 20, CAPABILITY_MAJOR = 75, EXCLUSIVE = 3, NO_DEVICE = 100, ID_BYTE = 0xa5 };

typedef struct {
    unsigned char bytes[128];
} nccl_id;

static int rank_count;

int cuInit(unsigned flags)
{
    return getenv("MOCK_NO_GPU") ? NO_DEVICE : (int)flags;
}

int cuDeviceGet(int *device, int ordinal)
{
    return *device = ordinal;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    *context = &rank_count;
    return device;
}

int cuCtxSetCurrent(void *context)
{
    return context != &rank_count;
}

int cuCtxSynchronize(void)
{
    return usleep(1000);
}

int cuDeviceGetName(char *name, int size, int device)
{
    strncpy(name, "Mock GPU", (size_t)size);
    return device;
}

int cuDeviceGetAttribute(int *value, int which, int device)
{
    *value = which == CAPABILITY_MAJOR ? 9 : 0;
    if (which == COMPUTE_MODE && getenv("MOCK_EXCLUSIVE"))
        *value = EXCLUSIVE;
    return device;
}

int cuDriverGetVersion(int *version)
{
    *version = 13000;
    return 0;
}

int cuMemGetInfo_v2(size_t *available, size_t *total)
{
    *available = *total = (size_t)80 << 30;
    return 0;
}

int cuMemAlloc_v2(int **memory, size_t bytes)
{
    return bytes < sizeof **memory || !(*memory = malloc(sizeof **memory));
}

int cuMemsetD32_v2(int *memory, int value, size_t count)
{
    *memory = value;
    return count == 0;
}

int cuMemcpyDtoD_v2(int *to, const int *from, size_t bytes)
{
    *to = *from;
    return bytes == 0;
}

int cuMemcpyDtoH_v2(int *to, const int *from, size_t bytes)
{
    return cuMemcpyDtoD_v2(to, from, bytes);
}

int ncclGetUniqueId(nccl_id *id)
{
    memset(id, ID_BYTE, sizeof *id);
    return 0;
}

int ncclCommInitRank(int **comm, int ranks, nccl_id id, int rank)
{
    const char *host = getenv("NCCL_HOSTID");
    rank_count = ranks;
    *comm = &rank_count;
    return getenv("MOCK_NCCL_REFUSES") || id.bytes[sizeof id - 1] != ID_BYTE || !host ||
           !strchr(host, '0' + rank);
}

int ncclAllReduce(const int *in, int *out, size_t count, int type, int op, const int *comm,
                  void *stream)
{
    *out = *in * *comm;
    return count != 1 || type != 2 || op != 0 || stream;
}

int ncclCommDestroy(const int *comm)
{
    return comm != &rank_count;
}
