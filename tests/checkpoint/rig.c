#include "tests/checkpoint/rig.h"

#include "base/random.h"
#include "base/text.h"
#include "exchange/comm.h"
#include "tests/support/folder.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int enter_shared_folder(void **state)
{
    char folder[PATH_MAX];
    return sp_enter_temporary_folder(state) || !getcwd(folder, sizeof folder) ||
           sp_comm_broadcast(sp_test_comm(), folder, sizeof folder, 0, NULL) || chdir(folder);
}

int leave_shared_folder(void **state)
{
    return sp_on_any_rank(false) || sp_leave_temporary_folder(state);
}

shardplan_runtime *create_runtime(const char *members, ...)
{
    const char *device = getenv("TEST_DEVICE");
    sp_text text = {0};
    va_list arguments;
    va_start(arguments, members);
    sp_text_printf(&text,
                   "{'version':1,'topology':{'world_size':%d,'local_size':%d,'device':'%s'},",
                   sp_test_size(), SP_MIN(sp_test_size(), 2), device ? device : "cpu");
    sp_text_vprintf(&text, members, arguments);
    sp_text_printf(&text, "}");
    va_end(arguments);
    for (char *quote = text.data; (quote = strchr(quote, '\''));)
        *quote = '"';
    shardplan_builder *builder;
    shardplan_plan *plan;
    shardplan_runtime *runtime;
    shardplan_error *error = NULL;
    const shardplan_options options = {.size = sizeof options, .threads = 1};
    assert_ok(shardplan_builder_from_json(text.data, text.length, NULL, &builder, &error), &error);
    assert_ok(shardplan_construct_plan(builder, &plan, &error), &error);
    assert_ok(shardplan_runtime_create(plan, sp_test_comm(), &options, &runtime, &error), &error);
    shardplan_plan_destroy(plan);
    shardplan_builder_destroy(builder);
    free(text.data);
    return runtime;
}

/* The marks in version1.safetensors depend on these numbers. */
enum { WEIGHTS, SUM, EXP_AVG, EXP_AVG_SQ, STEP_COUNT, PARTS };

/* The mark of one element; any storage type holds it exactly. */
static float mark_at(size_t parameter, int part, int64_t row, int64_t column)
{
    const uint64_t key = sp_random_at(parameter * PARTS + part, (uint64_t)row);
    return (float)(sp_random_at(key, (uint64_t)column) % 255 + 1);
}

/* Writes the marks, or with `check` compares with them. Array 0 is the weights; state follows. */
static void visit_array(shardplan_runtime *runtime, const sp_stored_shard *shard, int array,
                        bool check, bool zero)
{
    const sp_parameter *parameter = &runtime->parameters[shard->parameter];
    const shardplan_optimizer_type optimizer = parameter->optimizer.type;
    const int part =
        array == 0 ? WEIGHTS : (optimizer == SHARDPLAN_ADAM ? EXP_AVG : SUM) + array - 1;
    const bool per_row = array > 0 && optimizer == SHARDPLAN_ROWWISE_ADAGRAD;
    const sp_range columns = per_row ? (sp_range){0, 1} : shard->columns;
    const shardplan_dtype dtype = array == 0 ? parameter->dtype : SHARDPLAN_FP32;
    const int64_t count = shard->rows.size * columns.size;
    const size_t bytes = (size_t)(shard->rows.size * sp_row_bytes(dtype, columns.size));
    void *device = array == 0 ? shard->weights : shard->state[array - 1];
    void *host = SP_TEST_NEW(char, bytes);
    assert_int_equal(shardplan_runtime_download(runtime, host, device, bytes, NULL), SHARDPLAN_OK);
    double *values = SP_TEST_NEW(double, count);
    sp_row_formats[dtype].decode(host, (size_t)count, values);
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = shard->rows.offset + i / columns.size;
        const int64_t column = columns.offset + i % columns.size;
        const float want = zero ? 0 : mark_at(shard->parameter, part, row, column);
        if (check && values[i] != want)
            fail_msg("%s.%s, part %d: [%" PRId64 ", %" PRId64 "] is %g, want %g", parameter->owner,
                     parameter->role, part, row, column, values[i], want);
        values[i] = want;
    }
    sp_row_formats[dtype].encode(values, (size_t)count, host);
    free(values);
    assert_int_equal(shardplan_runtime_upload(runtime, device, host, bytes, NULL), SHARDPLAN_OK);
    free(host);
}

static void visit(shardplan_runtime *runtime, bool check, bool fresh)
{
    for (size_t s = 0; s < runtime->shard_count; s++) {
        const sp_stored_shard *shard = &runtime->shards[s];
        const int states = sp_state_count(runtime->parameters[shard->parameter].optimizer.type);
        for (int array = 0; array <= states; array++)
            visit_array(runtime, shard, array, check, fresh && array > 0);
    }
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        const bool trained = !fresh && runtime->parameters[p].optimizer.type;
        const int64_t steps = trained ? (int64_t)mark_at(p, STEP_COUNT, 0, 0) : 0;
        if (check)
            assert_int_equal(runtime->states[p].steps, steps);
        runtime->states[p].steps = steps;
    }
}

void mark(shardplan_runtime *runtime)
{
    visit(runtime, false, false);
}

void assert_marked(shardplan_runtime *runtime, marking want)
{
    visit(runtime, true, want == MARKED_WEIGHTS_AND_FRESH_STATE);
}

uint64_t hash_file(const char *path, bool with_header)
{
    FILE *file = fopen(path, "rb");
    uint64_t hash = 0;
    long length = 0;
    assert_non_null(file);
    assert_true(with_header ||
                (fread(&length, 8, 1, file) == 1 && fseek(file, length, SEEK_CUR) == 0));
    for (int byte; (byte = fgetc(file)) != EOF;)
        hash = sp_random_at(hash, (uint64_t)byte);
    fclose(file);
    return hash;
}
