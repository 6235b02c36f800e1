/* The encodings in which plans arrive. */
#ifndef SP_BASE_UNICODE_H
#define SP_BASE_UNICODE_H

#include "base/text.h"

/* Reads the character at *text, which lies before `end`, and steps past it. Where that is not
 * UTF-8, it steps past one byte and gives -1. */
int32_t sp_next_character(const char **text, const char *end);

static inline bool sp_is_control(int32_t character)
{
    return (character >= 0 && character < 0x20) || (character >= 0x7f && character < 0xa0);
}

/* Whether the bytes are UTF-8, and hold control characters only if `with_controls`. */
bool sp_is_text(const char *text, size_t length, bool with_controls);

/* Adds UTF-16 text as UTF-8. False at half a character. */
bool sp_append_utf16(sp_text *out, const char *bytes, size_t count, bool big_endian);

#endif
