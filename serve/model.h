/* The inside of a model.
 *
 * Each table's index of applied rows is there twice, and lookups read one side. A file is applied
 * to the other; then the sides swap, and once the first has no reader left, it gets the file too.
 */
#ifndef SP_SERVE_MODEL_H
#define SP_SERVE_MODEL_H

#include "checkpoint/match.h"
#include "serve/table.h"

#include <shardplan/serve.h>

#include <pthread.h>
#include <stdatomic.h>

enum { SP_READER_STRIPES = 64 };

typedef struct {
    const char *name;
    size_t number;
} sp_named_feature;

/* Readers by side. Each processor counts in a stripe, so that they share no cache line. */
typedef struct {
    atomic_uint sides[2];
    char gap[120];
} sp_readers;

/* What the threads hold. A fork has none of them, and finds this as zeros. */
typedef struct {
    sp_readers readers[SP_READER_STRIPES];
    pthread_mutex_t applying;
} sp_turns;

struct shardplan_model {
    shardplan_plan *plan;
    sp_device *device;
    sp_served_table *tables;
    sp_named_feature *by_name;
    sp_turns *turns;
    atomic_uint side; /* that lookups read */

    sp_parameter *parameters;
    size_t parameter_count;
    shardplan_weights *weights;
    sp_match match;
    atomic_bool is_half_applied; /* which only a fork can see */
};

#endif
