/* The inside of a runtime: its device, its transport and this rank's part of every parameter. */
#ifndef SP_RUNTIME_RUNTIME_H
#define SP_RUNTIME_RUNTIME_H

#include "exchange/backend.h"
#include "planner/plan/parameters.h"

/* A non-empty shard on this rank, packed row after row. */
typedef struct {
    size_t parameter;
    int64_t index; /* among its grid's shards */
    sp_range rows, columns;
    void *weights;
    float *state[SP_MAX_STATES]; /* each sp_state_width() wide, or NULL */
    float *gradient;             /* of a layer, once one has been kept */
    uint32_t *changed;           /* a bit for each row, where a table of fixed rows can change */
    /* Of a dynamic table: where its rows lie, and the memory under the weights and state. */
    struct sp_store *store;
    sp_buffer arrays[1 + SP_MAX_STATES];
} sp_stored_shard;

/* Hashes that stand for a table in a file. */
typedef struct {
    uint64_t weights, state;
} sp_version;

enum { SP_FRESH_STATE, SP_UNSAVED_STATE }; /* the states that no file has */

/* A table as it was last loaded or saved; {0} if it never was. */
typedef struct {
    sp_version version;
    sp_version alias; /* {0}, or the same rows as they were saved before, in a file of changes */
    sp_version unrounded; /* {0}, or what was rounded to 16 bits, whose changes it takes too */
    bool is_derived;  /* the version is not of its own bytes, but of floats that were quantized */
    int64_t lowering; /* how far a dynamic table's last steps lie below that version's */
    uint64_t changed_at;
} sp_base;

/* What changes of a parameter, beside its shards. */
typedef struct {
    size_t first_shard, shard_count; /* in the runtime's shards */
    double learning_rate;
    int64_t steps;       /* updates so far */
    uint64_t changed_at; /* the runtime's clock at its last update or load */
    uint32_t epoch;      /* counts those, and the drops of its kept gradients */
    bool is_kept;        /* a gradient of it awaits the update */
    sp_base base;
} sp_parameter_state;

struct shardplan_runtime {
    shardplan_plan *plan;
    shardplan_options options;
    shardplan_comm *comm; /* with its own time-out; NULL alone */
    int rank;
    sp_backend *backend;
    sp_device *device;
    sp_transport *transport;
    sp_transport *id_transport; /* another, where the next batch's ids would queue behind bags */
    sp_queue *queue;            /* for work outside a step, on the default stream */
    sp_budget budget;
    shardplan_status broken; /* after a device or transport error */

    size_t parameter_count; /* table t is parameter t */
    sp_parameter *parameters;
    sp_parameter_state *states;
    size_t shard_count;
    sp_stored_shard *shards;
    sp_buffer storage;
    struct sp_store *stores; /* table by table, and band by band */
    size_t store_count;
    struct sp_loaded_file *loaded; /* kept by checkpoint/history.c */
    size_t loaded_count;

    uint64_t clock;            /* counts changes of parameters */
    sp_buffer layer_gradients; /* under the shards' `gradient` */
    struct sp_kept *kept;      /* the tables' gradients; made by embedding/kept.c */
    void (*destroy_kept)(struct sp_kept *kept);

    struct sp_layout *layout;   /* who asks whom for what */
    struct sp_queue_link *open; /* the queues of steps and dense layers */
    int handles;                /* steps and meshes, which keep it in memory */
    bool is_destroyed;
};

static inline bool sp_has_base(const shardplan_runtime *runtime, size_t parameter)
{
    return runtime->states[parameter].base.version.weights != 0;
}

/* Keeps a queue known to the runtime while it is open. */
typedef struct sp_queue_link {
    sp_queue *queue;
    struct sp_queue_link *next;
} sp_queue_link;

shardplan_status sp_runtime_open_queue(shardplan_runtime *runtime, sp_queue_link *link,
                                       shardplan_error **error);
void sp_runtime_close_queue(shardplan_runtime *runtime, sp_queue_link *link);
/* Waits for every queue, so that the shards may be read or written. */
shardplan_status sp_runtime_wait(shardplan_runtime *runtime, shardplan_error **error);

/* For a handle that has gone. Frees a destroyed runtime with its last. */
void sp_runtime_drop_handle(shardplan_runtime *runtime, uint64_t number);

/* Refuses a NULL, destroyed or broken runtime; every public call starts here. */
shardplan_status sp_runtime_check(const shardplan_runtime *runtime, const char *call,
                                  shardplan_error **error);
/* A device may fail after the ranks last agreed, so the others still have to hear of it. */
static inline bool sp_runtime_can_agree(const shardplan_runtime *runtime)
{
    return runtime && !runtime->is_destroyed && runtime->broken != SHARDPLAN_TRANSPORT_ERROR;
}

/* Passes a status on, and marks the runtime broken after a device or transport error. */
shardplan_status sp_runtime_note(shardplan_runtime *runtime, shardplan_status status);

void sp_runtime_progress(const shardplan_runtime *runtime, const char *what, int64_t done,
                         int64_t total);

#endif
