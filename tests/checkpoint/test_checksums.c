#include "checkpoint/checksum.h"
#include "checkpoint/piece_sums.h"
#include "tests/checkpoint/rig.h"

#include <stdio.h>

static shardplan_error *error;

static const char *const shardings[] = {"'data_parallel'", "'row_wise'", "'column_wise'",
                                        "{'type':'grid','host_indexes':[0,0]}"};

/* Rows of more than a piece and of more than a block, a row of one number, and a scalar. */
static shardplan_runtime *create_model(const char *sharding)
{
    return create_runtime("'optimizer':{'type':'rowwise_adagrad'},'tables':["
                          "{'name':'wide','num_embeddings':3,'embedding_dim':70001,'sharding':%s},"
                          "{'name':'long','num_embeddings':20001,'embedding_dim':7,'dtype':'fp16',"
                          "'sharding':%s}]",
                          sharding, sharding);
}

static void every_plan_saves_the_checksums_that_the_manual_gives(void **state)
{
    /* From the Python in docs/files.md. */
    static const struct {
        const char *key, *checksum;
    } cases[] = {
        {"shardplan.checksum.wide.weight", "05f8dacb657cb403"},
        {"shardplan.checksum.long.weight", "713c9cf70e658c4a"},
        {"shardplan.checksum.long.optimizer.sum", "914f150a3cd34385"},
        {"shardplan.checksum.long.optimizer.step", "d5c28ac21e914a37"},
    };
    (void)state;
    for (size_t s = 0; s < SP_COUNT(shardings); s++) {
        shardplan_runtime *runtime = create_model(shardings[s]);
        shardplan_tensors *file;
        mark(runtime);
        assert_ok(shardplan_checkpoint_save(runtime, "saved", NULL, &error), &error);
        assert_ok(shardplan_tensors_open("saved", &file, &error), &error);
        for (size_t c = 0; c < SP_COUNT(cases); c++)
            assert_string_equal(shardplan_tensors_metadata(file, cases[c].key), cases[c].checksum);
        shardplan_tensors_close(file);
        shardplan_runtime_destroy(runtime);
    }
}

/* Flips a bit in a tensor's last number. Collective. */
static void flip_bit(const sp_tensor_entry *tensor)
{
    sp_on_any_rank(false);
    if (sp_test_rank() == 0) {
        const long place =
            tensor->file->data_start + tensor->end - (long)sp_tensor_type_of(tensor->type)->bytes;
        FILE *file = fopen("saved", "r+b");
        assert_true(file && fseek(file, place, SEEK_SET) == 0);
        const int byte = fgetc(file);
        assert_true(fseek(file, place, SEEK_SET) == 0 && fputc(byte ^ 1, file) != EOF);
        assert_int_equal(fclose(file), 0);
    }
    sp_on_any_rank(false);
}

static void a_flipped_bit_in_any_tensor_is_found_under_every_plan(void **state)
{
    const shardplan_checkpoint_options unverified = {.size = sizeof unverified, .no_verify = true};
    (void)state;
    for (size_t s = 0; s < SP_COUNT(shardings); s++) {
        shardplan_runtime *runtime = create_model(shardings[s]);
        shardplan_tensors *file;
        mark(runtime);
        assert_ok(shardplan_checkpoint_save(runtime, "saved", NULL, &error), &error);
        assert_ok(shardplan_tensors_open("saved", &file, &error), &error);
        for (const sp_tensor_entry *tensor = file->tensors; tensor < file->tensors + file->count;
             tensor++) {
            char says[100];
            snprintf(says, sizeof says, "\"%s\" does not match its checksum", tensor->name);
            flip_bit(tensor);
            assert_fails(shardplan_checkpoint_load(runtime, "saved", NULL, &error), &error,
                         SHARDPLAN_IO_ERROR, says);
            assert_ok(shardplan_checkpoint_load(runtime, "saved", &unverified, &error), &error);
            flip_bit(tensor);
        }
        assert_ok(shardplan_checkpoint_load(runtime, "saved", NULL, &error), &error);
        assert_marked(runtime, MARKED);
        shardplan_tensors_close(file);
        shardplan_runtime_destroy(runtime);
    }
}

static void a_file_is_verified_also_while_it_is_converted(void **state)
{
#define TABLE "'tables':[{'name':'t','num_embeddings':3,'embedding_dim':70001,'dtype':'%s'}]"
    shardplan_runtime *from = create_runtime(TABLE, "fp32"), *to = create_runtime(TABLE, "bf16");
    shardplan_tensors *file;
    (void)state;
    mark(from);
    assert_ok(shardplan_checkpoint_save(from, "saved", NULL, &error), &error);
    assert_ok(shardplan_checkpoint_load(to, "saved", NULL, &error), &error);
    assert_marked(to, MARKED);
    assert_ok(shardplan_tensors_open("saved", &file, &error), &error);
    flip_bit(file->tensors);
    assert_fails(shardplan_checkpoint_load(to, "saved", NULL, &error), &error, SHARDPLAN_IO_ERROR,
                 "checksum");
    shardplan_tensors_close(file);
    shardplan_runtime_destroy(from);
    shardplan_runtime_destroy(to);
}

static void the_sum_depends_on_the_rows_order_but_not_on_the_processor(void **state)
{
    char bytes[2000];
    (void)state;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (char)(i % 251);
    for (int64_t row = 1; row <= 1000; row++) {
        const sp_blocks both = {.bytes = 2 * row, .row_bytes = row};
        const sp_blocks first = {.bytes = row, .row_bytes = row};
        const sp_blocks second = {.offset = row, .bytes = row, .row_bytes = row};
        const uint64_t sum = sp_sum_pieces_portable(bytes, 2 * (size_t)row, (size_t)row, 0);
        assert_true(sp_block_sum(&both, bytes) == sum);
        assert_true(row % 251 == 0 ||
                    sp_block_sum(&first, bytes + row) + sp_block_sum(&second, bytes) != sum);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_IN_SHARED_FOLDER(every_plan_saves_the_checksums_that_the_manual_gives),
        TEST_IN_SHARED_FOLDER(a_flipped_bit_in_any_tensor_is_found_under_every_plan),
        TEST_IN_SHARED_FOLDER(a_file_is_verified_also_while_it_is_converted),
        cmocka_unit_test(the_sum_depends_on_the_rows_order_but_not_on_the_processor),
    };
    return SP_RUN_ON_RANKS(tests, 1, 4);
}
