/* Hardware profiles: what each unit of the cost model's work takes on one rank. */
#ifndef SP_PLANNER_COST_HARDWARE_H
#define SP_PLANNER_COST_HARDWARE_H

#include "base/error.h"
#include "base/text.h"
#include "planner/plan/plan.h"

enum {
    SP_COPIED_BYTE,   /* read or written in order */
    SP_GATHERED_BYTE, /* of a row read from memory */
    SP_CACHED_BYTE,   /* of a row added to a sum, wherever it came from */
    SP_UPDATED_BYTE,  /* of a row or its state, read and written back */
    SP_HOST_BYTE,     /* sent within a host */
    SP_NETWORK_BYTE,  /* sent between hosts */
    SP_GEMM_FLOP,     /* in fp32 */
    SP_CHECKED_ID,
    SP_BUCKETIZED_ID,
    SP_POOLED_ID,
    SP_SORTED_ID,
    SP_GATHERED_ROW, /* the part of a cache miss that does not grow with the row */
    SP_UPDATED_ROW,
    SP_PAGE_WALK, /* to find a row whose page tables have left the cache too */
    SP_BAG,
    SP_LIST, /* one feature's ids, from one rank to one shard */
    SP_LAUNCH,
    SP_HOST_LATENCY,
    SP_NETWORK_LATENCY,
    SP_UNIT_COUNT
};

typedef struct {
    const char *name;   /* of a built-in profile, or the plan's name for the file */
    const char *origin; /* where the figures come from */
    const char *base;   /* the built-in profile that gives what a file leaves out */
    shardplan_device device;
    double memory_bytes; /* of a rank's card; 0 where a rank has no fixed share */
    double cache_bytes;
    double line_bytes;  /* the least that memory moves */
    double warm_factor; /* what is left of a stage's memory time if the whole step fits the cache */
    double seconds[SP_UNIT_COUNT];
} sp_hardware;

sp_hardware sp_default_hardware(shardplan_device device);

bool sp_names_a_profile_file(const shardplan_plan *plan);
/* Refuses a name that is neither built in nor that of a file. It reads no file. */
shardplan_status sp_check_hardware_name(const shardplan_plan *plan, shardplan_error **error);
shardplan_status sp_load_hardware(const shardplan_plan *plan, sp_hardware *out,
                                  shardplan_error **error);

/* Appends the profile file. */
void sp_write_hardware(sp_text *text, const sp_hardware *hardware, const char *description);

#endif
