/* Adding faults to a shardplan_error. `error` may always be NULL. */
#ifndef SP_BASE_ERROR_H
#define SP_BASE_ERROR_H

#include "base/text.h"

#include <shardplan/error.h>

SP_BEGIN_C

/* Control characters are escaped, so a fault is one line and safe on a terminal. */
void sp_add_fault(shardplan_error **error, shardplan_status status, const char *format, ...)
    SP_PRINTF(3, 4);

/* Adds a fault and gives its status. A macro, so that static analysis sees that it is a failure. */
#define sp_fail(error, status, ...) (sp_add_fault(error, status, __VA_ARGS__), (status))
#define sp_out_of_memory(error, what)                                                              \
    sp_fail(error, SHARDPLAN_OUT_OF_MEMORY, "out of memory for %s", what)

/* Adds each line of `lines` as a fault. */
void sp_add_faults(shardplan_error **error, shardplan_status status, const char *lines);
/* Adds the faults of `from`, which may be NULL, and destroys it. */
void sp_error_move(shardplan_error **error, shardplan_error *from);

/* Gives the caller the text, or releases it if it ran out of memory. */
shardplan_status sp_hand_over(sp_text *text, const char *what, char **out, shardplan_error **error);

SP_END_C
#endif
