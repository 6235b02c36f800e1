/* A dynamic table against a plain dictionary, over many steps with eviction, expiry and resumes
 * under other plans. The table is seen through its checkpoint. */
#include "tests/step/trial.h"

#include <shardplan/checkpoint.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KNOWN_IDS = 400, STEPS = 12 };

static shardplan_error *error;
static char path[64];

typedef struct {
    bool is_held, is_spared;
    int64_t last_step;
} entry;

typedef struct {
    trial t; /* its tables have a row for every id, and zeros for one that is not held */
    pass p;
    entry dictionary[KNOWN_IDS];
    snapshot first_values;
    int64_t created, dropped;
} world;

static const table_design *table_of(const world *w)
{
    return &w->t.d.tables[0];
}

static void clear_row(const table_design *table, snapshot *tables, int64_t row)
{
    for (array_kind kind = WEIGHTS; kind < ARRAY_KINDS; kind++) {
        for (int64_t c = 0, width = array_width(table, kind); c < width; c++)
            tables->arrays[0][kind][row * width + c] =
                kind == WEIGHTS ? 0 : (float)table->first_sum;
    }
}

static void read_whole(const shardplan_tensors *file, const char *name, int64_t count,
                       shardplan_tensor_type as, void *out)
{
    const int64_t index = shardplan_tensors_find(file, name);
    assert_true(index >= 0);
    assert_ok(shardplan_tensors_read(file, (size_t)index, 0, count, as, out, &error), &error);
}

/* Also gives the file's dictionary. */
static snapshot look(const design *d, shardplan_runtime *runtime, entry *found)
{
    const table_design *table = d->tables;
    shardplan_tensors *file;
    shardplan_row_counts counts = {.size = sizeof counts};
    int64_t ids[KNOWN_IDS], last_steps[KNOWN_IDS];
    assert_ok(shardplan_runtime_row_counts(runtime, 0, &counts, &error), &error);
    assert_in_range(counts.held, 0, table->capacity);
    assert_ok(shardplan_checkpoint_save(runtime, path, NULL, &error), &error);
    assert_ok(shardplan_tensors_open(path, &file, &error), &error);
    (void)sp_on_any_rank(false); /* all have opened it before it is replaced */
    read_whole(file, "t0.ids", counts.held, SHARDPLAN_TENSOR_I64, ids);
    read_whole(file, "t0.last_step", counts.held, SHARDPLAN_TENSOR_I64, last_steps);
    snapshot tables = snapshot_blank(d);
    for (int64_t row = 0; row < KNOWN_IDS; row++) {
        clear_row(table, &tables, row);
        found[row] = (entry){0};
    }
    const bool adam = table->optimizer >= SHARDPLAN_ADAM;
    const char *names[] = {"t0.weight", adam ? "t0.optimizer.exp_avg" : "t0.optimizer.sum",
                           "t0.optimizer.exp_avg_sq"};
    float *values = SP_TEST_NEW(float, KNOWN_IDS * table->dim);
    for (array_kind kind = WEIGHTS; kind < ARRAY_KINDS && array_width(table, kind) > 0; kind++) {
        const int64_t width = array_width(table, kind);
        read_whole(file, names[kind], counts.held * width, SHARDPLAN_TENSOR_F32, values);
        for (int64_t i = 0; i < counts.held; i++) {
            const int64_t row = ids[i] / (INT64_C(1) << 32) + 5;
            assert_true(row >= 0 && row < KNOWN_IDS && design_id(table, row) == ids[i]);
            assert_true(i == 0 || sp_mix((uint64_t)ids[i - 1]) < sp_mix((uint64_t)ids[i]));
            found[row] = (entry){.is_held = true, .last_step = last_steps[i]};
            memcpy(tables.arrays[0][kind] + row * width, values + i * width, width * sizeof(float));
        }
    }
    free(values);
    shardplan_tensors_close(file);
    return tables;
}

static snapshot look_as_expected(world *w)
{
    entry found[KNOWN_IDS];
    const snapshot now = look(&w->t.d, w->t.runtime, found);
    for (int64_t row = 0; row < KNOWN_IDS; row++) {
        const entry *want = &w->dictionary[row];
        if (found[row].is_held != want->is_held ||
            (want->is_held && found[row].last_step != want->last_step))
            fail_msg("seed %d: id %d is held: %d, with last step %d; the dictionary has %d and %d",
                     (int)w->t.d.seed, (int)row, found[row].is_held, (int)found[row].last_step,
                     want->is_held, (int)want->last_step);
    }
    shardplan_row_counts counts = {.size = sizeof counts};
    assert_ok(shardplan_runtime_row_counts(w->t.runtime, 0, &counts, &error), &error);
    assert_int_equal(counts.created, w->created);
    assert_int_equal(counts.dropped, w->dropped);
    return now;
}

static void accept(world *w, snapshot now)
{
    free(w->t.tables.values);
    w->t.tables = now;
}

static void assert_unchanged(world *w)
{
    const snapshot now = look_as_expected(w);
    assert_same_snapshots(&now, &w->t.tables);
    accept(w, now);
}

static void open_runtime(world *w, uint64_t plan_seed)
{
    design d = w->t.d;
    d.seed = plan_seed;
    d.tables[0].sharding = (shardplan_sharding)(plan_seed % (SHARDPLAN_GRID + 1));
    const shardplan_options options = {
        .size = sizeof options, .seed = w->t.d.seed, .threads = 1 + (int)plan_seed % 2};
    w->t.plan = design_plan(&d, sp_test_size());
    assert_ok(shardplan_runtime_create(w->t.plan, sp_test_comm(), &options, &w->t.runtime, &error),
              &error);
    pass_start(&w->p, &w->t);
    w->created = w->dropped = 0;
}

static void close_runtime(world *w)
{
    pass_end(&w->p);
    shardplan_runtime_destroy(w->t.runtime);
    shardplan_plan_destroy(w->t.plan);
}

/* On every rank, one bag for each of these ids. */
static void draw_run_of_ids(pass *p, int64_t first, int64_t count)
{
    pass_draw_exactly(p, 1, count, 1);
    for (int rank = 0; rank < sp_test_size(); rank++) {
        for (size_t f = 0; f < design_feature_count(&p->t->d); f++) {
            for (int64_t i = 0; i < count; i++)
                p->batches[rank].features[f].ids[i] = first + i;
        }
    }
    pass_restage(p, 1);
}

/* From a table that takes all ids at once, under another plan. */
static snapshot find_first_values(const design *d)
{
    world all = {.t = {.d = *d}};
    all.t.d.mixed = false;
    all.t.d.tables[0].capacity = KNOWN_IDS;
    all.t.d.tables[0].max_norm = all.t.d.tables[0].norm_type = 0;
    open_runtime(&all, SHARDPLAN_TABLE_WISE);
    draw_run_of_ids(&all.p, 0, KNOWN_IDS);
    pass_route(&all.p, true);
    assert_ok(shardplan_forward(all.p.step, &all.p.s.outputs, NULL, &error), &error);
    const snapshot values = look(&all.t.d, all.t.runtime, all.dictionary);
    close_runtime(&all);
    return values;
}

static void start(world *w, const design *d)
{
    int pid = getpid(), pids[MOST_RANKS];
    assert_ok(shardplan_comm_all_gather(sp_test_comm(), &pid, pids, sizeof pid, &error), &error);
    (void)snprintf(path, sizeof path, "dynamic-%d.safetensors", pids[0]);
    *w = (world){.t = {.d = *d, .update = {.rates = {DESIGN_RATE}, .gradient_scale = 1}},
                 .first_values = find_first_values(d)};
    open_runtime(w, d->seed);
    w->t.tables = look_as_expected(w);
}

static void end(world *w)
{
    close_runtime(w);
    model_drop(&w->t.update);
    free(w->t.tables.values);
    free(w->first_values.values);
    (void)unlink(path);
}

static void drop(world *w, int64_t row)
{
    w->dictionary[row] = (entry){0};
    clear_row(table_of(w), &w->t.tables, row);
    w->dropped++;
}

static void drop_the_oldest(world *w)
{
    int64_t oldest = -1;
    for (int64_t row = 0; row < KNOWN_IDS; row++) {
        const entry *e = &w->dictionary[row], *other = &w->dictionary[SP_MAX(oldest, 0)];
        if (e->is_held && !e->is_spared &&
            (oldest < 0 || e->last_step < other->last_step ||
             (e->last_step == other->last_step &&
              sp_mix((uint64_t)design_id(table_of(w), row)) <
                  sp_mix((uint64_t)design_id(table_of(w), oldest)))))
            oldest = row;
    }
    drop(w, oldest);
}

/* Gives whether the batch fits. */
static bool admit(world *w, const pass *p)
{
    const table_design *table = table_of(w);
    bool named[KNOWN_IDS] = {0};
    for (int rank = 0; rank < sp_test_size(); rank++) {
        for (size_t f = 0; f < design_feature_count(&w->t.d); f++) {
            const feature_batch *feature = &p->batches[rank].features[f];
            for (int64_t i = 0; i < feature->count; i++)
                named[feature->ids[i]] = feature->ids[i] != table->padding;
        }
    }
    int64_t spared = 0, held = 0;
    for (int64_t row = 0; row < KNOWN_IDS; row++) {
        spared += named[row] || w->dictionary[row].is_spared;
        held += named[row] || w->dictionary[row].is_held;
    }
    if (spared > table->capacity)
        return false;
    for (int64_t row = 0; row < KNOWN_IDS; row++) {
        if (named[row] && !w->dictionary[row].is_held) {
            memcpy(w->t.tables.arrays[0][WEIGHTS] + row * table->dim,
                   w->first_values.arrays[0][WEIGHTS] + row * table->dim,
                   table->dim * sizeof(float));
            w->created++;
        }
        if (named[row])
            w->dictionary[row] = (entry){true, true, w->t.update.steps[0] + 1};
    }
    for (; held > table->capacity; held--)
        drop_the_oldest(w);
    return true;
}

static bool forward(world *w, pass *p, bool training)
{
    const design *d = &w->t.d;
    const batch *own = &p->batches[sp_test_rank()];
    pass_route(p, training);
    const shardplan_status status = shardplan_forward(p->step, &p->s.outputs, NULL, &error);
    if (training && !admit(w, p)) {
        assert_refused(status, &error, SHARDPLAN_INVALID, "table \"t0\" holds at most");
        assert_unchanged(w);
        return false;
    }
    assert_ok(status, &error);
    const snapshot now = look_as_expected(w);
    model_check_renorm(d, p->batches, &w->t.tables, &now);
    accept(w, now);
    int64_t written = 0;
    for (size_t f = 0; f < p->s.outputs.count; f++)
        written += own->features[f].rows * table_of(w)->dim;
    const float *outputs = staged_fetch(&p->s, OUTPUTS, written);
    for (size_t f = 0; written > 0 && f < p->s.outputs.count; f++)
        model_check_output(d, own, f, &now, outputs + p->s.places[f].first_value,
                           p->s.places[f].stride);
    return true;
}

static void backward(world *w, pass *p, bool deferred)
{
    const shardplan_call call = {.size = sizeof call, .deferred = deferred};
    assert_ok(shardplan_backward(p->step, &p->s.gradients, &call, &error), &error);
    model_add_backward(&w->t.d, p->batches, &w->t.tables, &w->t.update);
}

static void spare_none(world *w)
{
    for (int64_t row = 0; row < KNOWN_IDS; row++)
        w->dictionary[row].is_spared = false;
}

static void check_update(world *w)
{
    const int64_t expire_after = table_of(w)->expire_after, step = w->t.update.steps[0] + 1;
    for (int64_t row = 0; w->t.update.sums[0] && expire_after > 0 && row < KNOWN_IDS; row++) {
        if (w->dictionary[row].is_held && w->dictionary[row].last_step <= step - expire_after)
            drop(w, row);
    }
    const snapshot now = look_as_expected(w);
    model_check_update(&w->t.d, &w->t.update, 1, &w->t.tables, &now);
    accept(w, now);
    spare_none(w);
}

static void train(world *w, sp_dice *dice)
{
    const bool deferred = sp_one_in(dice, 3);
    for (int64_t left = deferred ? sp_draw_between(dice, 1, 3) : 1; left > 0; left--) {
        pass_draw(&w->p, sp_draw(dice));
        if (forward(w, &w->p, true))
            backward(w, &w->p, deferred);
        if (deferred && sp_one_in(dice, 5)) {
            trial_drop(&w->t);
            spare_none(w);
        }
    }
    if (deferred)
        assert_ok(shardplan_runtime_update(w->t.runtime, NULL, &error), &error);
    check_update(w);
}

static design draw_design(uint64_t seed)
{
    sp_dice dice = {.seed = ~seed};
    design d = design_draw(16 * seed + 1);
    table_design *table = d.tables;
    d.seed = seed;
    d.table_count = 1;
    d.bags = sp_draw_between(&dice, 2, 24 / sp_test_size());
    table->rows = KNOWN_IDS;
    table->ids = SHARDPLAN_IDS_DYNAMIC;
    table->capacity = sp_draw_between(&dice, 30, 200);
    table->expire_after = sp_one_in(&dice, 3) ? sp_draw_between(&dice, 1, 5) : 0;
    table->optimizer = table->frozen ? SHARDPLAN_SGD : table->optimizer;
    table->frozen = false;
    if (seed % 3 == 0) {
        table->zipf = 2;
        table->pooling_factor = 200;
    }
    return d;
}

static void steps_equal_a_dictionary(void **state)
{
    (void)state;
    const uint64_t cases = getenv("TEST_CASES") ? strtoull(getenv("TEST_CASES"), NULL, 10) : 16;
    int64_t dropped = 0;
    for (uint64_t i = 0; i < cases; i++) {
        const design d = draw_design(100 * (uint64_t)sp_test_size() + i);
        sp_dice dice = {.seed = d.seed};
        world w;
        start(&w, &d);
        for (int step = 0; step < STEPS; step++) {
            train(&w, &dice);
            if (step % 4 != 3)
                continue;
            dropped += w.dropped;
            close_runtime(&w);
            open_runtime(&w, sp_draw(&dice) % 1000);
            assert_ok(shardplan_checkpoint_load(w.t.runtime, path, NULL, &error), &error);
            assert_unchanged(&w);
            pass_draw(&w.p, sp_draw(&dice));
            (void)forward(&w, &w.p, false);
        }
        end(&w);
    }
    assert_true(dropped > 20 * (int64_t)cases);
}

static void a_backward_is_refused_once_a_row_has_gone_even_if_its_id_is_back(void **state)
{
    (void)state;
    const design d = {.seed = SHARDPLAN_ROW_WISE,
                      .bags = 8,
                      .table_count = 1,
                      .tables = {{.rows = KNOWN_IDS,
                                  .dim = 4,
                                  .optimizer = SHARDPLAN_SGD,
                                  .pooling_factor = 1,
                                  .padding = -1,
                                  .ids = SHARDPLAN_IDS_DYNAMIC,
                                  .capacity = 16}}};
    world w;
    pass early;
    start(&w, &d);
    pass_start(&early, &w.t);
    draw_run_of_ids(&early, 0, 8);
    assert_true(forward(&w, &early, true));
    const int64_t runs[][2] = {{8, 8}, {16, 16}, {0, 8}};
    for (size_t i = 0; i < SP_COUNT(runs); i++) {
        draw_run_of_ids(&w.p, runs[i][0], runs[i][1]);
        assert_true(forward(&w, &w.p, true));
        backward(&w, &w.p, false);
        check_update(&w);
        if (i > 0)
            assert_refused(shardplan_backward(early.step, &early.s.gradients, NULL, &error), &error,
                           SHARDPLAN_INVALID, "table \"t0\" that the step names has been dropped");
    }
    assert_unchanged(&w);

    draw_run_of_ids(&early, 0, 8);
    assert_true(forward(&w, &early, true));
    backward(&w, &early, true);
    assert_refused(shardplan_checkpoint_load(w.t.runtime, path, NULL, &error), &error,
                   SHARDPLAN_INVALID, "are kept");
    assert_fails(shardplan_runtime_set_step_count(w.t.runtime, 0, 1, &error), &error,
                 SHARDPLAN_INVALID, "are kept");
    pass_end(&early);
    end(&w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_equal_a_dictionary),
        cmocka_unit_test(a_backward_is_refused_once_a_row_has_gone_even_if_its_id_is_back),
    };
    return SP_RUN_ON_RANKS(tests, 1, 2, 4);
}
