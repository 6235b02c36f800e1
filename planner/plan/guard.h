/* Holds a plan's text against the limits before it is parsed, in one pass that allocates nothing.
 */
#ifndef SP_PLANNER_PLAN_GUARD_H
#define SP_PLANNER_PLAN_GUARD_H

#include "base/common.h"

/* The limit that a text passes, in words, or NULL. It does not judge syntax. */
const char *sp_passed_limit(const char *text, size_t length, size_t *longest_string);

#endif
