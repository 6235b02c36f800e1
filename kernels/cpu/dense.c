/* The GEMM, through CBLAS. OpenBLAS is not linked, since merely loading it starts threads that spin
 * for a while, which jobs without dense layers should not pay for. */
#include "kernels/cpu/dense.h"

#include "base/arithmetic.h"
#include "base/library.h"
#include "base/text.h"
#include "kernels/cpu/blas.h"

#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MIN_TILE_WORK = 1 << 19, /* multiplications that are worth a thread */
    MAX_TILES = 64           /* OpenBLAS has buffers for a fixed number of callers at once */
};

#define BLAS_FUNCTIONS(each)                                                                       \
    each(cblas_sgemm) each(openblas_get_num_threads) each(openblas_set_num_threads)                \
        each(blas_memory_alloc) each(blas_memory_free)

/* OpenBLAS is the process's, and so is this. */
static struct {
    BLAS_FUNCTIONS(SP_FUNCTION_POINTER)
    int buffers; /* that it holds for us; 0 until it is loaded */
} blas;

/* OpenBLAS maps a buffer for each caller and each thread of its own, and tries for ever if it
 * cannot. So the room is tried first, and our buffers are taken at once. */
static shardplan_status load_blas(int callers, shardplan_error **error)
{
    const char *asked = getenv("OPENBLAS_NUM_THREADS");
    asked = asked ? asked : getenv("OMP_NUM_THREADS");
    const long wanted = asked ? strtol(asked, NULL, 10) : 0, cores = omp_get_num_procs();
    const long own_threads = blas.buffers ? 0 : (wanted > 0 ? SP_MIN(wanted, cores) : cores) - 1;
    const size_t bytes = ((size_t)(own_threads + callers - blas.buffers) * 144 + 64) << 20;
    void *room = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return sp_fail(error, SHARDPLAN_OUT_OF_MEMORY,
                       "dense layers need %s of address space for OpenBLAS, and it is not there; "
                       "raise the limit on memory (ulimit -v, -d), or set a lower OMP_NUM_THREADS",
                       sp_format_bytes((int64_t)bytes).text);
    munmap(room, bytes);
    if (!blas.buffers &&
        !SP_FIND_FUNCTIONS(dlopen(SP_CBLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL), &blas, BLAS_FUNCTIONS))
        return sp_fail(error, SHARDPLAN_DEVICE_ERROR,
                       "dense layers need OpenBLAS, which did not load (%s); install it, or add "
                       "its folder to LD_LIBRARY_PATH",
                       dlerror());
    void *buffers[MAX_TILES];
    for (int i = 0; i < callers; i++)
        buffers[i] = blas.blas_memory_alloc(0);
    if (own_threads > 0) /* lets its threads take buffers of their own, and not these */
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    for (int i = 0; i < callers; i++)
        blas.blas_memory_free(buffers[i]);
    blas.buffers = callers;
    return SHARDPLAN_OK;
}

static void multiply_tile(const sp_gemm *job, sp_range rows, sp_range columns)
{
    if (rows.size == 0 || columns.size == 0)
        return;
    float *out = job->out + rows.offset * job->columns + columns.offset;
    for (int64_t row = 0; (job->bias || job->inner == 0) && row < rows.size; row++) {
        const size_t bytes = (size_t)columns.size * sizeof *out;
        if (job->bias)
            memcpy(out + row * job->columns, job->bias + columns.offset, bytes);
        else
            memset(out + row * job->columns, 0, bytes);
    }
    if (job->inner == 0)
        return;
    blas.cblas_sgemm(
        CblasRowMajor, job->transpose_a ? CblasTrans : CblasNoTrans,
        job->transpose_b ? CblasTrans : CblasNoTrans, (int)rows.size, (int)columns.size, job->inner,
        1, job->a + rows.offset * (job->transpose_a ? 1 : job->inner),
        job->transpose_a ? job->rows : job->inner,
        job->b + columns.offset * (job->transpose_b ? job->inner : 1),
        job->transpose_b ? job->inner : job->columns, job->bias ? 1 : 0, out, job->columns);
}

/* The squarest tiles repack the least of the factors. */
static int choose_row_bands(const sp_gemm *job, int tiles)
{
    int best = 1;
    int64_t least = INT64_MAX;
    for (int bands = 1; bands <= tiles; bands++) {
        const int64_t edge = job->rows / bands + (int64_t)job->columns * bands / tiles;
        if (tiles % bands == 0 && edge <= least) {
            best = bands;
            least = edge;
        }
    }
    return best;
}

/* A tile for each of our own threads: OpenBLAS's would fight them for the cores. */
static void gemm(sp_queue *queue, const sp_gemm *job)
{
    const int64_t work = sp_multiply((int64_t)job->rows * job->columns, job->inner);
    const int threads = SP_MIN(queue->device->threads, MAX_TILES);
    const int tiles = (int)SP_MIN(threads, work / MIN_TILE_WORK + 1);
    const int bands = choose_row_bands(job, tiles);
    const int callers_threads = blas.openblas_get_num_threads();
    blas.openblas_set_num_threads(1);
#pragma omp parallel for num_threads(threads) if (tiles > 1)
    for (int tile = 0; tile < tiles; tile++)
        multiply_tile(job, sp_chunk(job->rows, bands, tile % bands),
                      sp_chunk(job->columns, tiles / bands, tile / bands));
    blas.openblas_set_num_threads(callers_threads);
}

shardplan_status sp_cpu_dense_ops(sp_queue *queue, const struct sp_dense_ops **out,
                                  shardplan_error **error)
{
    static const sp_dense_ops ops = {.gemm = gemm, .map = sp_cpu_map, .fold = sp_cpu_fold};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const int callers = SP_MIN(queue->device->threads, MAX_TILES);
    pthread_mutex_lock(&lock);
    const shardplan_status status =
        callers > blas.buffers ? load_blas(callers, error) : SHARDPLAN_OK;
    pthread_mutex_unlock(&lock);
    *out = &ops;
    return status;
}
