/* max_norm, before the lookups. */
#ifndef SP_EMBEDDING_RENORM_H
#define SP_EMBEDDING_RENORM_H

#include "embedding/lists.h"
#include "embedding/row_updates.h"

void sp_renorm_init(sp_row_updates *renorms, sp_context *step, sp_arena *host);
void sp_lay_out_renorm(sp_row_updates *renorms, const sp_lists *lists);

#endif
