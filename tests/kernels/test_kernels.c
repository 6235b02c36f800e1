/* Every kernel of each CPU variant against the reference; with TEST_DEVICE=cuda, those of CUDA. */
#include "exchange/backend.h"
#include "kernels/cpu/cpu.h"
#include "tests/kernels/rig.h"

#include <stdlib.h>

static rig_devices devices;

static void play(void **state)
{
    if (!devices.first)
        skip();
    rig_play(&devices, *(rig_scenario **)*state);
}

#define SCENARIO(name)                                                                             \
    {                                                                                              \
#name, play, NULL, NULL, &(rig_scenario *)                                                 \
        {                                                                                          \
            play_##name                                                                            \
        }                                                                                          \
    }

static int run_scenarios(const char *kernels)
{
    const struct CMUnitTest tests[] = {
        SCENARIO(fill),         SCENARIO(copy),
        SCENARIO(reduce),       SCENARIO(route),
        SCENARIO(bad_input),    SCENARIO(pool),
        SCENARIO(long_bags),    SCENARIO(combine),
        SCENARIO(spread),       SCENARIO(weight_gradients),
        SCENARIO(update),       SCENARIO(hot_rows),
        SCENARIO(accumulate),   SCENARIO(measure),
        SCENARIO(renorm),       SCENARIO(two_passes),
        SCENARIO(update_dense),
    };
    print_message("The %s kernels:\n", kernels);
    cmocka_set_test_filter(getenv("TEST_FILTER"));
    return cmocka_run_group_tests_name(kernels, tests, NULL, NULL);
}

static shardplan_status explain(shardplan_status status, shardplan_error **error)
{
    if (status != SHARDPLAN_OK)
        print_error("%s\n", shardplan_error_message(*error));
    shardplan_error_destroy(*error);
    return status;
}

static shardplan_status create_cpu(const char *kernels, int threads, sp_device **out)
{
    shardplan_error *error = NULL;
    *out = NULL;
    return explain(sp_cpu_device_create(kernels, threads, out, &error), &error);
}

/* The test asks the processor itself, so that no refusal of the library's turns into a skip. */
#ifdef __x86_64__
#define HAS(instructions) __builtin_cpu_supports(instructions)
#else
#define HAS(instructions) false
#endif

static int test_cpu(const char *kernels, bool has_instructions)
{
    devices.first = NULL;
    if (!has_instructions)
        return run_scenarios(kernels);
    if (create_cpu(kernels, 1, &devices.first) != SHARDPLAN_OK ||
        create_cpu(kernels, 3, &devices.second) != SHARDPLAN_OK)
        return 1;
    const int failed = run_scenarios(kernels);
    devices.first->ops->destroy(devices.first);
    devices.second->ops->destroy(devices.second);
    return failed;
}

static int test_cuda(void)
{
    const shardplan_options options = {.size = sizeof options, .timeout_seconds = 60};
    shardplan_error *error = NULL;
    sp_backend *backend;
    if (explain(sp_cuda_backend_create(NULL, &options, &backend, &error), &error) != SHARDPLAN_OK)
        return 1;
    devices.first = devices.second = backend->device;
    const int failed = run_scenarios("cuda");
    sp_backend_destroy(backend);
    return failed;
}

int main(void)
{
    if (create_cpu("reference", 1, &devices.reference) != SHARDPLAN_OK)
        return EXIT_FAILURE;
    const int failed = sp_testing_cuda()
                           ? test_cuda()
                           : test_cpu("portable", true) + test_cpu("avx2", HAS("avx2")) +
                                 test_cpu("avx512", HAS("avx512bw"));
    devices.reference->ops->destroy(devices.reference);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
