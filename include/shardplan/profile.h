/* Measures each table's pooling_factor and id_profile from real ids. Needs neither MPI nor a GPU.
 */
#ifndef SHARDPLAN_PROFILE_H
#define SHARDPLAN_PROFILE_H

#include <shardplan/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It keeps a random sample of each table's ids: 8 MiB at most, and 256 MiB over all tables, however
 * many it is given. The same ids in the same order give the same profile. */
typedef struct shardplan_profiler shardplan_profiler;

/* The plan is copied. Release *out with shardplan_profiler_destroy(); on failure it is NULL. */
shardplan_status shardplan_profiler_create(const shardplan_plan *plan, shardplan_profiler **out,
                                           shardplan_error **error);
void shardplan_profiler_destroy(shardplan_profiler *profiler);

/* Some ids of one feature, in host memory. Only the totals count, so a batch may come in pieces,
 * with its bags in any of them. */
typedef struct {
    size_t size;
    size_t feature; /* as shardplan_plan_feature() counts them */
    const int64_t *ids;
    int64_t id_count, bags;
    bool weighted;    /* they came with per-id weights */
    int64_t first_id; /* where `ids` starts in the whole batch; only for messages */
} shardplan_id_batch;

/* A call that fails counts nothing. */
shardplan_status shardplan_profiler_add(shardplan_profiler *profiler,
                                        const shardplan_id_batch *batch, shardplan_error **error);

/* These give the plan with what was measured so far. Tables that were auto are auto again. A
 * feature without bags keeps its pooling_factor, and a table without ids its id_profile. */
shardplan_status shardplan_builder_from_profiler(const shardplan_profiler *profiler,
                                                 shardplan_builder **out, shardplan_error **error);
/* Release *text with shardplan_text_destroy(). */
shardplan_status shardplan_profiler_to_json(const shardplan_profiler *profiler, char **text,
                                            shardplan_error **error);
/* As shardplan_plan_save() writes a file. */
shardplan_status shardplan_profiler_save(const shardplan_profiler *profiler, const char *path,
                                         shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
