/* Strings and numbers as plan files and messages show them. */
#ifndef SP_BASE_JSON_SCALAR_H
#define SP_BASE_JSON_SCALAR_H

#include "base/text.h"

#include <jansson.h>

/* The most bytes of a string that a message shows. */
enum { SP_SHOWN_BYTES = 256 };

/* In quotes, with every control character escaped, and cut with "..." after `limit` bytes. */
void sp_put_quoted(sp_text *out, const char *string, size_t length, size_t limit);

/* A value that is neither an object nor a list. A number takes the fewest digits that read back. */
void sp_put_scalar(sp_text *out, const json_t *value, size_t limit);

/* With a point, whatever the locale. */
typedef struct {
    char text[64];
} sp_figure;
sp_figure sp_format_decimal(double value, int decimals);

#endif
