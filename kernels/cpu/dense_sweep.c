/* Maps and folds. A sweep is cut into short runs along which every operand is contiguous, so each
 * formula is one plain loop. */
#include "base/arithmetic.h"
#include "kernels/cpu/dense.h"

#include <math.h>
#include <string.h>

/* GCC also builds the loops for AVX2, and glibc has a vector expf. The choice between the two
 * builds would run before ThreadSanitizer has started. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define PER_ISA __attribute__((target_clones("avx2", "default"), flatten))
__attribute__((simd("notinbranch"))) float expf(float x);
#else
#define PER_ISA
#endif

enum { RUN = 512, SHORT_ROW = 64, LANES = 8, MIN_PARALLEL_POINTS = 1 << 15 };

/* Points from (outer, middle, inner) on, along the last dimension that is longer than 1. Short rows
 * come several at a time, as each run has a fixed cost. */
typedef struct {
    int64_t outer, middle, inner;
    int length, rows; /* length is that of each */
} run;

static const float *run_of(const sp_sweep *job, const sp_operand *operand, run at, float *spread)
{
    static const float zeros[RUN];
    if (!operand->data)
        return zeros;
    const float *start = operand->data + at.outer * operand->outer + at.middle * operand->middle +
                         at.inner * operand->inner;
    const bool varies = job->inner == 1 ? operand->middle : operand->inner;
    if (varies && (at.rows == 1 || operand->outer == at.length))
        return start;
    for (float *to = spread; to < spread + (size_t)at.rows * (size_t)at.length; to += at.length) {
        const float value = *start;
        if (varies)
            memcpy(to, start, (size_t)at.length * sizeof *to);
        for (int i = 0; !varies && i < at.length; i += LANES) {
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++)
                to[i + lane] = value;
        }
        start += operand->outer;
    }
    return spread;
}

#define FORMULA_LOOP(name, expression)                                                             \
    case name:                                                                                     \
        _Pragma("omp simd") for (int i = 0; i < count; i++)                                        \
        {                                                                                          \
            __attribute__((unused)) const float a = in[0][i], b = in[1][i], c = in[2][i],          \
                                                d = in[3][i], e = in[4][i];                        \
            out[i] = (expression);                                                                 \
        }                                                                                          \
        break;

static void evaluate(const sp_sweep *job, run at, float *restrict out)
{
    float spread[SP_MAX_OPERANDS][RUN + LANES];
    const float *in[SP_MAX_OPERANDS];
    for (int operand = 0; operand < SP_MAX_OPERANDS; operand++)
        in[operand] = run_of(job, &job->in[operand], at, spread[operand]);
    const float k = job->constant;
    const int count = at.rows * at.length;
    switch (job->formula) { /* NOLINTNEXTLINE(bugprone-branch-clone): it skips omp loops */
        SP_FORMULAS(FORMULA_LOOP)
    }
}

PER_ISA static void map_run(const sp_sweep *job, run at)
{
    evaluate(job, at, job->out + at.outer * job->out_stride + at.middle * job->inner + at.inner);
}

static int run_length(int64_t size, int64_t start)
{
    return (int)SP_MIN(size - start, (int64_t)RUN);
}

static int64_t rows_per_run(const sp_sweep *job)
{
    return job->inner == 1 && job->middle > 0 && job->middle <= SHORT_ROW ? RUN / job->middle : 1;
}

static bool is_parallel(const sp_sweep *job)
{
    return job->outer * job->middle * job->inner >= MIN_PARALLEL_POINTS;
}

void sp_cpu_map(sp_queue *queue, const sp_sweep *job)
{
    const int64_t middle_step = job->inner == 1 ? RUN : 1;
    const int64_t rows = job->out_stride == job->middle ? rows_per_run(job) : 1;
#pragma omp parallel for collapse(3) num_threads(queue->device->threads) if (is_parallel(job))
    for (int64_t o = 0; o < job->outer; o += rows) {
        for (int64_t m = 0; m < job->middle; m += middle_step) {
            for (int64_t i = 0; i < job->inner; i += RUN) {
                const int length =
                    job->inner == 1 ? run_length(job->middle, m) : run_length(job->inner, i);
                map_run(job, (run){o, m, i, length, (int)SP_MIN(rows, job->outer - o)});
            }
        }
    }
}

static double fold_start(const sp_sweep *job)
{
    return job->is_max ? -INFINITY : 0;
}

static float fold_end(const sp_sweep *job, double total)
{
    return (float)(job->is_max ? total : total * job->constant);
}

static double fold_terms(const sp_sweep *job, double total, const float *terms, int length)
{
    float largest = (float)total, sum = 0;
    if (job->is_max) {
#pragma omp simd reduction(max : largest)
        for (int i = 0; i < length; i++)
            largest = terms[i] > largest ? terms[i] : largest;
        return largest;
    }
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < length; i++)
        sum += terms[i];
    return total + sum;
}

/* The middle is contiguous: one result from many runs, or several from one. */
PER_ISA static void fold_rows(const sp_sweep *job, int64_t outer, int rows)
{
    float terms[RUN];
    double totals[RUN];
    for (int row = 0; row < rows; row++)
        totals[row] = fold_start(job);
    for (int64_t m = 0; m < job->middle; m += RUN) {
        const int length = run_length(job->middle, m);
        evaluate(job, (run){outer, m, 0, length, rows}, terms);
        for (int row = 0; row < rows; row++)
            totals[row] = fold_terms(job, totals[row], terms + (ptrdiff_t)row * length, length);
    }
    for (int row = 0; row < rows; row++)
        job->out[(outer + row) * job->out_stride] = fold_end(job, totals[row]);
}

/* The inner dimension is contiguous: a run of results at once. */
PER_ISA static void fold_columns(const sp_sweep *job, run at)
{
    float terms[RUN];
    double totals[RUN];
    for (int i = 0; i < at.length; i++)
        totals[i] = fold_start(job);
    for (; at.middle < job->middle; at.middle++) {
        evaluate(job, at, terms);
#pragma omp simd
        for (int i = 0; i < at.length; i++) {
            const double larger = terms[i] > totals[i] ? terms[i] : totals[i];
            totals[i] = job->is_max ? larger : totals[i] + terms[i];
        }
    }
    for (int i = 0; i < at.length; i++)
        job->out[at.outer * job->out_stride + at.inner + i] = fold_end(job, totals[i]);
}

void sp_cpu_fold(sp_queue *queue, const sp_sweep *job)
{
    const int threads = queue->device->threads;
    /* Narrower runs give every thread some columns; no sum depends on their width. */
    const int64_t share = sp_divide_up(job->inner, job->outer < threads ? threads : 1);
    const int64_t step = SP_MIN(SP_MAX(share, 16), (int64_t)RUN), rows = rows_per_run(job);
#pragma omp parallel for collapse(2) num_threads(threads) if (is_parallel(job))
    for (int64_t o = 0; o < job->outer; o += rows) {
        for (int64_t i = 0; i < job->inner; i += step) {
            if (job->inner == 1)
                fold_rows(job, o, (int)SP_MIN(rows, job->outer - o));
            else
                fold_columns(job, (run){o, 0, i, (int)SP_MIN(step, job->inner - i), 1});
        }
    }
}
