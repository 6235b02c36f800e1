/* Holds a device against the reference. A scenario draws its arrays from the rig and calls kernels.
 * It is played once per device with the same dice, and then every array is compared: inputs too,
 * the gaps of strided ones, and sentinels on both sides. */
#ifndef SP_TESTS_KERNELS_RIG_H
#define SP_TESTS_KERNELS_RIG_H

#include "kernels/device.h"
#include "tests/support/random.h"
#include "tests/support/testing.h"

/* How an array must agree with the reference's. Between runs of one device, all but RIG_UNSPECIFIED
 * must have the same bits. */
typedef enum { RIG_EXACT, RIG_FP32, RIG_FP16, RIG_BF16, RIG_UNSPECIFIED } rig_match;

typedef struct rig_array rig_array;

typedef struct {
    const sp_device_ops *ops;
    sp_queue *queue;
    sp_dice dice;
    int round;
    uint32_t width;  /* of this round; the rounds go through all that kernels treat apart */
    bool large;      /* enough work for several threads and blocks */
    bool huge;       /* also past the size at which results bypass the cache; on the CPU only */
    bool aligned;    /* arrays start on 256 bytes and have no gaps, as fast paths want */
    bool coarse;     /* few distinct values, so that maxima tie */
    bool long_bags;  /* about every other bag is one that a GPU pools in pieces */
    float tolerance; /* of an element, times 1 + its size */
    rig_array *arrays;
    size_t count, capacity;
} rig;

typedef void rig_scenario(rig *r);

/* The devices under test: the same kernels twice, at different thread counts where they can be. */
typedef struct {
    sp_device *reference, *first, *second;
} rig_devices;

void rig_play(const rig_devices *devices, rig_scenario *scenario);

/* Device memory with a copy of `host`, or with sentinels for NULL. It lives until the round ends.
 */
void *rig_put(rig *r, const char *name, const void *host, size_t count, size_t size,
              rig_match match);
/* The same for an array from SP_TEST_NEW, which it frees. */
void *rig_take(rig *r, const char *name, void *host, size_t count, size_t size, rig_match match);
void rig_leave_unspecified(rig *r, const void *array);
/* Gives the queue a new workspace of exactly this size. */
void rig_workspace(rig *r, size_t bytes);

uint32_t rig_draw(rig *r, uint32_t low, uint32_t high);
bool rig_one_in(rig *r, int n);
float rig_value(rig *r, float low, float high);
float *rig_floats(rig *r, const char *name, size_t count, float low, float high);

/* Weights in [-1, 1], with the state that the optimizer needs. */
sp_cell rig_cell(rig *r, uint32_t rows, uint32_t width, shardplan_dtype dtype,
                 shardplan_optimizer_type optimizer);
/* In some rounds, gives the cell bits for its changed rows. */
void rig_track(rig *r, sp_cell *cell);
/* Values in [-1, 1] if `filled`, else sentinels; no winners. */
sp_bag_matrix rig_matrix(rig *r, uint32_t bags, uint32_t width, bool filled);
/* Adds winners: those of `packed`, which it frees, or sentinels for NULL. */
void rig_add_winners(rig *r, sp_bag_matrix *matrix, uint32_t bags, uint32_t width,
                     uint32_t *packed);
/* [bags + 1] on the host, from 0: ragged, with empty bags and perhaps a long one. */
uint32_t *rig_host_offsets(rig *r, uint32_t bags);

/* Each call has this many jobs: one per dtype at the round's width, an empty one, and two more. */
enum { RIG_JOBS = 6 };
uint32_t rig_job_width(rig *r, int job);
uint32_t rig_job_bags(rig *r, int job);
shardplan_dtype rig_job_dtype(int job);
/* For a table that is only read: that, or at times a quantized one. */
shardplan_dtype rig_job_format(rig *r, int job);

/* Where a lookup's ids fall. The lookups of one cell share it. */
typedef struct {
    uint32_t rows, first_row, padding;
    bool masked; /* some ids lie outside the rows */
    bool hot;    /* most ids name one row */
} rig_band;

rig_band rig_draw_band(rig *r);
/* A lookup without its cell. Its matrix has gradients if `backward`, else room for results. */
sp_lookup rig_lookup(rig *r, const rig_band *band, uint32_t bags, uint32_t width, bool backward);

rig_scenario play_fill, play_copy, play_reduce, play_route, play_bad_input, play_pool,
    play_long_bags, play_combine, play_spread, play_weight_gradients, play_update, play_hot_rows,
    play_accumulate, play_measure, play_renorm, play_two_passes, play_update_dense;

#endif
