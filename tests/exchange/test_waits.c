/* Nothing hangs: calls that differ, objects that are gone and ranks that are silent end in errors.
 * Each test has a communicator of its own, as some break it. */
#include "tests/step/trial.h"

#include <shardplan/checkpoint.h>
#include <shardplan/mpi.h>
#include <shardplan/writer.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static shardplan_error *error;

typedef struct {
    shardplan_comm *comm;
    shardplan_runtime *runtimes[2];
    shardplan_step *steps[2];
    shardplan_writer *writers[2];
    char path[SHARDPLAN_PATH_BYTES]; /* of the weights */
    shardplan_weights *weights;
    shardplan_input empty[MOST_FEATURES];
    shardplan_matrix none[MOST_FEATURES];
    shardplan_inputs inputs;
    shardplan_matrices matrices;
} job;

static shardplan_status start_writer(job *j, shardplan_writer **writer)
{
    return shardplan_writer_create(j->comm, "/dev/null", NULL, writer, &error);
}

static void start(job *j, bool shares_memory)
{
    design d = design_varied();
    for (size_t t = 0; t < d.table_count; t++)
        d.tables[t].max_norm = d.tables[t].norm_type = 0;
    shardplan_plan *plan = design_plan(&d, sp_test_size());
    const size_t count = design_feature_count(&d);
    *j = (job){.inputs = {sizeof j->inputs, 0, j->empty, count, sizeof *j->empty, 0},
               .matrices = {sizeof j->matrices, j->none, count, sizeof *j->none}};
    assert_int_equal(setenv("SHARDPLAN_SHARED_MEMORY", shares_memory ? "1" : "0", 1), 0);
    assert_ok(shardplan_comm_world(&j->comm, &error), &error);
    for (int i = 0; i < 2; i++) {
        assert_ok(shardplan_runtime_create(plan, j->comm, NULL, &j->runtimes[i], &error), &error);
        assert_ok(shardplan_step_create(j->runtimes[i], &j->steps[i], &error), &error);
        assert_ok(start_writer(j, &j->writers[i]), &error);
    }
    shardplan_plan_destroy(plan);
}

/* In an order that each rank picks for itself. */
static void end(job *j, int order)
{
    for (int i = 0; i < 7; i++) {
        const int which = (order + i * (order % 6 + 1)) % 7;
        if (which > 4)
            shardplan_writer_destroy(j->writers[which - 5]);
        else if (which == 4)
            shardplan_comm_destroy(j->comm);
        else if (which < 2)
            shardplan_runtime_destroy(j->runtimes[which]);
        else
            shardplan_step_destroy(j->steps[which - 2]);
    }
}

static shardplan_status route(job *j, int step)
{
    return shardplan_route(j->steps[step], &j->inputs, &training_call, &error);
}

static const char *const calls[] = {"shardplan_route",
                                    "shardplan_forward",
                                    "shardplan_backward",
                                    "shardplan_step_create",
                                    "shardplan_comm_agree",
                                    "shardplan_comm_all_gather",
                                    "shardplan_checkpoint_save",
                                    "shardplan_checkpoint_check_save",
                                    "shardplan_checkpoint_load",
                                    "shardplan_checkpoint_load_weights",
                                    "shardplan_comm_compare_file",
                                    "shardplan_writer_create",
                                    "shardplan_writer_commit"};

static shardplan_status make_call(job *j, size_t call)
{
    shardplan_step *step;
    shardplan_writer *writer;
    char all[MOST_RANKS];
    switch (call) {
    case 0:
        return route(j, 0);
    case 1:
        return shardplan_forward(j->steps[0], &j->matrices, NULL, &error);
    case 2:
        return shardplan_backward(j->steps[0], &j->matrices, NULL, &error);
    case 3:
        return shardplan_step_create(j->runtimes[1], &step, &error);
    case 4:
        return shardplan_comm_agree(j->comm, SHARDPLAN_OK, NULL, &error);
    case 5:
        return shardplan_comm_all_gather(j->comm, "", all, 1, &error);
    case 6:
        return shardplan_checkpoint_save(j->runtimes[0], "unused", NULL, &error);
    case 7:
        return shardplan_checkpoint_check_save(j->runtimes[0], "unused", NULL, &error);
    case 8:
        return shardplan_checkpoint_load(j->runtimes[0], j->path, NULL, &error);
    case 9:
        return shardplan_checkpoint_load_weights(j->runtimes[0], j->weights, NULL, &error);
    case 10:
        return shardplan_comm_compare_file(j->comm, shardplan_weights_file(j->weights, 0), &error);
    case 11:
        return start_writer(j, &writer);
    default:
        return shardplan_writer_commit(j->writers[0], &error);
    }
}

static void any_two_calls_that_differ_are_named(void **state)
{
    (void)state;
    for (int shares_memory = 0; shares_memory < 2; shares_memory++) {
        job j;
        const char *path = j.path;
        start(&j, shares_memory);
        (void)snprintf(j.path, sizeof j.path, "%s/tests/checkpoint/version1.safetensors",
                       getenv("SOURCE_DIR"));
        assert_ok(shardplan_weights_open(&path, 1, &j.weights, &error), &error);
        for (size_t pair = 0; pair < SP_COUNT(calls) * SP_COUNT(calls); pair++) {
            const size_t first = pair / SP_COUNT(calls), other = pair % SP_COUNT(calls);
            if (first == other)
                continue;
            assert_ok(route(&j, 0), &error);
            if (first == 2 || other == 2)
                assert_ok(make_call(&j, 1), &error);
            const shardplan_status status = make_call(&j, sp_test_rank() ? other : first);
            assert_non_null(strstr(shardplan_error_message(error), calls[first]));
            assert_refused(status, &error, SHARDPLAN_INVALID, calls[other]);
            shardplan_writer_destroy(j.writers[0]); /* as it commits only once */
            assert_ok(start_writer(&j, &j.writers[0]), &error);
        }
        shardplan_weights_close(j.weights);
        assert_refused(shardplan_writer_commit(j.writers[sp_test_rank() == 1], &error), &error,
                       SHARDPLAN_INVALID, "another");
        assert_refused(route(&j, sp_test_rank() == 1), &error, SHARDPLAN_INVALID, "another");
        assert_ok(route(&j, 1), &error);
        end(&j, 0);
    }
}

static void objects_go_in_any_order(void **state)
{
    (void)state;
    for (int order = 0; order < 20; order += 3) {
        job j;
        start(&j, true);
        assert_ok(route(&j, 0), &error);
        end(&j, order + sp_test_rank());
    }
}

static void objects_outlive_their_communicator_but_a_step_not_its_runtime(void **state)
{
    (void)state;
    job j;
    start(&j, true);
    shardplan_comm_destroy(j.comm);
    shardplan_runtime_destroy(j.runtimes[1]);
    j.comm = NULL;
    j.runtimes[1] = NULL;
    assert_ok(route(&j, 0), &error);
    assert_ok(shardplan_writer_commit(j.writers[0], &error), &error);
    assert_fails(route(&j, 1), &error, SHARDPLAN_INVALID, "destroyed");
    end(&j, 0);
}

static void a_wait_on_what_another_has_destroyed_ends(void **state)
{
    (void)state;
    enum { STEP, RUNTIME, WRITER };
    for (int gone = STEP; gone <= WRITER; gone++) {
        job j;
        start(&j, true);
        if (sp_test_rank() > 0) {
            assert_fails(gone == WRITER ? shardplan_writer_commit(j.writers[0], &error)
                                        : route(&j, 0),
                         &error, SHARDPLAN_TRANSPORT_ERROR, "has destroyed");
        } else if (gone == WRITER) {
            shardplan_writer_destroy(j.writers[0]);
            j.writers[0] = NULL;
        } else if (gone == RUNTIME) {
            shardplan_runtime_destroy(j.runtimes[0]);
            j.runtimes[0] = NULL;
        } else {
            shardplan_step_destroy(j.steps[0]);
            j.steps[0] = NULL;
        }
        (void)sp_on_any_rank(false);
        end(&j, 0);
    }
}

static void a_silent_rank_ends_in_a_time_out(void **state)
{
    (void)state;
    for (int shares_memory = 0; shares_memory < 2; shares_memory++) {
        job j;
        start(&j, shares_memory);
        assert_ok(shardplan_comm_set_timeout(j.comm, 0.05, &error), &error);
        if (sp_test_rank() > 0) {
            assert_fails(make_call(&j, 4), &error, SHARDPLAN_TRANSPORT_ERROR, "timed out");
            assert_fails(route(&j, 0), &error, SHARDPLAN_TRANSPORT_ERROR, "timed out");
        }
        (void)sp_on_any_rank(false);
        end(&j, 0);
    }
}

static void *agree_often(void *comm)
{
    for (int i = 0; i < 200; i++)
        assert_int_equal(shardplan_comm_agree(comm, SHARDPLAN_OK, NULL, NULL), SHARDPLAN_OK);
    return NULL;
}

static void two_threads_use_mpi_at_once(void **state)
{
    (void)state;
    job jobs[2];
    pthread_t thread;
    start(&jobs[0], false);
    start(&jobs[1], false);
    assert_int_equal(pthread_create(&thread, NULL, agree_often, jobs[1].comm), 0);
    agree_often(jobs[0].comm);
    pthread_join(thread, NULL);
    end(&jobs[0], 0);
    end(&jobs[1], 0);
}

static void *join_from_this_thread(void *status)
{
    shardplan_comm *comm;
    *(shardplan_status *)status = shardplan_comm_from_mpi(MPI_COMM_WORLD, &comm, &error);
    shardplan_comm_destroy(comm);
    return NULL;
}

static void the_callers_thread_level_is_kept(void **state)
{
    (void)state;
    int level;
    shardplan_status status;
    pthread_t thread;
    MPI_Query_thread(&level);
    assert_int_equal(pthread_create(&thread, NULL, join_from_this_thread, &status), 0);
    pthread_join(thread, NULL);
    if (level < MPI_THREAD_SERIALIZED)
        assert_fails(status, &error, SHARDPLAN_INVALID, "MPI_THREAD_SERIALIZED");
    else
        assert_ok(status, &error);
}

static shardplan_comm *second_world;

static void a_second_handle_joins_the_world(void **state)
{
    (void)state;
    assert_ok(shardplan_comm_world(&second_world, &error), &error);
}

/* In a run of its own, once the handle that started MPI has gone with the run before. */
static void the_second_handle_outlives_the_first(void **state)
{
    (void)state;
    assert_ok(shardplan_comm_agree(second_world, SHARDPLAN_OK, NULL, &error), &error);
    shardplan_comm_destroy(second_world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_two_calls_that_differ_are_named),
        cmocka_unit_test(objects_go_in_any_order),
        cmocka_unit_test(objects_outlive_their_communicator_but_a_step_not_its_runtime),
        cmocka_unit_test(a_wait_on_what_another_has_destroyed_ends),
        cmocka_unit_test(a_silent_rank_ends_in_a_time_out),
        cmocka_unit_test(two_threads_use_mpi_at_once),
        cmocka_unit_test(a_second_handle_joins_the_world),
    };
    const struct CMUnitTest later[] = {
        cmocka_unit_test(the_callers_thread_level_is_kept),
        cmocka_unit_test(the_second_handle_outlives_the_first),
    };
    const char *ranks = getenv("OMPI_COMM_WORLD_SIZE");
    if (!ranks)
        return SP_RUN_ON_RANKS(tests, 2, 3);
    if (strcmp(ranks, "3") != 0)
        return sp_run_on_ranks(tests, SP_COUNT(tests), NULL) ||
               sp_run_on_ranks(later, SP_COUNT(later), NULL);
    /* On three ranks the program starts MPI itself, for one thread. */
    MPI_Init(NULL, NULL);
    const int failed = sp_run_on_ranks(later, 1, NULL);
    MPI_Finalize();
    return failed;
}
