/* The inside of a report. */
#ifndef SP_PLANNER_REPORT_REPORT_H
#define SP_PLANNER_REPORT_REPORT_H

#include "planner/cost/tally.h"
#include "planner/report/format.h"

#include <shardplan/explain.h>

struct shardplan_report {
    shardplan_plan *plan;
    sp_model model;
    sp_tally tally;
    sp_balance balance;
    sp_cost common; /* of every rank, latencies included */
    shardplan_summary summary;
    sp_cost_stage order[SP_STAGES];
    shardplan_stage_cost stages[SP_STAGES]; /* in that order */
    shardplan_load *ranks, *tables;
    double *alone_ms;          /* by table: its stages, each on the rank where it is slowest */
    sp_text reasons, warnings; /* strings, one after another */
};

/* Both append to the report's own text. Giving a reason changes the tally's last bits. */
void sp_give_reason(shardplan_report *report, const sp_table *table, const sp_placement *placement);
void sp_find_warnings(shardplan_report *report);

void sp_render_text(const shardplan_report *report, sp_text *out);
void sp_render_json(const shardplan_report *report, sp_text *out);
void sp_render_svg(const shardplan_report *report, sp_text *out);

/* How far the plan is above the bound, in percent. */
static inline double sp_gap_percent(const shardplan_summary *summary)
{
    return 100 * (summary->predicted_ms / summary->lower_bound_ms - 1);
}

#endif
