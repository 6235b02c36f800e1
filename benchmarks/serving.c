/* Times a served model of a plan's tables: opening, a request of one bag on every table, two
 * threads against one, and the slowest requests while files of changes are applied. It also times
 * saving those, and what tracking them adds to a step. FOLDER needs room for the checkpoint.
 *
 *     build/benchmarks/serving benchmarks/plans/narrow.json FOLDER
 */
#include "tools/bench/batch.h"

#include <shardplan/checkpoint.h>
#include <shardplan/serve.h>

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FILES = 24, ROUNDS = 7, REQUESTS = 100000, TRACKED_ROUNDS = 60, TURN_STEPS = 3 };

typedef struct {
    char text[SHARDPLAN_PATH_BYTES];
} path;

/* File 0 is the whole checkpoint. */
static path file_of(const tool_job *job, int number)
{
    path out;
    (void)snprintf(out.text, sizeof out.text, "%s/served-%d.safetensors",
                   job->arguments.operands[1], number);
    return out;
}

static double train(bench_batch *batch, shardplan_step *step)
{
    const shardplan_call call = {.size = sizeof call, .training = true};
    shardplan_error **error = &batch->job->error;
    bench_batch_load(batch, batch->number + 1);
    const double start = job_now();
    if (!*error && !shardplan_route(step, &batch->inputs, &call, error) &&
        !shardplan_forward(step, &batch->outputs, &call, error))
        shardplan_backward(step, &batch->gradients, &call, error);
    return job_now() - start;
}

static void save(tool_job *job, int number, const char *what)
{
    const shardplan_checkpoint_options options = {.size = sizeof options,
                                                  .changes_only = number > 0};
    const double start = job_now();
    struct stat file;
    if (!job->error &&
        !shardplan_checkpoint_save(job->runtime, file_of(job, number).text, &options,
                                   &job->error) &&
        what && stat(file_of(job, number).text, &file) == 0)
        printf("saving %-24s %9.1f ms %9.1f MiB\n", what, 1e3 * (job_now() - start),
               (double)file.st_size / (1 << 20));
}

/* Two runtimes take turns, of which only one has a base. Then they swap, as one's memory may
 * be the quicker. */
static void time_tracking(bench_batch *batch, shardplan_step *step)
{
    tool_job *job = batch->job;
    shardplan_runtime *runtimes[2] = {job->runtime};
    shardplan_step *steps[2] = {step};
    const shardplan_options options = {.size = sizeof options, .threads = 1};
    double product = 1, ratios[TRACKED_ROUNDS];
    if (!shardplan_runtime_create(job->plan, NULL, &options, &runtimes[1], &job->error))
        shardplan_step_create(runtimes[1], &steps[1], &job->error);
    for (int tracked = 0; tracked < 2 && !job->error; tracked++) {
        shardplan_checkpoint_load(runtimes[tracked], file_of(job, 0).text, NULL, &job->error);
        for (size_t t = 0; t < shardplan_plan_table_count(job->plan); t++)
            shardplan_runtime_set_step_count(runtimes[!tracked], t, 0, &job->error);
        for (int round = 0; round < TRACKED_ROUNDS; round++) {
            double seconds[2];
            for (int turn = 0; turn < 2; turn++) {
                const int who = (turn + round) % 2;
                for (int i = 0; i < TURN_STEPS; i++) /* the first ones warm the cache */
                    seconds[who] = train(batch, steps[who]);
            }
            ratios[round] = seconds[tracked] / seconds[!tracked];
        }
        product *= bench_time_of(ratios, TRACKED_ROUNDS).median / 1e3;
    }
    printf("a step with tracking            %9.3f times one without (at most 1.03)\n",
           sqrt(product));
    shardplan_step_destroy(steps[1]);
    shardplan_runtime_destroy(runtimes[1]);
}

static void write_files(tool_job *job)
{
    bench_batch batch = {.job = job, .settings = &(bench_settings){.train = true}};
    shardplan_step *step = NULL;
    if (bench_batch_create(&batch) && !shardplan_step_create(job->runtime, &step, &job->error)) {
        save(job, 0, "all");
        for (int number = 1; number <= FILES; number++) {
            for (int i = 0; i < (number == 2 ? 4 : 1); i++)
                train(&batch, step);
            save(job, number,
                 number == 2   ? "the changes of 4 steps"
                 : number == 3 ? "the changes of 1 step"
                               : NULL);
        }
        time_tracking(&batch, step);
    }
    shardplan_step_destroy(step);
    bench_batch_destroy(&batch);
}

typedef struct {
    const shardplan_model *model;
    uint64_t seed;
    const atomic_bool *goes_on; /* NULL: it makes all its requests */
    double *seconds;            /* [REQUESTS], the last ones */
    size_t count;
    shardplan_error *error;
} client;

static void *make_requests(void *context)
{
    client c = *(client *)context; /* a copy, as clients would share a cache line */
    const shardplan_plan *plan = shardplan_model_plan(c.model);
    const size_t count = shardplan_plan_feature_count(plan);
    if (count == 0)
        return NULL;
    shardplan_input features[count];
    shardplan_matrix matrices[count];
    int64_t ids[count], rows[count], width = 1;
    shardplan_table table = {.size = sizeof table};
    for (size_t f = 0; f < count; f++) {
        shardplan_feature feature = {.size = sizeof feature};
        shardplan_plan_feature(plan, f, &feature);
        shardplan_plan_table(plan, feature.table, &table);
        rows[f] = table.num_embeddings;
        width = table.embedding_dim > width ? table.embedding_dim : width;
    }
    float output[count][width];
    for (size_t f = 0; f < count; f++) {
        features[f] = (shardplan_input){.ids = &ids[f], .id_count = 1};
        matrices[f] = (shardplan_matrix){.data = output[f]};
    }
    const shardplan_inputs inputs = {sizeof inputs, 1, features, count, sizeof *features, 0};
    const shardplan_matrices outputs = {sizeof outputs, matrices, count, sizeof *matrices};
    for (c.count = 0; !c.error && (c.goes_on ? *c.goes_on : c.count < REQUESTS); c.count++) {
        for (size_t f = 0; f < count; f++)
            ids[f] = shardplan_slot((int64_t)c.seed++, rows[f]);
        const double start = job_now();
        shardplan_model_lookup(c.model, NULL, &inputs, &outputs, &c.error);
        c.seconds[c.count % REQUESTS] = job_now() - start;
    }
    *(client *)context = c;
    return NULL;
}

static double percentile_99(client *c)
{
    const size_t count = c->count < REQUESTS ? c->count : REQUESTS;
    (void)bench_time_of(c->seconds, count); /* sorts them */
    return 1e6 * c->seconds[count * 99 / 100];
}

static double seconds_for(client *clients, int count)
{
    pthread_t other;
    const double start = job_now();
    if (count == 2)
        pthread_create(&other, NULL, make_requests, &clients[1]);
    make_requests(&clients[0]);
    if (count == 2)
        pthread_join(other, NULL);
    return job_now() - start;
}

/* Two threads on a model each share nothing, and so show what the machine allows. */
static void time_threads(client clients[2], const shardplan_model *twin)
{
    double medians[ROUNDS], gains[2][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const double alone = seconds_for(clients, 1);
        medians[round] = bench_time_of(clients[0].seconds, REQUESTS).median;
        for (int apart = 0; apart < 2; apart++) {
            clients[1].model = apart ? twin : clients[0].model;
            gains[apart][round] = 2 * alone / seconds_for(clients, 2);
        }
    }
    printf("a request of one bag            %9.2f us\n", bench_time_of(medians, ROUNDS).median);
    printf("two threads serve               %9.2f times what one does (at least 1.8); on two "
           "models %.2f\n",
           bench_time_of(gains[0], ROUNDS).median / 1e3,
           bench_time_of(gains[1], ROUNDS).median / 1e3);
}

/* Of one client's requests while the file is applied; for NULL, during so many seconds. */
static double tail_beside(tool_job *job, shardplan_model *model, client c, const char *file,
                          double *seconds)
{
    atomic_bool goes_on = true;
    pthread_t other;
    c.goes_on = &goes_on;
    const double start = job_now();
    c.seed = (uint64_t)(start * 1e9);
    pthread_create(&other, NULL, make_requests, &c);
    if (file)
        shardplan_model_apply(model, file, &job->error);
    else
        usleep((useconds_t)(*seconds * 1e6));
    *seconds = job_now() - start;
    goes_on = false;
    pthread_join(other, NULL);
    if (c.error)
        job_fail(job, "%s", shardplan_error_message(c.error));
    shardplan_error_destroy(c.error);
    return percentile_99(&c);
}

/* After each file, a model that takes none is timed for as long. */
static void time_applying(tool_job *job, shardplan_model *model, client clients[2])
{
    double seconds[FILES], tails[2][FILES], ratios[FILES];
    for (int i = 0; i < FILES; i++) {
        tails[0][i] = tail_beside(job, model, clients[0], file_of(job, i + 1).text, &seconds[i]);
        tails[1][i] = tail_beside(job, model, clients[1], NULL, &(double){seconds[i]});
        ratios[i] = tails[0][i] / tails[1][i];
    }
    printf("applying a file                 %9.1f ms\n", bench_time_of(seconds, FILES).median);
    printf("99th percentile meanwhile       %9.2f us, against %.2f: %.2f times (at most 2)\n",
           bench_time_of(tails[0], FILES).median / 1e3, bench_time_of(tails[1], FILES).median / 1e3,
           bench_time_of(ratios, FILES).median / 1e3);
}

static void time_serving(tool_job *job)
{
    shardplan_model *model, *twin;
    const double start = job_now();
    if (job->error || shardplan_model_open(file_of(job, 0).text, NULL, &model, &job->error))
        return;
    printf("opening                         %9.2f ms (at most 50)\n", 1e3 * (job_now() - start));
    shardplan_model_open(file_of(job, 0).text, NULL, &twin, &job->error);
    client clients[2];
    for (int i = 0; i < 2; i++)
        clients[i] = (client){i ? twin : model, (uint64_t)i << 40,
                              .seconds = job_alloc(job, REQUESTS, sizeof(double))};
    for (int i = 0; i < 8 && !job->error; i++) /* until the file's pages are in the page table */
        make_requests(&clients[i % 2]);
    if (!job->error) {
        time_threads(clients, twin);
        time_applying(job, model, clients);
    }
    for (int i = 0; i < 2; i++) {
        if (clients[i].error)
            job_fail(job, "%s", shardplan_error_message(clients[i].error));
        shardplan_error_destroy(clients[i].error);
        free(clients[i].seconds);
    }
    shardplan_model_close(model);
    shardplan_model_close(twin);
}

int main(int argc, char **argv)
{
    const tool_command command = {.name = "serving",
                                  .usage = "PLAN FOLDER",
                                  .summary = "Times a served model, and the saving of changes.",
                                  .flags = (const tool_flag[]){{0}},
                                  .min_operands = 2,
                                  .max_operands = 2};
    tool_job job;
    const int status = job_start(&job, &command, argc, argv);
    if (status == TOOL_CONTINUE && job_load_plan(&job) &&
        job_create_runtime(&job, (shardplan_options){.threads = 1})) {
        write_files(&job);
        time_serving(&job);
        for (int number = 0; number <= FILES; number++)
            (void)unlink(file_of(&job, number).text);
    }
    return job_finish(&job, status);
}
