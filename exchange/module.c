#include "exchange/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const void *open_module(const sp_module_kind *kind, const char *path,
                               shardplan_error **error)
{
    /* MPI and CUDA leave threads and exit handlers behind, so the module has to stay. */
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const char *const *version = handle ? dlsym(handle, kind->symbol) : NULL;
    if (!version)
        sp_add_fault(error, kind->failure,
                     "%s, but the %s module cannot be loaded: %s; mend that, or %s", kind->need,
                     kind->name, dlerror(), kind->otherwise);
    else if (strcmp(*version, PACKAGE_VERSION) != 0)
        sp_add_fault(error, kind->failure,
                     "%s, but the %s module %s has version %s and the library has %s; install both "
                     "from one build, or %s",
                     kind->need, kind->name, path, *version, PACKAGE_VERSION, kind->otherwise);
    else
        return version;
    return NULL;
}

const void *sp_load_module(const sp_module_kind *kind, shardplan_error **error)
{
    const char *named = secure_getenv(kind->variable);
    if (named && *named)
        return open_module(kind, named, error);
    Dl_info library = {.dli_fname = ""};
    const char *slash = dladdr(kind, &library) ? strrchr(library.dli_fname, '/') : NULL;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - library.dli_fname) : 0,
                   library.dli_fname, kind->file);
    if (access(path, F_OK) == 0)
        return open_module(kind, path, error);
    sp_add_fault(error, kind->failure,
                 "%s, but shardplan was built without %s (there is no %s); configure it %s and run "
                 "make, or %s",
                 kind->need, kind->name, path, kind->option, kind->otherwise);
    return NULL;
}
