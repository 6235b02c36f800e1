/* A growing string. Start from {0}, test `failed` once at the end, and free() `data`. */
#ifndef SP_BASE_TEXT_H
#define SP_BASE_TEXT_H

#include "base/common.h"

#include <stdarg.h>

SP_BEGIN_C

typedef struct {
    char *data; /* ends in a NUL once anything was added */
    size_t length, capacity;
    bool failed; /* out of memory; later additions do nothing */
} sp_text;

void sp_text_append(sp_text *text, const char *bytes, size_t count);
void sp_put(sp_text *out, const char *text);
void sp_text_printf(sp_text *text, const char *format, ...) SP_PRINTF(2, 3);
void sp_text_vprintf(sp_text *text, const char *format, va_list arguments) SP_PRINTF(2, 0);

/* A byte count for people, such as "1.50 GiB". Use as sp_format_bytes(n).text in an argument. */
typedef struct {
    char text[24];
} sp_bytes_text;
sp_bytes_text sp_format_bytes(int64_t bytes);
sp_bytes_text sp_format_size(double bytes);

/* A shape for people, such as "[7, 2]"; a negative length reads "any". */
typedef struct {
    char text[128];
} sp_shape_text;
sp_shape_text sp_describe_shape(size_t axes, const int64_t *shape);

SP_END_C
#endif
