/* The parts that need MPI or CUDA are modules. They lie beside the runtime library, both installed
 * and in the build tree, and are loaded when first needed. */
#ifndef SP_EXCHANGE_MODULE_H
#define SP_EXCHANGE_MODULE_H

#include "base/error.h"

typedef struct {
    const char *name, *file, *variable, *symbol, *option;
    const char *need, *otherwise; /* for messages: why it is loaded, and how to do without it */
    shardplan_status failure;
} sp_module_kind;

/* The module's one symbol, a struct that starts with its version; or NULL, with kind->failure. */
const void *sp_load_module(const sp_module_kind *kind, shardplan_error **error);

#endif
