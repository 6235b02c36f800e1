/* Saves and loads row-cut and column-cut tables, against a plain write and read of as many bytes.
 * Then saves tables in many column bands, and in twice as many.
 *
 *     mpirun -n 2 build/benchmarks/checkpoint [--size 4GiB] [--file PATH]
 */
#include "tools/job.h"

#include <shardplan/checkpoint.h>

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TABLES = 4, DIM = 128, PIECE_BYTES = 16 << 20, MOST_RATIO = 3, MOST_ADDED_MIB = 256 };
enum { BANDS = 10000, BANDED_ROWS = 16, BANDED_SAVES = 9 };

/* Of the rank with the most. */
typedef struct {
    double seconds, added_mib;
} cost;

typedef void work(tool_job *job, const char *path, bool saving);

static double status_mib(const char *key)
{
    char line[128];
    double mib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) {
        if (strncmp(line, key, strlen(key)) == 0)
            mib = strtod(line + strlen(key), NULL) / 1024;
    }
    if (status)
        fclose(status);
    return mib;
}

static void reset_peak_memory(tool_job *job)
{
    const int file = open("/proc/self/clear_refs", O_WRONLY);
    if (write(file, "5", 1) != 1)
        job_fail(job, "cannot reset the peak resident size: %s", strerror(errno));
    close(file);
}

/* So that a read comes from the disk. */
static void drop_from_cache(const char *path)
{
    const int file = open(path, O_RDONLY);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
}

/* Each rank's shards as they lie in its memory, in a part of the file of its own. */
static void move_plainly(tool_job *job, const char *path, bool saving)
{
    shardplan_memory first = {.size = sizeof first};
    shardplan_local_shard shard = {.size = sizeof shard};
    shardplan_plan_rank_memory(job->plan, 0, &first);
    const int file = open(path, O_RDWR | O_CREAT, 0600);
    bool ok = lseek(file, job->rank * first.weight_bytes, SEEK_SET) >= 0;
    for (size_t s = 0; shardplan_runtime_shard(job->runtime, s, &shard) == SHARDPLAN_OK; s++) {
        const int64_t bytes = shard.rows * shard.columns * (int64_t)sizeof(float);
        for (int64_t done = 0; ok && done < bytes; done += PIECE_BYTES) {
            char *data = (char *)shard.weights + done;
            const size_t piece = (size_t)(bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES);
            ok = (saving ? write(file, data, piece) : read(file, data, piece)) == (ssize_t)piece;
        }
    }
    if (!ok || (saving && fsync(file) != 0))
        job_fail(job, "%s: %s", path, strerror(errno));
    close(file);
}

static void move_checkpoint(tool_job *job, const char *path, bool saving)
{
    (saving ? shardplan_checkpoint_save : shardplan_checkpoint_load)(job->runtime, path, NULL,
                                                                     &job->error);
}

static cost measure(tool_job *job, work *move, const char *path, bool saving)
{
    cost most = {0}, *all = job_alloc(job, (size_t)job->size, sizeof *all);
    drop_from_cache(path);
    reset_peak_memory(job);
    if (job_agree(job)) {
        const double resident = status_mib("VmRSS:"), start = job_now();
        move(job, path, saving);
        const cost own = {job_now() - start, status_mib("VmHWM:") - resident};
        if (job_agree(job))
            shardplan_comm_all_gather(job->comm, &own, all, sizeof own, &job->error);
    }
    for (int rank = 0; all && rank < job->size; rank++) {
        most.seconds = all[rank].seconds > most.seconds ? all[rank].seconds : most.seconds;
        most.added_mib =
            all[rank].added_mib > most.added_mib ? all[rank].added_mib : most.added_mib;
    }
    if (!saving && job->rank == 0)
        unlink(path);
    free(all);
    return most;
}

/* Without `ranks`, each table has a band on every rank. */
static bool create_tables(tool_job *job, shardplan_table table, bool by_rows, const int *ranks)
{
    const shardplan_topology topology = {.size = sizeof topology, .world_size = job->size};
    const size_t bands = ranks ? (size_t)table.embedding_dim : 0;
    shardplan_builder *builder;
    table.size = sizeof table;
    if (shardplan_builder_create(&builder, &job->error) == SHARDPLAN_OK) {
        shardplan_builder_set_topology(builder, &topology);
        for (char name[] = "a"; name[0] < 'a' + TABLES; name[0]++) {
            table.name = name;
            shardplan_builder_add_table(builder, &table);
            (by_rows ? shardplan_row_wise : shardplan_column_wise)(builder, name, bands, ranks,
                                                                   NULL);
        }
        shardplan_construct_plan(builder, &job->plan, &job->error);
        shardplan_builder_destroy(builder);
    }
    return job_agree(job) && job_create_runtime(job, (shardplan_options){0});
}

static void destroy_tables(tool_job *job)
{
    shardplan_runtime_destroy(job->runtime);
    shardplan_plan_destroy(job->plan);
    job->runtime = NULL;
    job->plan = NULL;
}

/* The least time of several, with a band for each column. /dev/null keeps the disk out of it. */
static double time_bands(tool_job *job, int bands)
{
    const shardplan_table table = {.num_embeddings = BANDED_ROWS, .embedding_dim = bands};
    int *ranks = job_alloc(job, (size_t)bands, sizeof *ranks);
    double least = INFINITY;
    for (int band = 0; ranks && band < bands; band++)
        ranks[band] = band % job->size;
    const bool created = job_agree(job) && create_tables(job, table, false, ranks);
    for (int i = 0; created && i < BANDED_SAVES; i++) {
        const double seconds = measure(job, move_checkpoint, "/dev/null", true).seconds;
        least = seconds < least ? seconds : least;
    }
    destroy_tables(job);
    free(ranks);
    return least;
}

static bool compare_bands(tool_job *job)
{
    const double fewer = time_bands(job, BANDS), more = time_bands(job, 2 * BANDS);
    if (!job->error && job->rank == 0)
        printf("save in %d bands %.1f ms, in %d bands %.1f ms: %4.2fx\n", 2 * BANDS, 1e3 * more,
               BANDS, 1e3 * fewer, more / fewer);
    return job->error || more <= MOST_RATIO * fewer;
}

/* Whether both directions meet their targets. */
static bool compare(tool_job *job, const char *path, const char *cut)
{
    cost plain[2], ours[2];
    bool met = true;
    for (int loading = 0; loading < 2; loading++)
        plain[loading] = measure(job, move_plainly, path, !loading);
    for (int loading = 0; loading < 2; loading++)
        ours[loading] = measure(job, move_checkpoint, path, !loading);
    for (int loading = 0; !job->error && loading < 2; loading++) {
        const double ratio = ours[loading].seconds / plain[loading].seconds;
        met = met && ratio <= MOST_RATIO && ours[loading].added_mib < MOST_ADDED_MIB;
        if (job->rank == 0)
            printf("%s by %-7s %6.2f s, plain %6.2f s: %4.2fx; adds %.0f MiB to a rank\n",
                   loading ? "load" : "save", cut, ours[loading].seconds, plain[loading].seconds,
                   ratio, ours[loading].added_mib);
    }
    return met;
}

static void run(tool_job *job, const char *size, const char *path)
{
    int64_t bytes = 0;
    bool met = true;
    if (access(path, F_OK) == 0)
        job_fail(job, "%s exists, and would be overwritten; name another with --file", path);
    shardplan_parse_bytes(size, &bytes, &job->error);
    const shardplan_table table = {.num_embeddings = bytes / (TABLES * DIM * 4),
                                   .embedding_dim = DIM};
    for (int by_rows = 1; by_rows >= 0 && create_tables(job, table, by_rows, NULL); by_rows--) {
        met = compare(job, path, by_rows ? "rows" : "columns") && met;
        destroy_tables(job);
    }
    if (!compare_bands(job) || !met)
        job_fail(job, "missed a target: at most %dx the other time, and under %d MiB", MOST_RATIO,
                 MOST_ADDED_MIB);
}

int main(int argc, char **argv)
{
    const char *size = "4GiB", *path = "checkpoint-benchmark.safetensors";
    const tool_flag flags[] = {{"size", "BYTES", "of all tables (default 4GiB)", .text = &size},
                               {"file", "PATH", "to write, read and remove", .text = &path},
                               {0}};
    const tool_command command = {.name = "checkpoint",
                                  .usage = "[--size BYTES] [--file PATH]",
                                  .summary = "Times checkpoints against plain writes and reads.",
                                  .flags = flags};
    tool_job job;
    const int status = job_start(&job, &command, argc, argv);
    if (status == TOOL_CONTINUE)
        run(&job, size, path);
    return job_finish(&job, status);
}
