/* Single operators on random meshes, shapes and placements. */
#include "planner/spmd/lower.h"
#include "tests/dense/reference.h"
#include "tests/dense/rig.h"

#include <math.h>
#include <stdlib.h>

enum { X, WEIGHT, BIAS, Y, OPERANDS, CASES_PER_MESH = 25 };

static void for_random_cases(uint64_t count, void (*check)(sp_rig *rig))
{
    sp_rig rig = {0};
    sp_rig_start(&rig, NULL);
    for (uint64_t seed = 0; seed < count; seed++) {
        rig.dice = (sp_dice){.seed = seed};
        if (seed % CASES_PER_MESH == 0)
            sp_rig_draw_mesh(&rig);
        check(&rig);
        sp_rig_clear(&rig);
    }
    sp_rig_stop(&rig);
}

static int64_t draw_size(sp_rig *rig)
{
    return sp_one_in(&rig->dice, 30) ? 0 : sp_draw_between(&rig->dice, 1, 6);
}

static shardplan_dtensor draw_tensor(sp_rig *rig, int least_dims)
{
    shardplan_dtensor tensor = {.dims = (int)sp_draw_between(&rig->dice, least_dims, 4)};
    for (int dim = 0; dim < tensor.dims; dim++)
        tensor.shape[dim] = draw_size(rig);
    sp_rig_draw_placements(rig, &tensor);
    return tensor;
}

static void expect_tensor(sp_rig *rig, const char *what, const shardplan_dtensor *got,
                          const double *want, double tolerance)
{
    sp_expect_close(rig, what, sp_rig_gather(rig, got), want, sp_whole_count(got), tolerance);
}

/* An operator with its tensors' shapes; dims is -1 for one that is absent. */
typedef struct {
    shardplan_operator op;
    shardplan_dtensor tensors[OPERANDS];
    sp_exact exact;
    double center; /* of x */
} problem;

static void draw_parameters(sp_rig *rig, problem *p, int first)
{
    const shardplan_dtensor *x = &p->tensors[X];
    shardplan_dtensor trailing = {.dims = x->dims - first};
    for (int dim = first; dim < x->dims; dim++)
        trailing.shape[dim - first] = x->shape[dim];
    const shardplan_dtensor flat = {.dims = 1, .shape = {sp_whole_count(&trailing)}};
    for (int i = WEIGHT; i <= BIAS; i++) {
        if (!sp_one_in(&rig->dice, 3))
            p->tensors[i] = sp_one_in(&rig->dice, 3) ? flat : trailing;
    }
}

static problem pose(shardplan_operator_type type, shardplan_dtensor x, int dim, int64_t width)
{
    problem p = {
        .op = {.size = sizeof p.op, .type = type, .dim = dim, .has_dim = true, .eps = 0.01},
        .tensors = {x, {.dims = -1}, {.dims = -1}, x}};
    const int last = type == SHARDPLAN_OP_LAYER_NORM ? x.dims : dim + 1;
    p.exact = (sp_exact){.type = type,
                         .outer = sp_product(x.shape, 0, dim),
                         .middle = sp_product(x.shape, dim, last),
                         .inner = sp_product(x.shape, last, x.dims),
                         .width = width,
                         .eps = p.op.eps};
    if (type == SHARDPLAN_OP_LINEAR) {
        p.tensors[WEIGHT] = (shardplan_dtensor){.dims = 2, .shape = {width, x.shape[dim]}};
        p.tensors[BIAS] = (shardplan_dtensor){.dims = 1, .shape = {width}};
        p.tensors[Y].shape[dim] = width;
    }
    return p;
}

static problem draw_problem(sp_rig *rig)
{
    const shardplan_operator_type type = sp_draw_between(&rig->dice, 0, SHARDPLAN_OP_LOG_SOFTMAX);
    const shardplan_dtensor x = draw_tensor(rig, 1);
    const int dim =
        type == SHARDPLAN_OP_LINEAR ? x.dims - 1 : (int)sp_draw_between(&rig->dice, 0, x.dims - 1);
    problem p = pose(type, x, dim, draw_size(rig));
    if (type == SHARDPLAN_OP_LINEAR && sp_one_in(&rig->dice, 3))
        p.tensors[BIAS].dims = -1;
    if (type == SHARDPLAN_OP_LAYER_NORM)
        draw_parameters(rig, &p, dim);
    /* Far from 0, a sum of squares or of powers would lose everything. */
    if (type >= SHARDPLAN_OP_LAYER_NORM && sp_one_in(&rig->dice, 2))
        p.center = 100000;
    return p;
}

static shardplan_operands operands_of(const shardplan_dtensor *tensors)
{
    return (shardplan_operands){sizeof(shardplan_operands), &tensors[X],
                                tensors[WEIGHT].dims < 0 ? NULL : &tensors[WEIGHT],
                                tensors[BIAS].dims < 0 ? NULL : &tensors[BIAS], &tensors[Y]};
}

static void solve(sp_rig *rig, problem p)
{
    static const char *const names[] = {"dx", "dweight", "dbias"};
    shardplan_dtensor gradients[OPERANDS];
    double **values[] = {&p.exact.x, &p.exact.weight, &p.exact.bias, &p.exact.y};
    double **slopes[] = {&p.exact.dx, &p.exact.dweight, &p.exact.dbias, &p.exact.dy};
    for (int i = 0; i < OPERANDS; i++) {
        gradients[i] = p.tensors[i];
        if (p.tensors[i].dims < 0)
            continue;
        const int64_t count = sp_whole_count(&p.tensors[i]);
        *values[i] = sp_rig_draw(rig, count, i == X ? p.center : 0);
        *slopes[i] = i == Y ? sp_rig_draw(rig, count, 0) : sp_rig_zeros(rig, count);
        sp_rig_draw_placements(rig, &p.tensors[i]);
        sp_rig_draw_placements(rig, &gradients[i]);
        sp_rig_scatter(rig, &p.tensors[i], i == Y ? NULL : *values[i]);
        sp_rig_scatter(rig, &gradients[i], i == Y ? *slopes[i] : NULL);
    }
    sp_exact_forward(&p.exact);
    sp_exact_backward(&p.exact);

    const shardplan_operands operands = operands_of(p.tensors), wanted = operands_of(gradients);
    shardplan_error *error = NULL;
    assert_ok(shardplan_dtensor_forward(rig->mesh, &p.op, &operands, NULL, &error), &error);
    assert_ok(shardplan_dtensor_backward(rig->mesh, &p.op, &operands, &wanted, NULL, &error),
              &error);
    expect_tensor(rig, "y", &p.tensors[Y], p.exact.y, 1e-5);
    for (int i = X; i < Y; i++) {
        if (gradients[i].dims >= 0)
            expect_tensor(rig, names[i], &gradients[i], *slopes[i], 1e-5);
    }
}

static void solve_any(sp_rig *rig)
{
    solve(rig, draw_problem(rig));
}

static void operators_match_the_reference(void **state)
{
    (void)state;
    for_random_cases(300, solve_any);
}

/* Large enough for threads, tiles and several runs or blocks in a row. */
static void solve_large(sp_rig *rig)
{
    static const struct {
        shardplan_operator_type type;
        int dim;
        int64_t rows, columns, width;
    } cases[] = {
        {SHARDPLAN_OP_LINEAR, 1, 131, 150, 121}, {SHARDPLAN_OP_LINEAR, 1, 3001, 2, 1},
        {SHARDPLAN_OP_LAYER_NORM, 1, 2, 601, 0}, {SHARDPLAN_OP_LAYER_NORM, 1, 1101, 33, 0},
        {SHARDPLAN_OP_SOFTMAX, 0, 31, 1100, 0},  {SHARDPLAN_OP_LOG_SOFTMAX, 1, 2, 601, 0},
    };
    const size_t c = rig->dice.seed % SP_COUNT(cases);
    const shardplan_dtensor x = {.dims = 2, .shape = {cases[c].rows, cases[c].columns}};
    solve(rig, pose(cases[c].type, x, cases[c].dim, cases[c].width));
}

static void large_operators_match_the_reference(void **state)
{
    (void)state;
    for_random_cases(6, solve_large);
}

static void reshard_any(sp_rig *rig)
{
    shardplan_dtensor from = draw_tensor(rig, 0), to = from;
    const double *whole = sp_rig_draw(rig, sp_whole_count(&from), 0);
    sp_rig_draw_placements(rig, &to);
    sp_rig_scatter(rig, &from, whole);
    sp_rig_scatter(rig, &to, NULL);
    const sp_position *position = &rig->mesh->position;
    if (sp_one_in(&rig->dice, 2) &&
        sp_piece_elements(&to, position) <= sp_piece_elements(&from, position))
        to.data = from.data;
    shardplan_error *error = NULL;
    assert_ok(shardplan_dtensor_reshard(rig->mesh, &from, &to, NULL, &error), &error);
    expect_tensor(rig, "to", &to, whole, 1e-12);
}

static void any_placement_reshards_to_any_other(void **state)
{
    (void)state;
    for_random_cases(300, reshard_any);
}

/* A chain of reshardings, reshapes and barriers, with two of its values as results. */
static void lower_chain(sp_rig *rig, const shardplan_dtensor *x, const shardplan_dtensor *results)
{
    sp_schedule *schedule = &rig->mesh->schedule;
    assert_true(sp_schedule_start(schedule, &rig->mesh->position));
    int values[5] = {sp_take(schedule, SP_INPUT, x)};
    for (size_t i = 1; i < SP_COUNT(values); i++) {
        const shardplan_dtensor flat = {.dims = 1, .shape = {sp_whole_count(x)}};
        shardplan_dtensor next = sp_one_in(&rig->dice, 4) ? flat : *x;
        sp_rig_draw_placements(rig, &next);
        values[i] = sp_reshard(schedule, values[i - 1], &next);
        if (sp_one_in(&rig->dice, 4))
            values[i] =
                sp_emit(schedule, (sp_instruction){.action = SP_BARRIER, .in = {values[i]}}, &next);
    }
    sp_give(schedule, values[SP_COUNT(values) - 1], SP_OUTPUT, &results[0]);
    sp_give(schedule, SP_DRAW_FROM(&rig->dice, values), SP_INPUT_GRAD, &results[1]);
}

static void compare_chains(sp_rig *rig)
{
    shardplan_dtensor x = draw_tensor(rig, 1), results[] = {x, x};
    const double *whole = sp_rig_draw(rig, sp_whole_count(&x), 0);
    sp_rig_draw_placements(rig, &results[0]);
    sp_rig_draw_placements(rig, &results[1]);
    sp_rig_scatter(rig, &x, whole);
    const sp_dice dice = rig->dice;
    for (int simplified = 0; simplified <= 1; simplified++) {
        rig->dice = dice;
        lower_chain(rig, &x, results);
        if (simplified)
            sp_simplify(&rig->mesh->schedule, (unsigned)sp_draw(&rig->dice));
        sp_rig_scatter(rig, &results[0], NULL);
        sp_rig_scatter(rig, &results[1], NULL);
        const sp_binding bindings[SP_PARAMETERS] = {[SP_INPUT] = {.data = x.data},
                                                    [SP_OUTPUT] = {.data = results[0].data},
                                                    [SP_INPUT_GRAD] = {.data = results[1].data}};
        shardplan_error *error = NULL;
        assert_ok(sp_mesh_prepare(rig->mesh, &error), &error);
        assert_ok(sp_mesh_run(rig->mesh, bindings, false, &(shardplan_call){0}, &error), &error);
        expect_tensor(rig, simplified ? "simplified" : "plain", &results[0], whole, 1e-12);
        expect_tensor(rig, simplified ? "simplified" : "plain", &results[1], whole, 1e-12);
        expect_tensor(rig, "x", &x, whole, 1e-12);
    }
}

static void simplified_and_plain_schedules_agree(void **state)
{
    (void)state;
    for_random_cases(300, compare_chains);
}

static void gather_flat(sp_rig *rig)
{
    const sp_position *position = &rig->mesh->position;
    const int axis = (int)sp_draw_between(&rig->dice, 0, position->axes - 1);
    shardplan_dtensor whole = {.size = sizeof whole, .dims = 2, .shape = {draw_size(rig), 7}};
    const int64_t each = sp_divide_up(sp_whole_count(&whole), position->sizes[axis]);
    const int64_t padded = each * position->sizes[axis], own = each * position->coordinates[axis];
    const double *values = sp_rig_draw(rig, padded, 0);
    const bool in_place = sp_one_in(&rig->dice, 2) && padded > 0;
    double *before = sp_rig_zeros(rig, padded);
    for (int64_t i = own; in_place && i < own + each; i++)
        before[i] = values[i];
    whole.data = sp_rig_upload(rig, before, padded);
    const float *piece = in_place ? whole.data + own : sp_rig_upload(rig, values + own, each);
    shardplan_error *error = NULL;
    assert_ok(shardplan_dtensor_gather_flat(rig->mesh, axis, piece, &whole, NULL, &error), &error);
    expect_tensor(rig, "whole", &whole, values, 1e-12);
}

static void a_padded_flat_parameter_is_gathered(void **state)
{
    (void)state;
    for_random_cases(50, gather_flat);
}

static void chunks_follow_the_order_of_the_ranks(void **state)
{
    static const int64_t offsets[] = {18, 12, 6, 0}, sizes[] = {3, 6, 6, 6};
    (void)state;
    if (sp_test_size() != 4)
        return;
    sp_rig rig = {0};
    sp_rig_start(&rig, NULL);
    shardplan_error *error = NULL;
    assert_ok(
        shardplan_mesh_create(rig.runtime, 1, (int[]){4}, (int[]){3, 2, 1, 0}, &rig.mesh, &error),
        &error);
    const shardplan_dtensor tensor = {
        .size = sizeof tensor, .dims = 1, .shape = {21}, .placements = {SHARDPLAN_SPLIT}};
    int64_t offset, size;
    assert_ok(shardplan_dtensor_piece(rig.mesh, &tensor, &offset, &size, &error), &error);
    assert_int_equal(offset, offsets[sp_test_rank()]);
    assert_int_equal(size, sizes[sp_test_rank()]);
    sp_rig_stop(&rig);
}

/* Only rank 0 holds any of dx, so only it sees that dx lies over dy. */
static void an_overlap_on_one_rank_changes_no_collective(void **state)
{
    (void)state;
    sp_rig rig = {0};
    sp_rig_start(&rig, NULL);
    shardplan_error *error = NULL;
    const int world = sp_test_size();
    assert_ok(shardplan_mesh_create(rig.runtime, 1, &world, NULL, &rig.mesh, &error), &error);
    shardplan_dtensor x = {
        .size = sizeof x, .dims = 2, .shape = {1, 2}, .placements = {SHARDPLAN_PARTIAL}};
    shardplan_dtensor w = {.size = sizeof w, .dims = 2, .shape = {2, 2}}, dw = w, dy = x;
    sp_rig_scatter(&rig, &x, (double[]){1, 2});
    sp_rig_scatter(&rig, &w, (double[]){0, 1, 1, 0});
    sp_rig_scatter(&rig, &dy, (double[]){3, 4});
    sp_rig_scatter(&rig, &dw, NULL);
    shardplan_dtensor dx = dy;
    dx.placements[0] = SHARDPLAN_SPLIT;
    const shardplan_operands operands = {.size = sizeof operands, .input = &x, .weight = &w};
    const shardplan_operands gradients = {
        .size = sizeof gradients, .input = &dx, .weight = &dw, .output = &dy};
    assert_ok(shardplan_dtensor_backward(rig.mesh, NULL, &operands, &gradients, NULL, &error),
              &error);
    expect_tensor(&rig, "dx", &dx, (double[]){4, 3}, 1e-5);
    expect_tensor(&rig, "dw", &dw, (double[]){3, 6, 4, 8}, 1e-5);
    sp_rig_stop(&rig);
}

/* A real GPU may keep fp32 even when asked, but the emulator never does. */
static void tf32_is_used_only_on_request(void **state)
{
    (void)state;
    const double fine = 1 + 0x1p-20, one = 1;
    for (int tf32 = 0; tf32 <= (getenv("SHARDPLAN_EMULATED_GPUS") != NULL); tf32++) {
        sp_rig rig = {.tf32 = tf32};
        sp_rig_start(&rig, NULL);
        sp_rig_draw_mesh(&rig);
        const shardplan_dtensor scalar = {.size = sizeof scalar, .dims = 2, .shape = {1, 1}};
        shardplan_dtensor tensors[] = {scalar, scalar, {.dims = -1}, scalar};
        sp_rig_scatter(&rig, &tensors[X], &fine);
        sp_rig_scatter(&rig, &tensors[WEIGHT], &one);
        sp_rig_scatter(&rig, &tensors[Y], NULL);
        const shardplan_operands operands = operands_of(tensors);
        shardplan_error *error = NULL;
        assert_ok(shardplan_dtensor_forward(rig.mesh, NULL, &operands, NULL, &error), &error);
        expect_tensor(&rig, "y", &tensors[Y], tf32 ? &one : &fine, 1e-12);
        sp_rig_stop(&rig);
    }
}

#define assert_refused(call, text) assert_fails(call, &error, SHARDPLAN_INVALID, text)

static void bad_calls_fail_on_every_rank(void **state)
{
    (void)state;
    sp_rig rig = {0};
    sp_rig_start(&rig, NULL);
    shardplan_error *error = NULL;
    const int world = sp_test_size();
    const bool last = sp_test_rank() == world - 1;
    assert_refused(
        shardplan_mesh_create(rig.runtime, 2, (int[]){world, 2}, NULL, &rig.mesh, &error),
        "but world_size is");
    assert_refused(
        shardplan_mesh_create(rig.runtime, 1, &world, (int[]){1, 1, 2, 3}, &rig.mesh, &error),
        "lack rank 0");
    assert_ok(shardplan_mesh_create(rig.runtime, 1, &world, NULL, &rig.mesh, &error), &error);

    shardplan_dtensor x = {.size = sizeof x, .dims = 2, .shape = {2, 3}};
    x.data = sp_rig_upload(&rig, NULL, 6);
    shardplan_dtensor y = x;
    shardplan_operator op = {.size = sizeof op, .type = SHARDPLAN_OP_LAYER_NORM};
    const shardplan_operands operands = {.size = sizeof operands, .input = &x, .output = &y};
    const shardplan_operands with_bias = {.size = sizeof operands, .bias = &x, .output = &y};
    y.data = last ? NULL : x.data;
    assert_refused(shardplan_dtensor_forward(rig.mesh, &op, &operands, NULL, &error),
                   "operands.output has no data on rank");
    y = x;
    y.shape[0] = last ? 1 : 2;
    assert_refused(shardplan_dtensor_forward(rig.mesh, &op, &operands, NULL, &error),
                   "operands.output has shape [1, 3], but must have [2, 3]");
    y = x;
    assert_refused(shardplan_dtensor_backward(rig.mesh, &op, &operands, &with_bias, NULL, &error),
                   "gradients.bias is given, but operands.bias is NULL");
    assert_refused(shardplan_dtensor_gather_flat(rig.mesh, 1, x.data, &y, NULL, &error),
                   "axis is 1");
    y.placements[0] = last ? SHARDPLAN_SPLIT : SHARDPLAN_REPLICATED;
    if (world > 1)
        assert_refused(shardplan_dtensor_reshard(rig.mesh, &x, &y, NULL, &error), "differ");
    y = x;
    op.eps = NAN;
    assert_refused(shardplan_dtensor_forward(rig.mesh, &op, &operands, NULL, &error), "eps is nan");
    op.eps = 0;
    assert_ok(shardplan_dtensor_forward(rig.mesh, &op, &operands, NULL, &error), &error);
    sp_rig_stop(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operators_match_the_reference),
        cmocka_unit_test(large_operators_match_the_reference),
        cmocka_unit_test(any_placement_reshards_to_any_other),
        cmocka_unit_test(simplified_and_plain_schedules_agree),
        cmocka_unit_test(a_padded_flat_parameter_is_gathered),
        cmocka_unit_test(chunks_follow_the_order_of_the_ranks),
        cmocka_unit_test(an_overlap_on_one_rank_changes_no_collective),
        cmocka_unit_test(tf32_is_used_only_on_request),
        cmocka_unit_test(bad_calls_fail_on_every_rank),
    };
    return SP_RUN_ON_RANKS(tests, 1, 2, 3, 4);
}
