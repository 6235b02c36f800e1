#include "tools/bench/bench.h"

#include <stdlib.h>

static int compare_seconds(const void *a, const void *b)
{
    const double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

bench_time bench_time_of(double *seconds, size_t count)
{
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    return (bench_time){.median = 500 * (seconds[(count - 1) / 2] + seconds[count / 2]),
                        .lower_quartile = 1000 * seconds[count / 4],
                        .upper_quartile = 1000 * seconds[count - 1 - count / 4]};
}
