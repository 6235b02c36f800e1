/* A file that ranks write side by side, and that appears whole or not at all. */
#ifndef SP_CHECKPOINT_SHARED_FILE_H
#define SP_CHECKPOINT_SHARED_FILE_H

#include "base/arithmetic.h"
#include "base/atomic_file.h"
#include "base/safetensors/header.h"

#include <shardplan/runtime.h>

/* The caller sets the first three, which must outlive it. */
typedef struct {
    shardplan_comm *comm;
    const char *path;
    char *partial_path;  /* as in shardplan_contents */
    sp_atomic_file file; /* rank 0's; the others have only a descriptor */
    uint64_t number;     /* see sp_comm_number() */
    bool is_open;
    sp_range unsent;         /* written, but not yet sent on to the disk */
    shardplan_status status; /* of the writes so far */
    shardplan_error *faults;
} sp_shared_file;

/* Reserves the space and writes the header, which ranks compare, as they do the path. Collective.
 * `status` and `local` are this rank's outcome so far, as for sp_comm_agree(). Whatever the
 * outcome, end with sp_shared_file_close(). */
shardplan_status sp_shared_file_open(sp_shared_file *shared, const sp_tensors_header *header,
                                     const char *call, shardplan_status status,
                                     shardplan_error *local, shardplan_error **error);
/* Not collective: a failure is kept for the commit. */
void sp_shared_file_write(sp_shared_file *shared, int64_t offset, const void *data, int64_t bytes);
/* Collective. */
shardplan_status sp_shared_file_commit(sp_shared_file *shared, const char *call,
                                       shardplan_error **error);
/* Discards a file that was not committed. */
void sp_shared_file_close(sp_shared_file *shared);

#endif
