#include "tests/step/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const shardplan_call training_call = {.size = sizeof training_call, .training = true};

static snapshot look(trial *t)
{
    return snapshot_take(&t->d, t->runtime, sp_test_comm());
}

static void accept_tables(trial *t, snapshot now)
{
    free(t->tables.values);
    t->tables = now;
    t->bits = sp_hash(t->bits, now.values, now.count * sizeof *now.values);
}

void trial_start(trial *t, const design *d, int threads)
{
    assert_in_range(sp_test_size(), 1, MOST_RANKS);
    *t = (trial){.d = *d, .plan = design_plan(d, sp_test_size())};
    t->update = (model_update){.gradient_scale = 1};
    for (size_t i = 0; i < MOST_TABLES; i++)
        t->update.rates[i] = DESIGN_RATE;
    const shardplan_options options = {.size = sizeof options, .seed = d->seed, .threads = threads};
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_create(t->plan, sp_test_comm(), &options, &t->runtime, &error),
              &error);
    accept_tables(t, look(t));
    for (size_t i = 0; i < d->table_count; i++) {
        for (int64_t at = 0; at < d->tables[i].rows * array_width(&d->tables[i], STATE); at++)
            assert_true(t->tables.arrays[i][STATE][at] == d->tables[i].first_sum);
    }
}

void trial_end(trial *t)
{
    model_drop(&t->update);
    shardplan_runtime_destroy(t->runtime);
    shardplan_plan_destroy(t->plan);
    free(t->tables.values);
}

void trial_assert_unchanged(trial *t)
{
    const snapshot now = look(t);
    assert_same_snapshots(&now, &t->tables);
    free(now.values);
}

void trial_check_norm(trial *t)
{
    shardplan_error *error = NULL;
    double norm = -1;
    const double want = model_norm(&t->d, &t->update);
    assert_ok(shardplan_runtime_gradient_norm(t->runtime, NULL, &norm, &error), &error);
    if (!(fabs(norm - want) <= 1e-5 * (1 + want)))
        fail_msg("seed %llu: the norm is %.9g; the model has %.9g", (unsigned long long)t->d.seed,
                 norm, want);
    sp_assert_same_on_all_ranks(&norm, sizeof norm);
    t->bits = sp_hash(t->bits, &norm, sizeof norm);
    trial_assert_unchanged(t);
}

void trial_check_update(trial *t, double scale)
{
    const snapshot now = look(t);
    model_check_update(&t->d, &t->update, scale, &t->tables, &now);
    accept_tables(t, now);
    for (size_t i = 0; i < t->d.table_count; i++)
        assert_int_equal(shardplan_runtime_step_count(t->runtime, i), t->update.steps[i]);
}

void trial_update(trial *t, double gradient_scale, double max_grad_norm)
{
    const shardplan_call call = {
        .size = sizeof call, .gradient_scale = gradient_scale, .max_grad_norm = max_grad_norm};
    const double norm = fabs(gradient_scale) * model_norm(&t->d, &t->update);
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_update(t->runtime, &call, &error), &error);
    trial_check_update(t, gradient_scale *
                              (max_grad_norm > 0 ? fmin(1, max_grad_norm / (norm + 1e-6)) : 1));
}

void trial_drop(trial *t)
{
    shardplan_runtime_drop_gradients(t->runtime);
    model_drop(&t->update);
}

int64_t trial_memory(const trial *t)
{
    shardplan_runtime_info info = {.size = sizeof info};
    assert_int_equal(shardplan_runtime_describe(t->runtime, &info), SHARDPLAN_OK);
    return info.memory_bytes;
}

void pass_start(pass *p, trial *t)
{
    shardplan_error *error = NULL;
    *p = (pass){.t = t};
    assert_ok(shardplan_step_create(t->runtime, &p->step, &error), &error);
}

void pass_end(pass *p)
{
    shardplan_step_destroy(p->step);
    staged_destroy(&p->s);
    for (int rank = 0; rank < sp_test_size(); rank++)
        batch_release(&p->batches[rank]);
    free(p->looked_up.values);
}

static const batch *own_batch(const pass *p)
{
    return &p->batches[sp_test_rank()];
}

void pass_restage(pass *p, uint64_t seed)
{
    staged_destroy(&p->s);
    staged_create(&p->s, p->t->runtime, &p->t->d, own_batch(p), seed * MOST_RANKS + sp_test_rank());
}

static void draw(pass *p, uint64_t seed, const int64_t *bags, int64_t length)
{
    for (int rank = 0; rank < sp_test_size(); rank++) {
        batch_release(&p->batches[rank]);
        p->batches[rank] = batch_draw(&p->t->d, seed, rank, bags[rank], length);
    }
    pass_restage(p, seed);
}

void pass_draw(pass *p, uint64_t seed)
{
    sp_dice dice = {.seed = ~seed};
    int64_t bags[MOST_RANKS];
    for (int rank = 0; rank < MOST_RANKS; rank++)
        bags[rank] = sp_one_in(&dice, 6) ? 0 : sp_draw_between(&dice, 1, 2 * p->t->d.bags);
    draw(p, seed, bags, 0);
}

void pass_draw_exactly(pass *p, uint64_t seed, int64_t bags, int64_t length)
{
    int64_t each[MOST_RANKS];
    for (int rank = 0; rank < MOST_RANKS; rank++)
        each[rank] = bags;
    draw(p, seed, each, length);
}

void pass_route(pass *p, bool training)
{
    shardplan_error *error = NULL;
    assert_ok(shardplan_route(p->step, &p->s.inputs, training ? &training_call : NULL, &error),
              &error);
    staged_spoil_inputs(&p->s);
    for (size_t f = 0; f < p->s.inputs.count; f++)
        assert_int_equal(shardplan_step_output_rows(p->step, f), own_batch(p)->features[f].rows);
}

void pass_check_forward(pass *p)
{
    trial *t = p->t;
    free(p->looked_up.values);
    p->looked_up = look(t);
    model_check_renorm(&t->d, p->batches, &t->tables, &p->looked_up);
    accept_tables(t, look(t));
    int64_t written = 0;
    for (size_t f = 0; f < p->s.outputs.count; f++)
        written += own_batch(p)->features[f].rows * t->d.tables[design_table_of(&t->d, f)].dim;
    const float *outputs = staged_fetch(&p->s, OUTPUTS, written);
    for (size_t f = 0; written > 0 && f < p->s.outputs.count; f++)
        model_check_output(&t->d, own_batch(p), f, &t->tables, outputs + p->s.places[f].first_value,
                           p->s.places[f].stride);
    t->bits = sp_hash(t->bits, outputs, p->s.mirrors[OUTPUTS].bytes);
}

void pass_forward(pass *p)
{
    shardplan_error *error = NULL;
    assert_ok(shardplan_forward(p->step, &p->s.outputs, NULL, &error), &error);
    pass_check_forward(p);
}

void pass_check_backward(pass *p)
{
    trial *t = p->t;
    const feature_batch *features = own_batch(p)->features;
    int64_t written = 0;
    for (size_t f = 0; f < p->s.inputs.count; f++)
        written += p->s.places[f].wants_weights_grad ? features[f].count : 0;
    const float *grads = staged_fetch(&p->s, WEIGHTS_GRADS, written);
    for (size_t f = 0; f < p->s.inputs.count; f++) {
        if (p->s.places[f].wants_weights_grad)
            model_check_weights_grad(&t->d, own_batch(p), f, &t->tables,
                                     grads + p->s.places[f].first_id);
    }
    t->bits = sp_hash(t->bits, grads, p->s.mirrors[WEIGHTS_GRADS].bytes);
    model_add_backward(&t->d, p->batches, &p->looked_up, &t->update);
    if (t->defers)
        trial_assert_unchanged(t);
    else
        trial_check_update(t, 1);
}

void pass_backward(pass *p)
{
    const shardplan_call call = {.size = sizeof call,
                                 .gradient_scale = p->t->update.gradient_scale,
                                 .has_gradient_scale = true,
                                 .deferred = p->t->defers};
    shardplan_error *error = NULL;
    assert_ok(shardplan_backward(p->step, &p->s.gradients, &call, &error), &error);
    pass_check_backward(p);
}

void pass_run(pass *p, uint64_t seed)
{
    const bool training = design_trains(&p->t->d);
    pass_draw(p, seed);
    pass_route(p, training);
    pass_forward(p);
    if (training)
        pass_backward(p);
}

void assert_refused(shardplan_status got, shardplan_error **error, shardplan_status want,
                    const char *text)
{
    const char *message = shardplan_error_message(*error);
    sp_assert_same_on_all_ranks(message, strlen(message));
    assert_fails(got, error, want, text);
}

int start_varied(void **state)
{
    static trial t;
    static pass p;
    const design d = design_varied();
    trial_start(&t, &d, 1);
    pass_start(&p, &t);
    *state = &p;
    return 0;
}

int end_varied(void **state)
{
    pass *p = *state;
    pass_run(p, 99);
    pass_end(p);
    trial_end(p->t);
    return 0;
}
