/* The choices that plans and the runtime share. Zero is the default of each. */
#ifndef SHARDPLAN_TYPES_H
#define SHARDPLAN_TYPES_H

typedef enum { SHARDPLAN_CPU = 0, SHARDPLAN_CUDA = 1 } shardplan_device;

typedef enum {
    SHARDPLAN_FP32 = 0,
    SHARDPLAN_FP16 = 1,
    SHARDPLAN_BF16 = 2,
    /* Only for tables that do not change. A row is its whole numbers, a scale and a bias. */
    SHARDPLAN_INT8 = 3,
    SHARDPLAN_INT4 = 4
} shardplan_dtype;

typedef enum {
    SHARDPLAN_POOL_SUM = 0,
    SHARDPLAN_POOL_MEAN = 1,
    SHARDPLAN_POOL_MAX = 2,
    SHARDPLAN_POOL_NONE = 3 /* one output row per id */
} shardplan_pooling;

typedef enum {
    SHARDPLAN_IDS_ROWS = 0,   /* an id is a row's number */
    SHARDPLAN_IDS_HASHED = 1, /* any 64 bits, which name the row of their slot */
    SHARDPLAN_IDS_DYNAMIC = 2 /* any 64 bits, which get a row of their own */
} shardplan_id_kind;

typedef enum {
    SHARDPLAN_NO_OPTIMIZER = 0,
    SHARDPLAN_SGD = 1,
    SHARDPLAN_ADAGRAD = 2,
    SHARDPLAN_ROWWISE_ADAGRAD = 3,
    SHARDPLAN_ADAM = 4,
    SHARDPLAN_ROWWISE_ADAM = 5
} shardplan_optimizer_type;

#endif
