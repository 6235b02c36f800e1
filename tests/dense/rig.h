/* Moves whole tensors to and from a mesh of the test's ranks. TEST_DEVICE may be "cuda". */
#ifndef SP_TESTS_DENSE_RIG_H
#define SP_TESTS_DENSE_RIG_H

#include "dense/mesh.h"
#include "tests/support/random.h"
#include "tests/support/ranks.h"

/* Arrays belong to the rig until it is cleared. */
typedef struct {
    shardplan_runtime *runtime;
    shardplan_mesh *mesh;
    sp_dice dice; /* the same on every rank */
    bool tf32;    /* for sp_rig_start() */
    size_t host_count, device_count;
    void *host[512], *device[32];
} sp_rig;

/* For a plan on the test's ranks and device. */
shardplan_builder *sp_rig_builder(void);
/* Consumes the builder. NULL: any small plan. */
void sp_rig_start(sp_rig *rig, shardplan_builder *builder);
/* Replaces the mesh by one of up to three axes, with the ranks in any order. */
void sp_rig_draw_mesh(sp_rig *rig);
void sp_rig_clear(sp_rig *rig);
void sp_rig_stop(sp_rig *rig);

int64_t sp_whole_count(const shardplan_dtensor *tensor);
double *sp_rig_zeros(sp_rig *rig, int64_t count);
/* Within 1 of the center, and exact in fp32 also when cut into terms. */
double *sp_rig_draw(sp_rig *rig, int64_t count, double center);
float *sp_rig_upload(sp_rig *rig, const double *values, int64_t count);
double *sp_rig_download(sp_rig *rig, const float *device, int64_t count);

void sp_rig_draw_placements(sp_rig *rig, shardplan_dtensor *tensor);
/* Gives the tensor this rank's piece of `whole`, or NaNs if that is NULL. */
void sp_rig_scatter(sp_rig *rig, shardplan_dtensor *tensor, const double *whole);
/* The whole tensor. Collective. */
double *sp_rig_gather(sp_rig *rig, const shardplan_dtensor *tensor);

/* The tolerance is relative to 1 plus the largest wanted value. */
void sp_expect_close(const sp_rig *rig, const char *what, const double *got, const double *want,
                     int64_t count, double tolerance);

#endif
