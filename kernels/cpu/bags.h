/* Reading bags of ids. */
#ifndef SP_KERNELS_CPU_BAGS_H
#define SP_KERNELS_CPU_BAGS_H

#include "kernels/device.h"

/* Where a bag starts; NULL offsets mean one id per bag. */
static inline uint32_t sp_bag_start(const uint32_t *offsets, size_t bag)
{
    return offsets ? offsets[bag] : (uint32_t)bag;
}

static inline bool sp_takes_part(const sp_lookup *lookup, uint32_t row)
{
    return (row < lookup->cell.rows) & (row != lookup->padding);
}

/* Entry `index` of a caller's int64_t or int32_t array. */
static inline int64_t sp_index_at(const void *array, bool wide, size_t index)
{
    return wide ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

/* A checked feature's bags, as they are routed. */
typedef struct {
    const void *ids; /* from the first of them */
    const uint32_t *offsets;
    uint32_t bags;
} sp_routed_bags;

static inline sp_routed_bags sp_routed_bags_of(const sp_feature_job *job,
                                               const sp_checked_ids *checked)
{
    const size_t skipped = (size_t)checked->first * (job->wide_ids ? 8 : 4);
    return (sp_routed_bags){.ids = skipped ? (const char *)job->ids + skipped : job->ids,
                            .offsets = job->unpooled || checked->one_per_bag ? NULL : job->offsets,
                            .bags = job->unpooled ? checked->count : job->bags};
}

static inline int64_t sp_row_at(const sp_feature_job *job, const void *ids, size_t index)
{
    return sp_row_named(job, sp_index_at(ids, job->wide_ids, index));
}

static inline void sp_write_slots(const sp_feature_job *from, const void *ids, size_t count,
                                  uint32_t *slots)
{
    const sp_feature_job job = *from; /* a copy, as the stores could alias it */
    for (size_t i = 0; i < count; i++)
        slots[i] = (uint32_t)sp_row_at(&job, ids, i);
}

/* A binary search without branches, since ids are random. */
static inline uint32_t sp_band_of(const int64_t *cuts, uint32_t bands, int64_t id)
{
    uint32_t band = 0;
    while (bands > 1) {
        const uint32_t half = bands / 2;
        band += half & -(uint32_t)(id >= cuts[band + half]);
        bands -= half;
    }
    return band;
}

/* How far bucketizing has come in one band. */
typedef struct {
    uint32_t ids, bags, last_bag;
} sp_band_cursor;

static inline size_t sp_cursor_workspace(const sp_device *device, const sp_feature_job *jobs,
                                         size_t count)
{
    (void)device;
    size_t bands = 0;
    for (size_t i = 0; i < count; i++)
        bands = jobs[i].cuts ? SP_MAX(bands, (size_t)jobs[i].first_band + jobs[i].bands) : bands;
    return bands * sizeof(sp_band_cursor);
}

enum { SP_NEARBY_BANDS = 64 };

/* Fresh cursors for a job. Few bands use `nearby`, on the thread's stack: in the workspace they
 * would share a cache line with another thread's. */
static inline sp_band_cursor *sp_open_cursors(const sp_feature_job *job, void *workspace,
                                              sp_band_cursor nearby[SP_NEARBY_BANDS])
{
    sp_band_cursor *cursors =
        job->bands <= SP_NEARBY_BANDS ? nearby : (sp_band_cursor *)workspace + job->first_band;
    for (uint32_t band = 0; band < job->bands; band++)
        cursors[band] = (sp_band_cursor){.last_bag = SP_NONE};
    return cursors;
}

#endif
