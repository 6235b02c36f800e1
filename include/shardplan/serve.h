/* Lookups from a saved file, on the CPU. They need no plan, launcher or runtime. */
#ifndef SHARDPLAN_SERVE_H
#define SHARDPLAN_SERVE_H

#include <shardplan/runtime.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A file's tables. Any number of threads may look up and apply at once, until it is closed. */
typedef struct shardplan_model shardplan_model;

typedef struct {
    size_t size;
    /* NULL; or what stands in for the file's own descriptions of its tables. It is copied. */
    const shardplan_plan *plan;
    bool verify; /* read all tables once, to test their checksums */
} shardplan_model_options;

/* Maps the file, which may then be replaced or removed, but not written to. `options` may be NULL.
 * On failure *out is NULL. */
shardplan_status shardplan_model_open(const char *path, const shardplan_model_options *options,
                                      shardplan_model **out, shardplan_error **error);
void shardplan_model_close(shardplan_model *model);

/* For its tables and features. It lives as long as the model. */
const shardplan_plan *shardplan_model_plan(const shardplan_model *model);
/* A feature's number in that plan, or -1. */
int64_t shardplan_model_find_feature(const shardplan_model *model, const char *name);

/* Looks up on the caller's thread. `features` has the number of each input and output; NULL stands
 * for all, in order. A failure writes no output, and affects no other call. */
shardplan_status shardplan_model_lookup(const shardplan_model *model, const size_t *features,
                                        const shardplan_inputs *inputs,
                                        const shardplan_matrices *outputs, shardplan_error **error);

/* The same from arrays that lie end to end, which a binding builds more quickly than structs. */
typedef struct {
    size_t size;
    size_t count;
    const size_t *features;
    /* For each feature its ids, and then its bags + 1 offsets, from 0 to the number of those ids.
     */
    const int64_t *numbers;
    const int64_t *sizes;        /* [2 count]: of each of those runs */
    const float *const *weights; /* NULL; or for each feature NULL, or one beside each id */
    float *outputs;              /* gets each feature's in turn */
} shardplan_packed_request;

shardplan_status shardplan_model_lookup_packed(const shardplan_model *model,
                                               const shardplan_packed_request *request,
                                               shardplan_error **error);

/* Takes the next file of changes, and holds its rows in memory. Lookups never wait for it, and each
 * sees all of the file or none. After a failure the model is as it was. */
shardplan_status shardplan_model_apply(shardplan_model *model, const char *path,
                                       shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
