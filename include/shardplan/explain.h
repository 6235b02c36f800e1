/* What a plan will cost, by the planner's model: reports, differences between plans, and hardware
 * profiles fitted to measured times. Needs neither MPI nor a GPU.
 *
 * Times and bytes are those of one step on batch_size bags per rank, with ids as each table's
 * id_profile has them: a training step if anything has an optimizer, and else a forward. */
#ifndef SHARDPLAN_EXPLAIN_H
#define SHARDPLAN_EXPLAIN_H

#include <shardplan/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct shardplan_report shardplan_report;
typedef struct shardplan_diff shardplan_diff;

typedef enum {
    SHARDPLAN_FORMAT_TEXT = 0,
    SHARDPLAN_FORMAT_JSON = 1,
    SHARDPLAN_FORMAT_SVG = 2 /* of reports only */
} shardplan_format;

/* Reads the plan's hardware profile and weighs the plan, which is copied. Release *out with
 * shardplan_report_destroy(); on failure it is NULL. */
shardplan_status shardplan_report_create(const shardplan_plan *plan, shardplan_report **out,
                                         shardplan_error **error);
void shardplan_report_destroy(shardplan_report *report);

/* Queries. Set out->size first. Pointers live as long as the report. An index past the end gives
 * SHARDPLAN_INVALID. */

typedef struct {
    size_t size;
    double predicted_ms;
    double lower_bound_ms; /* no sharding of these tables is quicker, whatever the plan pins */
    const char *hardware;
    size_t stage_count, warning_count;
    size_t bottleneck; /* the longest stage */
    bool training;
} shardplan_summary;

typedef struct {
    size_t size;
    const char *name;             /* as shardplan_step_stage() gives it */
    double predicted_ms, mean_ms; /* on the slowest rank, and over all */
    int slowest_rank;             /* -1 if all take as long */
} shardplan_stage_cost;

/* The load of a rank, or of a table over all ranks. Exchanged bytes count once, for the shard that
 * is at one end. */
typedef struct {
    size_t size;
    double busy_ms; /* of a table: what it adds to the mean rank */
    double gathered_bytes, updated_bytes;
    double host_bytes, network_bytes; /* exchanged within hosts, and between them */
    int64_t memory_bytes;
    int64_t shards;     /* that are not empty */
    const char *reason; /* why the planner put an auto table where it is; else NULL */
    /* Of a hashed table: the expected part of its profile's distinct_ids that share a row with
     * another. Without that count, and for other tables and ranks, it is -1. */
    double colliding_share;
    int64_t distinct_features; /* of a table: those that send each repeated id once */
} shardplan_load;

shardplan_status shardplan_report_summary(const shardplan_report *report, shardplan_summary *out);
shardplan_status shardplan_report_stage(const shardplan_report *report, size_t stage,
                                        shardplan_stage_cost *out);
shardplan_status shardplan_report_rank(const shardplan_report *report, int rank,
                                       shardplan_load *out);
shardplan_status shardplan_report_table(const shardplan_report *report, size_t table,
                                        shardplan_load *out);
/* Something legal but unwise, as one line; NULL past the last. */
const char *shardplan_report_warning(const shardplan_report *report, size_t index);

/* Release *text with shardplan_text_destroy(). */
shardplan_status shardplan_report_render(const shardplan_report *report, shardplan_format format,
                                         char **text, shardplan_error **error);
/* The same, into a file that appears whole or not at all. */
shardplan_status shardplan_report_save(const shardplan_report *report, shardplan_format format,
                                       const char *path, shardplan_error **error);

/* Compares two plans, matching tables by name. Both are copied. Release *out with
 * shardplan_diff_destroy(); on failure it is NULL. */
shardplan_status shardplan_diff_create(const shardplan_plan *before, const shardplan_plan *after,
                                       shardplan_diff **out, shardplan_error **error);
void shardplan_diff_destroy(shardplan_diff *diff);

typedef struct {
    size_t size;
    double before_ms, after_ms;
    int64_t moved_bytes;
    size_t change_count, warning_count;
} shardplan_diff_totals;

typedef enum {
    SHARDPLAN_TABLE_MOVED = 0,
    SHARDPLAN_TABLE_ADDED = 1,
    SHARDPLAN_TABLE_REMOVED = 2,
    SHARDPLAN_TABLE_RESHAPED = 3,     /* another size, dtype or kind of ids */
    SHARDPLAN_TABLE_NEW_OPTIMIZER = 4 /* another type of it, for a table that stays in place */
} shardplan_change_kind;

typedef struct {
    size_t size;
    const char *table;
    /* Of a moved table: the weights and state that ranks must receive, as they lacked them. */
    int64_t moved_bytes;
    shardplan_change_kind kind;
    bool new_optimizer; /* another type of it, so its state starts afresh */
} shardplan_change;

shardplan_status shardplan_diff_summary(const shardplan_diff *diff, shardplan_diff_totals *out);
shardplan_status shardplan_diff_change(const shardplan_diff *diff, size_t index,
                                       shardplan_change *out);
/* What the figures leave out or cannot be trusted for, as one line; NULL past the last. */
const char *shardplan_diff_warning(const shardplan_diff *diff, size_t index);
/* Release *text with shardplan_text_destroy(). */
shardplan_status shardplan_diff_render(const shardplan_diff *diff, shardplan_format format,
                                       char **text, shardplan_error **error);

/* The time of one stage of a step, on a plan that loads its ranks evenly. */
typedef struct {
    const shardplan_plan *plan;
    const char *stage; /* as shardplan_step_stage() names it */
    double seconds;
} shardplan_timing;

/* The hardware profile, as a file's text, under which the model comes closest to the timings. What
 * they do not show keeps the device's built-in value. Release *text with shardplan_text_destroy().
 */
shardplan_status shardplan_fit_hardware(const shardplan_timing *timings, size_t count,
                                        size_t element_size, char **text, shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
