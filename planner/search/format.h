/* Figures and placements as reports show them. */
#ifndef SP_PLANNER_SEARCH_FORMAT_H
#define SP_PLANNER_SEARCH_FORMAT_H

#include "base/error.h"
#include "base/text.h"
#include "planner/plan.h"

/* Use as sp_format_decimal(x, 2).text in an argument. */
typedef struct {
    char text[64];
} sp_figure;

/* With a point, whatever the locale. */
sp_figure sp_format_decimal(double value, int decimals);
sp_bytes_text sp_format_size(double bytes);
/* Sticks at SP_TOO_LARGE. */
int64_t sp_whole_bytes(double bytes);

/* In quotes, as messages show it. */
void sp_put_table_name(sp_text *out, const sp_table *table);
/* Such as "row_wise on ranks 0-3, 6". */
void sp_put_placement(sp_text *out, const shardplan_plan *plan, const sp_table *table);
/* A name for a terminal's column: cut or padded to `width` characters. */
void sp_put_padded(sp_text *out, const char *name, int width);
/* The column's width that shows the name, if it is not very long, and is at least `width`. */
int sp_widen_for(int width, const char *name);
void sp_put_json_string(sp_text *out, const char *string);

/* Gives the caller the text, or releases it if it ran out of memory. */
shardplan_status sp_hand_over(sp_text *text, char **out, shardplan_error **error);

#endif
