/* The device interface: memory, queues, and one kernel per stage. */
#ifndef SP_KERNELS_DEVICE_H
#define SP_KERNELS_DEVICE_H

#include "base/error.h"
#include "kernels/jobs.h"

typedef struct sp_device_ops sp_device_ops;
struct sp_dense_ops;

/* Each kind of device starts its own structs with these two. */
typedef struct {
    const sp_device_ops *ops;
    const char *name;
    int threads; /* on the host */
} sp_device;

/* Work in order. The caller sets the fields, between calls. */
typedef struct {
    sp_device *device;
    void *stream;
    void *workspace; /* device memory, as large as the *_workspace function of the kernel asks */
    size_t workspace_bytes;
    bool is_captured; /* set by begin: the stream's work goes into a graph, so nothing may wait */
} sp_queue;

/* Addresses that are known to be a device's own. Start from {0}. */
typedef struct {
    uintptr_t start;
    size_t bytes;
} sp_known_memory;

/* Kernels return nothing: a queue keeps its first failure, skips later work, and reports it from
 * end and wait. Only queue_reserve and alloc allocate. */
struct sp_device_ops {
    bool host_memory; /* the host may touch the device's memory */
    void (*destroy)(sp_device *device);

    /* Aligned to 256 bytes, with any content; NULL on failure. free takes the same size. */
    void *(*alloc)(sp_device *device, size_t bytes);
    void (*free)(sp_device *device, void *memory, size_t bytes);
    /* For memory of its own kind, which starts as NULL and is freed by a size of 0. It grows with
     * its content, and once it is large, without a copy. `most_bytes` is the same each time. A
     * failure gives NULL, and leaves the memory as it was. */
    void *(*resize)(sp_queue *queue, void *memory, size_t bytes, size_t new_bytes,
                    size_t most_bytes);
    /* For sp_foreign_memory(). A device with host memory needs none. */
    const char *(*foreign_memory)(sp_device *device, const void *address, sp_known_memory *known);

    shardplan_status (*queue_create)(sp_device *device, sp_queue **out, shardplan_error **error);
    void (*queue_destroy)(sp_queue *queue);
    /* Makes room for calls whose host arrays come to `bytes` bytes between two waits. */
    shardplan_status (*queue_reserve)(sp_queue *queue, size_t bytes, shardplan_error **error);
    /* Brackets each public call. Work after begin follows the queue's earlier work, on whichever
     * stream that ran; end gives the caller's thread back as it was, and reports without waiting.
     */
    void (*begin)(sp_queue *queue, void *stream);
    shardplan_status (*end)(sp_queue *queue, shardplan_error **error);
    shardplan_status (*wait)(sp_queue *queue, shardplan_error **error);
    /* Between begin and end: waits also for the caller's work on the stream. */
    shardplan_status (*drain)(sp_queue *queue, shardplan_error **error);
    /* These follow the queue's work, and have ended when they return. */
    void (*upload)(sp_queue *queue, void *to, const void *host, size_t bytes);
    void (*download)(sp_queue *queue, void *host, const void *from, size_t bytes);

    void (*fill)(sp_queue *queue, const sp_fill *jobs, size_t count);
    void (*copy)(sp_queue *queue, const sp_copy *jobs, size_t count);
    void (*reduce)(sp_queue *queue, const sp_reduction *jobs, size_t count,
                   const float *const *arrays, size_t array_count);

    /* Checks and counts, never reading outside the caller's arrays, and waits. Results go to host
     * memory: results[count], and counts[band_count] for the bucketized features without a fault.
     */
    size_t (*check_workspace)(const sp_device *device, const sp_feature_job *jobs, size_t count);
    void (*check_ids)(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      sp_checked_ids *results, sp_band_count *counts, size_t band_count);
    /* Only a device that works behind the host has these three. The first checks bags of a fixed
     * length without cuts, and does not wait. The second, if the alarm is raised, makes the lists'
     * ids name no row. The third gives, once, the first bad id that the device has reached. */
    void (*check_ids_later)(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                            sp_alarm *alarm);
    void (*erase_ids)(sp_queue *queue, const sp_list *lists, size_t count, const sp_alarm *alarm);
    bool (*take_late_fault)(sp_queue *queue, size_t *job, sp_checked_ids *fault);

    size_t (*dedupe_workspace)(const sp_device *device, const sp_dedupe *jobs, size_t count);
    void (*dedupe)(sp_queue *queue, const sp_dedupe *jobs, size_t count);
    /* Fills each band's list, keeping the ids' order, and skipping a list without ids. The
     * workspace may have moved since the check. */
    size_t (*bucketize_workspace)(const sp_device *device, const sp_feature_job *jobs,
                                  size_t count);
    void (*bucketize)(sp_queue *queue, const sp_feature_job *jobs, size_t count,
                      const sp_list *lists, size_t band_count);

    void (*find)(sp_queue *queue, const sp_find *jobs, size_t count);
    void (*insert)(sp_queue *queue, const sp_insert *job);
    /* Makes the slots vacant, and spoils their array. */
    void (*vacate)(sp_queue *queue, const sp_map *map, uint32_t *slots, uint32_t count);
    /* sp_split_into() each of the map's buckets from `first` on. */
    void (*split)(sp_queue *queue, const sp_map *map, uint32_t first);
    /* Packs the named rows of an array; or `unpacks` them, where none is named twice. */
    void (*pack_rows)(sp_queue *queue, void *packed, void *array, size_t row_bytes,
                      const uint32_t *rows, uint32_t count, bool unpacks);

    /* Writes every bag's row of the matrix. */
    size_t (*pool_workspace)(const sp_lookup *lookups, size_t count);
    void (*pool)(sp_queue *queue, const sp_lookup *lookups, size_t count);
    /* Writes each whole bag from its parts, in order, times its scale. */
    void (*combine)(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                    size_t part_count);

    /* The reverse: writes each whole bag, times its scale, and any winners to all its parts. */
    void (*spread)(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                   size_t part_count);
    /* Where id_values is set: each id's row dotted with its bag's gradient; 0 if it takes no part.
     */
    void (*weight_gradients)(sp_queue *queue, const sp_lookup *lookups, size_t count);
    /* The first pass finishes the jobs without row_sums. The second, for the others, has the same
     * arguments and finds the workspace as the first left it. The workspace's size may depend on
     * counts, widths and poolings, and on which arrays the lists have, but not on the matrices. */
    size_t (*update_workspace)(const sp_device *device, const sp_row_update *jobs, size_t count,
                               const sp_lookup *lookups);
    void (*update_rows)(sp_queue *queue, const sp_row_update *jobs, size_t count,
                        const sp_lookup *lookups, size_t lookup_count, bool second_pass);
    void (*update_dense)(sp_queue *queue, const sp_dense_update *jobs, size_t count);

    /* The kernels of dense layers for this queue, loaded on first use. */
    shardplan_status (*dense)(sp_queue *queue, const struct sp_dense_ops **out,
                              shardplan_error **error);
};

#define SP_FOREIGN_MEMORY "%s lies in %s; with device cuda it must lie on this rank's GPU"

/* NULL if kernels may use a caller's address, else where it lies, such as "host memory". Asking
 * takes time, so one `known` should serve the like arrays of a call. */
static inline const char *sp_foreign_memory(sp_device *device, const void *address,
                                            sp_known_memory *known)
{
    if (device->ops->host_memory || !address || (uintptr_t)address - known->start < known->bytes)
        return NULL;
    return device->ops->foreign_memory(device, address, known);
}

#endif
