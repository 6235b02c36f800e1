#include "tests/step/model.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double half_a_unit[] = {
    [SHARDPLAN_FP32] = 0x1p-24, [SHARDPLAN_FP16] = 0x1p-11, [SHARDPLAN_BF16] = 0x1p-8};

typedef struct {
    const design *d;
    const char *what;
    size_t index; /* of the table or feature */
    bool rounds_at_random;
} subject;

/* Allows for fp32 sums, which are longer in a large batch, and for one rounding to `dtype`. */
static void expect(const subject *of, int64_t row, int64_t column, double got, double want,
                   shardplan_dtype dtype)
{
    const double sums = of->d->bags > 100 ? 1e-3 : 3e-5;
    if (!(fabs(got - want) <=
          sums * (1 + fabs(want)) + (1 + of->rounds_at_random) * half_a_unit[dtype] * fabs(want)))
        fail_msg("seed %" PRIu64 ", rank %d of %d: %s %zu has %.9g at [%" PRId64 "][%" PRId64
                 "]; the model has %.9g",
                 of->d->seed, sp_test_rank(), sp_test_size(), of->what, of->index, got, row, column,
                 want);
}

static void expect_untouched(const design *d, size_t t, array_kind kind, int64_t row,
                             const snapshot *before, const snapshot *after)
{
    const int64_t width = array_width(&d->tables[t], kind);
    if (memcmp(before->arrays[t][kind] + row * width, after->arrays[t][kind] + row * width,
               width * sizeof(float)) != 0)
        fail_msg("seed %" PRIu64 ": row %" PRId64 " of table %zu changed in array %d", d->seed, row,
                 t, (int)kind);
}

/* Marks the rows that any rank and feature names, padding included. Release it with free(). */
static bool *named_rows(const design *d, size_t t, const batch *batches)
{
    bool *named = SP_TEST_NEW(bool, d->tables[t].rows);
    for (size_t f = 0; f < design_feature_count(d); f++) {
        for (int rank = 0; design_table_of(d, f) == t && rank < sp_test_size(); rank++) {
            for (int64_t i = 0; i < batches[rank].features[f].count; i++)
                named[batches[rank].features[f].ids[i]] = true;
        }
    }
    return named;
}

static double norm_of(const table_design *table, const float *row)
{
    double powers = 0, largest = 0;
    for (int64_t c = 0; c < table->dim; c++) {
        powers += pow(fabsf(row[c]), table->norm_type);
        largest = fmax(largest, fabsf(row[c]));
    }
    return isinf(table->norm_type) ? largest : pow(powers, 1 / table->norm_type);
}

static void check_renormed_row(const subject *of, int64_t row, const snapshot *before,
                               const snapshot *after)
{
    const table_design *table = &of->d->tables[of->index];
    const float *old = before->arrays[of->index][WEIGHTS] + row * table->dim;
    const double norm = norm_of(table, old);
    const double scale = norm > table->max_norm ? table->max_norm / (norm + 1e-7) : 1;
    for (int64_t c = 0; c < table->dim; c++)
        expect(of, row, c, after->arrays[of->index][WEIGHTS][row * table->dim + c], old[c] * scale,
               table->dtype);
}

void model_check_renorm(const design *d, const batch *batches, const snapshot *before,
                        const snapshot *after)
{
    for (size_t t = 0; t < d->table_count; t++) {
        bool *named = named_rows(d, t, batches);
        for (int64_t row = 0; row < d->tables[t].rows; row++) {
            if (d->tables[t].max_norm > 0 && named[row])
                check_renormed_row(&(subject){d, "after max_norm, table", t, false}, row, before,
                                   after);
            else
                expect_untouched(d, t, WEIGHTS, row, before, after);
            expect_untouched(d, t, STATE, row, before, after);
            expect_untouched(d, t, SECOND_STATE, row, before, after);
        }
        free(named);
    }
}

/* One row of a feature's output. In each column it is a sum of its ids' rows, each with a share. */
typedef struct {
    const table_design *table;
    const float *rows;
    const feature_batch *feature;
    int64_t start, end, counted;
} bag;

static bag bag_at(const design *d, const batch *b, size_t f, const snapshot *tables, int64_t index)
{
    const size_t t = design_table_of(d, f);
    bag result = {&d->tables[t], tables->arrays[t][WEIGHTS], &b->features[f], index, index + 1, 0};
    if (result.table->pooling != SHARDPLAN_POOL_NONE) {
        result.start = result.feature->offsets[index];
        result.end = result.feature->offsets[index + 1];
    }
    for (int64_t i = result.start; i < result.end; i++)
        result.counted += result.feature->ids[i] != result.table->padding;
    return result;
}

static double value_at(const bag *b, int64_t i, int64_t column)
{
    return b->rows[b->feature->ids[i] * b->table->dim + column];
}

static bool is_padding(const bag *b, int64_t i)
{
    return b->feature->ids[i] == b->table->padding;
}

static bool is_first_maximum(const bag *b, int64_t i, int64_t column)
{
    const double value = value_at(b, i, column);
    for (int64_t other = b->start; other < b->end; other++) {
        const double rival = value_at(b, other, column);
        if (!is_padding(b, other) && (rival > value || (rival == value && other < i)))
            return false;
    }
    return true;
}

static double share_of(const bag *b, int64_t i, int64_t column)
{
    if (is_padding(b, i))
        return b->table->pooling == SHARDPLAN_POOL_NONE;
    if (b->table->pooling == SHARDPLAN_POOL_MAX)
        return is_first_maximum(b, i, column);
    if (b->table->pooling == SHARDPLAN_POOL_MEAN)
        return 1 / (double)b->counted;
    return b->feature->weights ? b->feature->weights[i] : 1;
}

void model_check_output(const design *d, const batch *mine, size_t feature, const snapshot *tables,
                        const float *got, int64_t stride)
{
    const subject of = {d, "the output of feature", feature, false};
    for (int64_t row = 0; row < mine->features[feature].rows; row++) {
        const bag b = bag_at(d, mine, feature, tables, row);
        for (int64_t c = 0; c < b.table->dim; c++) {
            double want = 0;
            for (int64_t i = b.start; i < b.end; i++)
                want += share_of(&b, i, c) * value_at(&b, i, c);
            expect(&of, row, c, got[row * stride + c], want, b.feature->output_type);
        }
    }
}

void model_check_weights_grad(const design *d, const batch *mine, size_t feature,
                              const snapshot *tables, const float *got)
{
    const subject of = {d, "the weights_grad of feature", feature, false};
    for (int64_t row = 0; row < mine->features[feature].bags; row++) {
        const bag b = bag_at(d, mine, feature, tables, row);
        for (int64_t i = b.start; i < b.end; i++) {
            double want = 0;
            for (int64_t c = 0; c < b.table->dim && !is_padding(&b, i); c++)
                want += value_at(&b, i, c) * b.feature->gradient[row * b.table->dim + c];
            expect(&of, row, i - b.start, got[i], want, SHARDPLAN_FP32);
        }
    }
}

static void add_gradients(const design *d, const batch *from, size_t feature,
                          const snapshot *looked_up, model_update *update)
{
    const size_t t = design_table_of(d, feature);
    for (int64_t row = 0; row < from->features[feature].rows; row++) {
        const bag b = bag_at(d, from, feature, looked_up, row);
        const int64_t dim = b.table->dim;
        for (int64_t i = b.start; i < b.end; i++) {
            update->named[t][b.feature->ids[i]] |= !is_padding(&b, i);
            for (int64_t c = 0; c < dim && !is_padding(&b, i); c++)
                update->sums[t][b.feature->ids[i] * dim + c] += update->gradient_scale *
                                                                share_of(&b, i, c) *
                                                                b.feature->gradient[row * dim + c];
        }
    }
}

void model_add_backward(const design *d, const batch *batches, const snapshot *looked_up,
                        model_update *update)
{
    for (size_t f = 0; f < design_feature_count(d); f++) {
        const size_t t = design_table_of(d, f);
        if (d->tables[t].frozen || batches->features[f].absent)
            continue;
        if (!update->sums[t]) {
            update->sums[t] = SP_TEST_NEW(double, d->tables[t].rows * d->tables[t].dim);
            update->named[t] = SP_TEST_NEW(bool, d->tables[t].rows);
        }
        for (int rank = 0; rank < sp_test_size(); rank++)
            add_gradients(d, &batches[rank], f, looked_up, update);
    }
}

double model_norm(const design *d, const model_update *update)
{
    double squares = 0;
    for (size_t t = 0; t < d->table_count; t++) {
        for (int64_t i = 0; update->sums[t] && i < d->tables[t].rows * d->tables[t].dim; i++)
            squares += update->sums[t][i] * update->sums[t][i];
    }
    return sqrt(squares);
}

static void check_updated_row(const design *d, size_t t, int64_t row, double scale,
                              const model_update *update, const snapshot *before,
                              const snapshot *after)
{
    const table_design *table = &d->tables[t];
    const subject weights = {d, "after the update, table", t, table->stochastic},
                  state = {d, "the state of table", t, false};
    float *const *old = before->arrays[t], *const *new = after->arrays[t];
    const double rate = update->rates[t], step = (double)update->steps[t];
    const double shrink = table->decoupled ? rate * table->weight_decay : 0;
    const bool by_row =
        table->optimizer == SHARDPLAN_ROWWISE_ADAGRAD || table->optimizer == SHARDPLAN_ROWWISE_ADAM;
    double *g = update->sums[t] + row * table->dim, mean_square = 0;
    for (int64_t c = 0; c < table->dim; c++) {
        g[c] = scale * g[c] +
               (table->decoupled ? 0 : table->weight_decay) * old[WEIGHTS][row * table->dim + c];
        mean_square += g[c] * g[c] / (double)table->dim;
    }
    for (int64_t c = 0; c < table->dim; c++) {
        const int64_t at = row * table->dim + c, square_at = by_row ? row : at;
        const double square = by_row ? mean_square : g[c] * g[c];
        double change = g[c];
        if (table->optimizer >= SHARDPLAN_ADAM) {
            const double m = DESIGN_BETA1 * old[STATE][at] + (1 - DESIGN_BETA1) * g[c];
            const double v =
                DESIGN_BETA2 * old[SECOND_STATE][square_at] + (1 - DESIGN_BETA2) * square;
            expect(&state, row, c, new[STATE][at], m, SHARDPLAN_FP32);
            expect(&state, row, c, new[SECOND_STATE][square_at], v, SHARDPLAN_FP32);
            change = sqrt(1 - pow(DESIGN_BETA2, step)) / (1 - pow(DESIGN_BETA1, step)) * m /
                     (sqrt(v) + DESIGN_EPS);
        } else if (table->optimizer != SHARDPLAN_SGD) {
            const double s = old[STATE][square_at] + square;
            expect(&state, row, c, new[STATE][square_at], s, SHARDPLAN_FP32);
            change = g[c] / (sqrt(s) + DESIGN_EPS);
        }
        expect(&weights, row, c, new[WEIGHTS][at], old[WEIGHTS][at] * (1 - shrink) - rate * change,
               table->dtype);
    }
}

void model_check_update(const design *d, model_update *update, double scale, const snapshot *before,
                        const snapshot *after)
{
    for (size_t t = 0; t < d->table_count; t++) {
        update->steps[t] += update->sums[t] != NULL;
        for (int64_t row = 0; row < d->tables[t].rows; row++) {
            const bool touched = update->sums[t] && update->named[t][row];
            if (touched)
                check_updated_row(d, t, row, scale, update, before, after);
            for (array_kind kind = WEIGHTS; !touched && kind < ARRAY_KINDS; kind++)
                expect_untouched(d, t, kind, row, before, after);
        }
    }
    model_drop(update);
}

void model_drop(model_update *update)
{
    for (size_t t = 0; t < MOST_TABLES; t++) {
        free(update->sums[t]);
        free(update->named[t]);
        update->sums[t] = NULL;
        update->named[t] = NULL;
    }
}
