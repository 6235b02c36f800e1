/* What a step exchanges, over four ranks on two hosts, against the least possible. */
#include "exchange/comm.h"
#include "tests/step/trial.h"

#include <inttypes.h>

enum {
    BAGS = 1000,
    DIM = 32,
    ID = 4,
    ROW = DIM * 4,
    LONG_BAG = 40,
    LONG_LIST = (LONG_BAG + 1) * ID
};

typedef struct {
    const char *name;
    shardplan_sharding sharding;
    int64_t length;
    int64_t sent, off_host; /* by all ranks, per bag of one rank's batch */
    shardplan_pooling pooling;
    shardplan_dtype stored, callers;
    enum { LOOKUP, TRAINED, FROZEN, SKEWED } kind;
} traffic_case;

static const traffic_case cases[] = {
    {"replicated: nothing moves", SHARDPLAN_DATA_PARALLEL, 1, .sent = 0},
    {"one owner: three ranks ask", SHARDPLAN_TABLE_WISE, 1, .sent = 3 * (ID + ROW), 2 * (ID + ROW)},
    {"one id goes to its band alone", SHARDPLAN_ROW_WISE, 1, .sent = 3 * (ID + ROW),
     2 * (ID + ROW)},
    {"every band of columns gets the id", SHARDPLAN_COLUMN_WISE, 1, .sent = 12 * ID + 3 * ROW,
     8 * ID + 2 * ROW},
    {"long bags cross between hosts once", SHARDPLAN_TABLE_ROW_WISE, LONG_BAG,
     .sent = 6 * (LONG_LIST + ROW), 4 * LONG_LIST + 2 * ROW},
    {"single rows travel as stored", SHARDPLAN_ROW_WISE, 2, .sent = 6 * (ID + ROW / 2),
     4 * (ID + ROW / 2), SHARDPLAN_POOL_NONE, SHARDPLAN_FP16},
    {"whole means travel as the caller has them, both ways", SHARDPLAN_TABLE_WISE, 2,
     .sent = 3 * (4 * ID + ROW), 2 * (4 * ID + ROW), SHARDPLAN_POOL_MEAN, .callers = SHARDPLAN_BF16,
     TRAINED},
    {"parts of a sum are not rounded, but their gradient is narrow", SHARDPLAN_TABLE_ROW_WISE,
     LONG_BAG, .sent = 6 * (LONG_LIST + ROW * 3 / 2), 4 * LONG_LIST + 3 * ROW,
     .callers = SHARDPLAN_FP16, TRAINED},
    {"a frozen table's gradient stays", SHARDPLAN_TABLE_WISE, 1, .sent = 3 * (ID + ROW),
     2 * (ID + ROW), .kind = FROZEN},
    {"on the distinct route, each of 400 rows travels once both ways", SHARDPLAN_TABLE_WISE, 4,
     .sent = 3 * (ID + 2 * ROW) * 2 / 5, 2 * (ID + 2 * ROW) * 2 / 5, .kind = SKEWED},
};

static void expect_bytes(const traffic_case *c, int64_t mine, int64_t per_bag)
{
    int64_t all[MOST_RANKS], total = 0;
    shardplan_error *error = NULL;
    assert_ok(shardplan_comm_all_gather(sp_test_comm(), &mine, all, sizeof mine, &error), &error);
    for (int rank = 0; rank < sp_test_size(); rank++)
        total += all[rank];
    /* Random ids, alignment and the counts that come first move it a little. */
    if (total < per_bag * BAGS * 95 / 100 || total > per_bag * BAGS * 105 / 100)
        fail_msg("%s: %" PRId64 " bytes, want about %" PRId64, c->name, total, per_bag * BAGS);
}

static void measure(const traffic_case *c)
{
    design d = {.local_size = 2, .bags = BAGS, .table_count = 1};
    d.tables[0] =
        (table_design){.rows = 400,
                       .dim = DIM,
                       .sharding = c->sharding,
                       .pooling = c->pooling,
                       .dtype = c->stored,
                       .optimizer = c->kind == TRAINED || c->kind == SKEWED ? SHARDPLAN_SGD : 0,
                       .zipf = c->kind == SKEWED ? 2 : 0,
                       .frozen = c->kind == FROZEN,
                       .pooling_factor = (double)c->length,
                       .padding = -1};
    trial t;
    pass p;
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    pass_run(&p, 1); /* its bytes must not carry over */
    pass_draw_exactly(&p, 2, BAGS, c->length);
    if (c->kind == SKEWED) {
        const feature_batch *own = p.batches[sp_test_rank()].features;
        for (int64_t i = 0; i < own->count; i++)
            own->ids[i] = i % 400;
        pass_restage(&p, 2);
    }
    p.s.output_list[0].dtype = p.s.gradient_list[0].dtype = c->callers;
    shardplan_error *error = NULL;
    pass_route(&p, true);
    assert_ok(shardplan_forward(p.step, &p.s.outputs, NULL, &error), &error);
    if (c->kind != LOOKUP)
        assert_ok(shardplan_backward(p.step, &p.s.gradients, NULL, &error), &error);
    int64_t sent = 0, off_host = 0;
    for (size_t i = 0; i < shardplan_step_stage_count(p.step); i++) {
        shardplan_stage stage = {.size = sizeof stage};
        assert_int_equal(shardplan_step_stage(p.step, i, &stage), SHARDPLAN_OK);
        sent += stage.sent_bytes;
        off_host += stage.sent_off_host_bytes;
    }
    expect_bytes(c, sent, c->sent);
    expect_bytes(c, off_host, c->off_host);
    pass_end(&p);
    trial_end(&t);
}

static void a_step_moves_no_more_than_it_must(void **state)
{
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++)
        measure(&cases[c]);
}

/* Two votes in route, and one each before bags and gradients move. Within a machine a vote is also
 * the only sign that its buffer is written. */
static void a_training_step_meets_the_other_ranks_four_times(void **state)
{
    (void)state;
    design d = {.bags = 10, .table_count = 3};
    for (size_t i = 0; i < d.table_count; i++)
        d.tables[i] = (table_design){.rows = 400,
                                     .dim = DIM,
                                     .sharding = cases[1 + i].sharding,
                                     .optimizer = SHARDPLAN_SGD,
                                     .pooling_factor = 1,
                                     .padding = -1};
    trial t;
    pass p;
    shardplan_error *error = NULL;
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    pass_draw_exactly(&p, 1, d.bags, 1);
    const sp_link *link = sp_test_comm()->link;
    for (int step = 0; step < 3; step++) {
        const uint64_t before = link->exchanges;
        assert_ok(shardplan_route(p.step, &p.s.inputs, &training_call, &error), &error);
        assert_ok(shardplan_forward(p.step, &p.s.outputs, NULL, &error), &error);
        assert_ok(shardplan_backward(p.step, &p.s.gradients, NULL, &error), &error);
        if (step > 0) /* the first sets up shared memory */
            assert_int_equal(link->exchanges - before, 4);
    }
    pass_end(&p);
    trial_end(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_moves_no_more_than_it_must),
        cmocka_unit_test(a_training_step_meets_the_other_ranks_four_times)};
    return SP_RUN_ON_RANKS(tests, 4);
}
