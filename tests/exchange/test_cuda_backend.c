/* Choosing GPUs and a transport, and both transports, on emulated GPUs. */
#include "exchange/backend.h"
#include "tests/emulator/controls.h"
#include "tests/support/ranks.h"

#include <mpi.h>

#include <stdlib.h>
#include <string.h>

enum { RANKS = 3, SPAN_WORDS = 8 };

static sp_emulator_controls *emulator;
static shardplan_error *error;

typedef struct {
    sp_backend *backend;
    const sp_device_ops *ops;
    sp_transport *transport;
    sp_queue *queue;
    float (*memory)[RANKS][SPAN_WORDS]; /* [2]: to send, and to receive */
} gpu_link;

static void connect_link(gpu_link *l, double timeout_seconds)
{
    assert_ok(shardplan_comm_set_timeout(sp_test_comm(), timeout_seconds, &error), &error);
    assert_ok(l->backend->connect(l->backend, sp_test_comm(), 1, &l->transport, &error), &error);
    assert_ok(shardplan_comm_set_timeout(sp_test_comm(), 600, &error), &error);
}

static gpu_link open_link(const char *gpus, shardplan_options options)
{
    gpu_link l = {0};
    assert_int_equal(setenv("SHARDPLAN_EMULATED_GPUS", gpus, 1), 0);
    assert_ok(sp_cuda_backend_create(sp_test_comm(), &options, &l.backend, &error), &error);
    connect_link(&l, options.timeout_seconds);
    l.ops = l.backend->device->ops;
    assert_ok(l.ops->queue_create(l.backend->device, &l.queue, &error), &error);
    l.memory = l.ops->alloc(l.backend->device, 2 * sizeof *l.memory);
    assert_ok(l.transport->ops->reserve(l.transport, sizeof *l.memory, sizeof *l.memory, &error),
              &error);
    l.ops->begin(l.queue, emulator->create_stream());
    return l;
}

static void close_link(const gpu_link *l)
{
    (void)l->ops->end(l->queue, NULL);
    l->ops->free(l->backend->device, l->memory, 2 * sizeof *l->memory);
    l->transport->ops->destroy(l->transport);
    l->ops->queue_destroy(l->queue);
    sp_backend_destroy(l->backend);
    assert_int_equal(emulator->current_gpu, -1);
}

/* Uneven, and for some pairs nothing. */
static int words_between(int from, int to)
{
    return (from + 2 * to + 1) % 4 * 2;
}

static float word_from(int from, int to, int index)
{
    return (float)(100 * from + 10 * to + index + 1);
}

static shardplan_status start_all_to_all(const gpu_link *l)
{
    const int rank = sp_test_rank();
    float host[2][RANKS][SPAN_WORDS] = {0};
    sp_span send[RANKS], receive[RANKS];
    for (int peer = 0; peer < RANKS; peer++) {
        for (int i = 0; i < SPAN_WORDS; i++)
            host[0][peer][i] = word_from(rank, peer, i);
        send[peer] = (sp_span){l->memory[0][peer], words_between(rank, peer) * sizeof(float)};
        receive[peer] = (sp_span){l->memory[1][peer], words_between(peer, rank) * sizeof(float)};
    }
    l->ops->upload(l->queue, l->memory, host, sizeof host);
    return l->transport->ops->all_to_all(l->transport, l->queue, send, receive, &error);
}

static void check_all_to_all(const gpu_link *l)
{
    const int rank = sp_test_rank();
    float got[RANKS][SPAN_WORDS];
    assert_ok(start_all_to_all(l), &error);
    l->ops->download(l->queue, got, l->memory[1], sizeof got);
    for (int peer = 0; peer < RANKS; peer++) {
        for (int i = 0; i < SPAN_WORDS; i++)
            assert_true(got[peer][i] ==
                        (i < words_between(peer, rank) ? word_from(peer, rank, i) : 0));
    }
}

static void check_all_reduce(const gpu_link *l, sp_reduce_op op, float first, float second)
{
    float values[] = {(float)sp_test_rank(), -(float)sp_test_rank() - 1}, *device = l->memory[0][0];
    l->ops->upload(l->queue, device, values, sizeof values);
    assert_ok(l->transport->ops->all_reduce(l->transport, l->queue, device, 0, op, &error), &error);
    assert_ok(l->transport->ops->all_reduce(l->transport, l->queue, device, 2, op, &error), &error);
    l->ops->download(l->queue, values, device, sizeof values);
    assert_true(values[0] == first && values[1] == second);
}

static void ranks_get_their_gpus_and_a_transport_that_works(void **state)
{
    (void)state;
    static const struct {
        const char *gpus, *staged_on_last_rank;
        int named[RANKS]; /* -1 for none */
        int gpu[RANKS];
        const char *transport, *notice;
        int slices_per_card;
        bool own_host_ids;
    } cases[] = {
        {"4", "", {-1, -1, -1}, {0, 1, 2}, "nccl", NULL, 1, false},
        {"4", "0", {3, 0, -1}, {3, 0, 2}, "nccl", NULL, 1, false},
        {"2", "", {-1, -1, -1}, {0, 1, 0}, "staged", "share a GPU", 1, false},
        {"4", "", {-1, 2, -1}, {0, 2, 2}, "staged", "share a GPU", 1, false},
        {"4", "", {-1, -1, -1}, {0, 1, 2}, "staged", "share a GPU", 2, false},
        {"1", "", {-1, -1, -1}, {0, 0, 0}, "nccl", NULL, 1, true},
        {"4", "1", {-1, -1, -1}, {0, 1, 2}, "staged", "SHARDPLAN_CUDA_STAGED", 1, false},
    };
    const int rank = sp_test_rank();
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        const int named = cases[c].named[rank];
        setenv("SHARDPLAN_CUDA_STAGED", rank == RANKS - 1 ? cases[c].staged_on_last_rank : "", 1);
        emulator->slices_per_card = cases[c].slices_per_card;
        if (cases[c].own_host_ids)
            setenv("NCCL_HOSTID", (char[]){(char)('a' + rank), 0}, 1);
        const gpu_link l = open_link(
            cases[c].gpus, (shardplan_options){.gpu = SP_MAX(named, 0), .has_gpu = named >= 0});
        unsetenv("SHARDPLAN_CUDA_STAGED");
        assert_int_equal(emulator->current_gpu, cases[c].gpu[rank]);
        assert_string_equal(l.transport->name, cases[c].transport);
        const char *notice = l.transport->notice;
        assert_true(cases[c].notice ? notice && strstr(notice, cases[c].notice) : !notice);
        const long allocations = emulator->allocations;
        check_all_to_all(&l);
        check_all_reduce(&l, SP_REDUCE_SUM, 3, -6);
        check_all_reduce(&l, SP_REDUCE_MAX, 2, -1);
        assert_int_equal(emulator->allocations, allocations);
        close_link(&l);
        unsetenv("NCCL_HOSTID");
    }
}

static void an_exchange_may_run_on_the_per_thread_stream(void **state)
{
    (void)state;
    const gpu_link l = open_link("4", (shardplan_options){0});
    assert_ok(l.ops->end(l.queue, &error), &error);
    l.ops->begin(l.queue, SP_PER_THREAD_STREAM);
    check_all_to_all(&l);
    check_all_reduce(&l, SP_REDUCE_SUM, 3, -6);
    close_link(&l);
}

/* Rank 1 joins the exchange only once it has a message that rank 0's MPI must still push out. */
static void waiting_for_the_gpu_lets_mpi_progress(void **state)
{
    (void)state;
    enum { BYTES = 16 << 20 };
    const gpu_link l = open_link("4", (shardplan_options){.timeout_seconds = 20});
    char *message = SP_TEST_NEW(char, BYTES);
    MPI_Request request = MPI_REQUEST_NULL;
    if (sp_test_rank() == 0)
        MPI_Isend(message, BYTES, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
    if (sp_test_rank() == 1)
        MPI_Recv(message, BYTES, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check_all_to_all(&l);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(message);
    close_link(&l);
}

static void one_ranks_missing_gpu_fails_all(void **state)
{
    (void)state;
    const bool last = sp_test_rank() == RANKS - 1;
    sp_backend *backend;
    shardplan_options options = {0};
    setenv("SHARDPLAN_EMULATED_GPUS", last ? "0" : "4", 1);
    assert_fails(sp_cuda_backend_create(sp_test_comm(), &options, &backend, &error), &error,
                 SHARDPLAN_DEVICE_ERROR, "no GPU is visible");
    setenv("SHARDPLAN_EMULATED_GPUS", "4", 1);
    options.gpu = last ? 4 : 0;
    assert_fails(sp_cuda_backend_create(sp_test_comm(), &options, &backend, &error), &error,
                 SHARDPLAN_INVALID, "options.gpu is 4; allowed: 0 to 3");
}

/* The time-out also bounds connecting, so it must allow for a busy machine. */
static const shardplan_options impatient = {.timeout_seconds = 2};

/* Rank 0 is silent. Rank 1 then waits for the GPU, and rank 2 goes on to its next exchange. */
static void a_silent_peer_ends_in_a_time_out(void **state)
{
    (void)state;
    const gpu_link l = open_link("4", impatient);
    const int rank = sp_test_rank();
    if (rank > 0) {
        assert_ok(start_all_to_all(&l), &error);
        float *values = l.memory[0][0];
        assert_fails(rank == 1 ? l.ops->wait(l.queue, &error)
                               : l.transport->ops->all_reduce(l.transport, l.queue, values, 1,
                                                              SP_REDUCE_SUM, &error),
                     &error, SHARDPLAN_TRANSPORT_ERROR, "timed out after 2 s");
        assert_fails(start_all_to_all(&l), &error, SHARDPLAN_TRANSPORT_ERROR, "timed out");
    }
    close_link(&l);
}

/* As in a dense mesh, where each group of ranks has a communicator. */
static void a_time_out_ends_the_work_of_every_communicator(void **state)
{
    (void)state;
    const gpu_link first = open_link("4", impatient);
    gpu_link second = first;
    connect_link(&second, impatient.timeout_seconds);
    if (sp_test_rank() > 0) {
        assert_ok(start_all_to_all(&first), &error);
        assert_fails(first.ops->wait(first.queue, &error), &error, SHARDPLAN_TRANSPORT_ERROR,
                     "timed out");
    }
    second.transport->ops->destroy(second.transport);
    close_link(&first);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_get_their_gpus_and_a_transport_that_works),
        cmocka_unit_test(one_ranks_missing_gpu_fails_all),
        cmocka_unit_test(an_exchange_may_run_on_the_per_thread_stream),
        cmocka_unit_test(waiting_for_the_gpu_lets_mpi_progress),
        cmocka_unit_test(a_silent_peer_ends_in_a_time_out),
        cmocka_unit_test(a_time_out_ends_the_work_of_every_communicator),
    };
    emulator = sp_find_emulator();
    return SP_RUN_ON_RANKS(tests, RANKS);
}
