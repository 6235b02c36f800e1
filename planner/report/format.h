/* Names and placements as reports show them. */
#ifndef SP_PLANNER_REPORT_FORMAT_H
#define SP_PLANNER_REPORT_FORMAT_H

#include "base/error.h"
#include "planner/plan/plan.h"

/* Such as "row_wise on ranks 0-3, 6". */
void sp_put_placement(sp_text *out, const shardplan_plan *plan, const sp_table *table);
/* A name for a terminal's column: cut or padded to `width` characters. */
void sp_put_padded(sp_text *out, const char *name, int width);
/* The column's width that shows the name, if it is not very long, and is at least `width`. */
int sp_widen_for(int width, const char *name);

#endif
