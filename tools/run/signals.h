/* Leaves no half-written file behind when a signal ends the run, as when a cluster preempts it. */
#ifndef SP_TOOLS_RUN_SIGNALS_H
#define SP_TOOLS_RUN_SIGNALS_H

#include <shardplan/writer.h>

/* For the library's partial_path. */
extern char partial_output[SHARDPLAN_PATH_BYTES], partial_checkpoint[SHARDPLAN_PATH_BYTES];

void remove_partial_files_on_signals(void);

#endif
