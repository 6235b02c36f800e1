/* The files that a runtime has loaded or built on, so that a save over one of them loses nothing.
 */
#ifndef SP_CHECKPOINT_HISTORY_H
#define SP_CHECKPOINT_HISTORY_H

#include "runtime/runtime.h"

typedef enum {
    SP_NOT_LOADED,
    SP_LOADED,
    SP_SAVED_CHANGES, /* since the last whole save */
    SP_LOADED_AS_PART /* through an index whose other files hold some of the plan's tensors */
} sp_file_role;

/* False when out of memory. */
bool sp_remember_file(shardplan_runtime *runtime, const char *path, sp_file_role role);
sp_file_role sp_recall_file(const shardplan_runtime *runtime, const char *path);
void sp_forget_saved_changes(shardplan_runtime *runtime);

#endif
