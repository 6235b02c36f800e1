/* The GEMM, through CBLAS. OpenBLAS is not linked, since merely loading it starts threads that spin
 * for a while, which jobs without dense layers should not pay for. */
#include "kernels/cpu/dense.h"

#include "base/arithmetic.h"
#include "base/library.h"
#include "kernels/cpu/blas.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum {
    MIN_TILE_WORK = 1 << 19, /* multiplications that are worth a thread */
    MAX_TILES = 64           /* OpenBLAS has buffers for a fixed number of callers at once */
};

#define BLAS_FUNCTIONS(each)                                                                       \
    each(cblas_sgemm) each(openblas_get_num_threads) each(openblas_set_num_threads)

/* Written once. */
static struct {
    BLAS_FUNCTIONS(SP_FUNCTION_POINTER)
    char failure[256];
} blas;

static void load_blas(void)
{
    if (!SP_FIND_FUNCTIONS(dlopen(SP_CBLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL), &blas, BLAS_FUNCTIONS))
        (void)snprintf(blas.failure, sizeof blas.failure, "%s", dlerror());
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
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)queue;
    pthread_once(&once, load_blas);
    if (blas.failure[0])
        return sp_fail(error, SHARDPLAN_DEVICE_ERROR,
                       "dense layers need OpenBLAS, which did not load (%s); install it, or add "
                       "its folder to LD_LIBRARY_PATH",
                       blas.failure);
    *out = &ops;
    return SHARDPLAN_OK;
}
