/* Plans and batches for tests of the step. Every rank draws the same ones from the same seed. */
#ifndef SP_TESTS_STEP_DESIGN_H
#define SP_TESTS_STEP_DESIGN_H

#include "tests/support/random.h"
#include "tests/support/ranks.h"

enum { MOST_TABLES = 7, MOST_FEATURES = 2 * MOST_TABLES, MOST_RANKS = 8 };

typedef struct {
    int64_t rows, dim;
    shardplan_sharding sharding; /* its ranks, sizes and hosts are drawn from the design's seed */
    shardplan_pooling pooling;
    shardplan_dtype dtype;
    shardplan_optimizer_type optimizer;
    double pooling_factor; /* steers the route; the batches do not follow it */
    double max_norm, norm_type;
    int64_t padding; /* -1 for none */
    bool shared;     /* by two features */
    bool narrow;     /* first weights so close that maxima tie */
    bool frozen;     /* and so without an optimizer */
    bool weighted;   /* in the plan; batches draw their weights all the same */
    bool fixed;      /* bags of one length are always given by bag_length */
    bool decoupled, stochastic;
    double weight_decay, first_sum;
    double zipf;           /* in the plan, where it steers the route; 0: none */
    shardplan_id_kind ids; /* batches and models go by rows all the same; see design_id() */
    int64_t capacity, expire_after; /* of a dynamic table, whose `rows` are the ids that may come */
} table_design;

typedef struct {
    uint64_t seed;
    int local_size;          /* 0: all ranks */
    int64_t bags;            /* about so many on a rank; the plan's batch_size */
    int64_t memory_per_rank; /* 0: no limit */
    int64_t accumulate;      /* the plan's */
    bool mixed;              /* each feature of a batch has its own bags and dtypes, or is absent */
    size_t table_count;
    table_design tables[MOST_TABLES];
} design;

/* The same for every table. A large eps keeps the rules from magnifying a rounding near g = 0. */
#define DESIGN_RATE 0.25
#define DESIGN_EPS 0.0625
#define DESIGN_BETA1 0.75
#define DESIGN_BETA2 0.9

design design_draw(uint64_t seed);
/* Every directive, pooling and optimizer at once. */
design design_varied(void);
/* What the library is given for a row. */
int64_t design_id(const table_design *table, int64_t row);
bool design_trains(const design *d);
size_t design_feature_count(const design *d);
size_t design_table_of(const design *d, size_t feature);

/* Tables are named t0, t1 and so on, and features f0, f1 and so on. With a world_size other than
 * the test's, every table lies on rank 0. The device is cuda where TEST_DEVICE says so. */
shardplan_plan *design_plan(const design *d, int world_size);
/* What its plan says that the fullest of the test's ranks needs. */
int64_t design_stated_memory(const design *d);

typedef struct {
    int64_t *offsets; /* [bags + 1], from 0 */
    int64_t *ids;
    float *weights;  /* or NULL */
    float *gradient; /* [rows][dim] */
    bool absent;
    shardplan_dtype output_type, gradient_type;
    int64_t bags;
    int64_t count;  /* of ids */
    int64_t rows;   /* of the output */
    int64_t length; /* of every bag; 0 where they differ */
} feature_batch;

typedef struct {
    int64_t bags; /* of each feature, or at most if they are mixed */
    feature_batch features[MOST_FEATURES];
} batch;

/* With `length` above 0, every bag has so many uniform ids and no weights. */
batch batch_draw(const design *d, uint64_t seed, int rank, int64_t bags, int64_t length);
void batch_release(batch *b);

#endif
