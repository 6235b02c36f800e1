/* Ranks that are joined by socket pairs, with no MPI. */
#ifndef SP_TESTS_SUPPORT_SOCKETS_H
#define SP_TESTS_SUPPORT_SOCKETS_H

#include <shardplan/runtime.h>

/* Starts this program as so many ranks, and tells whether all succeeded. A failure ends the rest.
 */
bool sp_launch_on_sockets(int ranks);
/* NULL unless this process is such a rank. */
shardplan_comm *sp_join_sockets(void);

#endif
