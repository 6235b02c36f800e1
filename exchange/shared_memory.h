/* Memory that the processes of one machine share: an anonymous file that others open through /proc.
 * Unlike an MPI window it fails with an error, ignores the size of /dev/shm and leaves nothing
 * behind. Failures set errno. */
#ifndef SP_EXCHANGE_SHARED_MEMORY_H
#define SP_EXCHANGE_SHARED_MEMORY_H

#include "base/common.h"

#include <shardplan/runtime.h>

typedef struct {
    uint64_t process, file, inode;
    uint64_t bytes; /* 0: there is none */
} sp_shared_address;

/* False where the user or a limit on file size forbids it. */
bool sp_may_share(void);
/* Zeros, which others can open until the address is withdrawn. */
bool sp_shared_create(size_t bytes, shardplan_span *out, sp_shared_address *address);
void sp_shared_withdraw(sp_shared_address *address);
bool sp_shared_open(sp_shared_address address, shardplan_span *out);
void sp_shared_unmap(shardplan_span *memory);

/* The same for all processes of a machine that have its host name. */
uint64_t sp_machine_id(void);

#endif
