/* What the kernels are asked to do. A stage passes all its jobs in one call. The arrays of jobs are
 * host memory, free again when the call returns; every pointer inside one is device memory, aligned
 * only to its element. A job may be empty, and its pointers are then not used. */
#ifndef SP_KERNELS_JOBS_H
#define SP_KERNELS_JOBS_H

#include "base/quantize.h"
#include "base/random.h"
#include "kernels/map.h"

#include <shardplan/types.h>

#include <math.h>

/* No row, position or slot. */
#define SP_NONE UINT32_MAX
/* The most ids or bags in one list, and in all the lookups of one update_rows call. */
#define SP_MAX_IDS INT32_MAX
/* A GPU pools a bag of more ids than this in pieces. */
#define SP_LONG_BAG 256

#define SP_MEASURED_IDS 256

/* Rows of a parameter on this rank, packed. There are at most 2^31. */
typedef struct {
    void *weights;   /* [rows][row_bytes] */
    float *state[2]; /* each [rows][width] or [rows], as the rule has it; NULL where unused */
    uint32_t rows, width;
    shardplan_dtype dtype;
    uint32_t row_bytes;
    uint32_t *changed; /* NULL; or a bit for each row, which a kernel that changes it sets */
} sp_cell;

/* Checked bags of ids. */
typedef struct {
    uint32_t *ids;       /* [count] */
    uint64_t *keys;      /* [count], or NULL: what travels for a dynamic table, in place of ids */
    uint32_t *offsets;   /* [bags + 1], from 0 to count; NULL: one id per bag */
    float *weights;      /* [count], or NULL */
    uint32_t *positions; /* [count]: each id's position in its feature; NULL: its index here */
    uint32_t bags, count;
    bool has_long_bag; /* a hint, from check_ids */
} sp_list;

/* One row per bag: pooled values on the way out, gradients on the way back. */
typedef struct {
    void *values;
    uint32_t *winners; /* for max, or NULL: the position of each column's first maximum */
    int64_t stride, winner_stride; /* in elements */
    shardplan_dtype dtype;         /* a float type; what is written is rounded once, to nearest */
} sp_bag_matrix;

SP_SHARED_INLINE size_t sp_float_bytes(shardplan_dtype dtype)
{
    return dtype == SHARDPLAN_FP32 ? 4 : 2;
}

SP_SHARED_INLINE void *sp_bag_values(const sp_bag_matrix *matrix, int64_t bag)
{
    return (char *)matrix->values + bag * matrix->stride * (int64_t)sp_float_bytes(matrix->dtype);
}

/* The order of max: NaN is below every number, so that no way of cutting a bag changes its winner.
 */
SP_SHARED_INLINE bool sp_exceeds(float value, float other)
{
    return !(value <= other) && !isnan(value);
}

/* For the largest |w| of a row, which is NaN if any is. */
SP_SHARED_INLINE float sp_greater(float a, float b)
{
    return a > b || isnan(a) ? a : b;
}

/* Initial weights: sp_initial_weight(sp_random_at(key, row), column, low, span), with row and
 * column counted in the whole parameter. */
typedef struct {
    sp_cell cell;
    uint64_t key;
    int64_t first_row, first_column;
    uint32_t padding; /* this row of the cell starts at 0 */
    float low, span;
    /* Each NULL, or [cell.rows]: which rows to fill, and what stands for each one's number. */
    const uint32_t *rows;
    const uint64_t *keys;
    uint32_t row_width; /* a quantized row is scaled by all its columns */
} sp_fill;

SP_SHARED_INLINE uint64_t sp_fill_key(const sp_fill *job, uint64_t index)
{
    return sp_random_at(job->key, job->keys ? job->keys[index] : (uint64_t)job->first_row + index);
}

SP_SHARED_INLINE void sp_fill_quantized(const sp_fill *job, uint64_t index)
{
    const sp_cell cell = job->cell;
    const uint64_t row = job->rows ? job->rows[index] : index, key = sp_fill_key(job, index);
    const float low = row == job->padding ? 0 : job->low;
    const float span = row == job->padding ? 0 : job->span;
    float least = sp_initial_weight(key, 0, low, span), greatest = least;
    for (uint32_t column = 1; span != 0 && column < job->row_width; column++) {
        const float value = sp_initial_weight(key, column, low, span);
        least = SP_MIN(value, least);
        greatest = SP_MAX(value, greatest);
    }
    char *out = (char *)cell.weights + row * cell.row_bytes;
    const sp_quantizer quantizer = sp_start_row(out, cell.dtype, cell.width, least, greatest);
    if (span == 0 && low == 0) { /* as before every load, so it must be quick */
        memset(out, 0, sp_wholes_bytes(cell.dtype, cell.width));
        return;
    }
    for (uint32_t c = 0; c < cell.width; c++)
        sp_put_whole(out, cell.dtype, c,
                     sp_quantize(quantizer, sp_initial_weight(key, (uint64_t)job->first_column + c,
                                                              low, span)));
}

/* ---- Route: check_ids, then bucketize ---- */

typedef enum { SP_BY_OFFSETS, SP_BY_LENGTHS, SP_BY_FIXED_LENGTH } sp_bag_form;

typedef enum {
    SP_INPUT_OK,
    SP_BAD_OFFSET,   /* offsets[place] is negative, below the one before it, or past the capacity */
    SP_BAD_LENGTH,   /* lengths[place] is negative, or takes the sum past the capacity */
    SP_TOO_MANY_IDS, /* the bags hold `value` ids, more than SP_MAX_IDS */
    SP_BAD_ID        /* ids[place], with place counted from the start of the array */
} sp_input_fault;

/* Of several faults, it holds the first kind in the order above, at its lowest place. */
typedef struct {
    int64_t first;     /* where the bags start in the id array */
    uint32_t count;    /* ids in the bags */
    bool one_per_bag;  /* as also when there is no bag */
    bool has_long_bag; /* only a device that needs this hint gives it */
    sp_input_fault fault;
    int64_t place, value;
} sp_checked_ids;

typedef struct {
    uint32_t ids, bags; /* in a band, padding included; empty bags do not count */
} sp_band_count;

/* Where a bucketized id went. Only a bag's first id in each band has a slot. */
typedef struct {
    uint32_t band;
    uint32_t slot; /* its partial bag in the band's list, or SP_NONE */
} sp_pick;

typedef struct {
    /* The caller's bags, not yet checked. With a fixed length, the host has checked that they fit
     * the capacity and SP_MAX_IDS. */
    const void *ids, *bounds; /* bounds: offsets or lengths */
    const float *weights;     /* indexed as ids, or NULL */
    int64_t capacity, bag_length;
    uint32_t bags;
    sp_bag_form form;
    bool wide_ids, wide_bounds; /* int64_t, else int32_t */

    int64_t rows, padding; /* padding: -1 for none; of raw ids, `rows` */
    int64_t padding_id;    /* as the caller has it */
    bool has_raw_ids;      /* then no id is bad */
    bool unpooled;         /* every id is a bag of its own, once the bounds are checked */
    /* Bucketized: band b has rows cuts[b] to cuts[b + 1], none is empty, and ids are sent less
     * cuts[b]. NULL: one list of all ids and bags, and bands is 1. */
    const int64_t *cuts;
    uint32_t bands;
    uint32_t first_band; /* its place in the call's band counts and lists */

    /* [bags + 1], written by check_ids: the bags' bounds, from 0. Unspecified where that finds
     * one id per bag, or the feature is unpooled. */
    uint32_t *offsets;
    /* NULL, or [room] for a list that stays on this rank. If its ids fit, check_ids writes them
     * here, and any weights: so they are read only once. */
    uint32_t *own_ids;
    float *own_weights;
    uint32_t room;

    /* The rest is for bucketize alone. */
    sp_checked_ids checked;
    float *scales;    /* [bags], or NULL: 1 / the bag's ids that are not padding; 0 for none */
    sp_pick *picks;   /* [count] if bucketized */
    uint32_t *places; /* [count], or NULL: each bucketized id's index in its band's list */
} sp_feature_job;

/* For raw ids, their slot. Their padding has no row, and so goes with the last band. */
SP_SHARED_INLINE int64_t sp_row_named(const sp_feature_job *job, int64_t id)
{
    if (!job->has_raw_ids)
        return id;
    return job->padding >= 0 && id == job->padding_id ? job->rows
                                                      : sp_slot_of(sp_mix((uint64_t)id), job->rows);
}

/* What a check leaves on the device, where the host does not wait for it. */
typedef struct {
    float is_raised; /* 0 or 1; a float, so that ranks can reduce it */
    uint64_t scratch;
} sp_alarm;

/* Lists each id once, in the order of their first places. */
typedef struct {
    const void *ids; /* [count] */
    bool wide;
    uint32_t count;
    const uint32_t *skipped; /* NULL; or [count], where all but 0 leaves that id out */
    int64_t *distinct;       /* [count] */
    uint32_t *found;         /* how many those are; not written for a count of 0 */
    /* NULL; or [count], which get each id's place in `distinct`, and SP_NONE for padding. */
    uint32_t *indexes;
    bool has_padding;
    int64_t padding;
} sp_dedupe;

/* ---- Forward and backward ---- */

/* One list against one cell. An id names row id - first_row, and takes no part if that is outside
 * the cell or equals `padding`. */
typedef struct {
    sp_cell cell;
    sp_list list;
    sp_bag_matrix matrix;
    const float *scales; /* [bags], or NULL: multiplies each bag's sum, and its gradient */
    float *id_values;    /* [count], for weight_gradients */
    float factor;        /* multiplies its gradients in update_rows */
    uint32_t first_row;
    uint32_t padding; /* a row of the cell, or SP_NONE */
    bool is_max;      /* a bag with no id left gives zeros, and SP_NONE as its winners */
    bool all_inside;  /* a promise that no id is outside the cell, which spares a test */
} sp_lookup;

/* Whole bags and their partial bags, parts[first_part] onward.
 *
 * Without picks, bag b has row b of each part. With them, it has row `slot` of part `band` for each
 * of picks[offsets[b]] to picks[offsets[b + 1] - 1] that has a slot; NULL offsets: just picks[b].
 */
typedef struct {
    sp_bag_matrix whole;
    const float *scales; /* [bags], or NULL */
    const uint32_t *offsets;
    const sp_pick *picks;
    uint32_t bags, width;
    uint32_t first_part, parts;
    /* The largest value wins, and of equal ones the lowest winner; a part's SP_NONE takes no part.
     * Parts may lack winners only where there is one part, no picks and no whole.winners. */
    bool is_max;
} sp_merge;

/* out[i] is the sum, in order, of element i of arrays[first_array] onward. With picks, the arrays
 * are [bands][arrays], and it is that of element places[i] of the arrays of band picks[i].band. */
typedef struct {
    float *out; /* may be one of the arrays, where there are no picks */
    const sp_pick *picks;
    const uint32_t *places;
    uint64_t count;
    uint32_t first_array, arrays;
    bool is_max; /* sp_greater() in place of the sum */
} sp_reduction;

typedef struct {
    void *to;
    const void *from; /* NULL: zeros */
    uint64_t bytes;   /* a multiple of 4 */
} sp_copy;

/* With g = scale * the summed gradient + decay * w, and then w -= shrink * w:
 *   sgd              w -= rate g
 *   adagrad          s += g^2; w -= rate g / (sqrt(s) + eps)
 *   rowwise adagrad  the same, with s += sum(g^2 over the whole row) / row_width
 *   adam             m += decay1 (g - m); v += decay2 (g^2 - v); w -= rate m / (sqrt(v) + eps)
 *   rowwise adam     the same, with v += decay2 (sum(g^2 over the whole row) / row_width - v) */
typedef struct {
    shardplan_optimizer_type type;
    float scale, rate, eps, decay1, decay2, decay, shrink;
    uint32_t row_width;
    /* Not 0: a 16-bit w is rounded by sp_round_at_random(), with sp_rounding_bits() of
     * sp_random_at(rounding_key, its row) and its column, both counted in the whole parameter. */
    uint64_t rounding_key;
    int64_t first_row, first_column;
    const sp_entry *entries; /* of a dynamic table, whose keys stand for the rows' numbers */
} sp_rule;

SP_SHARED_INLINE uint64_t sp_row_rounding_key(const sp_rule *rule, size_t row)
{
    return sp_random_at(rule->rounding_key,
                        rule->entries ? rule->entries[row].key : (uint64_t)rule->first_row + row);
}

typedef enum {
    /* Sums each row's gradient and applies the rule. An id's gradient is that of its bag, times
     * its weight, its bag's scale and its lookup's factor; for max, in the columns whose winner is
     * the id's position. */
    SP_APPLY_RULE,
    /* Writes that sum, unscaled, to its row of `dense`, and 1 to any mark. Other rows stay. */
    SP_ACCUMULATE,
    /* Changes nothing, and leaves parts of the sum of the squares of those sums in square_sums. */
    SP_MEASURE,
    /* Scales a row whose norm exceeds max_norm by max_norm / (norm + 1e-7). Reads no matrix. */
    SP_RENORM
} sp_row_action;

/* Acts once on each row that lookups[first_lookup] onward name. They all have this cell, which is
 * not quantized. Sums must not depend on timing or on the number of threads. */
typedef struct {
    sp_cell cell;
    sp_row_action action;
    uint32_t first_lookup, lookups;
    sp_rule rule;
    float max_norm, norm_type; /* norm_type may be INFINITY */
    float *dense;              /* [rows][width], or [rows][width + 1] with has_marks */
    bool has_marks;
    float *square_sums; /* [ids in the lookups / SP_MEASURED_IDS + 1], given as zeros */
    /* NULL, or [min(rows, ids in the lookups)] where the row has columns in other cells. The first
     * pass then changes nothing, and writes one number per named row: the sum of g^2, the sum of
     * |w|^norm_type, or the largest |w|. The second reads the whole row's from the same place. The
     * device picks the places, from this job's rows, ids and padding alone. */
    float *row_sums;
} sp_row_update;

/* Applies a rule to whole rows, from a dense gradient. */
typedef struct {
    sp_cell cell;
    sp_rule rule;
    const float *gradient; /* [rows][width], or [rows][width + 1] with has_marks */
    bool has_marks;        /* a row whose last column is 0 is left alone */
    float *square_sums;    /* NULL; or [rows], which get the gradient's, and nothing else changes */
} sp_dense_update;

#endif
