/* Functions of a library that is loaded on first use. Each list is a macro that applies its
 * argument to the functions' names, as their header declares them. */
#ifndef SP_BASE_LIBRARY_H
#define SP_BASE_LIBRARY_H

#include <dlfcn.h>

#define SP_FUNCTION_POINTER(name) __typeof__(name) *(name);

/* Fills `pointers`, a struct of those, from what dlopen() gave. dlerror() explains a failure. */
#define SP_FIND_FUNCTIONS(opened, pointers, list)                                                  \
    __extension__({                                                                                \
        void *const sp_library = (opened);                                                         \
        __typeof__(pointers) sp_pointers = (pointers);                                             \
        sp_library list(SP_FIND_FUNCTION);                                                         \
    })
#define SP_FIND_FUNCTION(name) &&(*(void **)&sp_pointers->name = dlsym(sp_library, #name))

#endif
