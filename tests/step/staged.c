#include "tests/step/staged.h"

#include "tests/support/weights.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_GAP = 3 };

static void mirror_create(staged *s, mirror_kind kind, int64_t count, size_t size)
{
    mirror *m = &s->mirrors[kind];
    shardplan_error *error = NULL;
    void *device;
    m->bytes = (count + MOST_GAP) * size;
    m->host = memset(sp_test_alloc(m->bytes, 1), STAGED_FILLER, m->bytes);
    assert_ok(shardplan_runtime_alloc(s->runtime, m->bytes, &device, &error), &error);
    m->device = device;
}

static void mirror_upload(staged *s, mirror_kind kind)
{
    const mirror *m = &s->mirrors[kind];
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_upload(s->runtime, m->device, m->host, m->bytes, &error), &error);
}

static size_t index_bytes(shardplan_index_type type)
{
    return type == SHARDPLAN_INT64 ? sizeof(int64_t) : sizeof(int32_t);
}

static void put_index(mirror *m, shardplan_index_type type, int64_t at, int64_t value)
{
    if (type == SHARDPLAN_INT64)
        ((int64_t *)m->host)[at] = value;
    else
        ((int32_t *)m->host)[at] = (int32_t)value;
}

static float *device_floats(staged *s, mirror_kind kind, int64_t at)
{
    return (float *)s->mirrors[kind].device + at;
}

/* All features' ids lie in one array. A feature points at its start, with offsets into all of it,
 * or at its own part. */
static void stage_input(staged *s, size_t f, const table_design *table, const batch *b,
                        int64_t all_ids, sp_dice *dice)
{
    const feature_batch *feature = &b->features[f];
    shardplan_input *input = &s->input_list[f];
    const int64_t first = s->places[f].first_id, first_bound = (int64_t)f * (b->bags + 1);
    const bool fixed = feature->length && (sp_one_in(dice, 2) || table->fixed);
    const bool by_offsets = !fixed && !sp_one_in(dice, 3);
    const int64_t base = by_offsets && sp_one_in(dice, 2) ? 0 : first;
    input->ids = s->mirrors[IDS].device + base * index_bytes(input->id_type);
    input->id_count = base == 0 ? all_ids : feature->count;
    for (int64_t i = 0; i < feature->count; i++)
        put_index(&s->mirrors[IDS], input->id_type, first + i, design_id(table, feature->ids[i]));
    for (int64_t i = 0; i < feature->bags + by_offsets; i++)
        put_index(&s->mirrors[BOUNDS], input->offset_type, first_bound + i,
                  by_offsets ? first - base + feature->offsets[i]
                             : feature->offsets[i + 1] - feature->offsets[i]);
    const void *bounds = s->mirrors[BOUNDS].device + first_bound * index_bytes(input->offset_type);
    if (fixed)
        input->bag_length = feature->length;
    else
        *(by_offsets ? &input->offsets : &input->lengths) = bounds;
    if (feature->weights) {
        memcpy((float *)s->mirrors[ID_WEIGHTS].host + first, feature->weights,
               feature->count * sizeof(float));
        input->weights = device_floats(s, ID_WEIGHTS, base);
        s->gradient_list[f].weights_grad =
            s->places[f].wants_weights_grad ? device_floats(s, WEIGHTS_GRADS, base) : NULL;
    }
    input->absent = feature->absent;
    input->has_bags = feature->bags != b->bags;
    input->bags = input->has_bags ? feature->bags : 0;
    /* An empty tensor of PyTorch has no address. */
    if (feature->count == 0 && base == first && sp_one_in(dice, 2)) {
        input->ids = input->weights = s->gradient_list[f].weights_grad = NULL;
        input->id_count = 0;
    }
}

static void stage_inputs(staged *s, const design *d, const batch *b, sp_dice *dice)
{
    shardplan_input types = {.id_type = sp_one_in(dice, 2), .offset_type = sp_one_in(dice, 2)};
    for (size_t t = 0; t < d->table_count; t++)
        types.id_type = d->tables[t].ids == SHARDPLAN_IDS_ROWS ? types.id_type : SHARDPLAN_INT64;
    int64_t all_ids = 0;
    for (size_t f = 0; f < s->inputs.count; f++) {
        s->input_list[f] = types;
        s->places[f].first_id = all_ids + sp_draw_between(dice, 0, MOST_GAP);
        all_ids = s->places[f].first_id + b->features[f].count;
    }
    mirror_create(s, IDS, all_ids, index_bytes(types.id_type));
    mirror_create(s, BOUNDS, (int64_t)s->inputs.count * (b->bags + 1),
                  index_bytes(types.offset_type));
    mirror_create(s, ID_WEIGHTS, all_ids, sizeof(float));
    mirror_create(s, WEIGHTS_GRADS, all_ids, sizeof(float));
    for (size_t f = 0; f < s->inputs.count; f++)
        stage_input(s, f, &d->tables[design_table_of(d, f)], b, all_ids, dice);
}

static int64_t dim_of(const design *d, size_t feature)
{
    return d->tables[design_table_of(d, feature)].dim;
}

/* Side by side in one matrix, or each packed. Returns the floats that they take. */
static int64_t place_matrices(staged *s, const design *d, const batch *b, bool joined, int64_t gap)
{
    int64_t end = 0, rows = 0;
    for (size_t f = 0; f < s->outputs.count; f++) {
        s->places[f].first_value = end;
        end += gap + dim_of(d, f) * (joined ? 1 : b->features[f].rows);
        rows = SP_MAX(rows, b->features[f].rows);
    }
    for (size_t f = 0; f < s->outputs.count; f++)
        s->places[f].stride = joined ? end : dim_of(d, f);
    return joined ? end * rows : end;
}

/* Moves a feature's values between two types, within their room. */
static void convert(staged *s, mirror_kind kind, size_t f, shardplan_dtype from, shardplan_dtype to)
{
    const int64_t dim = s->places[f].dim, stride = s->places[f].stride,
                  count = s->places[f].rows * dim;
    char *start = (char *)((float *)s->mirrors[kind].host + s->places[f].first_value);
    float *values = SP_TEST_NEW(float, count);
    for (int pass = 0; pass < 2; pass++) {
        const int64_t bytes = (int64_t)sp_dtype_bytes(pass ? to : from);
        for (int64_t i = 0; i < count; i++) {
            char *place =
                start + (stride == dim ? i * bytes : i / dim * stride * 4 + i % dim * bytes);
            if (pass) {
                sp_store_weight(place, to, 0, values[i]);
            } else {
                values[i] = sp_load_weight(place, from, 0);
                memset(place, STAGED_FILLER, bytes);
            }
        }
    }
    free(values);
}

static int64_t stride_in(const staged *s, size_t f, shardplan_dtype dtype)
{
    const int64_t stride = s->places[f].stride;
    return stride == s->places[f].dim ? 0 : stride * 4 / (int64_t)sp_dtype_bytes(dtype);
}

static void stage_matrices(staged *s, const design *d, const batch *b, sp_dice *dice)
{
    const bool joined = sp_one_in(dice, 2);
    const int64_t count = place_matrices(s, d, b, joined, sp_draw_between(dice, 0, 1));
    mirror_create(s, OUTPUTS, count, sizeof(float));
    mirror_create(s, GRADIENTS, count, sizeof(float));
    for (size_t f = 0; f < s->outputs.count; f++) {
        const int64_t first = s->places[f].first_value, dim = dim_of(d, f);
        for (int64_t row = 0; row < b->features[f].rows; row++)
            memcpy((float *)s->mirrors[GRADIENTS].host + first + row * s->places[f].stride,
                   b->features[f].gradient + row * dim, dim * sizeof(float));
        s->places[f].rows = b->features[f].rows;
        s->places[f].dim = dim;
        s->output_list[f].dtype = b->features[f].output_type;
        s->gradient_list[f].dtype = b->features[f].gradient_type;
        if (b->features[f].rows == 0)
            continue;
        convert(s, GRADIENTS, f, SHARDPLAN_FP32, s->gradient_list[f].dtype);
        s->output_list[f].data = device_floats(s, OUTPUTS, first);
        if (!d->tables[design_table_of(d, f)].frozen || s->gradient_list[f].weights_grad ||
            sp_one_in(dice, 2))
            s->gradient_list[f].data = device_floats(s, GRADIENTS, first);
        s->output_list[f].row_stride = stride_in(s, f, s->output_list[f].dtype);
        s->gradient_list[f].row_stride = stride_in(s, f, s->gradient_list[f].dtype);
    }
}

void staged_create(staged *s, shardplan_runtime *runtime, const design *d, const batch *b,
                   uint64_t seed)
{
    const size_t count = design_feature_count(d), size = sizeof(shardplan_matrix);
    *s = (staged){
        .runtime = runtime,
        .inputs = {sizeof s->inputs, b->bags, s->input_list, count, sizeof *s->input_list, 0},
        .outputs = {sizeof s->outputs, s->output_list, count, size},
        .gradients = {sizeof s->gradients, s->gradient_list, count, size}};
    sp_dice dice = {.seed = seed};
    for (size_t f = 0; f < count; f++)
        s->places[f].wants_weights_grad =
            b->features[f].weights && !(d->mixed && sp_one_in(&dice, 2));
    stage_inputs(s, d, b, &dice);
    stage_matrices(s, d, b, &dice);
    for (mirror_kind kind = IDS; kind < MIRRORS; kind++)
        mirror_upload(s, kind);
}

void staged_destroy(staged *s)
{
    for (mirror_kind kind = IDS; s->runtime && kind < MIRRORS; kind++) {
        shardplan_runtime_free(s->runtime, s->mirrors[kind].device);
        free(s->mirrors[kind].host);
    }
    s->runtime = NULL;
}

void staged_spoil_inputs(staged *s)
{
    for (mirror_kind kind = IDS; kind <= ID_WEIGHTS; kind++) {
        memset(s->mirrors[kind].host, STAGED_FILLER, s->mirrors[kind].bytes);
        mirror_upload(s, kind);
    }
}

const float *staged_fetch(staged *s, mirror_kind kind, int64_t written)
{
    const mirror *m = &s->mirrors[kind];
    shardplan_error *error = NULL;
    assert_ok(shardplan_runtime_download(s->runtime, m->host, m->device, m->bytes, &error), &error);
    for (size_t f = 0; kind == OUTPUTS && f < s->outputs.count; f++)
        convert(s, OUTPUTS, f, s->output_list[f].dtype, SHARDPLAN_FP32);
    int64_t changed = 0;
    for (size_t i = 0; i < m->bytes / sizeof(uint32_t); i++)
        changed += ((const uint32_t *)m->host)[i] != STAGED_FILLER * 0x01010101U;
    assert_int_equal(changed, written);
    return (const float *)m->host;
}
